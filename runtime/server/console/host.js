// The host's page: its stats, sampled each second.

import { poll, read } from "./api.js";
import { SAMPLES, chart } from "./chart.js";
import { h } from "./dom.js";
import { count } from "./format.js";
import { blank, page, setText, tile } from "./parts.js";

const TOTALS = {
  turns_total: ["Turns ended"],
  queued_prompts: ["Queued prompts"],
  connections: ["Connections"],
  turns_failed: ["Turns failed", "bad"],
  model_requests_failed: ["Requests failed", "warn"],
  tool_calls_failed: ["Tool calls failed", "warn"],
};
const ABOUT = "This replica alone. Its totals count from its start.";

export function hostPage({ isAdmin, signal }) {
  if (!isAdmin) return page("Host", blank("chart", "This page is for the host's operators", "Your sign-in lacks the admin action."));
  const charts = {
    open_sessions: chart("Open sessions", count, 5),
    running_turns: chart("Open turns", count, 5),
    rate: chart("Turns per second", count, 1),
    lag: chart("Loop lag", (milliseconds) => `${count(milliseconds)} ms`, 10),
  };
  const tiles = Object.entries(TOTALS).map(([key, named]) => [key, tile(...named)]);
  const note = h("p.muted", ABOUT);
  let samples = [];

  async function sample() {
    const stats = await read("stats").catch((error) => void setText(note, error.message));
    note.className = stats ? "muted" : "error";
    if (!stats) return;
    setText(note, ABOUT);
    const [at, last] = [performance.now() / 1000, samples.at(-1)];
    const rate = last ? Math.max(0, stats.turns_total - last.turns_total) / (at - last.at) : 0;
    samples = [...samples, { ...stats, at, rate, lag: stats.loop_lag * 1000 }].slice(-SAMPLES);
    for (const [key, { draw }] of Object.entries(charts)) draw(samples.map((values) => values[key]));
    for (const [key, { show }] of tiles) show(stats[key].toLocaleString("en"));
  }

  poll(sample, 1000, signal);
  const totals = h("div.tiles.totals", tiles.map(([, { element }]) => element));
  return page("Host", h("div.report", note, totals, h("div.pair.charts", Object.values(charts).map(({ element }) => element))));
}
