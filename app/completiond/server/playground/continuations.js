// Compare's list. Its box for escapes says what its text means, so the two only travel together, as
// `{ text, escapes }`. Each tab has its own list, and the stored document has the last one changed.

import { byId } from "./dom.js";
import { hasEscapes, lines, typedLines } from "./escapes.js";
import { FORMAT, VERSION } from "./format.js";

const input = byId("continuations");
const box = byId("settings").elements.escapes;

export const isPartOfList = (node) => node === input || node === box;
export const ownList = () => ({ text: input.value, escapes: box.checked });
export const answers = () => (box.checked ? lines : typedLines)(input.value);

// A document without the setting was written when continuations always had escapes.
export const listIn = ({ settings, continuations: text = "" }) => ({
  text,
  escapes: Boolean(settings?.escapes ?? hasEscapes(text)),
});

// The lines of both lists, each with the meaning that it had. The box is set as the lines with
// escapes need it, and if they disagree, those that were meant literally get double backslashes.
export function joined(first, second) {
  const affected = [first, second].filter(({ text }) => hasEscapes(text));
  const escapes = affected.length ? affected.some((list) => list.escapes) : first.escapes;
  const respelt = (line) => (hasEscapes(line) ? line.replaceAll("\\", "\\\\") : line);
  const linesOf = (list) => typedLines(list.text).map((line) => (list.escapes === escapes ? line : respelt(line)));
  return { text: [...new Set([first, second].flatMap(linesOf))].join("\n"), escapes };
}

export function showList({ text, escapes }) {
  input.value = text;
  box.checked = escapes;
}

const channel = new BroadcastChannel(`${FORMAT}-${VERSION}-continuations`);
const tab = Math.random();
const otherLists = new Map();
export let storedList = null;

const announce = (flags) => channel.postMessage({ tab, list: ownList(), ...flags });

// Makes this tab's list the one that is stored with the settings from now on.
export function shareList() {
  storedList = ownList();
  announce({ isStored: true });
}

// Call it once the tab shows its list. `document` is the stored one.
export function meetOtherTabs(document) {
  storedList ??= listIn(document);
  announce({ isNew: true });
}

channel.onmessage = ({ data }) => {
  if (data.hasLeft) otherLists.delete(data.tab);
  else otherLists.set(data.tab, data.list);
  if (data.isStored) storedList = data.list;
  if (data.isNew) announce();
};

addEventListener("pagehide", () => announce({ hasLeft: true }));
addEventListener("pageshow", ({ persisted }) => persisted && announce({ isNew: true }));

// A list is lost with its tab if it is not the stored one, or once another tab stores its own.
addEventListener("beforeunload", (event) => {
  const differs = (list) => JSON.stringify(list) !== JSON.stringify(ownList());
  if (answers().length && [storedList, ...otherLists.values()].some(differs)) event.preventDefault();
});
