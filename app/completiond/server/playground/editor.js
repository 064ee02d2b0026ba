// The editor is a plain textarea, so typing, pasting and input methods are the browser's own.
// Behind it lies a copy of its text that carries the tints, and gives both their height.

import { byId, refresh } from "./dom.js";
import { TintedText } from "./tinted.js";
import { difference, endOfWord } from "./tokens.js";
import { current, edit } from "./versions.js";

const input = byId("text");
const sheet = byId("sheet");
const tinted = new TintedText(byId("tints"));
let shown = { version: null, text: "" };
// A click or a branch chooses a token more exactly than the caret can, until the caret moves.
let pointed = null;
let caretDrawn = 0;

// A textarea would turn carriage returns into line feeds, and so move every offset after them.
const displayed = (text) => text.replaceAll("\r", "␍");
const atBottom = () => sheet.scrollHeight - sheet.scrollTop - sheet.clientHeight < 40;

// Draws the current version, and returns the mark that the caret is in.
export function draw(marks) {
  const grew = shown.version === current && shown.text !== current.text;
  const following = grew && atBottom();
  if (shown.text !== current.text) {
    const { selectionStart, selectionEnd, value } = input;
    input.value = displayed(current.text);
    if (grew && (pointed || selectionStart < value.length)) {
      input.setSelectionRange(selectionStart, selectionEnd);
    }
  }
  if (shown.version !== current || pointed?.caret !== input.selectionStart) pointed = null;
  // The word may still be growing.
  const caret = pointed?.afterWord && endOfWord(current.text, pointed.at);
  if (caret && caret !== pointed.caret) input.setSelectionRange((pointed.caret = caret), caret);
  shown = { version: current, text: current.text };
  caretDrawn = input.selectionStart;
  const at = pointed?.at ?? Math.max(caretDrawn, 1);
  const open = marks.find(({ start, end }) => start < at && at <= end);
  tinted.draw(displayed(current.text), marks, { open });
  if (following) sheet.scrollTop = sheet.scrollHeight;
  return open;
}

export function reveal(at) {
  const piece = tinted.pieces.find(({ end }) => end > at) ?? tinted.pieces.at(-1);
  if (!piece) return;
  const range = new Range();
  const offset = Math.min(at, piece.end - 1) - piece.start;
  range.setStart(piece.node.firstChild, offset);
  range.setEnd(piece.node.firstChild, offset + 1);
  const [line, box] = [range, sheet].map((each) => each.getBoundingClientRect());
  if (line.top < box.top || line.bottom > box.bottom - line.height) {
    sheet.scrollTop += line.top - box.top - box.height / 3;
  }
}

// Goes to the end of the text, and so stays there while it grows.
export function follow() {
  input.setSelectionRange(input.value.length, input.value.length);
  sheet.scrollTop = sheet.scrollHeight;
  byId("editor").scrollIntoView({ block: "nearest" });
}

// Opens the token that holds the character before `at`. The caret goes there, or after that word.
export function point(at, { afterWord = false } = {}) {
  input.setSelectionRange(at, at);
  pointed = { at, afterWord, caret: input.selectionStart };
  refresh();
  reveal(at);
}

export const focus = () => input.focus({ preventScroll: true });

let edited = () => {};

// The listener is called after typing has changed the document, and before the page is drawn.
export const onEdit = (listener) => (edited = listener);

input.oninput = (event) => {
  // The browser's Undo in a setting goes on into the text once the setting has nothing left.
  if (event.inputType?.startsWith("history")) {
    input.value = displayed(shown.text);
    return;
  }
  const { start, removed, added } = difference(displayed(shown.text), input.value);
  const typed = input.value.slice(start, start + added);
  const text = shown.text.slice(0, start) + typed + shown.text.slice(start + removed);
  if (text === shown.text) return;
  edit(text, removed);
  edited(event);
  shown = { version: current, text };
  pointed = null;
  refresh();
};

input.onclick = ({ clientX, clientY }) => {
  const node = document.elementsFromPoint(clientX, clientY).find((each) => each.matches(".token"));
  const piece = tinted.pieces.find((each) => each.node === node);
  pointed = piece ? { at: piece.end, caret: input.selectionStart } : null;
  refresh();
};

document.addEventListener("selectionchange", () => {
  if (current && input.selectionStart !== caretDrawn) refresh();
});

// The browser may scroll the textarea to the caret before the copy has made room for a new line.
input.onscroll = () => {
  sheet.scrollTop += input.scrollTop;
  input.scrollTop = 0;
};
