// Five bands of probability, and how to write probabilities and tokens.

const FLOORS = [0.5, 0.2, 0.05, 0.01, 0];

export const LEGENDS = {
  generate: ["Probability", "over 50%", "20–50%", "5–20%", "1–5%", "under 1%"],
  score: ["Surprise in bits", "under 1", "1–2.3", "2.3–4.3", "4.3–6.6", "over 6.6"],
};

export const tint = (logprob) => `tint-${FLOORS.findIndex((floor) => Math.exp(logprob) >= floor)}`;

export const bits = (logprob) => `${Math.abs(logprob / Math.LN2).toFixed(1)} bits`;

export function percent(logprob) {
  const value = 100 * Math.exp(logprob);
  return value < 0.01 ? "<0.01%" : `${value.toFixed(value < 1 ? 2 : 1)}%`;
}

export const visible = (label) =>
  label.replace(/^bytes:/, "").replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "⇥");
