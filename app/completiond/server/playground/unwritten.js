// A browser drops the writes that are still waiting for its database when a page is left. Their
// versions wait in localStorage instead, which is written at once, for the next page to store.

import { FORMAT, VERSION, inspect } from "./format.js";

const PREFIX = `${FORMAT}-${VERSION}-unwritten-`;
const own = PREFIX + Math.random();

export function leave(versions) {
  if (!versions.length) return;
  localStorage.setItem(own, JSON.stringify({ format: FORMAT, version: VERSION, versions }));
  // A page that the Back button revives goes on changing them.
  addEventListener("pageshow", () => localStorage.removeItem(own), { once: true });
}

export function collect() {
  const found = [];
  try {
    for (const item of Object.keys(localStorage).filter((name) => name.startsWith(PREFIX))) {
      const text = localStorage.getItem(item);
      localStorage.removeItem(item);
      found.push(...inspect(JSON.parse(text)).sound.versions);
    }
  } catch {
    // The stored document must open even where localStorage is switched off.
  }
  return found;
}
