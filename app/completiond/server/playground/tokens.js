// Tokens as the page shows them: grouped into whole characters, and tinted by probability.

const FLOORS = [0.5, 0.2, 0.05, 0.01, 0];
const CONTINUES_A_CHARACTER = /^bytes:\\x[89ab]/;

export const totalLogprob = (tokens) => tokens.reduce((sum, token) => sum + token.logprob, 0);

export const tint = (logprob) =>
  `token tint-${FLOORS.findIndex((floor) => Math.exp(logprob) >= floor)}`;

export const bits = (logprob) => `${Math.abs(logprob / Math.LN2).toFixed(1)} bits`;

export function percent(probability) {
  const value = 100 * probability;
  return value < 0.01 ? "<0.01%" : `${value.toFixed(value < 1 ? 2 : 1)}%`;
}

export const visible = (label) =>
  label.replace(/^bytes:(?=.*\\x)/s, "").replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "⇥");

export function bytesOf(label) {
  if (/^token_id:\d+$/.test(label)) return new Uint8Array();
  if (!label.startsWith("bytes:")) return new TextEncoder().encode(label);
  const spelt = label.slice("bytes:".length).match(/\\x[\da-f]{2}|./g) ?? [];
  return Uint8Array.from(spelt, (each) => (each[1] ? parseInt(each.slice(2), 16) : each.charCodeAt()));
}

// Bytes that make no character are decoded as U+FFFD, which the model would go on to imitate.
export const whole = (text, label = "") => (label.includes("\ufffd") ? text : text.replaceAll("\ufffd", ""));

// The text of each token. The server's offsets count code points, and the first is the text's start.
export function splitAt(text, offsets) {
  const points = [...text];
  const starts = offsets.map((offset) => offset - offsets[0]);
  return starts.map((start, index) => points.slice(start, starts[index + 1]).join(""));
}

// The alternatives of the token at `index` of a reply, best first.
export function alternativesOf({ top_logprobs, top_token_ids }, index) {
  return Object.entries(top_logprobs[index])
    .map(([label, logprob]) => ({ id: top_token_ids[index][label], label, logprob }))
    .sort((one, other) => other.logprob - one.logprob);
}

// A mark is a range of the text, with the tokens that spell it. `source` is a version or a score,
// and `first` is the index of the mark's first token in it.
export function marksOf(source) {
  const marks = [];
  let end = source.start;
  source.tokens.forEach((token, first) => {
    if (!(marks.length && CONTINUES_A_CHARACTER.test(token.label))) {
      marks.push({ source, first, start: end, tokens: [] });
    }
    end += token.text.length;
    marks.at(-1).tokens.push(token);
    marks.at(-1).end = end;
  });
  return marks.filter((mark) => mark.end > mark.start);
}

const characters = new Intl.Segmenter(undefined, { granularity: "grapheme" });
const words = new Intl.Segmenter(undefined, { granularity: "word" });

function endOfSegment(segments, at) {
  const found = segments.containing(at - 1);
  return found ? found.index + found.segment.length : at;
}

// The first place from `at` on that is not inside a word, or not inside a character.
export const endOfWord = (text, at) => Math.min(endOfSegment(words.segment(text), at), text.length);
export const endOfCharacter = (text, at) => endOfSegment(characters.segment(text), at);

export const startOfCharacter = (text, at) => characters.segment(text).containing(at)?.index ?? at;

// A slice, widened so that it splits nothing that a reader sees as one character.
export const wholeSlice = (text, start, end) => text.slice(startOfCharacter(text, start), endOfCharacter(text, end));

export function commonPrefix(one, other) {
  let length = 0;
  while (length < one.length && one[length] === other[length]) length++;
  return length;
}

// `after` is `before` with `removed` characters at `start` replaced by `added` others.
export function difference(before, after, start = commonPrefix(before, after)) {
  const most = Math.min(before.length, after.length) - start;
  let tail = 0;
  while (tail < most && before.at(-1 - tail) === after.at(-1 - tail)) tail++;
  return { start, removed: before.length - start - tail, added: after.length - start - tail };
}
