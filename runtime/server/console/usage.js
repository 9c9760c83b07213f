// What the sessions used and cost, by day and by one key of their metadata.

import { request } from "./api.js";
import { SERIES, bars } from "./chart.js";
import { fill, h } from "./dom.js";
import { count, money } from "./format.js";
import { iconButton } from "./icons.js";
import { blank, page, setOptions, tile } from "./parts.js";

const DAY = 86_400_000; // milliseconds
const PERIODS = [7, 30, 90];
const MOST_ROWS = 200;
const dayName = new Intl.DateTimeFormat("en", { month: "short", day: "numeric", timeZone: "UTC" });

const idOf = (row) => JSON.stringify(row.value);
const nameOf = (value) => (value === null ? "None, or deleted" : typeof value === "string" ? value : JSON.stringify(value));

function sum(rows) {
  const add = (read) => rows.reduce((total, row) => total + read(row), 0);
  const cached = add(({ usage }) => usage.cache_read_tokens);
  const input = add(({ usage }) => usage.input_tokens + usage.cache_write_tokens) + cached;
  const output = add(({ usage }) => usage.output_tokens);
  return { cost: add((row) => row.cost), input, output, cached, tokens: input + output };
}

export function usagePage() {
  const key = h("select", { onchange: load });
  const only = h("select", { onchange: draw });
  const period = h("select", { onchange: load }, PERIODS.map((days) => h("option", { value: days, selected: days === 30 }, `${days} days`)));
  const body = h("div.stack", h("p.muted", "Adding up…"));
  let [report, days, latest] = [null, [], 0];

  async function load() {
    const ticket = ++latest;
    const first = Math.floor(Date.now() / DAY) - period.value + 1;
    body.ariaBusy = "true";
    const found = await request("GET", "usage/daily", { key: key.value || null, since: (first * DAY) / 1000 }).catch((error) => error);
    if (ticket !== latest) return;
    body.ariaBusy = null;
    if (found instanceof Error) return fill(body, h("p.error", found.message));
    report = found;
    days = Array.from({ length: period.value }, (_, n) => new Date((first + n) * DAY).toISOString().slice(0, 10));
    setOptions(key, [...new Set([report.key, ...report.keys])].sort().map((name) => [name, name]));
    key.value = report.key;
    const values = [...new Map(report.rows.map((row) => [idOf(row), nameOf(row.value)]))];
    setOptions(only, [["", "All"], ...values.sort((a, b) => a[1].localeCompare(b[1]))]);
    draw();
  }

  function draw() {
    const rows = report.rows.filter((row) => !only.value || idOf(row) === only.value);
    fill(body, rows.length ? figures(report.key, rows, days) : blank("bars", "Nothing was used", "No model request ended in these days."));
  }

  load();
  const choices = h("div.choices", h("label", "Group by", key), h("label", "Show", only), h("label", "Period", period));
  return page("Usage", h("div.report", choices, body), iconButton("again", "Refresh", load));
}

function figures(key, rows, days) {
  const total = sum(rows);
  const [measure, format] = total.cost ? ["cost", money] : ["tokens", count]; // a local model has no price
  const groups = [...Map.groupBy(rows, idOf).values()]
    .map((own) => ({ name: nameOf(own[0].value), rows: own, ...sum(own) }))
    .sort((a, b) => b[measure] - a[measure]);
  const rest = groups.length > SERIES ? groups.slice(SERIES - 1) : [];
  const drawn = rest.length ? [...groups.slice(0, SERIES - 1), { name: `${rest.length} more`, rows: rest.flatMap((group) => group.rows) }] : groups;
  const series = drawn.map(({ name, rows: own }) => ({ name, values: days.map((day) => sum(own.filter((row) => row.day === day))[measure]) }));
  const byDay = [...Map.groupBy(rows, (row) => row.day)].reverse().map(([day, own]) => ({ name: dayName.format(new Date(day)), ...sum(own) }));
  const estimated = rows.some((row) => row.usage.estimated) ? "Partly estimated" : "";
  const tiles = [
    ["Cost", money(total.cost), estimated],
    ["Tokens in", count(total.input), `${Math.round((100 * total.cached) / (total.input || 1))}% from the cache`],
    ["Tokens out", count(total.output), ""],
  ].map(([label, ...shown]) => {
    const { element, show } = tile(label);
    show(...shown);
    return element;
  });
  return [
    h("div.tiles.led", tiles),
    bars(measure === "cost" ? "Cost per day" : "Tokens per day", days.map((day) => dayName.format(new Date(day))), series, format),
    h("div.pair", table(`By ${key}`, key, groups, measure), table("By day", "Day (UTC)", byDay, measure)),
  ];
}

function table(caption, heading, rows, measure) {
  const most = rows.reduce((top, row) => Math.max(top, row[measure]), 0);
  const line = (row) => {
    const name = h("th", { scope: "row", title: row.name }, row.name);
    name.style.setProperty("--share", `${(100 * row[measure]) / most}%`);
    return h("tr", name, h("td", count(row.input)), h("td", count(row.output)), h("td", money(row.cost)));
  };
  const head = h("thead", h("tr", [heading, "In", "Out", "Cost"].map((name) => h("th", { scope: "col" }, name))));
  return h(
    "div.card",
    h("table.figures", h("caption", caption), head, h("tbody", rows.slice(0, MOST_ROWS).map(line))),
    rows.length > MOST_ROWS && h("p.muted", `${(rows.length - MOST_ROWS).toLocaleString("en")} more are under Show.`),
  );
}
