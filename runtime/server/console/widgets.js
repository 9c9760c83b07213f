// Small controls: links, dialogs and pickers.

import { action, h } from "./dom.js";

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
