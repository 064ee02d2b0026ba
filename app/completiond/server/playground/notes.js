// What there is to say about a sample besides its text. It is shown whenever that sample is.

import { versions } from "./versions.js";

const CUT = "The text has outgrown the window, so the model did not see its start.";
// The server's warnings about the samples that this page has asked for. They are not stored.
const warned = new WeakMap();

export const keepWarnings = (version, warnings) => warned.set(version, warnings);
export const tellsOfCut = (warnings) => warnings.some((text) => text.includes("` removed "));

// A sample's request only keeps this field if the model saw a text that was cut.
export const wasCut = ({ request }) => request?.keep_first_tokens !== undefined;

// Why a sample has the very text of one from an earlier round, unless that is by chance.
function repetition(version) {
  const { parent, round, created, text, request, replays, ending } = version;
  if (!request || replays || ending === "unfinished") return null;
  const isEarlierTry = (each) => each.parent === parent && each.round !== round && each.created < created;
  const twins = [...versions.values()].filter((each) => each.request && isEarlierTry(each) && each.text === text);
  if (!twins.length) return null;
  if (request.temperature === 0) return "`temperature` is 0. Raise it";
  if (request.top_k === 1) return "`top_k` is 1. Raise it";
  return twins.some((each) => each.request.seed === request.seed) ? "`seed` is fixed. Clear it" : null;
}

export function notesOn(version) {
  const notes = [...(warned.get(version) ?? [])];
  if (wasCut(version) && !tellsOfCut(notes)) notes.push(CUT);
  const reason = repetition(version);
  if (reason) notes.push(`This sample repeats an earlier one, because ${reason} to get another.`);
  return notes;
}
