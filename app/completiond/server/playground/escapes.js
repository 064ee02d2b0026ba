// Lists that are typed with one entry a line, where an escape stands for what a line cannot hold.

const ESCAPES = { n: "\n", t: "\t", "\\": "\\" };

export const unescaped = (text) => text.replace(/\\([nt\\])/g, (_, letter) => ESCAPES[letter]);
export const hasEscapes = (text) => unescaped(text) !== text;
export const typedLines = (text) => text.split("\n").filter(Boolean);
export const lines = (text) => typedLines(text).map(unescaped);
