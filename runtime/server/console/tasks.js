// Commands and subagents in the background. A command's output is polled while it is in view.

import { poll } from "./api.js";
import { took } from "./clock.js";
import { action, fill, follow, h } from "./dom.js";
import { plain } from "./format.js";
import { settle } from "./presses.js";
import { mark, sessionLink } from "./widgets.js";

const CHUNK = 200_000; // characters in one read, and the most that are shown
const STATES = { running: ["running", "Running"], completed: ["idle", "Done"], killed: ["stored", "Stopped"], lost: ["failed", "Lost in a crash"] };

export const taskState = ({ status, exit_code }) => STATES[status] ?? ["failed", exit_code ? `Failed, exit ${exit_code}` : "Failed"];

/** `onCount` is told how many are running. */
export function tasks(api, signal, onCount) {
  const [known, cards, watchers] = [new Map(), new Map(), new Map()];
  const element = h("div.cards", { "data-empty": "Nothing runs in the background." });
  let [isInView, isReading, isStale] = [false, false, false];

  function card({ id, command, kind, status }) {
    const path = `tasks/${encodeURIComponent(id)}`;
    const [state, time, text] = [h("span"), h("span"), h("code")];
    const output = kind === "command" ? h("pre.output", { tabindex: 0 }, text) : h("p", sessionLink(id, "Open the subagent's session"));
    const stop = h("button.danger", { onclick: action(() => api("POST", `${path}/stop`)) }, "Stop");
    const summary = h("summary", h("code.title", { title: command }, command), time, state);
    const details = h("details.call", { open: status === "running", ontoggle: sync }, summary, h("div.body", output, stop));
    let [offset, seen, polling] = [0, "", null];

    async function read(stopped) {
      const isRunning = known.get(id).status === "running";
      for (let length = CHUNK; length === CHUNK; offset += length) {
        const piece = await api("GET", `${path}/output`, { offset, limit: CHUNK });
        if (stopped.aborted) return false;
        length = [...piece].length; // the server counts code points
        if (piece) text.textContent = plain((seen = (seen + piece).slice(-CHUNK)));
      }
      return isRunning;
    }

    function sync() {
      polling?.abort();
      if (!isInView || !details.open || kind !== "command") return;
      polling = new AbortController();
      const stopped = AbortSignal.any([polling.signal, signal]);
      poll(() => read(stopped), 500, stopped);
    }

    function update(task) {
      mark(state, taskState(task));
      fill(time, task.status !== "lost" && took(task.started_at, task.ended_at));
      if (task.status !== "running" && !isInView) details.open = false;
      stop.hidden = task.status !== "running";
    }

    element.prepend(details);
    if (kind === "command") follow(output, text);
    return { sync, update };
  }

  function show(task) {
    if (JSON.stringify(task) === JSON.stringify(known.get(task.id))) return;
    known.set(task.id, task);
    if (!cards.has(task.id)) cards.set(task.id, card(task));
    cards.get(task.id).update(task);
    for (const watcher of watchers.get(task.id) ?? []) watcher(task);
    settle(element); // another task's Stop may now be under the pointer
  }

  /** The page has only the end of the log, so the server says what tasks there are. */
  async function refresh() {
    isStale = true;
    if (isReading) return;
    isReading = true;
    while (isStale && !signal.aborted) {
      isStale = false;
      (await api("GET", "tasks").catch(() => [])).forEach(show);
      onCount([...known.values()].filter((task) => task.status === "running").length);
    }
    isReading = false;
  }

  return {
    element,
    refresh,
    watch(id, watcher) {
      watchers.set(id, [...(watchers.get(id) ?? []), watcher]);
      watcher(known.get(id) ?? { status: "running" });
    },
    setInView(wanted) {
      isInView = wanted;
      for (const each of cards.values()) each.sync();
    },
  };
}
