// The samples of the current version's round, side by side, each with its seed and its code.

import { button, byId, counted, element, refresh, setChildren, setText } from "./dom.js";
import { copyButtons } from "./snippets.js";
import { TintedText } from "./tinted.js";
import { marksOf, totalLogprob } from "./tokens.js";
import { choose } from "./tree.js";
import { current, inOrder, versions } from "./versions.js";
import { growing, replay, requestOf } from "./writing.js";

const FINISHED = {
  length: "Reached Max tokens",
  end: "The text ends here",
  banned: "Found no way around the banned strings",
};
const ENDINGS = new Map(Object.entries({ ...FINISHED, stopped: "Stopped by you", failed: "Failed" }));
const cards = new WeakMap();

const isFinished = ({ ending }) => ending === "stop" || Object.hasOwn(FINISHED, ending);

function endingOf(version) {
  if (growing.has(version)) return "Writing…";
  if (version.ending === "stop") return `Stopped at ${JSON.stringify(version.stop)}`;
  const cut = version.ending === "length" && version.tokens.at(-1)?.text === "";
  if (cut) return `${FINISHED.length} inside a character`;
  return ENDINGS.get(version.ending) ?? "Unfinished";
}

// A sample that was cut short only has to agree with the other as far as it got.
function verdict(version) {
  const original = versions.get(version.replays);
  if (!original || growing.has(version)) return "";
  const leads = (one, other) => !isFinished(one) && other.text.startsWith(one.text);
  const same = version.text === original.text || leads(version, original) || leads(original, version);
  return same ? "Replay: the same text" : "Replay: the text differs";
}

// A replay's card grows as it is written, so it is brought into view at its start and at its end.
async function replayInView(original) {
  let made = null;
  const reveal = () => cards.get(made)?.().scrollIntoView({ block: "nearest" });
  await replay(original, (version) => {
    made = version;
    refresh();
    reveal();
  });
  if (made && made.round === current.round) reveal();
}

function card(version) {
  const text = button("", () => choose(version), { className: "text", dir: "auto" });
  const [ending, facts, seed] = ["ending", "facts", "seed"].map((className) => element("span", { className }));
  const actions = element("span", { className: "push" });
  actions.append(button("Replay", () => replayInView(version)));
  actions.append(...copyButtons("v1/completions", () => requestOf(version)));
  const footer = element("footer", {}, element("p", {}, ending, facts, seed), actions);
  const node = element("article", { className: "sample" }, text, footer);
  const tinted = new TintedText(text);
  const update = () => {
    const { tokens, request } = version;
    tinted.draw(version.text, marksOf(version), { from: version.start });
    text.ariaCurrent = version === current ? "true" : null;
    text.ariaLabel = version.text.slice(version.start).trim() ? null : "No text";
    setText(ending, [endingOf(version), verdict(version)].filter(Boolean).join(" · "));
    const perplexity = Math.exp(-totalLogprob(tokens) / tokens.length).toFixed(2);
    setText(facts, tokens.length ? `${counted(tokens.length, "token")} · perplexity ${perplexity}` : "");
    setText(seed, request?.seed === undefined ? "" : `seed ${request.seed}`);
    actions.hidden = request?.seed === undefined;
    return node;
  };
  cards.set(version, update);
  return update;
}

export function draw() {
  setText(byId("ending"), current.tokens && !growing.has(current) ? endingOf(current) : "");
  const round = current.tokens ? inOrder().filter((v) => v.tokens && v.round === current.round) : [];
  setChildren(byId("samples"), round.map((version) => (cards.get(version) ?? card(version))()));
}
