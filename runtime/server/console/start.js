// The page that starts a session.

import { BASE, newId, read, request, sessionApi } from "./api.js";
import { attachmentPicker } from "./attachments.js";
import { sendOnEnter, sender } from "./composer.js";
import { action, fill, h } from "./dom.js";
import { modelName } from "./format.js";
import { backLink, icon } from "./icons.js";
import { keepFresh } from "./live.js";
import { setOptions } from "./parts.js";

const DRAFT = `callboard.start:${BASE.pathname}`;

function newTry() {
  const id = newId();
  const api = sessionApi(id);
  return { id, api, send: sender(api) };
}

export function startPage({ models, agents, sessions, signal }) {
  const tries = new Map(); // by the choices: trying the same again makes no second session
  const text = h("textarea", { rows: 4, placeholder: "Describe the task", "aria-label": "First prompt" });
  const folder = h("input", { placeholder: "The server's work root", autocapitalize: "off", spellcheck: "false" });
  const model = h("select");
  const agent = h("select", { onchange: check }, h("option", { value: "" }, "Default"), agents.map((name) => h("option", { value: name }, name)));
  const notice = h("div.start-notice", { hidden: true });
  const files = attachmentPicker();
  const fields = { text, folder, model, agent };
  let [usual, problem, lacksModel] = [null, null, false];

  function showModels() {
    setOptions(model, [["", usual ? `Default (${usual})` : "Default"], ...models.map(modelName).map((name) => [name, name])]);
  }

  /** The operator may mend models.json while this page is open. */
  async function check() {
    const asked = agent.value;
    let [listed, found, failure] = [models, {}, null];
    try {
      [listed, found] = await Promise.all([read("models"), read("default-model", { agent: asked || null })]);
    } catch (error) {
      if (error.status === null) return;
      if (error.status !== 403) failure = error.message;
    }
    if (asked !== agent.value) return;
    models.splice(0, models.length, ...listed); // the session's page has the same list
    usual = found.name;
    showModels();
    if (problem === failure && lacksModel === Boolean(found.is_missing)) return;
    [problem, lacksModel] = [failure, Boolean(found.is_missing)];
    notice.hidden = !(problem || lacksModel);
    fill(notice, icon("alert"), h("div", problem ? [h("b", "The server cannot list its models."), h("p", problem)] : noModel(agents)));
    button.disabled = lacksModel;
  }

  function keepDraft() {
    sessionStorage.setItem(DRAFT, JSON.stringify(Object.fromEntries(Object.entries(fields).map(([name, { value }]) => [name, value]))));
  }

  function restoreDraft() {
    for (const [name, value] of Object.entries(JSON.parse(sessionStorage.getItem(DRAFT) ?? "{}"))) fields[name].value = value;
    for (const select of [model, agent]) if (select.selectedIndex < 0) select.value = "";
  }

  async function create() {
    const choices = { work_dir: folder.value.trim() || null, model: model.value || null, agent: agent.value || null };
    const [key, prompt] = [JSON.stringify(choices), text.value.trim() || files.caption()];
    if (!prompt) return text.focus();
    if (!tries.has(key)) tries.set(key, newTry());
    const { id, send } = tries.get(key);
    const taken = files.take();
    try {
      const attachments = await taken.fields;
      await request("POST", "sessions", { id, exist_ok: true, ...choices });
      await send(prompt, "follow_up", attachments);
      tries.delete(key);
    } catch (error) {
      taken.putBack();
      throw error;
    } finally {
      await Promise.allSettled([...tries.values()].map(deleteIfEmpty));
    }
    text.value = "";
    keepDraft();
    if (!signal.aborted) location.hash = `#/sessions/${id}`;
  }

  /** A prompt may have arrived though its answer did not, so the server is asked. */
  async function deleteIfEmpty({ id, api }) {
    const status = await api("GET", "");
    if (status.message_count || status.pending_message_count || status.is_streaming) return;
    await api("DELETE", "");
    sessions.deleted(id);
  }

  const button = h("button.primary", "Start session");
  sendOnEnter(text, () => button.click());
  const form = h(
    "form.composer.start",
    { onsubmit: action(create), oninput: keepDraft },
    files.tray,
    text,
    h("div.actions", files.button, h("span"), button),
    h("div.fields", agents.length > 0 && h("label", "Agent", agent), h("label.wide", "Model", model), h("label", "Folder", folder)),
  );
  showModels();
  restoreDraft();
  keepFresh(check, signal);
  const element = h(
    "section.page",
    h("header.bar", backLink(), h("h1.page-title", "New session")),
    h("div.scroll.centred", h("div.column", h("h2.greeting", "What should the agent do?"), notice, form)),
  );
  files.listenOn(element);
  return element;
}

const noModel = (agents) => [
  h("b", "The server has no model yet."),
  h(
    "p",
    ["Add a provider to its ", h("code", "models.json"), ". Or start it again with ", h("code", "ANTHROPIC_API_KEY"), " or "],
    [h("code", "OPENAI_API_KEY"), " set, or with ", h("code", "--model embedded/default"), " to run a small model on its own machine."],
    agents.length > 0 && " Or choose an agent that has a model.",
  ),
];
