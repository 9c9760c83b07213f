// Signs in, and shows the page that the URL's fragment names.

import { onTokenChange, read, setToken, takeLinkToken, token } from "./api.js";
import { fill, h, toast } from "./dom.js";
import { hostPage } from "./host.js";
import { icon } from "./icons.js";
import { inboxPage } from "./inbox.js";
import { blank, page } from "./parts.js";
import { sessionPage } from "./session.js";
import { sidebar } from "./sidebar.js";
import { signInPage, troublePage } from "./signin.js";
import { Socket } from "./socket.js";
import { startPage } from "./start.js";
import { usagePage } from "./usage.js";

const app = document.getElementById("app");
const REFUSED = "The server refused that token.";
const RETRY = 2000; // milliseconds
const PAGES = new Map([["", startPage], ["new", startPage], ["inbox", inboxPage], ["usage", usagePage], ["host", hostPage]]);
let signedIn = new AbortController();

/** Why this token cannot list sessions, or null. That is all that the console needs of one. */
const failureOf = (bearer) => read("sessions", { limit: 0 }, bearer).then(() => null, (error) => error);
const isRefusal = (failure) => failure?.status === 401 || failure?.status === 403;

/** With `offered`, it tries that token. All tabs share the stored one, so only a good one replaces it. */
async function enter(offered) {
  signedIn.abort();
  const { signal } = (signedIn = new AbortController());
  const failure = await failureOf(offered ?? token());
  if (signal.aborted) return;
  if (isRefusal(failure) && offered && token()) {
    toast(REFUSED);
    return enter();
  }
  if (isRefusal(failure)) return showSignIn((offered || token()) && REFUSED);
  if (failure) {
    fill(app, troublePage(failure.message));
    return setTimeout(() => signal.aborted || enter(offered), RETRY);
  }
  if (offered) setToken(offered);
  // A client may lack the right to any of these. The start page explains a broken models.json.
  const [models, agents, isAdmin] = await Promise.all([
    read("models").catch(() => []),
    read("agents").catch(() => []),
    read("stats").then(() => true, (error) => error.status !== 403),
  ]);
  if (!signal.aborted) showConsole({ models, agents, isAdmin }, signal);
}

function showSignIn(problem) {
  signedIn.abort();
  document.title = "Callboard";
  fill(app, signInPage(problem, enter));
  app.querySelector("input").focus();
}

function signOut(problem) {
  setToken("");
  if (!problem) sessionStorage.clear(); // the drafts are not for whoever signs in next
  showSignIn(problem);
}

function showConsole(known, signal) {
  const since = h("span");
  const away = h("div.away", { hidden: true }, icon("alert"), h("p", h("b", "The server is not answering. "), since));
  const side = sidebar({ ...known, signOut: () => signOut(), onState, signal });
  const socket = new Socket(side);
  const main = h("main", { tabindex: -1 });
  const skip = h("a.button.skip", { href: "#/new", onclick: toContent }, "Skip to content");
  const shell = h("div.shell", skip, away, side.element, main);
  let visit = new AbortController();

  function onState(connected) {
    if (away.hidden) since.textContent = `Nothing here has been updated since ${new Date().toLocaleTimeString()}. Trying again…`;
    away.hidden = connected;
    shell.classList.toggle("offline", !connected);
  }

  function toContent(event) {
    if (!main.checkVisibility()) return; // a phone shows the list alone, so the link is followed
    event.preventDefault();
    main.focus();
  }

  function route(event) {
    visit.abort();
    visit = new AbortController();
    const [, name = "", id] = location.hash.split("/");
    const context = { ...known, socket, sessions: side, signal: visit.signal };
    shell.classList.toggle("at-list", !name);
    document.title = "Callboard";
    fill(main, name === "sessions" && id ? sessionPage(id, context) : (PAGES.get(name) ?? missingPage)(context));
    const input = matchMedia("(pointer: fine)").matches && main.querySelector("textarea");
    if (input) input.focus();
    else if (event) main.focus();
    side.markCurrent();
  }

  addEventListener("hashchange", route, { signal });
  signal.addEventListener("abort", () => {
    visit.abort();
    socket.close();
  });
  fill(app, shell);
  route();
}

const missingPage = () => page("Not found", blank("search", "There is no such page", "Choose a session from the list, or start one."));

function followLink() {
  const offered = takeLinkToken();
  if (offered) enter(offered);
  return Boolean(offered);
}

addEventListener("signedout", () => app.querySelector(".shell") && !signedIn.signal.aborted && signOut(token() && REFUSED));
addEventListener("hashchange", followLink);
onTokenChange(() => (token() ? enter() : showSignIn()));
if (!followLink()) enter();
