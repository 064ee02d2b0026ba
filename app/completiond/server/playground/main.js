// The form: turns it into requests, runs one at a time, and reports what went wrong.

import * as alternatives from "./alternatives.js";
import { Refusal, call, chunks } from "./api.js";
import { byId, element } from "./dom.js";
import { Sample } from "./sample.js";
import { asCurl, asPython } from "./snippets.js";
import { LEGENDS } from "./tint.js";

const form = byId("form");
const fields = form.elements;
let model = "";
let running = null;

const key = () => fields.key.value.trim();
const scoring = () => fields.mode.value === "score";

function sampling() {
  const request = {};
  for (const input of byId("sampling").querySelectorAll("input")) {
    const value = Number(input.value);
    if (input.validity.badInput || (input.name === "seed" && !Number.isSafeInteger(value))) {
      const kind = input.name === "seed" ? "a whole number below 2^53" : "a number";
      throw new Refusal(`${input.labels[0].textContent.trim()} should be ${kind}.`, input.name);
    }
    if (input.value.trim()) request[input.name] = value;
  }
  const escapes = { n: "\n", t: "\t", "\\": "\\" };
  const stops = form.querySelector("[name=stop]").value.split("\n").filter(Boolean);
  if (stops.length) request.stop = stops.map((stop) => stop.replace(/\\([nt\\])/g, (_, c) => escapes[c]));
  return request;
}

const logprobs = () => Math.max(1, Number(fields.logprobs.value));

function formRequest() {
  const own = scoring() ? { echo: true, max_tokens: 0 } : sampling();
  return { prompt: fields.prompt.value, ...own, logprobs: logprobs() };
}

function report(error) {
  for (const input of form.querySelectorAll("[aria-invalid]")) input.ariaInvalid = null;
  byId("error").hidden = !error;
  byId("error").textContent = error?.message ?? "";
  const input = [...fields].find((each) => error?.field && each.name === error.field);
  if (input) input.ariaInvalid = "true";
}

function warn(warnings) {
  byId("warnings").hidden = !warnings.length;
  byId("warnings").replaceChildren(...warnings.map((text) => element("li", {}, text.replaceAll("`", ""))));
}

// Show a run's samples after the sample `below`, or else in place of all that are there.
async function start(describe, below) {
  running?.abort();
  const controller = (running = new AbortController());
  const samples = new Map();
  const place = element("div");
  alternatives.hide();
  report(null);
  warn([]);
  byId("stop").disabled = false;
  byId("status").textContent = "Running…";
  let ending = "Stopped by you";
  try {
    const run = describe();
    for await (const chunk of chunks(run.request, key(), controller.signal)) {
      if (!samples.size) {
        if (below) below.node.after(place);
        else byId("samples").replaceChildren(place);
        for (let index = 0; index < (run.request.n ?? 1); index++) samples.set(index, new Sample(run, actions));
        place.append(...[...samples.values()].map((sample) => sample.node));
        warn(chunk.warnings ?? []);
      }
      const [choice] = chunk.choices;
      const sample = samples.get(choice.index);
      sample.add(choice);
      // The panel that held the focus is gone, so hand the focus to the token that was picked.
      if (run.branched && choice.prompt_token_ids) {
        sample.groups.at(-1)?.span.focus();
        alternatives.hide();
      }
    }
  } catch (error) {
    if (!controller.signal.aborted) {
      report(error);
      ending = "Failed";
    }
  }
  for (const sample of samples.values()) sample.end(ending);
  if (running === controller) {
    byId("stop").disabled = true;
    byId("status").textContent = "";
  }
}

const actions = {
  replay(sample) {
    const request = { ...sample.run.request, seed: sample.seed, n: 1 };
    start(() => ({ ...sample.run, request, original: sample.text }), sample);
  },
  // Ids and not text, so that the model sees exactly the tokens that were shown.
  branch(sample, position, id) {
    const prompt = [...sample.ids.slice(0, position), id];
    const from = sample.groups[0].tokens[0].position;
    const request = () => ({ ...sampling(), prompt, n: 1, echo: true, logprobs: logprobs() });
    start(() => ({ request: request(), given: sample.run.given, from, branched: true }), sample);
  },
};

form.onsubmit = (event) => {
  event.preventDefault();
  const shown = scoring() ? { given: "", from: 0, scoring: true } : { given: fields.prompt.value };
  start(() => ({ request: formRequest(), ...shown }));
};
form.onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    form.requestSubmit();
  }
};
byId("stop").onclick = () => running.abort();

async function copy(write) {
  let code;
  try {
    code = write(formRequest(), Boolean(key()), model);
    await navigator.clipboard.writeText(code);
    byId("status").textContent = "Copied";
  } catch (error) {
    if (!code) return report(error);
    // The clipboard is closed to pages on plain HTTP, except from loopback.
    byId("code").showModal();
    Object.assign(byId("code").querySelector("textarea"), { value: code }).select();
  }
}
byId("copy-curl").onclick = () => copy(asCurl);
byId("copy-python").onclick = () => copy(asPython);
byId("code").querySelector("button").onclick = () => byId("code").close();

function showMode() {
  const [title, ...bands] = LEGENDS[fields.mode.value];
  byId("legend-title").textContent = title;
  const items = bands.map((text, band) => element("li", { className: `tint-${band}` }, text));
  byId("legend").querySelector("ol").replaceChildren(...items);
  byId("run").textContent = scoring() ? "Score" : "Continue";
  byId("sampling").classList.toggle("idle", scoring());
}
byId("modes").onchange = showMode;

async function showModel() {
  try {
    const [served] = (await (await call("v1/models", key())).json()).data;
    model = served.id;
    byId("model").textContent = `${model} · ${served.max_model_len.toLocaleString("en")} tokens`;
    report(null);
  } catch (error) {
    report(error);
    if (error.code === "loading") setTimeout(showModel, 2000);
  }
}
fields.key.onchange = showModel;

showMode();
showModel();
