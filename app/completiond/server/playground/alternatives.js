// The alternatives of the token at the caret, in a strip under the text, where it covers nothing.

import { arrowKeys, button, byId, element } from "./dom.js";
import { served } from "./model.js";
import { fetchAlternatives } from "./scoring.js";
import { bits, percent, visible } from "./tokens.js";
import { branch } from "./writing.js";

const strip = byId("alternatives");
let drawn = [];

function option(mark, part, alternative) {
  const probability = Math.exp(alternative.logprob);
  const ends = served?.root === mark.source.model && served.endIds.includes(alternative.id);
  const label = ends ? element("em", {}, "end of text") : element("code", {}, visible(alternative.label));
  const node = button(label, () => branch(mark, part, alternative), { className: "", tabIndex: -1 });
  node.append(" ", element("small", {}, percent(probability)));
  node.style.setProperty("--share", `${100 * probability}%`);
  if (alternative.id === mark.tokens[part].id) node.ariaCurrent = "true";
  return node;
}

function contents(mark) {
  return mark.tokens.flatMap((token, part) => {
    const title = mark.tokens.length > 1 ? `Part ${part + 1} of ${mark.tokens.length}` : bits(token.logprob);
    const facts = element("p", {}, element("strong", {}, title), `logprob ${token.logprob.toFixed(3)}`);
    return [facts, ...token.top.map((alternative) => option(mark, part, alternative))];
  });
}

// The browser leaves a button where it is if any of it shows.
const reveal = (node) => node.scrollIntoView({ block: "nearest", inline: "nearest" });

export function draw(mark, hint) {
  fetchAlternatives(mark);
  const wanted = mark ? mark.tokens.map((token) => token.top).concat(mark.tokens) : [hint];
  if (wanted.length === drawn.length && wanted.every((each, index) => each === drawn[index])) return;
  drawn = wanted;
  const focused = strip.contains(document.activeElement);
  strip.replaceChildren(...(mark ? contents(mark) : [element("p", { className: "hint" }, hint)]));
  strip.scrollLeft = 0;
  const actual = strip.querySelector("[aria-current]");
  if (actual) actual.tabIndex = 0;
  if (focused) (actual ?? strip).focus({ preventScroll: true });
  if (focused && actual) reveal(actual);
}

// A button that moved under a press of the mouse would lose the click.
strip.addEventListener("focusin", ({ target }) => target.matches(":focus-visible") && reveal(target));
arrowKeys(strip, ["ArrowLeft", "ArrowRight"]);
