// Durations, by the server's clock, since the times of events are.

import { h } from "./dom.js";

let ahead = 0; // seconds by which the server's clock leads this one

export const now = () => Date.now() / 1000 + ahead;

export function setClock(serverTime) {
  ahead = serverTime - Date.now() / 1000;
}

export function duration(seconds) {
  if (seconds < 0.9995) return `${Math.round(Math.max(seconds, 0) * 1000)} ms`;
  return seconds < 9.95 ? `${seconds.toFixed(1)} s` : rounded(seconds);
}

function rounded(seconds) {
  const whole = Math.max(Math.round(seconds), 0);
  const minutes = Math.floor(whole / 60);
  if (!minutes) return `${whole} s`;
  return minutes < 60 ? `${minutes} min ${whole % 60} s` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

const tick = (element) => (element.textContent = rounded(Math.abs(now() - element.dataset.since)));

/** Counts the time since a moment, or until it. */
export function stopwatch(since) {
  const element = h("span.elapsed", { "data-since": since });
  tick(element);
  return element;
}

export const took = (start, end) => (end == null ? stopwatch(start) : h("span.elapsed", duration(end - start)));

setInterval(() => document.querySelectorAll("[data-since]").forEach(tick), 1000);
