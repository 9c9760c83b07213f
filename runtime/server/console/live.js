// Keeps what a page shows in step with the store.
//
// The socket's watch hears only the replica that it is connected to, so it is only a hint to ask
// now. Asking again for what is shown finds every change, whichever process made it.

const SOONEST = 400; // milliseconds between two rounds, however many hints come
const USUAL = 2000;
const LATEST = 15_000;

const hints = new EventTarget();

/** Says that something has changed. */
export const hint = () => hints.dispatchEvent(new Event("hint"));

/** Says that the server is back. How slow it was while it was away no longer counts. */
export const askAtOnce = () => ["back", "hint"].forEach((name) => hints.dispatchEvent(new Event(name)));

const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, Math.min(milliseconds, LATEST)));

/** Runs `refresh` now, and again until `signal` aborts. A slow server is asked less often, and a hidden tab asks nothing. */
export async function keepFresh(refresh, signal) {
  let wake, hurry;
  hints.addEventListener("hint", () => wake(), { signal });
  hints.addEventListener("back", () => hurry(), { signal });
  while (!signal.aborted) {
    const back = new Promise((resolve) => (hurry = resolve));
    const hinted = new Promise((resolve) => (wake = resolve));
    if (document.hidden) {
      await hinted;
      continue;
    }
    const began = performance.now();
    await refresh().catch(reportUnexpected);
    const took = performance.now() - began;
    const due = Promise.all([sleep(Math.max(SOONEST, 4 * took)), Promise.race([hinted, sleep(Math.max(USUAL, 10 * took))])]);
    await Promise.race([due, back]);
  }
}

/** A request that failed is made again in the next round. */
function reportUnexpected(error) {
  if (!("status" in error)) reportError(error);
}

document.addEventListener("visibilitychange", hint);
