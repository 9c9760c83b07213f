// The list of sessions, kept live by the socket's watch.

import { request } from "./api.js";
import { action, arrange, h, perFrame, toast } from "./dom.js";
import { activity, ago } from "./format.js";
import { icon, iconButton } from "./icons.js";
import { toggleTheme } from "./theme.js";

const PAGE = 100;
const WATCHED = ["status.update", "session.created", "session.closed", "session.deleted", "session.forked", "session.name", "prompt.queued"];

export function sidebar(signOut, signal) {
  const infos = new Map();
  const statuses = new Map();
  let rows = new Map();
  let shown = PAGE;
  let oldest = null;

  const list = h("nav.sessions", { "aria-label": "Sessions" });
  const search = h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter sessions" });
  const more = h("button.bare.older", { onclick: action(showMore) }, "Show more");
  const empty = h("p.muted.none", "No sessions.");
  const link = h("span.state", { role: "status" }, "Connecting");
  const host = h("a.button.bare", { href: "#/host" }, icon("chart"), "Host");
  const element = h(
    "aside",
    h("header", h("a.brand", { href: "#/" }, h("img", { src: "icon.svg", alt: "" }), "Callboard"), host),
    h("div.tools", h("a.button.primary", { href: "#/new" }, icon("plus"), "New session"), search),
    list,
    h("footer", link, iconButton("theme", "Switch theme", toggleTheme), iconButton("leave", "Sign out", signOut)),
  );

  const title = (info) => statuses.get(info.id)?.name || info.name || info.preview || "Untitled session";

  const redraw = perFrame(() => {
    const words = search.value.toLowerCase();
    const found = [...infos.values()]
      .filter((info) => `${title(info)} ${info.id} ${info.work_dir}`.toLowerCase().includes(words))
      .sort((a, b) => b.created_at - a.created_at);
    rows = new Map(found.slice(0, shown).map((info) => [info.id, row(info)]));
    arrange(list, [...(rows.size ? rows.values() : [empty]), ...(oldest || found.length > shown ? [more] : [])]);
    host.ariaCurrent = location.hash === "#/host" ? "page" : null;
  });

  function row(info) {
    const href = `#/sessions/${info.id}`;
    const anchor = rows.get(info.id) ?? h("a", { href }, h("span.title"), h("time"), h("span"), h("span.folder"));
    const [state, label] = activity(statuses.get(info.id), (statuses.get(info.id) ?? info).state);
    [title(info), ago(info.updated_at), label, info.work_dir.split("/").at(-1)].forEach((text, index) => {
      if (anchor.children[index].textContent !== text) anchor.children[index].textContent = text;
    });
    anchor.children[2].className = `state ${state}`;
    anchor.ariaCurrent = location.hash === href ? "page" : null;
    return anchor;
  }

  /** The server also bounds a page in bytes, so only an empty one means the end. */
  async function load(before) {
    const known = before ? [] : [...infos.keys()];
    const found = [];
    do {
      const page = await request("GET", "sessions", { limit: PAGE - found.length, before, children: false });
      found.push(...page);
      before = page.at(-1)?.id;
    } while (before && found.length < PAGE);
    for (const id of known) infos.delete(id);
    for (const info of found) infos.set(info.id, info);
    oldest = before;
    redraw();
  }

  const reload = () => load().catch((error) => toast(error.message));

  async function showMore() {
    shown += PAGE;
    if (oldest) await load(oldest);
    redraw();
  }

  function closed(id) {
    if (infos.has(id) && statuses.has(id)) infos.get(id).state = statuses.get(id).state;
    statuses.delete(id);
    redraw();
  }

  function onWatched(id, { type, ts, payload }) {
    if (type === "session.created" && payload.parent) return;
    const info = infos.get(id);
    if (type === "status.update") statuses.set(id, payload.status);
    else if (type === "session.created") infos.set(id, { id, created_at: ts, updated_at: ts, work_dir: payload.work_dir });
    else if (type === "session.closed") closed(id);
    else if (type === "session.deleted") infos.delete(id);
    else if (type === "session.forked") reload();
    else if (info && type === "session.name") info.name = payload.name;
    else if (info) Object.assign(info, { updated_at: ts, preview: info.preview || payload.text.slice(0, 200) });
    redraw();
  }

  const clock = setInterval(redraw, 30_000);
  signal.addEventListener("abort", () => clearInterval(clock));
  search.addEventListener("input", redraw);

  return {
    element,
    types: WATCHED,
    redraw,
    onWatched,
    onWatch() {
      statuses.clear();
      reload();
    },
    onState(connected) {
      link.textContent = connected ? "Connected" : "Reconnecting";
      link.className = `state ${connected ? "idle" : "waiting"}`;
      element.parentElement.classList.toggle("offline", !connected);
    },
    closed,
    deleted(id) {
      infos.delete(id);
      redraw();
    },
  };
}
