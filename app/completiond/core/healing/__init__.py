"""Token healing: draw new text as the model would, given that it begins with the prompt's bytes.

A *spelling* is a run of tokens that covers the prompt's end, and stops as soon as it has. For
"a beauti", these are " beautiful", " beaut" + "ician", the prompt's own " beaut" + "i", and more.
Each weighs as much as the product of its tokens' probabilities. Those that differ only in their
last token share a *stem*, so one row of logprobs weighs them all.
"""
