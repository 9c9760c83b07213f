// The page of one session.

import { sessionApi } from "./api.js";
import { asks, diffReader } from "./asks.js";
import { composer } from "./composer.js";
import { action, fill, follow, h, toast } from "./dom.js";
import { activity, count, modelName, money } from "./format.js";
import { backLink, icon } from "./icons.js";
import { panel } from "./panel.js";
import { blank, page } from "./parts.js";
import { askToRewind } from "./rewind.js";
import { transcript } from "./transcript.js";
import { dialog, mark, picker, sessionLink } from "./widgets.js";

export function sessionPage(id, { socket, models, agents, sessions, signal }) {
  const api = sessionApi(id);
  const read = (type, fields) => socket.read({ type, session_id: id, ...fields });
  const side = panel(id, api, signal);
  const scroller = h("div.scroll", { tabindex: 0, role: "region", "aria-label": "Conversation" });
  const log = transcript(scroller, (until) => read("turns", { until }), {
    tasks: side.tasks,
    readAttachment: (seq, attachment_id) => read("attachment", { seq, attachment_id }),
    rewind: (point, isUndo) => askToRewind(api, point, isUndo),
  });
  const pending = asks(api, { readDiff: diffReader(socket, id), onDone: () => input.focus() });
  const content = scroller.appendChild(h("div", log.element, pending.element));
  const jumpLabel = h("span");
  const jump = h("button.jump", { hidden: true, onclick: toLatest }, icon("down"), jumpLabel);
  const toEnd = follow(scroller, content, (isAtEnd) => (jump.hidden = isAtEnd));

  const model = picker("Model", (name) => api("PUT", "model", { model: name }));
  const agent = picker("Agent", (name) => api("PUT", "agent", { agent: name }));
  const input = composer(id, api, model.element, toEnd, scroller);
  const dock = h("div.dock.column", jump, input.element);
  const [title, state, usage] = [h("h1.title"), h("span.state.stored", "Loading"), h("div.usage")];
  const [folder, parent] = [h("span.title.folder"), h("span.parent")];
  let [name, preview, updates, hasAgents] = [null, "", 0, agents.length > 0];

  function toLatest() {
    toEnd();
    if (pending.element.firstChild) pending.element.firstChild.focus();
    else input.focus();
  }

  function showTitle() {
    title.textContent = name || preview || "Untitled session";
    document.title = `${title.textContent} · Callboard`;
  }

  function showFolder(path) {
    [folder.textContent, folder.title] = [path.split("/").at(-1), path];
  }

  function update(status) {
    updates++;
    name = status.name;
    showTitle();
    const [kind, label] = activity(status);
    mark(state, [kind, label]);
    jumpLabel.textContent = kind === "waiting" ? label : "Latest";
    jump.classList.toggle("primary", kind === "waiting");
    fill(usage, spending(status));
    model.show(status.model ?? "");
    agent.show(status.agent ?? "");
    agent.element.hidden = !(hasAgents ||= Boolean(status.agent));
    log.setHosted(!["unfinished", "quarantined"].includes(status.state));
    for (const part of [pending, input]) part.update(status);
  }

  async function onStart() {
    const before = updates;
    side.refresh();
    const status = await api("GET", "").catch((error) => toast(error.message));
    if (status && updates === before && !signal.aborted) update(status); // else an item was newer
  }

  function onItem(item, seq) {
    if (item.type === "status") return update(item.status);
    if (item.type === "setting" && item.name === "work_dir") showFolder(item.value);
    if (item.type === "user" && !preview) {
      preview = item.text.slice(0, 200);
      showTitle();
    }
    side.onItem(item);
    log.show(item, seq);
  }

  function onEnd({ error, code, msg }) {
    sessions.closed(id);
    if (code === 404) return showMissing(msg);
    mark(state, ["stored", "Not open"]);
    showTitle();
    pending.element.remove();
    const reopen = h("button", { onclick: () => dispatchEvent(new Event("hashchange")) }, "Open again");
    fill(dock, h("div.ask.actions", h("span", error === "session.closed" ? "This session is closed." : msg), reopen));
  }

  function showMissing(why) {
    element.replaceWith(page("Not found", blank("search", "There is no such session", why)));
  }

  /** The turns come straight from the log. All the rest may have to wait for the session to load. */
  async function open() {
    const cursor = await log.open();
    if (signal.aborted) return;
    toEnd();
    socket.subscribe(id, cursor, { onStart, onItem, onEnd }, signal);
    const origin = await read("origin");
    if (signal.aborted) return;
    preview = origin.preview || preview;
    showTitle();
    showFolder(origin.work_dir);
    fill(parent, origin.parent && sessionLink(origin.parent, "Parent session"));
  }

  agent.element.hidden = true;
  agent.offer(agents);
  model.offer(models.map(modelName));
  open().catch((error) => signal.aborted || onEnd({ error: error.code, code: error.status, msg: error.message }));
  signal.addEventListener("abort", log.close);

  const heading = h("div.heading", title, h("div.facts", state, agent.element, parent, folder));
  const element = h(
    "section.page.session",
    h("header.bar", backLink(), heading, usage, side.toggle, menu(id, api, sessions, () => name)),
    h("div.split", h("div.conversation", scroller, dock), side.element),
  );
  input.listenOn(element);
  return element;
}

function spending({ context_usage: context, usage, cost }) {
  const sent = usage.input_tokens + usage.cache_read_tokens + usage.cache_write_tokens;
  return [
    context && h("meter", { value: context.tokens, max: context.window, "aria-label": "Context" }),
    context && h("span", { title: "Tokens in context" }, `${count(context.tokens)} / ${count(context.window)}`),
    h("b", { title: `${count(sent)} tokens in, ${count(usage.output_tokens)} out` }, money(cost)),
  ];
}

function menu(id, api, sessions, currentName) {
  const items = {
    Rename() {
      const name = h("input", { value: currentName(), required: true });
      dialog("Rename the session", h("label", "Name", name), "Rename", () => api("PUT", "name", { name: name.value }));
    },
    async Fork() {
      location.hash = `#/sessions/${(await api("POST", "fork")).session_id}`;
    },
    Compact: () => api("POST", "compact"),
    Close: () => api("POST", "close"),
    Delete() {
      dialog("Delete the session", h("p", "Its log and its attachments are deleted for good."), "Delete", async () => {
        await api("DELETE", "");
        sessions.deleted(id);
        location.hash = "#/";
      });
    },
  };
  const choose = (run) => (event) => {
    popover.hidePopover(); // first, so that the focus is back on its button
    return action(run)(event);
  };
  const buttons = Object.entries(items).map(([label, run]) => h("button.bare", { onclick: choose(run) }, label));
  const popover = h("div.menu", { id: "session-menu", popover: true }, buttons);
  return [h("button.bare", { popovertarget: "session-menu", "aria-label": "Session actions" }, icon("more")), popover];
}
