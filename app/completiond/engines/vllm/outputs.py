"""vLLM's arrays, and what a `Collector` has gathered of them, as tokens or as scores."""

import math
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from completiond.core.choices.events import FLOOR, Token
from completiond.core.errors import CompletionError
from completiond.core.planning.plan import Sampling
from completiond.engines.base import NamedScores, Rows, Step, not_numbers
from completiond.engines.vllm.collector import Collector
from completiond.engines.vllm.scoring import Pass, no_logprobs


def as_tokens(ids: NDArray[Any], logprobs: NDArray[Any]) -> list[Token]:
    """A row has the sampled token and then its alternatives. This takes a whole step at once."""
    logprobs = np.maximum(logprobs, FLOOR)
    pairs = zip(ids[:, 1:].ravel().tolist(), logprobs[:, 1:].ravel().tolist(), strict=True)
    tops = zip(*[pairs] * (ids.shape[1] - 1), strict=True) if ids.shape[1] > 1 else repeat(())
    fields = zip(ids[:, 0].tolist(), logprobs[:, 0].tolist(), tops, repeat(False))
    return list(map(Token._make, fields))


def step(sampling: Sampling, collector: Collector) -> Step:
    tokens = sampled_tokens(collector, sampling.logprob_token_ids)
    if (masks := collector.masks) is None:
        return Step(tokens, collector.cached)
    if len(masks) != len(tokens):
        raise CompletionError("vLLM returned no sampling masks.", status=500)
    collector.masks = []
    return Step(tokens, collector.cached, masks)


def sampled_tokens(collector: Collector, named: Sequence[int]) -> list[Token]:
    """`named` are the alternatives that stand in a row in place of the likeliest."""
    ids, tokens = collector.take()
    if not collector.width:
        tokens = list(map(Token, ids))
    elif len(tokens) != len(ids):
        raise no_logprobs()
    else:
        top_k = collector.width - 1
        for at, (token, logprob, top, _) in enumerate(tokens):
            if math.isnan(logprob):
                raise not_numbers()
            if named:
                found = dict(top[:top_k])
                tokens[at] = Token(token, logprob, [(each, found[each]) for each in named])
            elif len(top) > top_k:
                tokens[at] = Token(token, logprob, top[:top_k])
    if tokens and collector.final and str(collector.final.finish_reason) == "stop":
        tokens[-1] = tokens[-1]._replace(ends=True)
    return tokens


def scoring_pass(collector: Collector) -> Pass:
    """For a sequence of one token, which has ended."""
    collector.take()
    return Pass(
        _as_rows(collector.final.new_prompt_logprobs_tensors, collector.width),
        _as_rows(collector.rows, collector.width),
        collector.cached,
    )


def named_scores(collector: Collector) -> NamedScores:
    collector.take()
    if (logprobs := collector.final.prompt_token_id_logprobs) is None:
        raise no_logprobs()
    return NamedScores(np.array(logprobs.numpy(), np.float32), collector.cached)


def _as_rows(columns: Sequence[Any] | None, width: int) -> Rows:
    if not columns:
        columns = np.empty((0, width), np.int32), np.empty((0, width), np.float32), np.empty(0)
    ids, logprobs, ranks = map(np.asarray, columns[:3])
    return Rows(
        ids[:, :width].astype(np.int32),
        np.maximum(logprobs[:, :width], FLOOR, dtype=np.float32),
        ranks.astype(np.int32),
    )
