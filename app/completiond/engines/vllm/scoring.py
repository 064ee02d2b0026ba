"""Prompt logprobs that read vLLM's prefix cache, which by default they never do.

A pass over a prompt of L tokens scores its positions up to L - 1, and samples position L. Its cache
hit is capped just below the first position that is wanted.
"""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from completiond.core.choices.events import FLOOR
from completiond.core.errors import CompletionError
from completiond.engines.base import Rows, ScoreRequest, Scores


class Pass(NamedTuple):
    """What vLLM gives for one prompt."""

    prompt: Rows
    """Aligned to the prompt's end."""
    sampled: Rows
    cached: int


Submit = Callable[[list[int], dict[str, Any]], Awaitable[Pass]]
"""Runs one prompt with these `SamplingParams` fields."""

WORD_STARTS = "completiond_word_starts"
ENTROPY_ID = -1
"""What a worker puts in the columns where it has written the entropy and the boundary mass."""


def no_logprobs() -> CompletionError:
    return CompletionError("vLLM returned no valid logprobs.", status=500)


async def score(submit: Submit, request: ScoreRequest, *, can_force: bool) -> Scores:
    """With `can_force`, a token that vLLM is made to sample keeps its raw logprobs.

    Without it, the prompt takes in the last token that is wanted, and the sampled row is dropped.
    """
    if request.word_starts:
        return await _with_entropy(submit, request)
    ids, _, start, end, top_k, _ = request
    forced = ids[end : end + 1] if can_force else []
    prompt = ids[:end] if can_force else ids[: end + 1]
    params: dict[str, Any] = {"max_tokens": 1, "temperature": 0.0, "logprobs": top_k}
    if forced:
        params["allowed_token_ids"] = forced
    if wanted := prompt[start:]:
        params |= {"prompt_logprobs": top_k, "prompt_logprob_start": start - 1}
        params["skip_reading_prefix_cache"] = False
    scored, sampled, cached = await submit(prompt, params)
    scored = scored[max(len(scored) - len(wanted), 0) :]
    rows = Rows.join([scored, sampled])[: end + 1 - start]
    if scored.ids[:, 0].tolist() != wanted or len(sampled) != 1 or np.isnan(rows.logprobs).any():
        raise no_logprobs()
    if forced and rows.ids[-1, 0] != forced[0]:
        # The forced token's logit was -inf like all the others, so vLLM took any token.
        rows.ids[-1, 0], rows.logprobs[-1, 0] = forced[0], FLOOR
    return Scores(rows, cached)


async def _with_entropy(submit: Submit, request: ScoreRequest) -> Scores:
    """Only a prompt's rows get them, so no row may be a sampled one."""

    def marked(ids: list[int], params: dict[str, Any]) -> Awaitable[Pass]:
        return submit(ids, params | {"extra_args": {WORD_STARTS: request.word_starts}})

    wider = request._replace(top_k=request.top_k + 2, word_starts=b"")
    rows, cached = await score(marked, wider, can_force=False)
    if (rows.ids[:, -2:] != ENTROPY_ID).any():
        raise CompletionError("vLLM's workers did not compute entropies.", status=500)
    entropy_and_boundary = np.stack((np.abs(rows.logprobs[:, -2]), rows.logprobs[:, -1]), 1)
    return Scores(
        replace(rows, entropy_and_boundary=entropy_and_boundary).narrowed(request.top_k), cached
    )
