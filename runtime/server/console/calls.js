// A tool call: what was asked, and what came of it.

import { attached } from "./attachments.js";
import { took } from "./clock.js";
import { fill, follow, h, perFrame } from "./dom.js";
import { plain } from "./format.js";
import { draw } from "./nodes.js";
import { taskState } from "./tasks.js";
import { mark, sessionLink } from "./widgets.js";

const MOST_LIVE_OUTPUT = 100_000;
const IN_A_DIFF = { edit: ["old_string", "new_string"], write: ["content"] };
const STATES = {
  needs_approval: ["waiting", "Needs approval"],
  needs_answer: ["waiting", "Needs an answer"],
  needs_result: ["waiting", "Awaits a result"],
  suspended: ["stored", "Suspended"],
  running: ["running", "Running"],
  completed: ["idle", "Done"],
  failed: ["failed", "Failed"],
  aborted: ["stored", "Stopped"],
};
const CANCELLED = { denied: "Denied", expired: "Expired", interrupted: "Interrupted", "read-only": "Read-only" };
const ENDS = ["completed", "failed", "aborted", "cancelled"];

const isText = (value) => typeof value === "string";

/** The argument that says most about a call. */
const gist = (input) => [input.cmd, input.pattern, input.file_path, input.question, ...Object.values(input)].find(isText) ?? "";

export const changesFile = (name, input) => Object.hasOwn(IN_A_DIFF, name) && IN_A_DIFF[name].every((key) => isText(input[key]));

/** Every argument, since this is also what the user approves. A `diff`, as nodes, stands for its texts. */
export function callInput(name, input, diff) {
  let [main, used] = [null, []];
  if (diff) [main, used] = [diff.map(draw), IN_A_DIFF[name]];
  else if (name === "exec_command" && isText(input.cmd)) [main, used] = [h("pre.command", { tabindex: 0 }, input.cmd), ["cmd"]];
  const isOff = (value) => main && (value === null || value === false); // the defaults of these tools
  const rest = Object.entries(input).filter(([key, value]) => !used.includes(key) && !isOff(value));
  const pair = ([key, value]) => [h("dt", key), h("dd", isText(value) ? value : JSON.stringify(value))];
  return [rest.length > 0 && h("dl", { tabindex: 0 }, rest.map(pair)), main];
}

export function callCard(call, { tasks, readAttachment }) {
  const [state, time, title] = [h("span.state", "Requested"), h("span"), h("code.title", gist(call.input))];
  const [body, text] = [h("div.body"), h("code")];
  const result = h("pre.output", { hidden: true, tabindex: 0 }, text);
  const summary = h("summary", { onclick: () => (chosen = true) }, h("b", call.name), title, time, state);
  const element = h("details.call", { ontoggle: () => redraw() }, summary, body);
  let [output, diff, files] = ["", null, null];
  let [chosen, hasRun, isFollowed, isStale] = [false, false, false, true];

  // Most cards are never opened, so the body waits until this one is.
  const redraw = perFrame(() => {
    if (!element.open) return;
    if (isStale) {
      const child = call.subagent && h("p", sessionLink(call.subagent, "Open the subagent's session"));
      fill(body, call.raw_input ? h("pre", { tabindex: 0 }, call.raw_input) : callInput(call.name, call.input, diff), result, files, child);
    }
    isStale = false;
    text.textContent = plain(output);
    result.hidden = !output;
  });

  function open(wanted) {
    if (!chosen) element.open = wanted;
    redraw();
  }

  function stateOf({ state, reason }) {
    if (state !== "cancelled") return STATES[state];
    if (reason === "resume-recovery") return hasRun ? ["failed", "Cut by a crash"] : ["stored", "Never ran"];
    return ["stored", CANCELLED[reason] ?? "Cancelled"];
  }

  function update(item, seq) {
    call = item;
    hasRun ||= ["running", "needs_result"].includes(item.state);
    if (stateOf(item)) mark(state, stateOf(item));
    if (item.state === "rewritten") [title.textContent, diff, isStale] = [gist(item.input), null, true];
    if (!ENDS.includes(item.state)) return redraw();
    [output, files, isStale] = [item.output, attached(item, (id) => readAttachment(seq, id)), true];
    open(item.state === "failed" || Boolean(files) || (item.state === "completed" && Boolean(diff)));
    if (item.task_id) tasks.watch(item.task_id, showTask);
  }

  function showTask(task) {
    mark(state, task.status === "running" ? ["running", "In the background"] : taskState(task));
    fill(time, task.started_at && task.status !== "lost" && took(task.started_at, task.ended_at));
  }

  return {
    element,
    update,
    render({ nodes }) {
      [diff, isStale] = [nodes, true];
      redraw();
    },
    time({ start, end, outcome }) {
      if (!call.task_id) fill(time, outcome !== "cut" && (end == null || end - start >= 0.1) && took(start, end));
    },
    append({ text: piece, snapshot }) {
      output = ((snapshot ? "" : output) + piece).slice(-MOST_LIVE_OUTPUT);
      if (!isFollowed) follow(result, text);
      isFollowed = true;
      open(true);
    },
    /** A call that the log leaves open is not running, if no host has the session. */
    setHosted(isHosted) {
      if (call.state !== "running") return;
      mark(state, isHosted ? STATES.running : ["failed", "Cut off"]);
      time.hidden = !isHosted;
    },
  };
}
