// The requests in flight. Each goes on until it ends or Stop is pressed, whatever else is started.

import { refresh } from "./dom.js";
import { clear, report, withdraw } from "./messages.js";
import { lookUp, served } from "./model.js";
import { Refusal } from "./settings.js";

// A browser opens six connections to a host, and the health probe needs one of them.
const MOST_RUNS = 4;

export const runs = new Set();

export const wasStopped = ({ signal }) => signal.reason?.name === "AbortError";

// `work` gets the run. Its `about` holds what it is working on: versions, or the name of a mode.
export async function start(about, work) {
  clear();
  if (runs.size >= MOST_RUNS) {
    return report(new Refusal(`${MOST_RUNS} requests are running. Wait for one, or press Stop.`, "runs"));
  }
  const run = { controller: new AbortController(), about: new Set([about]) };
  runs.add(run);
  refresh();
  try {
    if (!served) await lookUp(run.controller);
    await work(run);
  } catch (error) {
    if (!wasStopped(run.controller)) report(error);
  }
  run.controller.abort();
  runs.delete(run);
  withdraw("runs");
  refresh();
}

export const isBusy = (subject) => [...runs].some((run) => run.about.has(subject));

export function stopAll() {
  for (const run of runs) run.controller.abort();
}
