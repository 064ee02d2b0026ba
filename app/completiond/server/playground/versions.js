// The document: a tree of versions, one of which is in the editor. Each version holds its whole
// text, so that it survives whatever happens to the others.

import { refresh } from "./dom.js";
import { onOtherTab, persist, save } from "./storage.js";
import { remember } from "./tab.js";
import { commonPrefix, difference, marksOf } from "./tokens.js";

const LARGE_DELETION = 80;

export const versions = new Map();
export let current = null;
// The edit that typing goes on changing. Every other edit is final.
let draft = null;
let latest = 0;
const removedHere = new Set();

export const newId = () => `v${crypto.getRandomValues(new BigUint64Array(1))[0].toString(36)}`;

export const inOrder = () => [...versions.values()].sort((a, b) => a.created - b.created);

// A parent must be older than its child, so no file can make a cycle.
export function parentOf(version) {
  const parent = versions.get(version.parent);
  return parent?.created < version.created ? parent : undefined;
}

export function lineage(version) {
  const line = [];
  for (let each = version; each; each = parentOf(each)) line.push(each);
  return line;
}

export function store(...changed) {
  const kept = changed.filter((version) => versions.has(version.id));
  if (kept.length) save(kept.map((version) => [version.id, version]));
}

function keep(version) {
  versions.set(version.id, version);
  latest = Math.max(latest, version.created);
  return version;
}

export const add = (fields) =>
  keep({ id: newId(), created: Math.max(Date.now(), latest + 1), ...fields });

export function select(version) {
  current = version;
  draft = null;
  remember({ current: version.id });
}

export function finishEdit() {
  draft = null;
}

export function startText(text) {
  select(add({ text, start: 0 }));
  store((draft = current));
}

// `removed` counts the characters that this change took away.
export function edit(text, removed) {
  if (!draft || removed > LARGE_DELETION) {
    select(add({ parent: current.id }));
    draft = current;
  }
  const parent = parentOf(draft);
  if (parent?.text === text) return remove([draft]);
  store(Object.assign(draft, { text, start: commonPrefix(parent?.text ?? "", text) }));
}

// Shows a text again: in the version that had it, or else as an edit of that version. A draft that
// this leaves is dropped, so going back and forth does not fill the tree, and returns to its old
// place when it is needed. But before much of the `newest` state is undone, that is made final,
// since the next edit or reload will end the chance to redo it.
export function returnTo({ version, text }, newest) {
  if (newest.version === draft && difference(newest.text, text).removed > LARGE_DELETION) {
    edit(newest.text, 0);
    finishEdit();
  }
  const wasDropped = !versions.has(version.id);
  if (wasDropped) {
    removedHere.delete(version.id);
    store(keep(version));
  }
  if (version !== draft) {
    if (draft) remove([draft]);
    select(versions.get(version.id));
  }
  if (current.tokens) return;
  if (wasDropped) draft = current;
  if (current.text !== text) edit(text, 0);
}

export function subtree(root) {
  const found = new Set([root]);
  for (const version of inOrder()) if (found.has(parentOf(version))) found.add(version);
  return [...found];
}

export function remove(doomed) {
  const line = lineage(current);
  for (const { id } of doomed) {
    versions.delete(id);
    removedHere.add(id);
  }
  save(doomed.map(({ id }) => [id, undefined]));
  if (versions.has(current.id)) return;
  const next = line.find((version) => versions.has(version.id)) ?? inOrder().at(-1);
  if (next) select(next);
  else startText("");
}

// A token keeps its tint for as long as the text before it is what the model saw.
export function marksIn(version) {
  const parts = [];
  let limit = version.text.length;
  for (const each of lineage(version)) {
    if (each.tokens && each.start < limit) parts.push(marksOf(each).filter((m) => m.end <= limit));
    limit = Math.min(limit, each.start);
  }
  return parts.reverse().flat();
}

export function restore(document, example) {
  document.versions.forEach(keep);
  const shown = versions.get(document.current) ?? inOrder().at(-1);
  if (shown) select(shown);
  else startText(example);
}

const contentOf = ({ created, parent, text, ending }) => JSON.stringify([created, parent, text, ending]);

// Adds those of another document's versions that we lack. One that differs from ours of the same id
// gets a new id, so a later import has to know it by its content.
export function merge(document) {
  const known = new Map(inOrder().map((version) => [contentOf(version), version]));
  const ids = new Map();
  const added = [];
  for (const given of document.versions.toSorted((a, b) => a.created - b.created)) {
    const version = { ...given };
    if (ids.has(given.parent)) version.parent = ids.get(given.parent);
    const ours = known.get(contentOf(version));
    if (!ours) added.push(keep(versions.has(given.id) ? { ...version, id: newId() } : version));
    ids.set(given.id, (ours ?? added.at(-1)).id);
  }
  save(added.map((version) => [version.id, version]));
  select(versions.get(ids.get(document.current)) ?? added.at(-1) ?? current);
  return added.length;
}

// What a tab shows is not another's to change. So a draft is final once another tab shows it, and
// a tab stores its version again if another deletes it.
export function followOtherTabs(warn) {
  onOtherTab((changes) => {
    if (draft && changes.get("current") === draft.id) draft = null;
    for (const [key, version] of changes) {
      if (!key.startsWith("v")) continue;
      if (version) {
        keep(Object.assign(versions.get(key) ?? {}, version));
        if (!removedHere.delete(key)) continue;
        // Our deletion may reach the database after the other tab's write. That tab is not told,
        // since it may have added to the version by now.
        persist([[key, version]]);
        warn("A version that you deleted stays, since another tab shows it.");
      } else if (key === current.id) store(current);
      else versions.delete(key);
    }
    refresh();
  });
}
