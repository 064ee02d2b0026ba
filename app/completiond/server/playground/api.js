// Calls to the server. Failures are thrown as errors in plain words.

export class Refusal extends Error {
  constructor(message, field, code) {
    super(message.replaceAll("`", ""));
    Object.assign(this, { field, code });
  }
}

function refusal({ message, param, code }) {
  if (code === "invalid_api_key") {
    return new Refusal("This server needs a valid API key. Enter it in the settings.", "key");
  }
  return new Refusal(message, param, code);
}

export async function call(path, key, options = {}) {
  if (/[^ -~]/.test(key)) throw new Refusal("An API key has plain ASCII characters only.", "key");
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { ...options, headers }).catch((error) => {
    throw error.name === "AbortError" ? error : new Refusal("The server cannot be reached.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw refusal(body.error ?? { message: `The server answered ${response.status}.` });
}

export async function* chunks(request, key, signal) {
  const body = JSON.stringify({ ...request, stream: true, return_token_ids: true });
  const response = await call("v1/completions", key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  for (;;) {
    const { value, done } = await reader.read().catch((error) => {
      if (signal.aborted) throw error;
      return { done: true };
    });
    if (done) throw new Refusal("The connection ended before the reply did.");
    const events = (buffer + value).split("\n\n");
    buffer = events.pop();
    for (const event of events.filter((text) => text.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice(6));
      if (chunk.error) throw refusal(chunk.error);
      yield chunk;
    }
  }
}
