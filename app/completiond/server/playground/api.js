// Calls to the server. Failures are thrown as errors in plain words.

import { withdraw } from "./messages.js";
import { Refusal, key } from "./settings.js";

const PATIENCE_MS = 15_000;
const FROZEN = "The server has stopped answering. What it had written is kept.";

const isWords = (value) => typeof value === "string" && value.trim() !== "";

// A proxy in front of the server words its errors in any shape, or in none.
function refusal(reply, status) {
  const { message, param, code } = reply?.error ?? {};
  if (!isWords(message)) {
    const words = [reply?.error, reply?.message, reply?.detail].find(isWords);
    return new Refusal(`The server answered ${status}${words ? `: ${words}` : "."}`, "server");
  }
  if (code !== "invalid_api_key") return new Refusal(message, param ?? "server", code);
  if (key()) return new Refusal("The server does not accept this API key.", "key");
  return new Refusal("This server needs an API key. Enter it in the settings.", "key");
}

async function isWorking() {
  const probe = new AbortController();
  const timer = setTimeout(() => probe.abort(), PATIENCE_MS);
  try {
    const { status } = await (await fetch("health", { signal: probe.signal })).json();
    return !["stalled", "dead"].includes(status);
  } catch {
    return false;
  } finally {
    clearTimeout(timer);
  }
}

// A long prompt or a queue can keep a sound server silent for minutes. So a silence only ends the
// call if the health probe fails too. `heard` starts the wait anew.
function watchdog(controller) {
  let timer = 0;
  const heard = () => {
    clearTimeout(timer);
    const own = (timer = setTimeout(async () => {
      const working = await isWorking();
      if (timer !== own) return;
      if (working) heard();
      else controller.abort(new Refusal(FROZEN, "server"));
    }, PATIENCE_MS));
  };
  const end = () => {
    clearTimeout(timer);
    timer = 0;
  };
  heard();
  return { heard, end };
}

async function send(path, body, signal) {
  if (/[^ -~]/.test(key())) throw new Refusal("An API key has plain ASCII characters only.", "key");
  const headers = key() ? { Authorization: `Bearer ${key()}` } : {};
  const options = body ? { method: "POST", body: JSON.stringify(body) } : {};
  const response = await fetch(path, { ...options, headers, signal }).catch(() => {
    throw signal.reason ?? new Refusal("The server cannot be reached.", "server");
  });
  if (!response.ok) throw refusal(await response.json().catch(() => null), response.status);
  withdraw("server");
  return response;
}

const cutShort = (signal) => signal.reason ?? new Refusal("The connection ended before the reply did.", "server");

export async function call(path, body, controller = new AbortController()) {
  const watch = watchdog(controller);
  try {
    const response = await send(path, body, controller.signal);
    return await response.json().catch(() => Promise.reject(cutShort(controller.signal)));
  } finally {
    watch.end();
  }
}

export async function* chunks(request, controller) {
  const watch = watchdog(controller);
  try {
    const body = { ...request, stream: true, return_token_ids: true };
    const response = await send("v1/completions", body, controller.signal);
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let buffer = "";
    for (;;) {
      const { value, done } = await reader.read().catch(() => ({ done: true }));
      if (done) throw cutShort(controller.signal);
      const events = (buffer + value).split("\n\n");
      buffer = events.pop();
      for (const event of events.filter((text) => text.startsWith("data: "))) {
        if (event === "data: [DONE]") return;
        const chunk = JSON.parse(event.slice(6));
        if (chunk.error) throw refusal(chunk, "with an error");
        watch.heard();
        yield chunk;
      }
    }
  } finally {
    watch.end();
  }
}
