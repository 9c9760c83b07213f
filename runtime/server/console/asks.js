// What waits for the user: approvals, questions, external calls, and work that has come to a halt.
// The cards need only a session's `api`, so any page can show them.

import { callInput, changesFile } from "./calls.js";
import { action, fill, h, hasLostFocus, keyed } from "./dom.js";
import { HALTED } from "./format.js";
import { settle } from "./presses.js";

const until = (deadline) => deadline && h("span.muted", `until ${new Date(deadline * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" })}`);
const card = (label, ...children) => h("section.ask", { "aria-label": label, tabindex: -1 }, children);
const post = (api, route, key, fields) => api("POST", `${route}/${encodeURIComponent(key)}`, fields);

/** Returns `readDiff(tool_use_id)`, for an approval's card. */
export const diffReader = (socket, session_id) => (tool_use_id) => socket.read({ type: "diff", session_id, tool_use_id });

/** With no `readDiff`, or if that fails, a change to a file is shown as its two whole texts. */
export function approvalCard(api, { tool_use_id, tool_name, input, deadline, reason, replaces, suggested_rules = [] }, readDiff) {
  const feedback = h("input", { placeholder: "Why deny?", "aria-label": "Reason to deny", oninput: enable });
  const resolve = (approved, always = false) =>
    action(() => post(api, "approvals", tool_use_id, { approved, always, feedback: feedback.value || null }));
  const approve = h("button.primary", { type: "button", onclick: resolve(true) }, "Approve");
  const forGood = suggested_rules.length > 0 && h("button", { type: "button", onclick: resolve(true, true) }, "Always");
  const body = h("div.body");
  const form = h("form.actions", { onsubmit: resolve(false) }, feedback, h("button", "Deny"), forGood, approve);
  let isShown = false;

  /** Nothing is approved unseen. And the model gets a reason only with a denial, so an approval must not seem to carry one. */
  function enable() {
    for (const button of [approve, forGood]) if (button) button.disabled = !isShown || feedback.value !== "";
  }

  function show(diff) {
    fill(body, callInput(tool_name, diff || !replaces ? input : { ...input, "(replaces)": replaces }, diff));
    isShown = true;
    enable();
  }

  enable();
  if (!readDiff || !changesFile(tool_name, input)) show(null);
  else readDiff(tool_use_id).then((nodes) => show(nodes.length ? nodes : null), () => show(null)).then(() => settle(form));
  return card(
    "Approval",
    h("h2", "Allow ", h("code", tool_name), "? ", until(deadline)),
    reason && h("p", reason),
    body,
    forGood && h("p.muted", "Always allows, in this session: ", h("code", suggested_rules.join(", "))),
    form,
  );
}

export function questionCard(api, { id, question, options, deadline }) {
  const own = h("input", { placeholder: "Your answer", "aria-label": "Answer", required: true });
  const reply = (read) => action(() => post(api, "questions", id, { answer: read() }));
  return card(
    "Question",
    h("h2", question, " ", until(deadline)),
    h("div.options", options.map((option) => h("button", { onclick: reply(() => option) }, option))),
    h("form.actions", { onsubmit: reply(() => own.value) }, own, h("button.primary", "Answer")),
  );
}

export function resultCard(api, { tool_use_id, tool_name, input, deadline }) {
  const output = h("textarea", { rows: 2, placeholder: "What the model is told", "aria-label": "Result" });
  const give = (label, failed) =>
    h(failed ? "button" : "button.primary", { onclick: action(() => post(api, "calls", tool_use_id, { output: output.value, failed })) }, label);
  return card(
    "External call",
    h("h2", h("code", tool_name), " awaits a result ", until(deadline)),
    h("div.body", callInput(tool_name, input)),
    output,
    h("div.actions", h("span"), give("Report a failure", true), give("Send result", false)),
  );
}

function haltCard(api, { why, state }) {
  const button = (label, ...request) => h("button.primary", { onclick: action(() => api("POST", ...request)) }, label);
  const line = (text, way) => card("Halted", h("div.actions", h("span", text), way));
  if (state === "quarantined") return line(why ?? "This session is quarantined.", button("Release", "release"));
  if (why) return line(why);
  if (state === "failed") return line("The last turn failed.", button("Retry", "retry"));
  return line("This session has work that no host is on.", button("Continue", "resume", { continue_turn: true }));
}

/** When a card that had the focus goes, the next one gets it, or else `onDone` is called. */
export function asks(api, { readDiff, onDone } = {}) {
  const builders = { approval: approvalCard, question: questionCard, result: resultCard, halt: haltCard };
  const element = h("div.asks.column");
  const show = keyed(element, JSON.stringify, ([kind, ask]) => builders[kind](api, ask, readDiff));
  let used = null;
  element.addEventListener("focusin", (event) => (used = event.target.closest(".ask")));

  function update({ pending_approvals, pending_questions, pending_calls, blocked, state }) {
    const halts = blocked || HALTED.includes(state) ? [{ why: blocked, state }] : [];
    const waits = { approval: pending_approvals, question: pending_questions, result: pending_calls, halt: halts };
    show(Object.entries(waits).flatMap(([kind, some]) => some.map((ask) => [kind, ask])));
    if (!used || used.isConnected) return;
    used = null;
    if (!hasLostFocus()) return;
    if (element.firstChild) element.firstChild.focus(); // not its button, which a second Enter would press
    else onDone?.();
  }

  return { element, update };
}
