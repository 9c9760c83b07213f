// What the drivers on Node are all given, as in __init__.py.
//
// A driver's `host(url, data)` resolves to `{ converse, close }`, where `close` is optional.
// They all use Node's own fetch, which puts no limit on connections.

export const [MODEL, KEY, INSTRUCTIONS] = ["gpt-4o", "none", "Call echo, then answer."];
export const DESCRIPTION = "Return the text.";

export const echoed = new Map();

export function echo(text) {
  echoed.set(text, (echoed.get(text) ?? 0) + 1);
  return text;
}
