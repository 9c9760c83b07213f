// Draws the Markdown and the diffs that the server has rendered.

import { h, toast } from "./dom.js";

const TAGS = new Set("a blockquote code em h2 h3 h4 h5 h6 hr li ol p pre s span strong table tbody td th thead tr ul".split(" "));

/** A node is a text, or a tag, its attributes and its children. None can make the browser fetch anything. */
export function draw(node) {
  if (typeof node === "string") return node;
  const [tag, { class: kind, href, language, start, title }, ...children] = node;
  const element = h(TAGS.has(tag) ? tag : "span", { class: kind, start, title }, children.map(draw));
  if (tag === "a" && /^(https?:|mailto:)/i.test(href)) Object.assign(element, { href, title: href, target: "_blank", rel: "noreferrer" });
  if (tag === "table") return h("div.table", { tabindex: 0 }, element);
  if (tag === "pre") element.tabIndex = 0;
  if (language === undefined) return element;
  return h("figure.code", h("figcaption", h("span", language), copyButton(element)), element);
}

function copyButton(source) {
  async function onclick() {
    try {
      if (navigator.clipboard) await navigator.clipboard.writeText(source.textContent);
      else {
        getSelection().selectAllChildren(source); // plain HTTP has no clipboard object
        if (!document.execCommand("copy")) throw new Error("The code is selected, but the browser did not copy it.");
      }
      button.textContent = "Copied";
      setTimeout(() => (button.textContent = "Copy"), 1500);
    } catch (error) {
      toast(error.message);
    }
  }
  const button = h("button.bare", { type: "button", onclick }, "Copy");
  return button;
}

/** Text that may still be growing. What has not been rendered yet is shown as it is. */
export function markdown() {
  const element = h("div.markdown");
  let raw = null;

  function append(text) {
    if (!raw) {
      let last = element.lastElementChild ?? element.appendChild(h("p"));
      while (last.lastChild?.matches?.(":not(a, em, strong, span, hr, :not(pre) > code)")) last = last.lastChild;
      raw = last.appendChild(new Text());
    }
    raw.appendData(text);
  }

  /** Leaves the blocks that did not change, so that a selection in them outlives the next delta. */
  function render({ nodes, keep }) {
    raw?.remove();
    raw = null;
    let old = element.children[keep];
    for (const block of nodes.map(draw)) {
      const next = old?.nextElementSibling;
      if (!old) element.append(block);
      else if (!old.isEqualNode(block)) old.replaceWith(block);
      old = next;
    }
    while (element.children[keep + nodes.length]) element.lastElementChild.remove();
  }

  return { element, append, render };
}

/** A unified diff, as `rewind/preview` gives it. */
export function patch(text) {
  let isInHunk = false;
  function kindOf(line) {
    if (/^(@@|diff )/.test(line)) isInHunk = line[0] === "@";
    return (isInHunk && { "+": "added", "-": "removed", " ": "same" }[line[0]]) || "hunk";
  }
  const lines = text.replace(/\n$/, "").split("\n");
  return h("pre.diff", { tabindex: 0 }, h("code", lines.map((line) => h("span", { class: kindOf(line) }, `${line}\n`))));
}
