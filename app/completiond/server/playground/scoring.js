// The Score and Compare modes, both on /v1/loglikelihood. Their results are not stored.

import { call } from "./api.js";
import { answers } from "./continuations.js";
import { byId, counted, element, refresh } from "./dom.js";
import { report } from "./messages.js";
import { chosen, served } from "./model.js";
import { start, wasStopped } from "./runs.js";
import { Refusal, adapter, alternativeCount } from "./settings.js";
import { copyButtons } from "./snippets.js";
import { alternativesOf, commonPrefix, marksOf, percent, splitAt, wholeSlice } from "./tokens.js";
import { current, finishEdit } from "./versions.js";
import { wordTable } from "./words.js";

const ROUTE = "v1/loglikelihood";
const PAUSE_MS = 200;
const CONTEXT_SHOWN = 24;
let scored = null;
let compared = null;

const figure = (name, value) => element("div", {}, element("dt", {}, name), element("dd", {}, value));

export const scoreNotes = () => scored?.notes ?? [];
export const compareNotes = () => compared?.notes ?? [];

export function score() {
  const { text } = current;
  const asked = adapter;
  finishEdit();
  start("score", async (run) => {
    if (!text) throw new Refusal("There is no text to score.");
    const request = { model: chosen(), continuations: text, detail: "tokens" };
    const { data: [row], warnings } = await call(ROUTE, request, run.controller);
    // An empty prompt shows which ids start a document, and so came before those that were scored.
    const empty = { prompt: "", max_tokens: 0, return_token_ids: true };
    const [{ prompt_token_ids }] = (await call("v1/completions", empty, run.controller)).choices;
    const { tokens: bos } = await call("tokenize", { prompt: "" }, run.controller);
    const texts = splitAt(text, row.tokens.map(({ offset }, index) => (index ? offset : 0)));
    const tokens = row.tokens.map(({ id, token, logprob }, index) => {
      return { id, label: token, logprob, text: texts[index], top: [] };
    });
    scored = { text, start: 0, tokens, prompt_ids: prompt_token_ids, model: served.root, request };
    Object.assign(scored, { adapter: asked, bos, marks: marksOf(scored), notes: new Set(warnings) });
    const figures = element(
      "dl",
      {},
      figure("Perplexity", row.perplexity.toFixed(2)),
      figure("Bits per byte", row.bits_per_byte.toFixed(3)),
      figure("Logprob", row.logprob.toFixed(2)),
      figure("Tokens", row.token_count.toLocaleString("en")),
    );
    show("score-result", element("div", {}, figures, wordTable(ROUTE, scored)), "", request);
  });
}

function show(id, body, note, request) {
  const buttons = copyButtons(ROUTE, () => request);
  byId(id).replaceChildren(body, element("footer", {}, element("span", {}, note), ...buttons));
  byId(id).scrollIntoView({ block: "nearest" });
}

export function scoreMarks() {
  if (scored?.adapter !== adapter) return [];
  const unchanged = commonPrefix(scored.text, current.text);
  return scored.marks.filter(({ end }) => end <= unchanged);
}

// The ids that the server scored a token after. Past the first window, each moves on by half, the
// last ends with the text, and all start with the BOS if the model has one.
function seenBefore({ prompt_ids, tokens, bos }, index) {
  const ids = [...prompt_ids, ...tokens.map(({ id }) => id)];
  const at = prompt_ids.length + index;
  const { window } = served;
  if (at < window) return ids.slice(0, at);
  const stride = Math.floor(window / 2);
  const end = Math.min(window + stride * Math.ceil((at + 1 - window) / stride), ids.length);
  return [...bos, ...ids.slice(end - window + bos.length, at)];
}

let timer = 0;
let fetching = null;
let wanted = null;

// A score has no alternatives, so they are fetched for a token once the caret rests on it. After
// a failure they are asked for again when the page is next drawn, as it is after a click or a change.
export function fetchAlternatives(mark) {
  const part = mark && mark.source === scored ? mark.tokens.findIndex(({ top }) => !top.length) : -1;
  const token = mark?.tokens[part];
  if (token === wanted) return;
  wanted = token;
  clearTimeout(timer);
  fetching?.abort();
  if (!token) return;
  const { request } = scored;
  const controller = (fetching = new AbortController());
  timer = setTimeout(async () => {
    const index = mark.first + part;
    const prompt = seenBefore(mark.source, index);
    try {
      const next = { model: request.model, prompt, max_tokens: 1, temperature: 0, ignore_eos: true };
      const listed = { logprobs: alternativeCount(), return_token_ids: true };
      const reply = await call("v1/completions", { ...next, ...listed }, controller);
      // The token keeps its score's value, from which a second computation can differ a little.
      const { id, label, logprob } = token;
      const others = alternativesOf(reply.choices[0].logprobs, 0).filter((each) => each.id !== id);
      token.top = [...others, { id, label, logprob }].sort((a, b) => b.logprob - a.logprob);
      refresh();
    } catch (error) {
      if (wasStopped(controller)) return;
      wanted = null;
      report(error);
    }
  }, PAUSE_MS);
}

// The end of the context is shown too, which makes a missing space plain to see.
function ranked(context, continuation, row) {
  const tail = wholeSlice(context, Math.max(context.length - CONTEXT_SHOWN, 0), context.length);
  const lead = tail.length < context.length ? `…${tail.trimStart()}` : tail;
  const oneLine = (text) => text.replaceAll("\n", "↵");
  const text = element("p", { dir: "auto" }, element("span", {}, oneLine(lead)));
  text.append(element("strong", {}, oneLine(continuation)));
  const bar = element("div", { className: "bar" });
  bar.style.setProperty("--share", `${100 * row.probability}%`);
  const facts = `logprob ${row.logprob.toFixed(2)} · ${counted(row.token_count, "token")}`;
  const share = element("b", {}, percent(row.probability));
  return element("li", {}, text, share, bar, element("small", {}, facts));
}

export function compare() {
  const context = current.text;
  const continuations = answers();
  const asked = { text: context, adapter, list: JSON.stringify(continuations) };
  finishEdit();
  start("compare", async (run) => {
    if (!continuations.length) throw new Refusal("Write the continuations to compare, one a line.");
    const request = { model: chosen(), context, continuations };
    const { data, overlap, warnings } = await call(ROUTE, request, run.controller);
    const rows = data.toSorted((one, other) => other.logprob - one.logprob);
    const items = rows.map((row) => ranked(context, continuations[row.index], row));
    const note = overlap
      ? `The text's last ${JSON.stringify(overlap)} is scored with each continuation.`
      : "Each bar is a share among these continuations.";
    compared = { ...asked, notes: warnings };
    show("compare-result", element("ol", {}, ...items), note, request);
  });
}

export function draw() {
  const outdated = (result) => result && (result.text !== current.text || result.adapter !== adapter);
  const relisted = compared && compared.list !== JSON.stringify(answers());
  byId("score-outdated").hidden = !outdated(scored);
  byId("compare-outdated").hidden = !(outdated(compared) || relisted);
}
