// Keeps the document in IndexedDB, whose version number is the format's. Each version is a record
// of its own that only the tab which made it changes, so tabs cannot overwrite each other's text.

import { button, byId, download, element } from "./dom.js";
import { FORMAT, VERSION, inspect, newer } from "./format.js";
import * as unwritten from "./unwritten.js";

const STORE = "document";
const channel = new BroadcastChannel(`${FORMAT}-${VERSION}`);
// Records by key until their write has succeeded. `undefined` stands for a deletion.
const unsaved = new Map();
const failed = new Set();
let database = null;

const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

function warn(reason, ...buttons) {
  const text = `${reason} New work is not being saved: use Export to keep it.`;
  byId("unsaved").hidden = false;
  if (byId("unsaved").firstChild?.textContent === text) return;
  byId("unsaved").replaceChildren(element("span", {}, text), ...buttons);
}

async function open() {
  const request = indexedDB.open(FORMAT);
  request.onupgradeneeded = () => request.result.createObjectStore(STORE);
  const opened = await result(request);
  opened.onversionchange = () => {
    opened.close();
    database = null;
    warn("Another tab has replaced the stored document.");
  };
  return opened;
}

async function records(opened, name) {
  const store = opened.transaction(name).objectStore(name);
  const [keys, values] = await Promise.all([store.getAllKeys(), store.getAll()].map(result));
  return keys.map((key, index) => [key, values[index]]);
}

async function read(opened) {
  const names = [...opened.objectStoreNames];
  const all = (await Promise.all(names.map((name) => records(opened, name)))).flat();
  const named = ([key]) => ["current", "settings", "continuations"].includes(key);
  const versions = all.filter((record) => !named(record)).map(([, value]) => value);
  const parts = Object.fromEntries(all.filter(named));
  return { format: FORMAT, version: opened.version, ...parts, versions };
}

// What cannot be read in full is never written to, unless the user asks to replace it.
// `everything` gives the records that the page would replace it with.
export async function load(everything) {
  try {
    const opened = await open();
    const stored = await read(opened);
    const isNewer = stored.version > VERSION;
    const { sound, damaged } = inspect(isNewer ? { versions: [] } : stored);
    if (isNewer || damaged.length) {
      opened.close();
      const fault = isNewer ? newer(stored.version) : `is damaged at ${damaged[0]}`;
      warn(
        `The stored document ${fault}. It has been left as it is.`,
        button("Download it", () => download("playground-stored.json", stored)),
        button("Replace it", () => replace(everything)),
      );
      return sound;
    }
    database = opened;
    const left = unwritten.all();
    save(left.map((version) => [version.id, version]));
    return { ...sound, versions: [...sound.versions, ...left] };
  } catch (error) {
    warn(`This browser's storage cannot be opened (${error.name}).`);
    return { versions: [] };
  }
}

async function replace(everything) {
  if (!confirm("Delete the stored document, and store what this page shows in its place?")) return;
  await result(indexedDB.deleteDatabase(FORMAT));
  database = await open();
  save(everything());
}

// Takes [key, value] pairs, stores them, and tells the other tabs.
export function save(changes) {
  persist(changes);
  channel.postMessage(changes);
}

// Writes them, along with any whose write has failed before.
export function persist(changes) {
  const attempt = {};
  const batch = new Map([...failed].map((key) => [key, unsaved.get(key).value]));
  for (const [key, value] of changes) batch.set(key, value);
  for (const [key, value] of batch) unsaved.set(key, { value, attempt });
  failed.clear();
  // A full storage still takes deletions, if they have a transaction to themselves.
  for (const deleting of [true, false]) {
    const part = [...batch].filter(([, value]) => (value === undefined) === deleting);
    if (part.length) write(part, attempt);
  }
}

function write(changes, attempt) {
  const latest = () => changes.map(([key]) => key).filter((k) => unsaved.get(k)?.attempt === attempt);
  const fail = (error) => {
    for (const key of latest()) failed.add(key);
    if (!database) return;
    const full = error?.name === "QuotaExceededError";
    warn(full ? "This browser's storage is full." : `This browser's storage failed (${error?.name}).`);
  };
  if (!database) return fail();
  try {
    const transaction = database.transaction(STORE, "readwrite");
    const store = transaction.objectStore(STORE);
    for (const [key, value] of changes) {
      if (value === undefined) store.delete(key);
      else store.put(value, key);
    }
    transaction.onabort = () => fail(transaction.error);
    transaction.oncomplete = () => {
      for (const key of latest()) {
        unsaved.delete(key);
        unwritten.put(key);
      }
      if (database && !unsaved.size) byId("unsaved").hidden = true;
    };
    // Without this, the write would be lost if the page closed before its next task.
    transaction.commit();
  } catch (error) {
    fail(error);
  }
}

// What arrives while the document is being read may be newer than what is read.
const early = [];
channel.onmessage = (message) => early.push(message);

export function onOtherTab(apply) {
  channel.onmessage = ({ data }) => apply(new Map(data));
  early.splice(0).forEach(channel.onmessage);
}

// Call it last, as the page is left.
export function leave() {
  if (!database) return;
  for (const [key, { value }] of unsaved) if (key.startsWith("v")) unwritten.put(key, value);
}

addEventListener("beforeunload", (event) => {
  if ([...failed].some((key) => key !== "current")) event.preventDefault();
});
