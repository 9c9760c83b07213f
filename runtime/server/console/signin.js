// What is shown in place of the console: the form for the token, or why the server is of no use now.

import { h } from "./dom.js";

const brand = () => h("h1.brand", h("img", { src: "icon.svg", alt: "" }), "Callboard");

export function signInPage(problem, signIn) {
  const input = h("input", { type: "password", required: true, pattern: "[ -~]+", autocomplete: "current-password" });
  const onsubmit = (event) => {
    event.preventDefault();
    signIn(input.value.trim());
  };
  const form = h(
    "form.card.sign-in",
    { onsubmit },
    brand(),
    h("p.muted", "Paste the token. ", h("code", "callboard serve"), " said where it is, or printed a link that holds it."),
    h("label", "Token", input),
    problem && h("p.error", { role: "alert" }, problem),
    h("button.primary", "Sign in"),
  );
  return h("main", form);
}

export const troublePage = (problem) =>
  h("main", h("div.card.sign-in", brand(), h("p.error", problem), h("p.muted", "The console keeps trying, and opens as soon as it can.")));
