// Pictures and documents: choosing them for a prompt, and showing those of a session.

import { action, fill, h, toast } from "./dom.js";
import { icon, iconButton } from "./icons.js";
import { dialog } from "./widgets.js";

const PICTURES = ["image/png", "image/jpeg", "image/gif", "image/webp"];
const MOST_BYTES = 64 * 2 ** 20; // only so that a slip cannot stall the tab; the server has the real limits

const isPicture = (file) => PICTURES.includes(file.type);
const hasFiles = (event) => event.dataTransfer.types.includes("Files");

// The browser would open a file that is dropped anywhere else.
for (const type of ["dragover", "drop"]) addEventListener(type, (event) => hasFiles(event) && event.preventDefault());

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

/**
 * Takes files by its `button`, and by paste and drop on what is passed to `listenOn`. Its `tray`
 * shows them. `take()` empties it, and returns the `fields` for a prompt and a way to `putBack`.
 */
export function attachmentPicker() {
  let chosen = [];
  const tray = h("ul.tray", { "aria-label": "Attachments" });
  const input = h("input", { type: "file", multiple: true, hidden: true, onchange: () => add(input.files) });
  const label = "Attach pictures or documents";
  const open = h("button.bare", { type: "button", "aria-label": label, title: label, onclick: () => input.click() }, icon("clip"));

  function add(files) {
    for (const file of files) {
      if (file.size > MOST_BYTES || !file.size) {
        toast(`${file.name} is ${file.size ? "too large to attach" : "empty"}.`);
        continue;
      }
      const picture = isPicture(file) && h("img", { alt: "", onerror: () => picture.replaceWith(icon("file")) });
      const remove = () => {
        show(chosen.filter((other) => other !== entry));
        open.focus();
      };
      const element = h("li", picture || icon("file"), h("span.title", file.name), iconButton("close", `Remove ${file.name}`, remove));
      const entry = { file, element, url: dataUrl(file) };
      entry.url.then((url) => picture && (picture.src = url), (error) => (toast(error.message), remove()));
      show([...chosen, entry]);
    }
    input.value = "";
  }

  function show(entries) {
    chosen = entries;
    fill(tray, chosen.map((entry) => entry.element));
  }

  function listenOn(target) {
    target.addEventListener("paste", (event) => {
      // A spreadsheet's cells come both as text and as a picture of it.
      const { files, types } = event.clipboardData;
      if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
      event.preventDefault();
      add(files);
    });
    target.addEventListener("dragover", (event) => hasFiles(event) && target.classList.add("dropping"));
    target.addEventListener("dragleave", () => target.classList.remove("dropping"));
    target.addEventListener("drop", (event) => {
      target.classList.remove("dropping");
      add(event.dataTransfer.files);
    });
  }

  function take() {
    const taken = chosen;
    show([]);
    return { fields: fieldsOf(taken), putBack: () => show([...taken, ...chosen]) };
  }

  /** A prompt needs a text, so this stands in where the user wrote none. */
  const caption = () => (chosen.length ? `Attached: ${chosen.map(({ file }) => file.name).join(", ")}` : "");

  return { button: [open, input], tray, listenOn, take, caption };
}

async function fieldsOf(entries) {
  const encoded = (some) => Promise.all(some.map(async ({ url }) => (await url).replace(/^[^,]*,/, "")));
  const [pictures, documents] = [true, false].map((wanted) => entries.filter(({ file }) => isPicture(file) === wanted));
  return { images: await encoded(pictures), files: await encoded(documents), file_names: documents.map(({ file }) => file.name) };
}

/** The attachments of an item. `read(id)` gives one in base64, and is called when it is needed. */
export function attached({ images, documents }, read) {
  if (!images.length && !documents.length) return null;
  return h("div.attached", images.map((image, n) => thumbnail(image, `Picture ${n + 1}`, read)), documents.map((file) => download(file, read)));
}

function thumbnail({ id, media_type }, alt, read) {
  const image = h("img", { alt });
  const button = h("button.picture", { type: "button", onclick: () => dialog(alt, image.cloneNode()) }, image);
  const observer = new IntersectionObserver(async (entries) => {
    if (!entries.some((entry) => entry.isIntersecting)) return;
    observer.disconnect();
    try {
      image.src = `data:${media_type};base64,${await read(id)}`;
    } catch {
      button.replaceWith(h("span.muted", `${alt} is not available.`));
    }
  });
  observer.observe(button);
  return button;
}

/** It is saved and never opened here, where it would have the console's origin. */
function download({ id, name }, read) {
  async function save() {
    const bytes = Uint8Array.from(atob(await read(id)), (character) => character.charCodeAt(0));
    const href = URL.createObjectURL(new Blob([bytes], { type: "application/octet-stream" }));
    h("a", { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }
  return h("button.document", { type: "button", title: "Download", onclick: action(save) }, icon("file"), h("span.title", name));
}
