// Draws the items of one turn, or those that come between two turns.

import { attached } from "./attachments.js";
import { callCard } from "./calls.js";
import { now, stopwatch } from "./clock.js";
import { fill, h } from "./dom.js";
import { count } from "./format.js";
import { icon } from "./icons.js";
import { markdown } from "./nodes.js";
import { timeline } from "./timeline.js";
import { sessionLink } from "./widgets.js";

const SOURCES = { schedule: "Scheduled", parent: "From the parent" };

/** `id` is null between turns. `page` has `tasks`, `readAttachment(seq, id)` and `rewind(id, isUndo)`. */
export function turn(id, page) {
  const [body, activity] = [h("div.steps"), h("div.activity")];
  const steps = timeline();
  const button = (label, point, isUndo) => h("button.bare.rewind", { onclick: () => page.rewind(point, isUndo) }, icon("rewind"), label);
  const footer = id && h("footer", steps.element, button("Rewind", id, false));
  const element = h("div.turn", h("p.taken", "Taken back"), body, id && activity, footer);
  const parts = new Map(); // the blocks and the calls, by id
  let [draft, hasReplied, isHosted, isOver, timer] = [null, false, true, !id, 0];

  const add = (child) => body.appendChild(child);
  const note = (text, kind = "plain") => add(h(`p.note.${kind}`, text));
  const folded = (label, ...children) => h("details.folded", h("summary", label), children);

  function block({ id, kind }) {
    if (!parts.has(id)) {
      const text = markdown();
      parts.set(id, { ...text, kind, element: add(kind === "text" ? text.element : folded("Thinking", text.element)) });
    }
    return parts.get(id);
  }

  function dropDraft() {
    draft?.element.remove();
    draft = null;
  }

  function showActivity() {
    clearTimeout(timer);
    if (isOver) return activity.remove();
    if (!isHosted) return fill(activity, h("span.state.failed", "This turn was cut off, and no host is on it"));
    const { kind, label, start, end } = steps.doing();
    const model = !draft ? "Waiting for the model" : draft.kind === "text" ? "Writing" : "Thinking";
    const labels = { model, tool: `Running ${label}`, wait: `Waiting for ${label === "Approval" ? "approval" : `an ${label?.toLowerCase()}`}`, retry: "Trying again in", compaction: "Compacting" };
    fill(activity, h("span", { class: `state ${kind === "wait" || kind === "retry" ? "waiting" : "running"}` }, labels[kind]), stopwatch(end ?? start));
    if (end) timer = setTimeout(showActivity, (end - now()) * 1000 + 20);
  }

  const notices = {
    task: ({ text, detail }) => add(folded(text, h("pre", detail))),
    command: ({ level, text }) => add(h("pre.reply", { "data-level": level }, text)),
    subagent: ({ text, detail }) => note(sessionLink(detail, text)),
    forked: ({ detail }) => note(h("span", "Forked from ", sessionLink(detail, detail))),
    external() {}, // its card says so
  };

  const draw = {
    user(item, seq) {
      if (item.state !== "delivered") return;
      const tag = SOURCES[item.source] && h("span.tag", SOURCES[item.source]);
      add(h("div.prompt", tag, attached(item, (id) => page.readAttachment(seq, id)), item.text));
    },
    delta(item) {
      const isNew = draft !== block(item);
      draft = block(item);
      draft.append(item.text);
      if (isNew) showActivity();
    },
    block(item) {
      draft = block(item);
      hasReplied ||= item.kind === "text" && Boolean(item.text.trim());
      if (item.text.trim()) draft = null;
      else dropDraft();
    },
    rendered: (item) => parts.get(item.id)?.render(item),
    reply_end(item) {
      dropDraft();
      if (item.void) for (const id of item.ids) parts.get(id)?.element.remove();
      else if (!hasReplied && item.is_whole) note("The model's reply was empty.");
      hasReplied = false;
    },
    call(item, seq) {
      if (item.state === "requested") {
        parts.set(item.id, callCard(item, page));
        add(parts.get(item.id).element);
        hasReplied = true;
      } else parts.get(item.id)?.update(item, seq);
    },
    output: (item) => parts.get(item.id)?.append(item),
    span(item) {
      steps.show(item);
      if (item.kind === "tool") parts.get(item.id)?.time(item);
      showActivity();
    },
    question({ answer }) {
      if (answer) add(h("div.prompt", answer));
    },
    notice(item) {
      if (notices[item.kind]) notices[item.kind](item);
      else note(item.text, item.level === "error" ? "error" : "plain");
    },
    rewound: (item) => body.lastChild.append(button("Undo", item.id, true)),
    retry: ({ message, delay }) => note(`${message} Trying again in ${Math.ceil(delay)} s.`),
    compaction({ state, tokens_before, error }) {
      if (state === "done") {
        parts.set("compaction:", markdown());
        add(folded(`Compacted from ${count(tokens_before)} tokens`, parts.get("compaction:").element));
      } else if (state !== "running") note(`Compaction ${state}. ${error?.message ?? ""}`, error ? "error" : "plain");
    },
    setting({ name, value }) {
      if (name === "model") note(`Model: ${value}`);
    },
    turn_end({ outcome, error }) {
      dropDraft();
      isOver = true;
      showActivity();
      if (error) note(error.message, "error");
      else if (outcome === "interrupted") note("Interrupted");
    },
  };

  return {
    id,
    element,
    isOver: () => isOver,
    show: (item, seq) => draw[item.type]?.(item, seq),
    setHosted(wanted) {
      if (wanted === isHosted || isOver) return;
      isHosted = wanted;
      for (const part of parts.values()) part.setHosted?.(wanted);
      showActivity();
    },
  };
}
