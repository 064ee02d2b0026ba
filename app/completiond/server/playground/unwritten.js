// A browser drops the writes that are still waiting for its database when a page is left. Their
// versions wait in localStorage instead, which is written at once, until a page has stored them.

import { FORMAT, VERSION, inspect } from "./format.js";

const PREFIX = `${FORMAT}-${VERSION}-unwritten-`;

// Without a version, it forgets the one of that id.
export function put(id, version) {
  try {
    localStorage.removeItem(PREFIX + id);
    if (version) localStorage.setItem(PREFIX + id, JSON.stringify(version));
  } catch {
    // It is full or switched off, which leaves only the database.
  }
}

export function all() {
  try {
    const items = Object.keys(localStorage).filter((item) => item.startsWith(PREFIX));
    return inspect({ versions: items.map((item) => JSON.parse(localStorage[item])) }).sound.versions;
  } catch {
    return [];
  }
}
