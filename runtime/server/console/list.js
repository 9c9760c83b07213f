// The list of sessions, with their subagents as a tree. It is one tab stop, and arrow keys move in it.

import { listSessions } from "./api.js";
import { arrange, fill, h } from "./dom.js";
import { STATES, ago, titleOf } from "./format.js";
import { icon } from "./icons.js";
import { setText } from "./parts.js";

const PAGE = 100;
const ID = /^[\w.-]*[\d_-][\w.-]*$/; // and not a plain word
const MOST_SUBAGENTS = 1000; // of one session

export function sessionList() {
  const expanded = new Set();
  let filters = {};
  let wanted = PAGE;
  let entries = []; // each has an `info` and a `depth`
  let rows = new Map();
  let latest = 0;

  const list = h("ul", { onkeydown: onKey, onfocusin: markCurrent });
  const note = h("div.none", "Loading…");
  const more = h("button.older", { onclick: showMore }, "Show more");
  const element = h("nav.sessions", { "aria-label": "Sessions" }, list, note);
  const links = () => [...rows.values()].map((row) => row.link);

  /** Only the reply to the latest question is drawn. */
  async function refresh() {
    const ticket = ++latest;
    try {
      const found = await listSessions({ ...filters, children: Boolean(filters.query) }, wanted + 1);
      const tree = await withSubagents(found.slice(0, wanted), 0);
      if (ticket !== latest) return;
      entries = tree;
      if (!found.length) explainNone();
      arrange(element, [list, !found.length && note, found.length > wanted && more].filter(Boolean));
      draw();
    } catch (error) {
      if (ticket !== latest || error.status === null) return; // the frame says that the server is away
      note.dataset.about = "";
      arrange(element, [fill(note, h("span.error", error.message)), list]);
    }
  }

  function explainNone() {
    const asked = JSON.stringify(filters);
    if (note.dataset.about === asked) return;
    note.dataset.about = asked;
    const byId = ID.test(filters.query ?? "") && h("p", h("a", { href: `#/sessions/${filters.query}` }, "Open it as a session's id"));
    fill(note, Object.values(filters).some(Boolean) ? "No session matches." : "No sessions.", byId);
  }

  async function withSubagents(infos, depth) {
    const branch = async (info) => {
      const children = isOpen(info) ? await listSessions({ parent: info.id }, MOST_SUBAGENTS) : [];
      return [{ info, depth }, ...(await withSubagents(children.reverse(), depth + 1))];
    };
    return (await Promise.all(infos.map(branch))).flat();
  }

  /** A search finds subagents too, so its results are flat. */
  const canOpen = (info) => info.has_subagents && !filters.query;
  const isOpen = (info) => canOpen(info) && expanded.has(info.id);

  function toggle(id) {
    if (!expanded.delete(id)) expanded.add(id);
    refresh();
  }

  function draw() {
    const focused = links().indexOf(document.activeElement);
    const titles = new Map(entries.map(({ info }) => [info.id, titleOf(info)]));
    rows = new Map(entries.map(({ info }) => [info.id, rows.get(info.id) ?? sessionRow(info.id, toggle)]));
    for (const { info, depth } of entries) {
      rows.get(info.id).show(info, depth, canOpen(info) ? isOpen(info) : null, titles.get(info.forked_from));
    }
    arrange(list, [...rows.values()].map((row) => row.element));
    if (focused >= 0 && !list.contains(document.activeElement)) (links()[focused] ?? links().at(-1))?.focus();
    markCurrent();
  }

  function markCurrent() {
    const all = links();
    const current = all.find((link) => link.hash === location.hash);
    const stop = all.includes(document.activeElement) ? document.activeElement : (current ?? all[0]);
    for (const link of all) {
      link.ariaCurrent = link === current ? "page" : null;
      link.tabIndex = link === stop ? 0 : -1;
    }
  }

  function onKey(event) {
    const at = [...list.children].indexOf(event.target.closest("li"));
    if (at < 0 || event.altKey || event.ctrlKey || event.metaKey) return;
    const { info, depth } = entries[at];
    const go = (index) => links()[Math.max(0, Math.min(index, entries.length - 1))].focus();
    const toParent = () => depth && go(entries.findLastIndex((entry, index) => index < at && entry.depth < depth));
    const move = {
      ArrowDown: () => go(at + 1),
      ArrowUp: () => go(at - 1),
      PageDown: () => go(at + 10),
      PageUp: () => go(at - 10),
      Home: () => go(0),
      End: () => go(Infinity),
      ArrowRight: () => (isOpen(info) ? go(at + 1) : canOpen(info) && toggle(info.id)),
      ArrowLeft: () => (isOpen(info) ? toggle(info.id) : toParent()),
    }[event.key];
    if (!move) return;
    event.preventDefault();
    move();
  }

  function showMore() {
    links().at(-1)?.focus({ preventScroll: true }); // the button may be about to go
    wanted += PAGE;
    refresh();
  }

  return {
    element,
    refresh,
    markCurrent,
    focus: () => links()[0]?.focus(),
    filter(chosen) {
      [filters, wanted, element.scrollTop] = [chosen, PAGE, 0];
      refresh();
    },
  };
}

function sessionRow(id, toggle) {
  const [title, time, state, tag, about] = [h("span.title"), h("time"), h("span"), h("span.tag"), h("span.title")];
  const link = h("a", { href: `#/sessions/${id}` }, title, time, h("span.about", state, tag, about));
  const twisty = h("button.bare.twisty", { tabindex: -1, "aria-label": "Subagents", title: "Subagents", onclick: () => toggle(id) }, icon("next"));
  const element = h("li", link, twisty);

  /** `isOpen` is null if there is nothing to open. `source` is the title of what it was forked from. */
  function show(info, depth, isOpen, source) {
    const [kind, label] = STATES[info.state];
    setText(title, titleOf(info));
    setText(time, ago(info.updated_at));
    setText(state, label);
    setText(tag, info.forked_from ? "Fork" : info.parent && !depth ? "Subagent" : "");
    setText(about, info.agent ?? info.work_dir.split("/").at(-1));
    state.className = `state ${kind}`;
    link.title = titleOf(info) + (info.forked_from ? `\nForked from ${source ?? info.forked_from}` : "");
    tag.hidden = !tag.textContent;
    twisty.hidden = isOpen === null;
    twisty.ariaExpanded = String(Boolean(isOpen));
    element.ariaLevel = depth + 1;
    element.style.setProperty("--depth", depth);
  }

  return { element, link, show };
}
