// Makes new versions from the model: samples that continue a text, branches, and replays.

import { chunks } from "./api.js";
import { byId, refresh, refreshSoon } from "./dom.js";
import * as editor from "./editor.js";
import { chosen, served } from "./model.js";
import { keepWarnings, tellsOfCut, wasCut } from "./notes.js";
import { start, wasStopped } from "./runs.js";
import { Refusal, sampling, setMode } from "./settings.js";
import { isStuckAtStop, pastStop } from "./stops.js";
import { alternativesOf, bytesOf, splitAt, whole } from "./tokens.js";
import { choose } from "./tree.js";
import { add, current, finishEdit, newId, select, store, versions } from "./versions.js";

const SAVE_EVERY_MS = 1000;

// The samples that this tab is still receiving.
export const growing = new Set();
// A new sample that the editor does not show, because the user typed or moved on before it ended.
let unseen = null;

export function draw() {
  if (unseen && (current.round === unseen.round || !versions.has(unseen.id))) unseen = null;
  byId("elsewhere").hidden = !unseen;
}

byId("elsewhere").querySelector("button").onclick = () => {
  setMode("write");
  choose(unseen);
  editor.focus();
};

// The request that gives this very version. A branch sends ids and not text, so that the model
// sees exactly the tokens that were shown.
export function requestOf({ request, text, start, prompt_ids, tokens, picked }) {
  const ids = () => [...prompt_ids, ...tokens.slice(0, picked).map(({ id }) => id)];
  return { ...request, prompt: picked ? ids() : text.slice(0, start) };
}

// The text stays exactly what the model saw, and may grow past the window. It is then cut in steps,
// between which the server has it cached.
const newRequest = () => ({
  model: chosen(),
  n: 1,
  ...sampling(),
  skip_special_tokens: false,
  keep_first_tokens: 0,
});

// What the samples of one round have in common before any has a token.
const opening = (parent, text) => ({
  parent: parent.id,
  round: newId(),
  model: served.root,
  text,
  start: text.length,
  prompt_ids: [],
  tokens: [],
  picked: 0,
  ending: "unfinished",
});

function extend(version, choice) {
  if (choice.prompt_token_ids && !version.picked) version.prompt_ids = choice.prompt_token_ids;
  if (choice.seed !== null) version.request.seed = choice.seed;
  const { tokens: labels, text_offset } = choice.logprobs;
  const texts = splitAt(choice.text, text_offset).map((text, index) => whole(text, labels[index]));
  version.text += labels.length ? texts.join("") : whole(choice.text);
  labels.forEach((label, index) => {
    const top = alternativesOf(choice.logprobs, index);
    version.tokens.push({ ...top.find((each) => each.label === label), text: texts[index], top });
  });
  if (!choice.finish_reason) return;
  const { finish_reason, stop_reason } = choice;
  if (finish_reason === "length") version.ending = "length";
  else if (stop_reason === null) version.ending = "end";
  else if (stop_reason === "banned_strings") version.ending = "banned";
  else Object.assign(version, { ending: "stop", stop: String(stop_reason) });
  growing.delete(version);
  store(version);
}

// Versions are only made once the server answers, so a refused request leaves none behind.
// `idsAreCut` says that the prompt is ids from a sample whose text was cut to fit the window.
async function stream(run, base, show, idsAreCut = false) {
  const { n = 1 } = base.request;
  // A sample's own seed comes with its first chunk.
  const { seed, ...request } = { ...base.request, n: 1 };
  const samples = [];
  const unfinished = () => samples.filter((sample) => growing.has(sample));
  const timer = setInterval(() => store(...unfinished()), SAVE_EVERY_MS);
  try {
    for await (const chunk of chunks(requestOf(base), run.controller)) {
      const first = !samples.length;
      if (first) {
        const { warnings = [] } = chunk;
        // Copied code is plainer without a field that did nothing.
        if (!idsAreCut && !tellsOfCut(warnings)) delete request.keep_first_tokens;
        while (samples.length < n) samples.push(add(structuredClone({ ...base, request })));
        for (const sample of samples) {
          growing.add(sample);
          keepWarnings(sample, warnings);
        }
        run.about.clear();
      }
      extend(samples[chunk.choices[0].index], chunk.choices[0]);
      if (first) {
        store(...samples);
        show(samples[0]);
      }
      if (!samples.some(({ id }) => versions.has(id))) return;
      refreshSoon();
    }
  } finally {
    clearInterval(timer);
    for (const sample of unfinished()) {
      sample.ending = wasStopped(run.controller) ? "stopped" : "failed";
      growing.delete(sample);
      store(sample);
    }
    if (samples.length && !base.replays) unseen = samples[0];
  }
}

// Shows the new version, unless the user has typed or moved to another one in the meantime.
function showing(reveal) {
  const asked = current;
  finishEdit();
  unseen = null;
  return (version) => {
    unseen = version;
    if (current !== asked) return;
    select(version);
    refresh();
    reveal(version);
  };
}

// A prompt of ids is never healed. After a stop, the first token may not stop the text again.
function requestFor({ picked }, isPastStop) {
  const request = newRequest();
  if (picked) delete request.token_healing;
  if (isPastStop && request.max_tokens !== 0) request.min_tokens = 1;
  return request;
}

export function continueText() {
  const parent = current;
  const { text, isPastStop } = pastStop(parent);
  const show = showing(editor.follow);
  start(parent, (run) => {
    const base = opening(parent, text);
    return stream(run, { ...base, request: requestFor(base, isPastStop) }, show);
  });
}

// A version as it was before the model wrote, with the tokens that were picked by hand.
function rewound({ id, created, stop, replays, ...version }) {
  const tokens = version.tokens.slice(0, version.picked);
  const text = version.text.slice(0, version.start) + tokens.map((token) => token.text).join("");
  return { ...version, tokens, text, ending: "unfinished" };
}

// If a stop left every sample of the round empty, the new ones start after that stop.
export function retry() {
  const old = current;
  const base = { ...rewound(old), round: newId() };
  const isStuck = isStuckAtStop(old);
  if (isStuck) Object.assign(base, { text: old.text + old.stop, start: old.start + old.stop.length });
  const show = showing(editor.follow);
  start(current, (run) => {
    if (base.picked) checkModel(base);
    const request = requestFor(base, isStuck || base.request?.min_tokens);
    return stream(run, { ...base, model: served.root, request }, show, base.picked && wasCut(old));
  });
}

export const replay = (version, show) =>
  start(null, (run) => {
    checkModel(version);
    return stream(run, { ...rewound(version), replays: version.id }, show, wasCut(version));
  });

function checkModel({ model }) {
  if (model === served.root) return;
  throw new Refusal(`These tokens are from ${model}, and this server has ${served.root}.`);
}

// Goes on from `alternative`, in place of the token at `part` of a mark.
export function branch({ source, first, start: from, tokens: spelt }, part, alternative) {
  const parent = versions.has(source.id) ? source : current;
  const before = current.text.slice(0, from);
  const show = showing((version) => {
    setMode("write");
    const pickedEnd = rewound(version).text.length;
    editor.point(Math.max(pickedEnd, version.start + 1), { afterWord: true });
  });
  start(current, async (run) => {
    checkModel(source);
    const ends = served.endIds.includes(alternative.id);
    // The bytes of an unfinished character stay in the decoder: the reply starts with all of it.
    const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
    const picked = [...spelt.slice(0, part), { ...alternative, top: spelt[part].top }];
    const tokens = (ends ? [] : picked).map((token) => ({
      ...token,
      text: whole(decoder.decode(bytesOf(token.label), { stream: true }), token.label),
    }));
    const base = {
      ...opening(parent, before),
      text: before + tokens.map(({ text }) => text).join(""),
      prompt_ids: [...source.prompt_ids, ...source.tokens.slice(0, first).map(({ id }) => id)],
      tokens,
      picked: tokens.length,
    };
    if (ends) {
      const version = add({ ...base, ending: "end" });
      store(version);
      return show(version);
    }
    await stream(run, { ...base, request: requestFor(base) }, show, wasCut(source));
  });
}
