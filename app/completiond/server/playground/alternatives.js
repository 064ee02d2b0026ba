// The panel of a token's alternatives. There is one, and it moves to the token in question.

import { byId, element } from "./dom.js";
import { bits, percent, visible } from "./tint.js";

const panel = byId("alternatives");
let anchor = null;
let timer = 0;

function row(token, [label, logprob], pick) {
  const button = element(
    "button",
    { type: "button", onclick: () => pick(token, token.ids[label]) },
    element("code", {}, visible(label)),
    percent(logprob),
  );
  button.style.setProperty("--share", `${100 * Math.exp(logprob)}%`);
  if (label === token.label) button.ariaCurrent = "true";
  return button;
}

function rows(tokens, pick) {
  return tokens.flatMap((token, number) => {
    if (token.logprob === null) return [element("p", {}, "The first token has no probability.")];
    const part = tokens.length > 1 ? `Part ${number + 1} of ${tokens.length} · ` : "";
    const ranked = Object.entries(token.top).sort((one, other) => other[1] - one[1]);
    return [
      element("p", {}, `${part}logprob ${token.logprob.toFixed(3)} · ${bits(token.logprob)}`),
      ...ranked.map((entry) => row(token, entry, pick)),
    ];
  });
}

export function show(span, tokens, pick) {
  hide();
  anchor = span;
  span.classList.add("open");
  panel.replaceChildren(...rows(tokens, pick), element("p", {}, "Pick one to continue from there."));
  panel.hidden = false;
  const box = span.getClientRects()[0];
  const left = Math.min(box.left, document.documentElement.clientWidth - panel.offsetWidth - 8);
  const above = box.bottom + panel.offsetHeight > innerHeight && box.top > panel.offsetHeight;
  panel.style.left = `${scrollX + Math.max(8, left)}px`;
  panel.style.top = `${scrollY + (above ? box.top - panel.offsetHeight - 3 : box.bottom + 3)}px`;
}

export function hide() {
  clearTimeout(timer);
  anchor?.classList.remove("open");
  anchor = null;
  panel.hidden = true;
}

// With a panel open, wait a moment: the pointer may only be passing on its way into the panel.
export function soon(action) {
  clearTimeout(timer);
  timer = setTimeout(action, anchor ? 180 : 0);
}

export const enter = () => panel.querySelector("button")?.focus();

panel.onpointerenter = () => clearTimeout(timer);
panel.onpointerleave = (event) => event.pointerType === "mouse" && soon(hide);
panel.onkeydown = (event) => {
  const buttons = [...panel.querySelectorAll("button")];
  const step = { ArrowDown: 1, ArrowUp: -1, Tab: event.shiftKey ? -1 : 1 }[event.key];
  if (!step) return;
  event.preventDefault();
  buttons.at((buttons.indexOf(document.activeElement) + step) % buttons.length).focus();
};
document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape") return;
  if (panel.contains(document.activeElement)) anchor?.focus();
  hide();
});
for (const type of ["pointerdown", "focusin"]) {
  document.addEventListener(type, ({ target }) => {
    if (target !== anchor && !panel.contains(target)) hide();
  });
}
