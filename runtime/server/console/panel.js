// The panel beside a transcript: background tasks, subagents and schedules.

import { newId, request } from "./api.js";
import { action, h, keyed } from "./dom.js";
import { STATES, titleOf } from "./format.js";
import { icon, iconButton } from "./icons.js";
import { tasks } from "./tasks.js";
import { dialog, mark, sessionLink } from "./widgets.js";

export function panel(id, api, signal) {
  const badge = h("span.tag", { hidden: true });
  const background = tasks(api, signal, (running) => {
    Object.assign(badge, { hidden: !running, textContent: running });
    toggle.ariaLabel = running ? `${label}: ${running} running` : label;
  });
  const label = "Tasks, subagents and schedules";
  const toggle = h("button.bare", { "aria-label": label, title: label, "aria-expanded": "false", onclick: flip }, icon("panel"), badge);
  const children = h("ul.rows", { "data-empty": "It has started none." });
  const schedules = h("ul.rows", { "data-empty": "Nothing is scheduled." });
  const part = (name, list, control) => h("section", { "aria-label": name }, h("header", h("h2", name), control), list);
  const hide = iconButton("close", "Hide the panel", flip);
  const element = h(
    "div.side-panel",
    { hidden: true, onkeydown: (event) => event.key === "Escape" && flip() },
    part("Background tasks", background.element, hide),
    part("Subagents", children),
    part("Schedules", schedules, iconButton("plus", "Add a schedule", () => askForSchedule(api))),
  );

  const showChildren = keyed(children, (child) => child.id + child.state + child.name, (child) =>
    h("li", sessionLink(child.id, titleOf(child)), mark(h("span"), STATES[child.state])),
  );
  const showSchedules = keyed(schedules, JSON.stringify, ({ id, text, next_at, cron, tz }) => {
    const next = new Date(next_at).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
    const cancel = action(() => api("POST", "schedules/cancel", { schedule_id: id }));
    return h("li", h("div", h("p", text), h("p.muted", next, cron && [" · ", h("code", cron), ` ${tz}`])), iconButton("close", "Cancel the schedule", cancel));
  });

  let reads = 0;
  async function refresh() {
    if (element.hidden) return;
    const own = ++reads;
    const [found, planned] = await Promise.all([request("GET", "sessions", { parent: id }), api("GET", "schedules")].map((read) => read.catch(() => [])));
    if (own !== reads) return;
    showChildren(found);
    showSchedules(planned);
  }

  function flip() {
    element.hidden = !element.hidden;
    toggle.ariaExpanded = String(!element.hidden);
    background.setInView(!element.hidden);
    (element.hidden ? toggle : hide).focus();
    refresh();
  }

  function onItem({ type, kind, source, subagent }) {
    if (type === "task") background.refresh();
    if (type === "task" || subagent || source === "schedule" || kind === "schedule" || kind === "subagent") refresh();
  }

  return { element, toggle, onItem, tasks: background, refresh: () => [background.refresh(), refresh()] };
}

function askForSchedule(api) {
  const text = h("textarea", { rows: 3, required: true });
  const at = h("input", { type: "datetime-local" });
  const cron = h("input", { placeholder: "0 9 * * 1-5", autocapitalize: "off", spellcheck: "false" });
  const tz = Intl.DateTimeFormat().resolvedOptions().timeZone;
  const schedule_id = newId();
  function add() {
    if (Boolean(at.value) === Boolean(cron.value.trim())) throw new Error("Give either a time or a cron line.");
    const when = at.value ? { at: new Date(at.value).toISOString() } : { cron: cron.value.trim(), tz };
    return api("POST", "schedules", { text: text.value, schedule_id, ...when });
  }
  const when = h("div.pair", h("label", "Once, at", at), h("label", "Or by a cron line", cron));
  dialog("Add a schedule", [h("label", "Prompt to send", text), when, h("p.muted", `Times are in ${tz}.`)], "Add", add);
}
