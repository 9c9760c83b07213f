// Pieces that several pages of the frame have.

import { h } from "./dom.js";
import { backLink, icon } from "./icons.js";

/** Leaves equal text alone, so that a selection in it lasts. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** A page with a title, and `tools` beside that. */
export function page(title, body, ...tools) {
  document.title = `${title} · Callboard`;
  return h(
    "section.page",
    h("header.bar", backLink(), h("h1.page-title", title), tools),
    h("div.scroll", { tabindex: 0, role: "group", "aria-label": "Content" }, body),
  );
}

/** A figure with its name. `tone` colours one that is not zero. With `onclick` it is a button. */
export function tile(label, tone = "", onclick = null) {
  const [value, note] = [h("b", "–"), h("small")];
  const parts = [h("span", label), value, note];
  const element = onclick ? h("button.card.tile", { onclick }, parts) : h("div.card.tile", parts);
  function show(text, about = "") {
    setText(value, text);
    setText(note, about);
    element.dataset.tone = text === "0" ? "" : tone;
  }
  return { element, show };
}

export const blank = (name, title, text) => h("div.blank", icon(name), h("b", title), h("p.muted", text));

/** Gives a select these options, each a value and a label, and keeps its choice if it can. */
export function setOptions(select, options) {
  const chosen = select.value;
  const same = options.length === select.length && options.every(([value], n) => select[n].value === value);
  if (!same) {
    select.replaceChildren(...options.map(([value]) => h("option", { value })));
    if (options.some(([value]) => value === chosen)) select.value = chosen;
  }
  options.forEach(([, label], n) => setText(select[n], label));
}
