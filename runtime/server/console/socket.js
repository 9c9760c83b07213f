// The one WebSocket. It comes back after a break, and resumes each subscription at its cursor.

import { BASE, request, token } from "./api.js";

const LONGEST_WAIT = 5000;
const PING = 1000; // milliseconds between checks
const SUSPECT = 3; // checks with no word from the server, after which the user is told
const DEAD = 40; // and after which the socket is replaced

export class Socket {
  #socket;
  #subscriptions = new Map();
  #asked = new Map();
  #nextId = 0;
  #failures = 0;
  #silent = 0;
  #reads = new Set();
  #timer;

  /** The `types` to watch, `onState(connected)`, `onWatch()` as each watch begins, and `onWatched(sessionId, event)`. */
  constructor(listener) {
    this.listener = listener;
    this.#connect();
  }

  /** Returns the `data` of a command that changes nothing. It is sent again after a break. */
  read(command) {
    return new Promise((resolve, reject) => {
      const send = () =>
        this.#send(command, (reply) => {
          if (reply.error === "harness.closed") return;
          this.#reads.delete(send);
          if (reply.type === "ack") resolve(reply.data);
          else reject(Object.assign(new Error(reply.msg), { status: reply.code, code: reply.error }));
        });
      this.#reads.add(send);
      send();
    });
  }

  /** `listener` has `onStart()`, `onItem(item, seq)` and `onEnd(failure)`. */
  subscribe(id, cursor, listener, signal) {
    this.#subscriptions.set(id, { ...listener, cursor });
    this.#resume(id);
    signal.addEventListener("abort", () => {
      this.#subscriptions.delete(id);
      this.#send({ type: "unsubscribe", session_id: id });
    });
  }

  close() {
    clearTimeout(this.#timer);
    this.#socket.onclose = this.#socket.onmessage = this.#socket.onopen = null;
    this.#socket.close();
    this.#asked.clear();
  }

  #connect() {
    const url = new URL("ws", BASE).href.replace(/^http/, "ws");
    const encoded = btoa(token()).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
    const protocols = encoded ? ["callboard", `callboard.token.${encoded}`] : ["callboard"];
    this.#socket = new WebSocket(url, protocols);
    this.#socket.onmessage = (message) => this.#receive(JSON.parse(message.data));
    this.#socket.onclose = () => this.#reconnect();
    this.#socket.onopen = () => {
      this.#failures = 0;
      this.#silent = 0;
      this.listener.onState(true);
      this.#watch();
      for (const id of this.#subscriptions.keys()) this.#resume(id);
      for (const send of this.#reads) send();
      this.#checkAlive();
    };
  }

  #reconnect() {
    this.close();
    this.listener.onState(false);
    request("GET", "models").catch(() => {}); // a refused socket does not say if it was a 401
    const wait = Math.min(LONGEST_WAIT, 250 * 2 ** this.#failures++);
    this.#timer = setTimeout(() => this.#connect(), wait);
  }

  /** A frozen server sends no close, and a phone that changes network gets none. */
  #checkAlive() {
    if (++this.#silent === 1) this.#send({ type: "ping" });
    else if (this.#silent === SUSPECT + 1) this.listener.onState(false);
    else if (this.#silent > DEAD) return this.#reconnect();
    this.#timer = setTimeout(() => this.#checkAlive(), PING);
  }

  #send(command, onReply) {
    if (this.#socket.readyState !== WebSocket.OPEN) return;
    const id = String(this.#nextId++);
    if (onReply) this.#asked.set(id, onReply);
    this.#socket.send(JSON.stringify({ id, ...command }));
  }

  #watch() {
    this.#send({ type: "watch", types: this.listener.types }, () => this.listener.onWatch());
  }

  #resume(id) {
    const subscription = this.#subscriptions.get(id);
    subscription.live = false; // what comes before the ack is from an earlier subscription
    this.#send({ type: "subscribe", session_id: id, after: subscription.cursor, display: true }, (reply) => {
      if (this.#subscriptions.get(id) !== subscription) return;
      if (reply.type === "error") return this.#end(id, reply);
      subscription.live = true;
      subscription.onStart();
    });
  }

  #end(id, failure) {
    if (failure.error === "subscription.lagged") return this.#resume(id);
    if (failure.error === "harness.closed") return; // it resumes on the next socket
    this.#subscriptions.get(id).onEnd(failure);
    this.#subscriptions.delete(id);
  }

  #receive(frame) {
    if (this.#silent > SUSPECT) this.listener.onState(true);
    this.#silent = 0;
    const subscription = this.#subscriptions.get(frame.session_id);
    if (frame.type === "ack" || frame.type === "error") {
      this.#asked.get(frame.id)?.(frame);
      this.#asked.delete(frame.id);
    } else if (frame.type === "watched") {
      this.listener.onWatched(frame.session_id, frame.event);
    } else if (frame.type === "items" && subscription?.live) {
      subscription.cursor = frame.seq ?? subscription.cursor;
      for (const item of frame.items) subscription.onItem(item, frame.seq);
    } else if (frame.type === "end" && subscription?.live) {
      this.#end(frame.session_id, frame);
    } else if (frame.type === "end" && !frame.session_id && frame.error === "subscription.lagged") {
      this.#watch();
    }
  }
}
