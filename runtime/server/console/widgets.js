// Small controls that the parts of a session's page share.

import { action, h, svg } from "./dom.js";

const PATHS = {
  clip: "M20 11l-8.5 8.5a5 5 0 01-7-7L13 4a3.3 3.3 0 014.7 4.7l-8.5 8.5a1.7 1.7 0 01-2.4-2.4L14.5 7",
  down: "M12 5v14M6 13l6 6 6-6",
  file: "M14 3H6v18h12V7zM14 3v4h4M9 13h6M9 17h4",
  panel: "M4 5h16v14H4zM15 5v14",
  rewind: "M4 5v5h5M4.5 10A8 8 0 115 16",
};

export const glyph = (name) =>
  svg("svg", { class: "icon", viewBox: "0 0 24 24", "aria-hidden": "true" }, svg("path", { d: PATHS[name] }));

export const sessionLink = (id, ...children) => h("a", { href: `#/sessions/${encodeURIComponent(id)}` }, children);

export const plural = (number, word) => `${number.toLocaleString("en")} ${word}${number === 1 ? "" : "s"}`;

export function mark(element, [kind, label]) {
  element.className = `state ${kind}`;
  element.textContent = label;
  return element;
}

/** A modal form. It closes once `run` has succeeded, and shows why if it has not. */
export function dialog(title, body, label, run) {
  const problem = h("p.error", { role: "alert" });
  const cancel = h("button", { type: "button", onclick: () => element.close() }, run ? "Cancel" : "Close");
  const onsubmit = action(async () => {
    try {
      await run();
      element.close();
    } catch (error) {
      problem.textContent = error.message;
    }
  });
  const form = h("form", { onsubmit, oninput: () => (problem.textContent = "") }, h("h2", title), body, problem, h("div.actions", cancel, run && h(label === "Delete" ? "button.danger" : "button.primary", label)));
  const element = h("dialog.sheet", { "aria-label": title, onclose: () => element.remove() }, form);
  document.querySelector("main").append(element); // so that it goes with the page
  element.showModal();
  return element;
}

/** A `select` that calls `choose(value)` for a choice, and not for each option that the arrow keys pass. */
export function picker(label, choose) {
  const select = h("select.picker", { "aria-label": label });
  const hint = h("span.muted", { hidden: true }, "Enter to switch");
  let [current, asked, isKey] = ["", null, false];

  async function commit() {
    hint.hidden = true;
    if (select.value === current || select.value === asked) return;
    try {
      await choose((asked = select.value));
      current = asked;
    } finally {
      [select.value, asked] = [current, null];
    }
  }

  select.addEventListener("keydown", (event) => {
    isKey = true; // a closed select changes in the same task as the key
    setTimeout(() => (isKey = false));
    if (hint.hidden) return;
    if (event.key === "Escape") select.value = current;
    if (event.key === "Escape" || event.key === "Enter") action(commit)(event);
  });
  select.addEventListener("change", (event) => (isKey ? (hint.hidden = false) : action(commit)(event)));
  select.addEventListener("blur", action(commit));

  function offer(names) {
    const known = new Set([...select.options].map((option) => option.value));
    for (const name of names.filter((name) => !known.has(name))) {
      if (name) select.append(h("option", name));
      else select.prepend(h("option", { value: "", disabled: true }, `No ${label.toLowerCase()}`));
    }
    select.value = current;
  }

  function show(name) {
    if (name === current && select.selectedIndex >= 0) return;
    offer([(current = name)]);
  }

  return { element: h("span.choice", select, hint), offer, show };
}
