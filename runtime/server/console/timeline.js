// Where one turn's time and money went.

import { duration, now, took } from "./clock.js";
import { fill, h, perFrame } from "./dom.js";
import { count, money } from "./format.js";
import { plural } from "./widgets.js";

const NAMES = { model: "", tool: "", wait: "Wait: ", retry: "Retry: ", compaction: "" };
const OUTCOMES = { failed: "failed", stopped: "stopped", cut: "cut by a crash" };

export function timeline() {
  const spans = new Map();
  const [totals, rows] = [h("span"), h("tbody")];
  const head = h("thead", h("tr", ["Step", "When", "Time", "Tokens", "Cost"].map((name) => h("th", { scope: "col" }, name))));
  const summary = h("summary", { title: "Timeline" }, totals);
  const element = h("details.timeline", { ontoggle: () => redraw() }, summary, h("table", { "aria-label": "Timeline" }, head, rows));
  let turn = null;

  const redraw = perFrame(() => {
    if (!element.open || !turn) return;
    const steps = [...spans.values()].sort((a, b) => a.start - b.start);
    fill(rows, steps.map((span) => row(span, turn.start, (turn.end ?? now()) - turn.start || 1)));
  });

  function show(span) {
    if (span.kind !== "turn") spans.set(span.id, span);
    else {
      turn = span;
      const made = (kind, word) => {
        const number = [...spans.values()].filter((each) => each.kind === kind).length;
        return number > 0 && plural(number, word);
      };
      const parts = [duration(turn.end - turn.start), made("model", "model call"), made("tool", "tool"), turn.cost > 0 && money(turn.cost)];
      totals.textContent = turn.end == null ? "Timeline" : parts.filter(Boolean).join(" · ");
    }
    redraw();
  }

  /** What the turn is at, and since when. With no span open, it is the model's turn. */
  function doing() {
    const all = [...spans.values()];
    const open = all.findLast((span) => span.end == null || (span.kind === "retry" && span === all.at(-1) && span.end > now()));
    return open ?? { kind: "model", start: all.reduce((latest, span) => Math.max(latest, span.end), turn?.start ?? now()) };
  }

  return { element, show, doing };
}

function row({ kind, label, start, end, outcome, tokens, cost }, origin, length) {
  const bar = h("span", { class: `${kind} ${outcome}` });
  const share = (seconds) => `${Math.min(Math.max(seconds / length, 0), 1) * 100}%`;
  bar.style.left = `min(${share(start - origin)}, 100% - 3px)`;
  bar.style.width = share(Math.min(end ?? now(), origin + length) - start);
  return h(
    "tr",
    h("th", { scope: "row", title: label }, NAMES[kind] + label, OUTCOMES[outcome] && h("span.muted", ` ${OUTCOMES[outcome]}`)),
    h("td", h("div.track", { role: "img", "aria-label": `after ${duration(start - origin)}` }, bar)),
    h("td", outcome !== "cut" && took(start, end)),
    h("td", tokens > 0 && count(tokens)),
    h("td", cost > 0 && money(cost)),
  );
}
