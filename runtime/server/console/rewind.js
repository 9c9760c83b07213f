// Asks before a rewind, and shows what it would do to the files.

import { newId } from "./api.js";
import { h, toast } from "./dom.js";
import { patch } from "./nodes.js";
import { dialog, plural } from "./widgets.js";

const list = (title, lines) => lines.length > 0 && h("div", h("b", title), h("ul", lines.map((line) => h("li", line))));

/** `point` is a turn, or for an undo, a rewind. */
export async function askToRewind(api, point, isUndo) {
  const preview = await api("POST", "rewind/preview", { turn_id: point }).catch((error) => ({ error }));
  const isAboutFiles = ["rewind.files_unavailable", "auth.forbidden"].includes(preview.error?.code);
  if (preview.error && !isAboutFiles) return toast(preview.error.message);
  const { error, restored = [], conflicts = [], not_undone = [], diff } = preview;
  const files = h("input", { type: "checkbox", checked: restored.length > 0 });
  const rewind_id = newId(); // so that a second try rewinds once
  const body = [
    h("p", isUndo ? "The conversation goes back to how it was just before that rewind." : "This turn and all later ones are taken back. You can undo that."),
    restored.length > 0 ? h("label.check", files, `Also restore ${plural(restored.length, "file")}`) : h("p.muted", error?.message ?? "No file would change."),
    diff && h("div.body", patch(diff)),
    list("Left alone, as others have changed them", conflicts),
    list("Not undone", not_undone),
  ];
  const run = () => api("POST", "rewind", { turn_id: point, files: files.checked, rewind_id });
  dialog(isUndo ? "Undo the rewind" : "Rewind to before this turn", body, isUndo ? "Undo" : "Rewind", run);
}
