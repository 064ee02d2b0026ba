// What belongs to one tab: the version that it shows, its settings and its continuations. The
// stored document has the last of each that any tab changed, which is where a new tab starts.

import { FORMAT, VERSION, inspect } from "./format.js";
import { save } from "./storage.js";

const ITEM = `${FORMAT}-${VERSION}`;
const own = {};

function keep(parts) {
  Object.assign(own, parts);
  try {
    // If the new state does not fit, an old one must not outrank the stored document.
    sessionStorage.removeItem(ITEM);
    sessionStorage.setItem(ITEM, JSON.stringify(own));
  } catch {
    // A reload then starts as a new tab does.
  }
}

// `shared` is what the stored document gets, where that differs from what the tab keeps.
export function remember(parts, shared = parts) {
  keep(parts);
  save(Object.entries(shared));
}

function recalled() {
  try {
    return inspect({ ...JSON.parse(sessionStorage.getItem(ITEM)), versions: [] }).sound;
  } catch {
    return {};
  }
}

// The stored document as this tab left it.
export function resume(stored) {
  const { current, settings = {}, continuations = "" } = { ...stored, ...recalled() };
  keep({ current, settings, continuations });
  return { ...own, versions: stored.versions };
}
