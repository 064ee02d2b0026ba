// A text in an element, with a tinted span for each mark. Only what has changed is drawn again.

import { element, setChildren } from "./dom.js";
import { tint, totalLogprob } from "./tokens.js";

export class TintedText {
  pieces = [];

  constructor(node) {
    this.node = node;
  }

  draw(text, marks, { from = 0, open = null } = {}) {
    const pieces = [];
    let start = from;
    const add = (end, className) => {
      if (end <= start) return;
      const node = this.pieces[pieces.length]?.node ?? element("span");
      const piece = { node, start, end, className, text: text.slice(start, end) };
      const old = this.pieces[pieces.length];
      if (old?.text !== piece.text) node.textContent = piece.text;
      if (old?.className !== className) node.className = className;
      pieces.push(piece);
      start = end;
    };
    for (const mark of marks) {
      const classes = [
        tint(totalLogprob(mark.tokens)),
        mark.first === 0 && mark.source.picked && "picked",
        text[mark.start] === "\n" && "line-break",
        mark === open && "open",
      ];
      add(mark.start, "");
      add(mark.end, classes.filter(Boolean).join(" "));
    }
    add(text.length, "");
    if (pieces.length !== this.pieces.length) {
      setChildren(this.node, pieces.map((piece) => piece.node));
    }
    this.pieces = pieces;
  }
}
