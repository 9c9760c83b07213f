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

const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, Math.min(milliseconds, LATEST)));

/** Runs `refresh` now, and again until `signal` aborts. A slow server is asked less often, and a hidden tab asks nothing. */
export async function keepFresh(refresh, signal) {
  let wake;
  hints.addEventListener("hint", () => wake(), { signal });
  while (!signal.aborted) {
    const hinted = new Promise((resolve) => (wake = resolve));
    if (document.hidden) {
      await hinted;
      continue;
    }
    const began = performance.now();
    await refresh().catch(reportUnexpected);
    const took = performance.now() - began;
    await Promise.all([sleep(Math.max(SOONEST, 4 * took)), Promise.race([hinted, sleep(Math.max(USUAL, 10 * took))])]);
  }
}

/** A request that failed is made again in the next round. */
function reportUnexpected(error) {
  if (!("status" in error)) reportError(error);
}

document.addEventListener("visibilitychange", hint);
