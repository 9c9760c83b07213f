// All that waits for a person, and the sessions that have stopped. Reading it loads no session.

import { listSessions, read, sessionApi } from "./api.js";
import { asks, diffReader } from "./asks.js";
import { action, h, keyed } from "./dom.js";
import { STATES, ago, counted, titleOf } from "./format.js";
import { hint, keepFresh } from "./live.js";
import { blank, page, setText, tile } from "./parts.js";
import { settle } from "./presses.js";

const MOST_WAITING = 500; // as far as the server counts
const CARDS = 20;
const ROWS = 5;
const HALTS = {
  quarantined: { why: "Their work kept killing the host.", label: "Release", request: ["release"], needsAdmin: true },
  failed: { why: "Their last turn failed.", label: "Retry", request: ["retry"] },
  unfinished: { why: "They have work that no host is on.", label: "Continue", request: ["resume", { continue_turn: true }] },
};

export function inboxPage({ socket, sessions, isAdmin, signal }) {
  const tones = { waiting: "warn", failed: "bad", quarantined: "bad", unfinished: "warn", running: "" };
  const waiting = waitingSection(socket);
  const halted = Object.keys(HALTS).map((state) => haltedSection(state, socket, isAdmin));
  const tiles = Object.entries(tones).map(([state, tone]) => [state, tile(STATES[state][1], tone, () => goTo(state))]);

  /** The inbox has no part for those at work, so the list shows them. */
  function goTo(state) {
    const section = [waiting, ...halted].find((each) => each.state === state);
    if (!section) return sessions.showOnly(state);
    section.element.scrollIntoView();
    section.element.querySelector("h2").focus({ preventScroll: true });
  }

  sessions.onCounts((counts) => tiles.forEach(([state, { show }]) => show(counted(counts, state))), signal);
  keepFresh(() => Promise.all([waiting, ...halted].map((section) => section.refresh())), signal);
  return page(
    "Inbox",
    h(
      "div.report",
      h("div.tiles.five", tiles.map(([, { element }]) => element)),
      h("div.inbox", waiting.element, h("div.halted", halted.map(({ element }) => element))),
    ),
  );
}

/** Its changes are shown at once, whichever replica has the session. */
function changing(id) {
  const api = sessionApi(id);
  return (...request) => api(...request).finally(hint);
}

/** `keyed`, for things that go once they are dealt with. The focus passes to the next, but not to its buttons. */
function passingFocus(list, keyOf, build, fallback) {
  const show = keyed(list, keyOf, build);
  let used = null;
  list.addEventListener("focusin", ({ target }) => (used = [...list.children].find((child) => child.contains(target))));
  return (items) => {
    const at = [...list.children].indexOf(used);
    show(items);
    if (at < 0 || used.isConnected || document.activeElement !== document.body) return;
    ((list.children[at] ?? list.lastElementChild)?.querySelector("a") ?? fallback).focus({ preventScroll: true });
  };
}

function waitingSection(socket) {
  const heading = h("h2", { tabindex: -1 }, "Waiting for you");
  const list = h("div.cards");
  const none = blank("check", "Nothing waits for you", "Approvals, questions and calls to external tools appear here.");
  const more = h("button", { hidden: true, onclick: showMore }, "Show more");
  const show = passingFocus(list, (card) => card, (card) => card.element, heading);
  let cards = new Map(); // in the order in which they came, so that a new one moves none
  let wanted = CARDS;
  none.hidden = true;

  function showMore() {
    wanted += CARDS;
    hint();
  }

  /** A subagent's waits are also its parent's, and are answered there. */
  async function refresh() {
    const found = await listSessions({ state: "waiting" }, MOST_WAITING);
    const ids = new Set(found.map((info) => info.id));
    const own = found.filter((info) => !ids.has(info.parent)).sort((a, b) => a.updated_at - b.updated_at);
    const infos = new Map(own.map((info) => [info.id, info]));
    const order = [...new Set([...cards.keys(), ...infos.keys()])].filter((id) => infos.has(id)).slice(0, wanted);
    cards = new Map(order.map((id) => [id, cards.get(id) ?? waitingCard(id, socket, () => settle(list))]));
    await Promise.all(order.map((id) => cards.get(id).refresh(infos.get(id))));
    show([...cards.values()]);
    none.hidden = own.length > 0;
    more.hidden = own.length <= wanted;
  }

  return { state: "waiting", element: h("section.waiting-list", heading, list, none, more), refresh };
}

function waitingCard(id, socket, onChange) {
  const [title, about, problem] = [h("a.title", { href: `#/sessions/${id}` }), h("span.muted"), h("p.error", { hidden: true })];
  const pending = asks(changing(id), { readDiff: diffReader(socket, id) });
  let [stamp, reads, shown] = [null, 0, null];

  /** A replica's status may be a moment behind its listing, so each change is read twice. */
  async function refresh(info) {
    setText(title, titleOf(info));
    setText(about, aboutOf(info));
    if (info.updated_at !== stamp) [stamp, reads] = [info.updated_at, 0];
    if (reads >= 2) return;
    const status = await read(`sessions/${encodeURIComponent(id)}`).catch((error) => void setText(problem, error.message));
    problem.hidden = Boolean(status);
    if (!status) return;
    reads++;
    const now = JSON.stringify([status.pending_approvals, status.pending_questions, status.pending_calls, status.blocked]);
    if (shown && shown !== now) onChange(); // the cards below it move
    shown = now;
    pending.update(status);
  }

  return { element: h("article.card.waiter", h("header", title, about), problem, pending.element), refresh };
}

function haltedSection(state, socket, isAdmin) {
  const { why, label, request, needsAdmin } = HALTS[state];
  const heading = h("h2", { tabindex: -1 }, STATES[state][1]);
  const list = h("ul.card");
  const more = h("button.bare", { onclick: showMore }, "Show more");
  const element = h("section", { hidden: true, "aria-label": STATES[state][1] }, heading, h("p.muted", why), list, more);
  const show = passingFocus(list, (info) => info.id, row, heading);
  const explained = new WeakMap();
  let wanted = ROWS;

  function showMore() {
    wanted *= 4;
    hint();
  }

  function row({ id }) {
    const mend = (isAdmin || !needsAdmin) && h("button", { onclick: action(() => changing(id)("POST", ...request)) }, label);
    return h("li", h("a.title", { href: `#/sessions/${id}` }), h("span.muted.title"), mend, h("p.error"));
  }

  /** A listing does not say why a turn failed. The log does, and is read once for each change. */
  async function explain({ id, updated_at }, reason) {
    if (state !== "failed" || explained.get(reason) === updated_at) return;
    explained.set(reason, updated_at);
    const { frames } = await socket.read({ type: "turns", session_id: id }).catch(() => ({ frames: [] }));
    const end = frames.flatMap(({ items }) => items).findLast(({ type }) => type === "turn_end");
    setText(reason, (reason.title = end?.error?.message ?? ""));
    settle(list); // the rows below it move
  }

  async function refresh() {
    const found = await listSessions({ state, children: false, order: "updated" }, wanted + 1);
    const infos = found.slice(0, wanted);
    show(infos);
    infos.forEach((info, n) => [titleOf(info), aboutOf(info)].forEach((text, part) => setText(list.children[n].children[part], text)));
    infos.forEach((info, n) => explain(info, list.children[n].lastChild));
    element.hidden = found.length === 0;
    more.hidden = found.length <= wanted;
  }

  return { state, element, refresh };
}

function aboutOf(info) {
  const labels = Object.values(info.metadata).filter((value) => typeof value === "string" && value.length <= 40);
  const when = ago(info.updated_at);
  return [info.agent, ...labels.slice(0, 2), when === "now" ? "just now" : `${when} ago`].filter(Boolean).join(" · ");
}
