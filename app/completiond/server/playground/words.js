// The words of a score, as a table. It takes a second pass, so it is fetched when first unfolded.

import { call } from "./api.js";
import { counted, element } from "./dom.js";
import { start } from "./runs.js";
import { copyButtons } from "./snippets.js";
import { visible } from "./tokens.js";

const MOST_WORDS = 5000;
const HEADINGS = ["Word", "Surprisal", "Corrected", "Entropy"];

const inBits = (nats) => element("td", {}, (nats / Math.LN2).toFixed(2));

function table(words) {
  const headings = HEADINGS.map((name) => element("th", { scope: "col" }, name));
  const rows = words.slice(0, MOST_WORDS).map(({ word, logprob, corrected_logprob, entropy }) => {
    const name = element("th", { scope: "row", dir: "auto" }, visible(word));
    return element("tr", {}, name, ...[-logprob, -corrected_logprob, entropy].map(inBits));
  });
  const head = element("thead", {}, element("tr", {}, ...headings));
  return element("div", { tabIndex: 0 }, element("table", {}, head, element("tbody", {}, ...rows)));
}

// The warnings of the second pass are added to the set of the score's `notes`.
export function wordTable(route, { request: scoreRequest, notes }) {
  const request = { ...scoreRequest, detail: "words", entropy: true, correct_words: true };
  const summary = element("summary", {}, "Words and entropy");
  const details = element("details", {}, summary);
  let asked = false;

  async function fill(run) {
    asked = true;
    try {
      const { data, warnings = [] } = await call(route, request, run.controller);
      for (const warning of warnings) notes.add(warning);
      const [{ words }] = data;
      const cut = words.length > MOST_WORDS ? ` These are the first ${counted(MOST_WORDS, "word")}.` : "";
      const note = element("span", {}, `In bits. Corrected counts a space with the word that it ends.${cut}`);
      details.append(table(words), element("footer", {}, note, ...copyButtons(route, () => request)));
      details.scrollIntoView({ block: "nearest" });
    } catch (error) {
      asked = details.open = false;
      throw error;
    }
  }

  details.ontoggle = () => details.open && !asked && start("score", fill);
  return details;
}
