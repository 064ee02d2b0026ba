"""The logprob of continuations after a context: what to score, and what the scores add up to."""
