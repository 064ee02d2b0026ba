"""Prompt logprobs that read vLLM's prefix cache, which by default they never do.

A pass over a prompt of L tokens, of which vLLM had c cached, scores positions c + 1 to L - 1 and
samples position L. From 0.34 on, c can be capped just below the first position that is wanted.
Before that it cannot, and what the first pass leaves out is scored by further passes over shorter
prompts. There, the V1 runner returns uninitialised memory for positions 1 to c, and V2 omits them.

Say that positions 60 to 100 of 100 tokens are wanted from 0.32, with 64 tokens cached in blocks of
32. The first pass scores 65 to 99 and samples 100. The second has the first 64 tokens and is forced
to sample the 65th, at position 64. vLLM must compute a prompt's last token, so its hit is now 32,
and that pass also scores 60 to 63.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from completiond.core.errors import CompletionError
from completiond.core.events import FLOOR
from completiond.engines.base import Rows, ScoreRequest, Scores


class Pass(NamedTuple):
    """What vLLM gives for one prompt."""

    prompt: Rows
    """Aligned to the prompt's end."""
    sampled: Rows
    cached: int
    preempted: bool


Submit = Callable[[list[int], dict[str, Any]], Awaitable[Pass]]
"""Runs one prompt with these `SamplingParams` fields."""

WORD_STARTS = "completiond_word_starts"
SUMMARY_ID = -1
"""What a worker puts in the columns where it has written summaries."""
_BLOCKS_TO_WALK = 4
"""A gap of up to this many blocks is filled a block at a time. A longer one gets one cold pass."""


def no_logprobs() -> CompletionError:
    return CompletionError("vLLM returned no valid logprobs.", status=500)


@dataclass(frozen=True)
class Scorer:
    block_size: int
    can_cap: bool
    processed: bool = False
    """Whether a forced token's logprobs are taken after its mask, and so are of no use."""

    async def score(self, submit: Submit, request: ScoreRequest) -> Scores:
        if request.word_starts:
            return await self._with_summaries(submit, request)
        ids, _, start, end, top_k, _ = request
        parts: list[Rows] = []
        cached = len(ids)
        read_cache = self.can_cap or start > self.block_size
        while end >= start:
            # Where no token can be forced, the prompt has one more and the sampled row is dropped.
            surplus = 1 if self.processed and end < len(ids) else 0
            end += surplus
            known = ids[:end] if surplus else ids
            output = await submit(ids[:end], self._params(known, start, end, top_k, read_cache))
            cached, rows = min(cached, output.cached), output.sampled
            sound = len(rows) == 1 and not np.isnan(rows.logprobs).any()
            prompt_rows = self._prompt_rows(output, ids[start:end], end, read_cache)
            if not sound or (not read_cache and len(prompt_rows or ()) < end - start):
                raise no_logprobs()
            if end < len(known) and rows.ids[0, 0] != ids[end]:
                # The forced token's logit was -inf like all the others, so vLLM took any token.
                rows.ids[0, 0], rows.logprobs[0, 0] = ids[end], FLOOR
            if prompt_rows is not None:
                rows = Rows.join([prompt_rows, rows])
            parts.insert(0, rows[: len(rows) - surplus])
            end -= len(rows)
            near = end - start < _BLOCKS_TO_WALK * self.block_size
            read_cache = prompt_rows is not None and near and not self.processed
        return Scores(Rows.join(parts), cached)

    async def _with_summaries(self, submit: Submit, request: ScoreRequest) -> Scores:
        """Only a prompt's rows get them, so no row may be a sampled one."""

        def marked(ids: list[int], params: dict[str, Any]) -> Awaitable[Pass]:
            return submit(ids, params | {"extra_args": {WORD_STARTS: request.word_starts}})

        wider = request._replace(top_k=request.top_k + 2, word_starts=b"")
        rows, cached = await replace(self, processed=True).score(marked, wider)
        if (rows.ids[:, -2:] != SUMMARY_ID).any():
            raise CompletionError("vLLM's workers did not compute entropies.", status=500)
        summaries = np.stack((np.abs(rows.logprobs[:, -2]), rows.logprobs[:, -1]), 1)
        return Scores(replace(rows, summaries=summaries).narrowed(request.top_k), cached)

    def _params(
        self, ids: list[int], start: int, end: int, top_k: int, read_cache: bool
    ) -> dict[str, Any]:
        params: dict[str, Any] = {"max_tokens": 1, "temperature": 0.0, "logprobs": top_k}
        if end < len(ids):
            # Forcing a token leaves its logprob and the top k raw.
            params["allowed_token_ids"] = [ids[end]]
        if start < end:
            params |= {"prompt_logprobs": top_k, "skip_reading_prefix_cache": not read_cache}
            if self.can_cap:
                params["prompt_logprob_start"] = start - 1
        return params

    def _prompt_rows(
        self, output: Pass, wanted: list[int], length: int, read_cache: bool
    ) -> Rows | None:
        """The rows for as many of the last `wanted` tokens as were scored, or None if in doubt."""
        scored = min(len(output.prompt), len(wanted), length - 1 - output.cached)
        rows = output.prompt[len(output.prompt) - scored :]
        # A preempted prompt resumes from a new cache hit, which `cached` does not show.
        if scored and read_cache and output.preempted and not self.can_cap:
            return None
        own_tokens = rows.ids[:, 0].tolist() == wanted[len(wanted) - scored :]
        return rows if own_tokens and (rows.logprobs <= 0).all() else None
