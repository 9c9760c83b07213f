// The token, and requests to the HTTP API. URLs are relative: the app may be under a prefix.

export const BASE = new URL("api/v1/", import.meta.url);
const PATIENCE = 20_000; // milliseconds
const MOST_IN_PAGE = 10_000;
const KEY = `callboard.token:${BASE.pathname}`;

export const token = () => localStorage.getItem(KEY) ?? "";

export function setToken(value) {
  if (value) localStorage.setItem(KEY, value);
  else localStorage.removeItem(KEY);
}

/** Calls `listener` when another tab signs in or out. */
export function onTokenChange(listener) {
  addEventListener("storage", ({ key }) => (key === KEY || key === null) && listener());
}

/** Returns the link's token, if it has one, and takes it out of the address bar. */
export function takeLinkToken() {
  const value = new URLSearchParams(location.hash.slice(1)).get("token");
  if (value !== null) history.replaceState(null, "", "#/");
  return value;
}

/** `crypto.randomUUID` is missing on plain HTTP. */
export function newId() {
  const bytes = crypto.getRandomValues(new Uint8Array(12));
  return `web_${Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("")}`;
}

/** Returns the reply's `data`, or throws an Error with the failure's `code` and `status`, which is null if there was no reply. */
export async function request(method, path, params = {}, bearer = token(), signal = null) {
  const url = new URL(path, BASE);
  const options = { method, signal, headers: bearer ? { Authorization: `Bearer ${bearer}` } : {} };
  if (method === "POST" || method === "PUT") {
    options.headers["Content-Type"] = "application/json";
    options.body = JSON.stringify(params);
  } else {
    url.search = new URLSearchParams(Object.entries(params).filter(([, value]) => value != null));
  }
  let reply;
  try {
    reply = await (await fetch(url, options)).json();
  } catch {
    throw Object.assign(new Error("The server did not answer."), { status: null });
  }
  if (reply.code === 0) return reply.data;
  if (reply.code === 401 && bearer === token()) dispatchEvent(new Event("signedout"));
  throw Object.assign(new Error(reply.msg), { status: reply.code, code: reply.error });
}

/** A GET that is made again and again, so it gives up on a connection that has died in silence. */
export const read = (path, params, bearer = token()) => request("GET", path, params, bearer, AbortSignal.timeout(PATIENCE));

/** The first `most` sessions. The server also bounds a page in bytes, so only an empty one means the end. */
export async function listSessions(filters, most) {
  const found = [];
  while (found.length < most) {
    const page = await read("sessions", { ...filters, limit: Math.min(most - found.length, MOST_IN_PAGE), before: found.at(-1)?.id });
    if (!page.length) break;
    found.push(...page);
  }
  return found;
}

/** `request`, for the routes of one session. */
export function sessionApi(id) {
  const root = `sessions/${encodeURIComponent(id)}`;
  return (method, path, params) => request(method, path ? `${root}/${path}` : root, params);
}

/** Runs `step` at each interval, never two at once, until it returns false or `signal` aborts. */
export async function poll(step, milliseconds, signal) {
  while (!signal.aborted) {
    // A step that fails is tried again. The socket tells the user when the server is away.
    if ((await step().catch(() => true)) === false) return;
    await new Promise((resolve) => setTimeout(resolve, milliseconds));
  }
}
