// Errors, warnings and the status line, with the page's names in place of the API's.

import { byId, element, setText } from "./dom.js";
import { fields, labelOf, mode } from "./settings.js";

const REWORDED = [
  [
    /^`\w+` removed the first (\d+) of the (\d+) tokens.*/,
    "The text has outgrown the window, so the model did not see the first $1 of its $2 tokens.",
  ],
  [/ Keep fewer tokens of `prompt`, or lower/, " Lower"],
  [/\bthe prompt\b/g, "the text"],
  [/ sequences over all prompts/, ""],
  [/^`stride` of \d+ makes (.*)\. Raise it, or send less at a time/, "The text makes $1"],
  [/^Unknown field "(\w+)"(?: was ignored)?\..*/, "This server does not have `$1`."],
];

function nameOf(field) {
  if (field === "continuations" && mode() === "compare") return "the list of continuations";
  if (["prompt", "context", "continuations", "detail"].includes(field)) return "the text";
  return field === "model" ? "the model" : (labelOf(field) ?? field);
}

function inPageWords(message) {
  const text = REWORDED.reduce((each, [pattern, words]) => each.replace(pattern, words), message)
    .replace(/`(\w+)(?:\[\d+\])?`/g, (_, field) => nameOf(field))
    .replace(/^the /, "The ");
  return text.replaceAll("`", "");
}

// What has to change for the error on show to be out of date.
let cause = null;
// A warning that belongs to no result, and lasts until the next run.
let notice = null;

function causeOf({ field }) {
  if (field === "server" || field === "key") return "server";
  if (field === "runs") return field;
  return field && fields.namedItem(field) ? "settings" : "text";
}

export function withdraw(...changed) {
  if (!changed.includes(cause)) return;
  for (const input of fields) input.ariaInvalid = null;
  byId("error").hidden = true;
}

export function clear() {
  withdraw(cause);
  notice = null;
  say("");
}

export function report(error) {
  const text = inPageWords(error.message);
  // A call that the page repeats by itself must not scroll it each time.
  if (!byId("error").hidden && byId("error").textContent === text) return;
  withdraw(cause);
  cause = causeOf(error);
  byId("error").textContent = text;
  byId("error").hidden = false;
  const input = error.field && fields.namedItem(error.field);
  if (input instanceof Element) {
    input.ariaInvalid = "true";
    input.closest("details")?.setAttribute("open", "");
    input.scrollIntoView({ block: "nearest" });
  }
  byId("error").scrollIntoView({ block: "nearest" });
}

export function warn(text) {
  notice = text;
}

// `notes` are about the result on show.
export function drawWarnings(notes) {
  const list = byId("warnings");
  const texts = [...notes, notice].filter(Boolean).map(inPageWords);
  list.hidden = !texts.length;
  if (list.textContent !== texts.join("")) list.replaceChildren(...texts.map((text) => element("li", {}, text)));
}

export const say = (text) => setText(byId("status"), text);
