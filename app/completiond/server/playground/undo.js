// Undo and Redo go through what this tab's editor has shown. The browser's own history cannot do
// that: it ends whenever a script sets the text, and it is shared with the settings.

import { byId, refresh } from "./dom.js";
import * as editor from "./editor.js";
import { difference, endOfCharacter } from "./tokens.js";
import { current, returnTo } from "./versions.js";

const PAUSE_MS = 2000;
const MOST_CHARACTERS = 2 ** 25;
const input = byId("text");
// Each state is a version and the text that it had, since typing goes on changing a version.
let past = [];
let future = [];
let present = null;
// The latest change, while the next one may join it in one step.
let burst = null;
let joins = false;

function step() {
  if (present) past.push(present);
  future = [];
  let size = past.reduce((sum, { text }) => sum + text.length, 0);
  while (size > MOST_CHARACTERS && past.length > 1) size -= past.shift().text.length;
}

function note() {
  present = { version: current, text: current.text };
  byId("undo").ariaDisabled = !past.length;
  byId("redo").ariaDisabled = !future.length;
}

// Going to another version is a step, whether a run, a pick or the tree led there.
export function draw() {
  if (present?.version !== current) {
    step();
    burst = null;
  }
  note();
}

function move(from, to) {
  if (!from.length) return;
  const left = present;
  const newest = future[0] ?? present;
  to.push(left);
  returnTo(from.pop(), newest);
  burst = null;
  note();
  refresh();
  const { start, added } = difference(left.text, current.text);
  editor.point(endOfCharacter(current.text, start + added));
}

export const undo = () => move(past, future);
export const redo = () => move(future, past);

// What the user has deleted does not come back, nor does typing in it that was undone.
export function forget(doomed) {
  const stays = ({ version }) => !doomed.some(({ id }) => id === version.id || id === version.parent);
  [past, future] = [past.filter(stays), future.filter(stays)];
  if (past.at(-1)?.version === current) past.pop();
  note();
}

function joinsBurst({ inputType, data }) {
  if (inputType !== burst?.inputType) return false;
  if (inputType === "insertCompositionText") return true;
  const { selectionStart, selectionEnd, value } = input;
  const moved = selectionStart !== burst.caret || selectionEnd !== burst.caret;
  const endsWord = /^\s/.test(data ?? "") && /\S/.test(value[burst.caret - 1] ?? "");
  const byKey = /^(insertText|insertLineBreak|deleteContent)/.test(inputType);
  return byKey && !moved && !endsWord && Date.now() - burst.time < PAUSE_MS;
}

input.addEventListener("beforeinput", (event) => (joins = joinsBurst(event)));
input.addEventListener("compositionstart", () => (burst = null));

editor.onEdit(({ inputType }) => {
  if (!joins) step();
  joins = false;
  burst = { inputType, caret: input.selectionStart, time: Date.now() };
  note();
});

// Any other box that takes typing keeps the browser's own Undo.
function take(event, action) {
  if (!action || document.activeElement.matches(":read-write:not(#text), dialog *")) return;
  event.preventDefault();
  action();
}

document.addEventListener("keydown", (event) => {
  if (!(event.ctrlKey || event.metaKey) || event.altKey || event.isComposing) return;
  // On a layout without Latin letters, a shortcut goes by the key's place.
  const letter = /^[ -~]$/.test(event.key) ? event.key.toLowerCase() : { KeyZ: "z", KeyY: "y" }[event.code];
  if (letter === "z") take(event, event.shiftKey ? redo : undo);
  if (letter === "y" && event.ctrlKey) take(event, redo);
});

document.addEventListener("beforeinput", (event) => {
  take(event, { historyUndo: undo, historyRedo: redo }[event.inputType]);
});
