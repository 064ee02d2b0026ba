// The document's format, stored or exported. docs/reference/playground.md describes it.

export const FORMAT = "completiond-playground";
export const VERSION = 1;

const string = (value) => typeof value === "string";
const count = (value) => Number.isSafeInteger(value) && value >= 0;
const object = (value) => typeof value === "object" && value !== null && !Array.isArray(value);
const optional = (check) => (value) => value === undefined || check(value);
const listOf = (check) => (value) => Array.isArray(value) && value.every(check);
const mapOf = (check) => (value) => object(value) && Object.values(value).every(check);
const shape = (checks) => (value) =>
  object(value) && Object.entries(checks).every(([name, check]) => check(value[name]));

const scalar = (value) => ["string", "number", "boolean"].includes(typeof value);
const alternative = { id: count, label: string, logprob: Number.isFinite };
const token = shape({ ...alternative, text: string, top: listOf(shape(alternative)) });
const request = mapOf((field) => scalar(field) || listOf(string)(field));

const anyVersion = shape({
  id: (id) => string(id) && id.startsWith("v"),
  parent: optional(string),
  created: Number.isFinite,
  text: string,
  start: count,
});

const sample = shape({
  round: string,
  model: string,
  prompt_ids: listOf(count),
  tokens: listOf(token),
  picked: count,
  request: optional(request),
  replays: optional(string),
  ending: string,
  stop: optional(string),
});

function isVersion(version) {
  if (!anyVersion(version) || version.start > version.text.length) return false;
  if (version.tokens === undefined) return true;
  if (!sample(version) || version.picked > version.tokens.length) return false;
  return version.text.startsWith(version.tokens.map(({ text }) => text).join(""), version.start);
}

const PARTS = { current: string, settings: mapOf(scalar), continuations: string };

// Splits a document into what can be used, and a description of each part that cannot.
export function inspect(document) {
  const sound = { versions: [] };
  const damaged = [];
  for (const [name, check] of Object.entries(PARTS)) {
    if (check(document[name])) sound[name] = document[name];
    else if (document[name] !== undefined) damaged.push(`"${name}"`);
  }
  const ids = new Set();
  if (!Array.isArray(document.versions)) damaged.push('"versions"');
  else {
    document.versions.forEach((version, index) => {
      if (isVersion(version) && !ids.has(version.id)) sound.versions.push(version);
      else damaged.push(`entry ${index + 1} of "versions"`);
      ids.add(version?.id);
    });
  }
  return { sound, damaged };
}

export const newer = (version) =>
  `is in format ${version}, from a newer completiond, and this page reads format ${VERSION}`;
