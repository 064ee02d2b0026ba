// One choice on the page: its tinted tokens, why it ended, and its seed.

import * as alternatives from "./alternatives.js";
import { element } from "./dom.js";
import { bits, percent, tint } from "./tint.js";

const CONTINUES_A_CHARACTER = /^bytes:\\x[89ab]/;

export class Sample {
  // `run` has the request, the `given` text to show untinted, and the position `from` which
  // tokens are tinted. `actions` has `replay(sample)` and `branch(sample, position, id)`.
  constructor(run, actions) {
    Object.assign(this, { run, actions, ids: [], groups: [], text: "", ended: false });
    this.body = element("p", { className: "text", dir: "auto" });
    this.body.append(element("span", { className: "given" }, run.given));
    this.facts = element("span", { className: "facts" });
    this.ending = element("span", { className: "ending" }, "Running…");
    this.footer = element("footer", {}, this.facts, this.ending);
    this.node = element("article", { className: "sample" }, this.body, this.footer);
  }

  add(choice) {
    const { tokens, token_logprobs, top_logprobs, top_token_ids, text_offset } = choice.logprobs;
    if (choice.prompt_token_ids) this.#start(choice);
    // An echoed prompt ends where the ids so far do. Any other chunk is the next token.
    const first = this.ids.length - (choice.token_ids.length ? 0 : tokens.length);
    this.ids.push(...choice.token_ids);
    this.text += choice.text;
    const characters = [...choice.text];
    tokens.forEach((label, at) => {
      const [start, end] = [at, at + 1].map((i) => (text_offset[i] ?? Infinity) - text_offset[0]);
      const token = { label, position: first + at, logprob: token_logprobs[at] };
      Object.assign(token, { top: top_logprobs[at], ids: top_token_ids[at] });
      if (token.position >= this.from) this.#show(token, characters.slice(start, end).join(""));
    });
    if (!tokens.length) this.body.append(choice.text);
    if (choice.finish_reason) this.end(this.#reason(choice));
  }

  end(reason) {
    if (this.ended) return;
    this.ended = true;
    this.ending.textContent = reason;
    const tokens = this.groups.flatMap((group) => group.tokens);
    const scored = tokens.filter((token) => token.logprob !== null);
    const mean = scored.reduce((sum, token) => sum + token.logprob, 0) / scored.length;
    if (scored.length) {
      const perplexity = element("strong", {}, `Perplexity ${Math.exp(-mean).toFixed(2)}`);
      this.facts.append(perplexity, ` · ${tokens.length} tokens · ${bits(mean)} each`);
    }
  }

  #start({ prompt_token_ids, seed }) {
    this.ids = [...prompt_token_ids];
    this.from = this.run.from ?? this.ids.length;
    this.promptLength = this.ids.length;
    this.seed = seed;
    if (this.run.scoring || seed === null) return;
    const replay = element("button", { type: "button", className: "quiet" }, "Replay");
    replay.onclick = () => this.actions.replay(this);
    this.footer.append(element("span", { className: "seed push" }, `seed ${seed} `, replay));
  }

  #reason({ finish_reason, stop_reason }) {
    if (this.run.scoring) return "";
    let reason = finish_reason === "length" ? "Reached the token limit" : "The model ended the text";
    if (stop_reason !== null) reason = `Stopped at ${JSON.stringify(stop_reason)}`;
    const { original } = this.run;
    if (original === undefined) return reason;
    return `${reason} · ${this.text.startsWith(original) ? "the same text again" : "the text differs"}`;
  }

  // The tokens of one character share a span, tinted by their joint probability.
  #show(token, text) {
    if (!(this.groups.length && CONTINUES_A_CHARACTER.test(token.label))) this.#newGroup();
    const { span, tokens } = this.groups.at(-1);
    tokens.push(token);
    span.textContent += text;
    const logprob = tokens.reduce((sum, each) => sum + each.logprob, 0);
    const known = tokens[0].logprob !== null;
    span.className = known ? `token ${tint(logprob)}` : "token";
    const picked = (each) => this.run.branched && each.position === this.promptLength - 1;
    span.classList.toggle("picked", tokens.some(picked));
    span.ariaLabel = `${span.textContent}, ${known ? percent(logprob) : "first token"}`;
    const unseen = !span.textContent && !token.label.startsWith("bytes:") && token.label;
    const mark = span.textContent.startsWith("\n") ? "↵" : unseen;
    if (mark) span.dataset.mark = mark;
  }

  #newGroup() {
    const number = this.groups.length;
    const span = element("span", { role: "button", tabIndex: number ? -1 : 0 });
    const tokens = [];
    const pick = (token, id) => this.actions.branch(this, token.position, id);
    const open = () => alternatives.show(span, tokens, pick);
    span.onpointerenter = (event) => event.pointerType === "mouse" && alternatives.soon(open);
    span.onpointerleave = (event) => event.pointerType === "mouse" && alternatives.soon(alternatives.hide);
    span.onfocus = span.onclick = open;
    span.onkeydown = (event) => {
      const next = { ArrowLeft: number - 1, ArrowRight: number + 1, Home: 0, End: this.groups.length - 1 };
      const target = this.groups[next[event.key]]?.span;
      if (target) {
        for (const group of this.groups) group.span.tabIndex = group.span === target ? 0 : -1;
        target.focus();
      } else if (["Enter", " ", "ArrowDown"].includes(event.key) && !event.ctrlKey && !event.metaKey) {
        open();
        alternatives.enter();
      } else return;
      event.preventDefault();
    };
    this.groups.push({ span, tokens });
    this.body.append(span);
  }
}
