// Builds elements. A string is only ever a text node, so nothing here parses markup.

import { settle } from "./presses.js";

/** `h("a.big", {href, onclick}, "text")`. Children that are null, false or "" are left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  return furnish(element, rest);
}

export function svg(tag, ...rest) {
  return furnish(document.createElementNS("http://www.w3.org/2000/svg", tag), rest);
}

function furnish(element, rest) {
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, rest);
}

export function fill(element, ...children) {
  const kept = children.flat(Infinity).filter((child) => child || child === 0);
  const fragment = document.createDocumentFragment();
  for (const child of kept) fragment.append(child);
  element.replaceChildren(fragment);
  return element;
}

/** Makes `elements` the children, and moves none that is in place: a move loses the focus. */
export function arrange(parent, elements) {
  const wanted = new Set(elements);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const element of elements) {
    if (element === next) next = next.nextElementSibling;
    else parent.insertBefore(element, next);
  }
}

/** Returns a function that shows a list of items, and builds each only when its key is new. */
export function keyed(parent, keyOf, build) {
  let known = new Map();
  return (items) => {
    known = new Map(items.map((item) => [keyOf(item), known.get(keyOf(item)) ?? build(item)]));
    const wanted = [...known.values()];
    if (wanted.length === parent.children.length && wanted.every((child, n) => child === parent.children[n])) return;
    arrange(parent, wanted);
    settle(parent); // another item may now be under the pointer
  };
}

/** Returns a function that runs `draw` before the next paint, once however often it is called. */
export function perFrame(draw) {
  let frame = 0;
  return () => {
    frame ||= requestAnimationFrame(() => {
      frame = 0;
      draw();
    });
  };
}

/** Keeps the end of `content` in view as it grows, until the reader scrolls up. */
export function follow(scroller, content, onPinned = () => {}) {
  let pinned = true;
  let top = 0;
  const toEnd = () => {
    pinned = true;
    scroller.scrollTop = scroller.scrollHeight;
    top = scroller.scrollTop;
  };
  scroller.addEventListener("scroll", () => {
    if (scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 24) pinned = true;
    else if (scroller.scrollTop < top) pinned = false;
    top = scroller.scrollTop;
    onPinned(pinned);
  });
  const observer = new ResizeObserver(() => pinned && toEnd());
  observer.observe(content);
  observer.observe(scroller);
  return toEnd;
}

export function toast(message) {
  const note = h("div.toast", { onclick: () => note.remove() }, message);
  document.getElementById("toasts").append(note);
  setTimeout(() => note.remove(), 7000);
}

export const hasLostFocus = () => document.activeElement === document.body || !document.activeElement.checkVisibility();

/** Wraps a handler: its button is off while it runs, and a failure is shown. */
export function action(run) {
  return async (event) => {
    event.preventDefault();
    const button = event.submitter ?? event.currentTarget.closest("button");
    const hadFocus = button === document.activeElement;
    if (button) button.disabled = true;
    try {
      await run(event);
    } catch (error) {
      toast(error.message);
    } finally {
      if (button) button.disabled = false;
      if (hadFocus && hasLostFocus()) button.focus({ preventScroll: true });
    }
  };
}
