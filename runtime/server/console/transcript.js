// A session's turns. It begins with the last few, and loads older ones as the reader nears the top.

import { setClock } from "./clock.js";
import { action, h } from "./dom.js";
import { turn } from "./turn.js";

/** `readTurns(until)` gives a page of the log. `page` is for each turn. */
export function transcript(scroller, readTurns, page) {
  const turns = h("div.turns");
  const earlier = h("button.bare.earlier", { hidden: true, onclick: action(loadEarlier) }, "Earlier turns");
  const element = h("div.transcript.column", { role: "log", "aria-label": "Transcript", "aria-live": "off" }, earlier, turns);
  const elements = new Map(); // of the turns, by id
  const takenBack = new Map(); // what the latest rewind that names a turn made of it
  const nearTop = new IntersectionObserver((entries) => entries.at(-1).isIntersecting && earlier.click(), { root: scroller, rootMargin: "600px 0px" });
  const live = writer(turns, takenBack);
  let after = 0;

  const dim = (id) => elements.get(id)?.classList.toggle("taken-back", takenBack.get(id) ?? false);

  /** Draws items in their order, and notes in `verdicts` what their rewinds do. */
  function writer(parent, verdicts) {
    let current = null;

    function begin(id) {
      current = turn(id, page);
      parent.append(current.element);
      if (id) elements.set(id, current.element);
      dim(id);
    }

    function show(item, seq) {
      if (item.type === "turn_start") begin(item.id);
      else if (!current || (current.id && current.isOver() && item.type !== "span")) begin(null);
      current.show(item, seq);
      if (item.type !== "rewound") return;
      for (const id of item.removed) verdicts.set(id, true);
      for (const id of item.returned) verdicts.set(id, false);
      [...item.removed, ...item.returned].forEach(dim);
    }

    return { show, setHosted: (isHosted) => current?.setHosted(isHosted) };
  }

  function offerEarlier(loaded) {
    after = loaded.after;
    earlier.hidden = !after;
    nearTop.disconnect();
    if (after) nearTop.observe(earlier);
  }

  async function loadEarlier() {
    const loaded = await readTurns(after);
    const [older, verdicts] = [document.createDocumentFragment(), new Map()];
    const { show } = writer(older, verdicts);
    for (const { seq, items } of loaded.frames) for (const item of items) show(item, seq);
    for (const [id, verdict] of verdicts) {
      if (!takenBack.has(id)) takenBack.set(id, verdict);
      dim(id);
    }
    const fromEnd = scroller.scrollHeight - scroller.scrollTop;
    const begun = elements.get(loaded.joins)?.querySelector(".steps"); // a long turn comes in pieces
    if (begun) begun.prepend(...older.querySelectorAll(".steps > *"));
    else turns.prepend(older);
    offerEarlier(loaded);
    scroller.scrollTop = scroller.scrollHeight - fromEnd;
  }

  /** Draws the last turns, and returns the `seq` from which to go on. */
  async function open() {
    const loaded = await readTurns(null);
    setClock(loaded.now);
    for (const { seq, items } of loaded.frames) for (const item of items) live.show(item, seq);
    offerEarlier(loaded);
    return loaded.until;
  }

  return { element, open, close: () => nearTop.disconnect(), ...live };
}
