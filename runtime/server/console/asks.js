// What waits for the user: approvals, questions, and work that no host is on.

import { callInput } from "./calls.js";
import { action, h, keyed } from "./dom.js";

const until = (deadline) => deadline && h("span.muted", `until ${new Date(deadline * 1000).toLocaleTimeString()}`);

export function asks(api) {
  function approval({ tool_use_id, tool_name, input, deadline, reason, replaces, suggested_rules = [] }) {
    // The model gets a reason only with a denial, so an approval must not seem to carry one.
    const oninput = () => (approve.disabled = forGood.disabled = feedback.value !== "");
    const feedback = h("input", { placeholder: "Why deny?", "aria-label": "Reason to deny", oninput });
    const resolve = (approved, always = false) =>
      action(() => api("POST", `approvals/${encodeURIComponent(tool_use_id)}`, { approved, always, feedback: feedback.value || null }));
    const approve = h("button.primary", { type: "button", onclick: resolve(true) }, "Approve");
    const forGood = h("button", { type: "button", onclick: resolve(true, true) }, "Always");
    const hasRules = suggested_rules.length > 0 || null;
    return h(
      "section.ask",
      { "aria-label": "Approval" },
      h("h2", "Allow ", h("code", tool_name), "? ", until(deadline)),
      reason && h("p", reason),
      h("div.body", callInput(tool_name, input, replaces)),
      hasRules && h("p.muted", "Always allows, in this session: ", h("code", suggested_rules.join(", "))),
      h("form.actions", { onsubmit: resolve(false) }, feedback, h("button", "Deny"), hasRules && forGood, approve),
    );
  }

  function question({ id, question, options, deadline }) {
    const own = h("input", { placeholder: "Your answer", "aria-label": "Answer", required: true });
    const reply = (read) => action(() => api("POST", `questions/${encodeURIComponent(id)}`, { answer: read() }));
    return h(
      "section.ask",
      { "aria-label": "Question" },
      h("h2", question, " ", until(deadline)),
      h("div.options", options.map((option) => h("button", { onclick: reply(() => option) }, option))),
      h("form.actions", { onsubmit: reply(() => own.value) }, own, h("button.primary", "Answer")),
    );
  }

  function halt({ why, state }) {
    const button = (label, ...request) => h("button.primary", { onclick: action(() => api("POST", ...request)) }, label);
    const way = state === "quarantined" ? button("Release", "release") : !why && button("Continue", "resume", { continue_turn: true });
    return h("section.ask.actions", { "aria-label": "Halted" }, h("span", why ?? "This session has work that no host is on."), way);
  }

  const halts = ({ blocked, state }) => (blocked || state === "unfinished" ? [{ why: blocked, state }] : []);
  const element = h("div.asks.column");
  const show = keyed(element, JSON.stringify, (ask) => (ask.state ? halt : ask.tool_use_id ? approval : question)(ask));
  return { element, update: (status) => show([...status.pending_approvals, ...status.pending_questions, ...halts(status)]) };
}
