// The settings form, as request fields and as what is stored.

import { isPartOfList, listIn, ownList, shareList, showList, storedList } from "./continuations.js";
import { byId, counted, setText } from "./dom.js";
import { lines } from "./escapes.js";
import { remember } from "./tab.js";
import { visible } from "./tokens.js";

export const form = byId("settings");
export const fields = form.elements;
const MOST_SAMPLES = 16;
const KEY_ITEM = "completiond-api-key";

// A failure in words that the page can show. `field` names what is at fault: a request's field, "server"
// or "runs".
export class Refusal extends Error {
  constructor(message, field, code) {
    super(message);
    Object.assign(this, { field, code });
  }
}

export const key = () => fields.key.value.trim();
export const mode = () => fields.mode.value;
export const labelOf = (name) => fields.namedItem(name)?.labels?.[0]?.querySelector("span").textContent;

function valueOf(input) {
  if (input.type === "checkbox") return input.checked;
  if (input.type === "textarea") return lines(input.value).length ? lines(input.value) : undefined;
  const value = Number(input.value);
  if (input.name === "seed" && !Number.isSafeInteger(value)) {
    throw new Refusal("`seed` should be a whole number below 2^53.", "seed");
  }
  if (input.validity.badInput) throw new Refusal(`\`${input.name}\` should be a number.`, input.name);
  return input.value.trim() ? value : undefined;
}

export const alternativeCount = () => Math.max(1, valueOf(fields.logprobs) ?? 1);

export function sampling() {
  const request = {};
  for (const input of byId("sampling").elements) {
    const value = input.name ? valueOf(input) : undefined;
    // A box that starts ticked is always sent, so that unticking it overrides the server's default.
    if (value !== undefined && (value !== false || input.defaultChecked)) request[input.name] = value;
  }
  if (request.n > MOST_SAMPLES) {
    throw new Refusal(`\`n\` is limited to ${MOST_SAMPLES} on this page; got ${request.n}.`, "n");
  }
  return { ...request, logprobs: alternativeCount() };
}

// The choice of adapter outlives a list of models that lacks it, or has not arrived.
export let adapter = "";

const kept = () => [...fields].filter(({ name }) => name && !["key", "mode", "model"].includes(name));
const property = (input) => (input.type === "checkbox" ? "checked" : "value");

export function snapshot({ text, escapes } = ownList()) {
  const values = Object.fromEntries(kept().map((input) => [input.name, input[property(input)]]));
  const settings = { ...values, escapes, mode: mode(), model: adapter };
  return { settings, continuations: text };
}

export function restore(document, list = listIn(document)) {
  const { settings = {} } = document;
  for (const input of kept()) {
    if (Object.hasOwn(settings, input.name)) input[property(input)] = settings[input.name];
  }
  showList(list);
  fields.mode.value = settings.mode ?? mode();
  adapter = String(settings.model ?? adapter);
}

// The stored list may be another tab's, and then keeps that tab's box for escapes.
export const saveSettings = () => remember(snapshot(), snapshot(storedList));

export function setMode(name) {
  fields.mode.value = name;
  saveSettings();
}

// Says what the form would otherwise hide: what is set behind the fold, and how a list was read.
export function draw() {
  const folded = kept().filter((input) => input.closest("details") && input[property(input)]);
  setText(byId("folded"), folded.length ? `Set: ${folded.map(({ name }) => labelOf(name)).join(", ")}` : "");
  for (const { value, nextElementSibling: note } of form.querySelectorAll("textarea")) {
    const read = lines(value).map(visible);
    setText(note, read.length ? `Read as ${read.join("  ")} (${counted(read.length, "string")}, one a line)` : "");
  }
}

// The key stays with the tab: it is never stored with the document, or exported.
try {
  fields.key.value = sessionStorage.getItem(KEY_ITEM) ?? "";
  fields.key.addEventListener("input", () => sessionStorage.setItem(KEY_ITEM, key()));
} catch {
  // Storage is switched off, which storage.js reports.
}

document.addEventListener("input", ({ target }) => {
  if (target === fields.model) adapter = target.value;
  if (isPartOfList(target)) shareList();
  if (isPartOfList(target) || (target.form === form && target !== fields.key)) saveSettings();
});

// Whoever presses Enter on an empty line of a list means a line break as an entry.
for (const box of form.querySelectorAll("textarea")) {
  box.addEventListener("beforeinput", (event) => {
    const { value, selectionStart: start, selectionEnd: end } = box;
    const empty = (value[start - 1] ?? "\n") === "\n" && (value[end] ?? "\n") === "\n";
    if (event.inputType === "insertLineBreak" && empty) box.setRangeText("\\n", start, end, "end");
  });
}
