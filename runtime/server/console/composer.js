// Where the user writes: prompts, steers and commands, with the queue above.

import { newId } from "./api.js";
import { attachmentPicker } from "./attachments.js";
import { action, fill, h, hasLostFocus, keyed, toast } from "./dom.js";
import { iconButton } from "./icons.js";
import { settle } from "./presses.js";

const COMMAND = /^\/[^\s/]+(\s|$)/; // not a path, such as /etc/hosts

/** "/tmp is full" is a sentence. A lone word or a "/skill:" is meant as a command, even if it is mistyped. */
async function isCommand(api, text) {
  if (!COMMAND.test(text)) return false;
  const [word, more] = text.split(/\s+/, 2);
  return !more || word.includes(":") || (await api("GET", "commands")).some(({ name }) => name === word);
}

/** Returns `send(text, mode, attachments)`. What is sent again after a failure keeps its id, so it runs once. */
export function sender(api) {
  let unsure = null;
  return async (text, mode, attachments = {}) => {
    if (await isCommand(api, text)) {
      if (Object.values(attachments).some((some) => some.length)) throw new Error("A command takes no attachments.");
      return api("POST", "commands", { text });
    }
    const content = JSON.stringify([text, attachments]);
    if (unsure?.content !== content) unsure = { content, prompt_id: newId() };
    await api("POST", "prompts", { text, mode, prompt_id: unsure.prompt_id, ...attachments });
    unsure = null;
  };
}

/** On a touch screen, Enter stays the only way to make a new line. */
export function sendOnEnter(input, send) {
  input.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    if (matchMedia("(pointer: coarse)").matches) return;
    event.preventDefault();
    if (!event.repeat) send(event.ctrlKey || event.metaKey);
  });
}

/** On a touch screen `focus()` goes to `resting`, since the text box would raise the keyboard. */
export function composer(id, api, picker, onSent, resting) {
  const draftKey = `callboard.draft:${id}`;
  const send = sender(api);
  const files = attachmentPicker();
  let commands;

  const input = h("textarea", { rows: 1, "aria-label": "Prompt", oninput: changed });
  const hints = h("div.hints");
  const queue = h("ol.queue", { "aria-label": "Queue" });
  const unsent = h("div.unsent");
  const submitter = (mode) => action(() => submit(mode));
  const followUp = h("button.primary", { onclick: submitter("follow_up"), title: "Enter" }, "Send");
  const steer = h("button", { onclick: submitter("steer"), title: "Join the running turn (Ctrl+Enter)" }, "Steer");
  const interrupt = h("button.danger", { onclick: action(stopTurn) }, "Interrupt");
  const element = h("div", unsent, queue, hints, h("div.composer", files.tray, input, h("div.actions", files.button, picker, interrupt, steer, followUp)));
  const focus = () => (matchMedia("(pointer: coarse)").matches ? resting : input).focus({ preventScroll: true });
  let focused = null;
  element.addEventListener("focusin", (event) => (focused = event.target));

  const showQueue = keyed(queue, (row) => row.more ?? row.id + row.kind, (row) =>
    row.more ? h("li.more.muted", `${row.more.toLocaleString("en")} more`) : queued(row),
  );

  function queued(prompt) {
    return h(
      "li",
      h("span.tag", prompt.kind === "steer" ? "Steer" : "Follow-up"),
      h("span.title", { title: prompt.text }, prompt.text),
      iconButton("close", "Withdraw", action(() => api("POST", "interrupt", { prompt_id: prompt.id }))),
    );
  }

  async function stopTurn() {
    await api("POST", "interrupt");
    settle(interrupt); // it now stands for the next turn in the queue
  }

  function write(text) {
    input.value = text;
    input.focus();
    changed();
  }

  async function submit(mode) {
    const typed = input.value.trim();
    const text = typed || files.caption();
    if (!text) return;
    const { fields, putBack } = files.take();
    write("");
    onSent();
    const note = unsent.appendChild(h("p.title.muted", `${COMMAND.test(text) ? "Running" : "Sending"}: ${text}`));
    const sent = fields.then((attachments) => send(text, mode, attachments)).catch((error) => {
      putBack();
      write([typed, input.value].filter(Boolean).join("\n"));
      toast(error.message);
    });
    sent.finally(() => note.remove());
    if (!COMMAND.test(text)) await sent; // the button is off until then, and /compact can take minutes
  }

  async function changed() {
    sessionStorage.setItem(draftKey, input.value);
    input.style.height = "auto";
    if (input.value) input.style.height = `${input.scrollHeight}px`;
    if (input.value.startsWith("/")) commands ??= await api("GET", "commands").catch(() => null);
    const fitting = (commands ?? []).filter(({ name }) => input.value && name.startsWith(input.value));
    const hint = ({ name, description }) =>
      h("button.bare", { onclick: () => write(`${name} `) }, h("code", name), h("span.title", description));
    fill(hints, fitting.map(hint));
  }

  function update(status) {
    const busy = status.is_streaming || status.is_compacting;
    steer.hidden = interrupt.hidden = !busy;
    followUp.textContent = busy ? "Follow up" : "Send";
    input.placeholder = busy ? "Steer this turn, or queue a follow-up" : "Write a prompt, or / for commands";
    const more = status.pending_message_count - status.queued_messages.length; // a status lists only the first few
    showQueue(more > 0 ? [...status.queued_messages, { more }] : status.queued_messages);
    if (!focused || focused.checkVisibility()) return;
    focused = null; // that button has gone
    if (hasLostFocus()) focus();
  }

  sendOnEnter(input, (now) => (now && !steer.hidden ? steer : followUp).click());
  input.value = sessionStorage.getItem(draftKey) ?? "";
  requestAnimationFrame(changed);
  update({ queued_messages: [], pending_message_count: 0 });
  return { element, update, focus, listenOn: files.listenOn };
}
