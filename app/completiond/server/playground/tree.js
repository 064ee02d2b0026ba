// The tree of versions, as an outline.

import { arrowKeys, button, byId, element, refresh, setChildren, setText } from "./dom.js";
import * as editor from "./editor.js";
import { commonPrefix, difference, startOfCharacter, wholeSlice } from "./tokens.js";
import { current, inOrder, lineage, parentOf, select } from "./versions.js";

const EXCERPT = 80;
const list = byId("tree");
const rows = new WeakMap();
let revealed = null;

export function choose(version) {
  select(version);
  refresh();
  editor.reveal(version.start);
}

// The child with the most descendants carries its parent's line on, and the others are indented
// before it. So a text that forks in every round does not drift to the right.
function outline() {
  const ordered = inOrder();
  const children = Map.groupBy(ordered, parentOf);
  const sizes = new Map();
  for (const version of ordered.toReversed()) {
    const below = children.get(version) ?? [];
    sizes.set(version, below.reduce((sum, child) => sum + sizes.get(child), 1));
  }
  const lines = [];
  const stack = children.get(undefined).map((version) => ({ version, depth: 0 })).reverse();
  while (stack.length) {
    const { version, depth } = lines[lines.push(stack.pop()) - 1];
    const below = children.get(version) ?? [];
    const largest = below.reduce((a, b) => (sizes.get(b) > sizes.get(a) ? b : a), below[0]);
    const main = below.length === 1 || sizes.get(largest) > 1 ? largest : null;
    if (main) stack.push({ version: main, depth });
    for (const side of below.toReversed()) {
      if (side !== main) stack.push({ version: side, depth: depth + 1, forks: true });
    }
  }
  return lines;
}

function describe(version) {
  const parent = parentOf(version);
  const excerpt = (text, start, length = EXCERPT) =>
    wholeSlice(text, start, start + Math.min(length, EXCERPT)).replaceAll("\n", "↵").trim();
  if (!parent) return ["text", excerpt(version.text, 0) || "Empty"];
  if (version.tokens) {
    const kind = version.replays ? "replay" : version.picked || !version.request ? "branch" : "sample";
    return [kind, excerpt(version.text, version.start) || (version.ending === "end" ? "End of text" : "…")];
  }
  // Two emoji can begin alike, so the common prefix may end inside one.
  const start = startOfCharacter(version.text, commonPrefix(parent.text, version.text));
  const { removed, added } = difference(parent.text, version.text, start);
  if (!added) return ["deletion", excerpt(parent.text, start, removed) || "A space"];
  return ["edit", excerpt(version.text, start, added) || "A space"];
}

function rowOf(version) {
  if (!rows.has(version)) {
    const [kind, label] = [element("small"), element("span", { dir: "auto" })];
    const node = button(label, () => choose(version), { className: "" });
    node.append(" ", kind);
    rows.set(version, { node, kind, label });
  }
  const row = rows.get(version);
  const parent = parentOf(version);
  if (row.text !== version.text || row.ending !== version.ending || row.parent !== parent) {
    const [kind, label] = describe(version);
    Object.assign(row, { text: version.text, ending: version.ending, parent });
    setText(row.kind, (row.node.dataset.kind = kind));
    setText(row.label, label);
  }
  return row.node;
}

export function draw() {
  const path = new Set(lineage(current));
  const focused = list.contains(document.activeElement);
  const nodes = outline().map(({ version, depth, forks }) => {
    const node = rowOf(version);
    node.classList.toggle("forks", Boolean(forks));
    node.classList.toggle("on-path", path.has(version));
    node.style.setProperty("--depth", depth);
    node.ariaCurrent = version === current ? "true" : null;
    node.tabIndex = version === current ? 0 : -1;
    return node;
  });
  setChildren(list, nodes);
  const { node } = rows.get(current);
  if (focused && !list.contains(document.activeElement)) node.focus({ preventScroll: true });
  if (revealed === current) return;
  revealed = current;
  // `scrollIntoView` would also scroll the page, away from the text on a phone.
  const [row, box] = [node, list].map((each) => each.getBoundingClientRect());
  if (row.top < box.top || row.bottom > box.bottom) list.scrollTop += row.top - box.top - box.height / 2;
}

arrowKeys(list, ["ArrowUp", "ArrowDown"], (node) => node.click());
