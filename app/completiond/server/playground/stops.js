// Going on from where a stop string ended a sample. The stop is put back, or the model would only
// write it again.

import { lines } from "./escapes.js";
import { fields } from "./settings.js";
import { difference } from "./tokens.js";
import { inOrder, lineage } from "./versions.js";

const LONGEST_WORD = 40;

// The stop string that ended a version, if one did.
const stopOf = ({ ending, request, stop }) =>
  ending === "stop" && [request?.stop].flat().includes(stop) ? stop : "";

// Whether an edited text still ends as the sample did: in its last word and the signs after that.
// The signs will do if only the sample was edited, since any other text may end in a full stop too.
function endsAlike(sample, text) {
  const [ending, signs] = sample.text.slice(-LONGEST_WORD).match(/[\p{L}\p{N}]*([^\p{L}\p{N}]*)$/u);
  const { start, removed } = difference(sample.text, text);
  const needed = signs && start >= sample.start ? signs : ending;
  return text === sample.text || sample.text.length - start - removed >= Math.max(needed.length, 1);
}

// The text to continue a version with, and whether it ends in the stop of its latest sample.
export function pastStop(version) {
  const sample = lineage(version).find(({ tokens }) => tokens);
  const stop = sample ? stopOf(sample) : "";
  if (!stop) return { text: version.text, isPastStop: false };
  const text = version.text + (endsAlike(sample, version.text) ? stop : "");
  return { text, isPastStop: text.endsWith(stop) };
}

// Whether a stop that is still set left every sample of this one's round empty.
export function isStuckAtStop({ round }) {
  const stops = lines(fields.stop.value);
  const isEmpty = (sample) => !sample.picked && sample.text.length === sample.start;
  const samples = inOrder().filter((each) => each.round === round);
  return samples.every((sample) => isEmpty(sample) && stops.includes(stopOf(sample)));
}
