// The side of the frame: links to the pages, the search, the list and the connection.

import { read } from "./api.js";
import { h } from "./dom.js";
import { HALTED, STATES, counted } from "./format.js";
import { icon, iconButton } from "./icons.js";
import { sessionList } from "./list.js";
import { askAtOnce, hint, keepFresh } from "./live.js";
import { setOptions, setText } from "./parts.js";
import { toggleTheme } from "./theme.js";

const TYPING = 150; // milliseconds of quiet before a search
const WATCHED = [
  ...["created", "deleted", "forked", "name", "agent", "closed", "quarantined", "released"].map((name) => `session.${name}`),
  ...["turn.started", "turn.ended", "approval.requested", "approval.resolved", "question.asked", "question.answered"],
  ...["tool.deferred", "tool.submitted"],
];

/** It is also the socket's listener. `onState(connected)` is passed on. */
export function sidebar({ agents, isAdmin, signOut, onState, signal }) {
  const list = sessionList();
  const changes = new EventTarget();
  let counts = null;
  let typing;

  const search = h("input", { type: "search", placeholder: "Search", "aria-label": "Search sessions", maxlength: 500, oninput, onkeydown });
  const state = h("select", { "aria-label": "Filter by state", onchange: filter });
  const agent = h("select", { "aria-label": "Filter by agent", onchange: filter, hidden: !agents.length });
  const [waiting, broken] = [h("span.count.waiting", { hidden: true }), h("span.count.failed", { hidden: true })];
  const link = (href, name, ...rest) => h("a.place", { href }, icon(name), rest);
  const places = [
    link("#/inbox", "inbox", h("span", "Inbox"), broken, waiting),
    link("#/usage", "bars", h("span", "Usage")),
    isAdmin && link("#/host", "chart", h("span", "Host")),
  ].filter(Boolean);
  const connection = h("span.state", { role: "status" }, "Connecting");
  const element = h(
    "aside.side",
    h(
      "header",
      h("a.brand", { href: "#/" }, h("img", { src: "icon.svg", alt: "" }), "Callboard"),
      h("a.button.primary", { href: "#/new", "aria-label": "New session" }, icon("plus"), "New"),
    ),
    h("div.places", places),
    h("div.finder", { role: "search" }, h("div.search", icon("search"), search), state, agent),
    list.element,
    h("footer", connection, iconButton("theme", "Switch theme", toggleTheme), iconButton("leave", "Sign out", signOut)),
  );

  function filter() {
    clearTimeout(typing);
    list.filter({ query: search.value.trim() || null, state: state.value || null, agent: agent.value || null });
    for (const select of [state, agent]) select.classList.toggle("chosen", select.value !== "");
  }

  function oninput() {
    clearTimeout(typing);
    typing = setTimeout(filter, TYPING);
  }

  function onkeydown(event) {
    if (event.key !== "ArrowDown") return;
    event.preventDefault();
    list.focus();
  }

  function showCounts() {
    const label = (name) => STATES[name][1] + (counts?.[name] ? ` (${counted(counts, name)})` : "");
    setOptions(state, [["", "Any state"], ...Object.keys(STATES).map((name) => [name, label(name)])]);
    if (!counts) return;
    badge(waiting, counted(counts, "waiting"), "waiting");
    badge(broken, counted(counts, ...HALTED), "stopped");
  }

  async function refreshCounts() {
    counts = await read("session-counts");
    showCounts();
    changes.dispatchEvent(new Event("counts"));
  }

  setOptions(agent, [["", "Any agent"], ...agents.map((name) => [name, name])]);
  showCounts();
  keepFresh(() => Promise.all([list.refresh(), refreshCounts()]), signal);

  return {
    element,
    types: WATCHED,
    onWatch: hint,
    onWatched: hint,
    closed: hint,
    deleted: hint,
    onState(connected) {
      if (connected && connection.textContent === "Reconnecting") askAtOnce();
      setText(connection, connected ? "Connected" : "Reconnecting");
      connection.className = `state ${connected ? "idle" : "failed"}`;
      onState(connected);
    },
    /** Calls `listener` with the count of each state, now and whenever they are read. */
    onCounts(listener, until) {
      changes.addEventListener("counts", () => listener(counts), { signal: until });
      if (counts) listener(counts);
    },
    showOnly(name) {
      [search.value, state.value, agent.value] = ["", name, ""];
      filter();
      if (!element.checkVisibility()) location.hash = "#/";
    },
    markCurrent() {
      for (const place of places) place.ariaCurrent = place.hash === location.hash ? "page" : null;
      list.markCurrent();
    },
  };
}

function badge(element, number, what) {
  element.hidden = number === "0";
  setText(element, `${number} ${what}`);
}
