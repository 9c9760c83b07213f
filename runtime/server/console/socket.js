// The one WebSocket. It comes back after a break, and resumes each subscription at its cursor.

import { BASE, request, token } from "./api.js";

const LONGEST_WAIT = 5000;
const LONGEST_SILENCE = 20000;

export class Socket {
  #socket;
  #subscriptions = new Map();
  #asked = new Map();
  #nextId = 0;
  #failures = 0;
  #heard = true;
  #timer;

  /** The `types` to watch, `onState(connected)`, `onWatch()` as each watch begins, and `onWatched(sessionId, event)`. */
  constructor(listener) {
    this.listener = listener;
    this.#connect();
  }

  /** `listener` has `onStart()`, `onItem(item)` and `onEnd(failure)`. */
  subscribe(id, listener, signal) {
    this.#subscriptions.set(id, { ...listener, cursor: 0 });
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
      this.#heard = true;
      this.listener.onState(true);
      this.#watch();
      for (const id of this.#subscriptions.keys()) this.#resume(id);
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

  /** A phone that changes network gets no close. */
  #checkAlive() {
    if (!this.#heard) return this.#reconnect();
    this.#heard = false;
    this.#send({ type: "ping" });
    this.#timer = setTimeout(() => this.#checkAlive(), LONGEST_SILENCE);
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
    this.#send({ type: "subscribe", session_id: id, after: subscription.cursor, view: true }, (reply) => {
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
    this.#heard = true;
    const subscription = this.#subscriptions.get(frame.session_id);
    if (frame.type === "ack" || frame.type === "error") {
      this.#asked.get(frame.id)?.(frame);
      this.#asked.delete(frame.id);
    } else if (frame.type === "watched") {
      this.listener.onWatched(frame.session_id, frame.event);
    } else if (frame.type === "items" && subscription?.live) {
      subscription.cursor = frame.seq ?? subscription.cursor;
      for (const item of frame.items) subscription.onItem(item);
    } else if (frame.type === "end" && subscription?.live) {
      this.#end(frame.session_id, frame);
    } else if (frame.type === "end" && !frame.session_id && frame.error === "subscription.lagged") {
      this.#watch();
    }
  }
}
