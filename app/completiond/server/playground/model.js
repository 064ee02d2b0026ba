// What the server serves: its model, the adapters on it, and the tokens that end a text.

import { call } from "./api.js";
import { byId, counted, element, refresh, setText } from "./dom.js";
import { Refusal, adapter, fields } from "./settings.js";

export let served = null;

export async function lookUp(controller) {
  const { data } = await call("v1/models", null, controller);
  const { eos_token_ids } = await call("tokenizer_info", null, controller);
  const { id, root, max_model_len } = data[0];
  const adapters = data.filter((each) => each.parent).map((each) => each.id);
  served = { id, root, window: max_model_len, adapters, endIds: eos_token_ids };
  refresh();
}

// The `model` field of a new request.
export function chosen() {
  if (adapter && !served.adapters.includes(adapter)) {
    throw new Refusal(`The server no longer has the adapter ${adapter}. Choose another.`, "model");
  }
  return adapter || served.id;
}

let listed = "";

export function draw() {
  if (!served) return;
  setText(byId("model"), `${served.id} · ${counted(served.window, "token")}`);
  const names = [...new Set(["", ...served.adapters, adapter])];
  if (listed !== (listed = JSON.stringify(names))) {
    fields.model.replaceChildren(...names.map((value) => element("option", { value }, value || "None")));
  }
  fields.model.value = adapter;
  fields.model.closest("label").hidden = names.length === 1;
}
