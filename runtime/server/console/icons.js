import { h, svg } from "./dom.js";

const PATHS = {
  again: "M20 12a8 8 0 11-2.6-5.9L20 8.5M20 3.5v5h-5",
  alert: "M12 4L2.5 20h19zM12 10v4.5M12 17.3v.2",
  back: "M15 5l-7 7 7 7",
  bars: "M5 20v-8M12 20V4M19 20V9",
  chart: "M3 12h4l3-7 4 14 3-7h4",
  check: "M5 12.5l4.5 4.5L19 7.5",
  clip: "M20 11l-8.5 8.5a5 5 0 01-7-7L13 4a3.3 3.3 0 014.7 4.7l-8.5 8.5a1.7 1.7 0 01-2.4-2.4L14.5 7",
  close: "M6 6l12 12M18 6L6 18",
  down: "M12 5v14M6 13l6 6 6-6",
  file: "M14 3H6v18h12V7zM14 3v4h4M9 13h6M9 17h4",
  inbox: "M3 13l3-8h12l3 8v6H3zM3 13h5l1.5 3h5l1.5-3h5",
  leave: "M10 4H5v16h5M15 8l4 4-4 4M19 12H9",
  more: "M4 12a1 1 0 102 0 1 1 0 10-2 0M11 12a1 1 0 102 0 1 1 0 10-2 0M18 12a1 1 0 102 0 1 1 0 10-2 0",
  next: "M9 5l7 7-7 7",
  panel: "M4 5h16v14H4zM15 5v14",
  plus: "M12 5v14M5 12h14",
  rewind: "M4 5v5h5M4.5 10A8 8 0 115 16",
  search: "M4 11a7 7 0 1014 0 7 7 0 10-14 0M16 16l4.5 4.5",
  theme: "M12 3a9 9 0 100 18 9 9 0 000-18v18M12 9l5-4M12 14l8-6M12 19l9-7",
};

export const icon = (name) =>
  svg("svg", { class: "icon", viewBox: "0 0 24 24", "aria-hidden": "true" }, svg("path", { d: PATHS[name] }));

export const iconButton = (name, label, onclick) =>
  h("button.bare", { type: "button", "aria-label": label, title: label, onclick }, icon(name));

/** Shown on a phone, where the list of sessions is a page of its own. */
export const backLink = () => h("a.button.bare.back", { href: "#/", "aria-label": "Sessions" }, icon("back"));
