// Numbers, times and terminal output, as people read them.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const ESCAPES = /\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\))/g;

export const count = (number) => compact.format(number);

export function money(cost) {
  const digits = cost > 0 && cost < 0.1 ? 4 : 2;
  return `$${cost.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits })}`;
}

export function ago(ts) {
  const minutes = Math.floor((Date.now() / 1000 - ts) / 60);
  if (minutes < 1) return "now";
  if (minutes < 60) return `${minutes}m`;
  return minutes < 1440 ? `${Math.floor(minutes / 60)}h` : `${Math.floor(minutes / 1440)}d`;
}

/** Drops colour codes, and of a line that was redrawn keeps the last drawing. */
export function plain(output) {
  const lines = output.replace(ESCAPES, "").split("\n");
  return lines.map((line) => line.split("\r").findLast(Boolean) ?? "").join("\n");
}

export const modelName = (model) => `${model.provider}/${model.id}`;

export const titleOf = (info) => info.name || info.preview || "Untitled session";

/** The class and the label of each state in a listing. */
export const STATES = {
  waiting: ["waiting", "Waiting"],
  running: ["running", "Working"],
  failed: ["failed", "Failed"],
  quarantined: ["failed", "Quarantined"],
  unfinished: ["waiting", "Unfinished"],
  idle: ["stored", "Idle"],
};

/** The states that last until a person acts. */
export const HALTED = ["quarantined", "failed", "unfinished"];

/** How many sessions are in these states. The server counts only so far. */
export function counted(counts, ...states) {
  const total = states.reduce((sum, state) => sum + counts[state], 0);
  return total.toLocaleString("en") + (states.some((state) => counts[state] >= counts.limit) ? "+" : "");
}

/** The class and the label of what a session is doing. */
export function activity(status) {
  if (HALTED.includes(status.state)) return STATES[status.state];
  if (status.pending_approvals.length) return ["waiting", "Needs approval"];
  if (status.pending_questions.length) return ["waiting", "Has a question"];
  if (status.pending_calls.length) return ["waiting", "Awaits a result"];
  if (status.is_compacting) return ["running", "Compacting"];
  return status.is_streaming || status.state === "running" ? STATES.running : STATES.idle; // or its subagents work
}
