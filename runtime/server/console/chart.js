// Charts: a line of the latest samples, and stacked bars. The newest is at the right.

import { h, svg } from "./dom.js";

export const SAMPLES = 120;
export const SERIES = 6; // colours

/** The least of 1, 2, 5, 10, 20 and so on that is at least `value`. */
function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 5, 10].find((step) => step * power >= value) * power;
}

export function chart(title, format, leastTop) {
  const [now, top] = [h("b", "–"), h("span")];
  const [area, line] = [svg("path", { class: "area" }), svg("path", { class: "line" })];
  const grid = svg("path", { class: "grid", d: [0, 50, 100].map((y) => `M0 ${y}H${SAMPLES - 1}`).join("") });
  const frame = { viewBox: `0 0 ${SAMPLES - 1} 100`, preserveAspectRatio: "none", role: "img", "aria-label": title };
  const element = h(
    "figure.card.chart",
    h("figcaption", title, now),
    h("div.axis", top),
    svg("svg", frame, grid, area, line),
    h("div.axis", h("span", "2 min ago"), h("span", "now")),
  );

  function draw(values) {
    if (!values.length) return;
    const most = ceiling(Math.max(leastTop, ...values));
    const first = SAMPLES - values.length;
    const path = `M${values.map((value, index) => `${first + index} ${100 - (100 * value) / most}`).join("L")}`;
    line.setAttribute("d", path);
    area.setAttribute("d", `${path}V100H${first}Z`);
    now.textContent = format(values.at(-1));
    top.textContent = format(most);
  }

  return { element, draw };
}

/** A stack for each label. Each of at most SERIES `series` has a `name`, and `values` in the labels' order. */
export function bars(title, labels, series, format) {
  const totals = labels.map((_, n) => series.reduce((total, { values }) => total + values[n], 0));
  const most = ceiling(Math.max(...totals) || 1);
  const stack = (label, n) => {
    const parts = series.map(({ name, values }, colour) => ({ name, colour, value: values[n] })).filter(({ value }) => value > 0);
    const pieces = parts.map(({ colour, value }) => {
      const piece = h(`i.series-${colour}`);
      piece.style.height = `${(100 * value) / most}%`;
      return piece;
    });
    const lines = [`${label}: ${format(totals[n])}`, ...parts.map(({ name, value }) => `${name}: ${format(value)}`)];
    return h("div", { title: lines.join("\n") }, pieces);
  };
  const legend = h("ul.legend", series.map(({ name }, colour) => h("li", h(`i.series-${colour}`), h("span.title", name))));
  return h(
    "figure.card.chart",
    h("figcaption", title, legend),
    h("div.axis", format(most)),
    h("div.stacks", { role: "img", "aria-label": title }, labels.map(stack)),
    h("div.axis", h("span", labels[0]), h("span", labels.at(-1))),
  );
}
