"""Requests that an engine answers before any client's, and what they show of it."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Iterator

import numpy as np

from completiond.core.choices.events import Token
from completiond.core.errors import CompletionError, StartupError, first_line
from completiond.core.planning.plan import PLAIN, CacheNamespace, Sampling
from completiond.core.request.constraint import Constraint
from completiond.engines.base import Engine, GenerateRequest, ScoreRequest
from completiond.engines.sampling.token_sets import bitmap

log = logging.getLogger(__name__)
_PATIENCE = 600
"""Seconds for one request. The first of its kind may compile kernels."""
_IDS = [11, 12, 13]
_LONG_ENOUGH = 320
"""Users have seen scored and generated logprobs part from 256 tokens on."""


async def try_paths(engine: Engine, *, has_masks: bool, strict: bool) -> None:
    """Send a short request down each path that we patch, so that no client finds one broken.

    Unless `strict`, a path may fail if the engine lives: an operator's own worker may lack it.
    """
    for name, request in _each_path(engine, has_masks=has_masks):
        try:
            await asyncio.wait_for(request, _PATIENCE)
        except Exception as error:
            problem = f"vLLM failed a test request for {name}: {first_line(error)}"
            if strict or engine.dead:
                raise StartupError(problem) from error
            log.warning("%s", problem)


def _each_path(engine: Engine, *, has_masks: bool) -> Iterator[tuple[str, Awaitable[object]]]:
    yield "logprobs", _sample(engine, Sampling(logprobs=1, top_k=2, returns_mask=has_masks))
    yield "`logprob_token_ids`", _sample(engine, Sampling(logprobs=0, logprob_token_ids=(5,)))
    yield "`bad_words`", _sample(engine, Sampling(allowed_token_ids=(5, 6), bad_words=((6,),)))
    yield "a constraint", _sample(engine, Sampling(constraint=Constraint("regex", "a+", "regex")))
    request = ScoreRequest(_IDS, _unshared(), 1, len(_IDS) - 1, 1)
    yield "scoring", engine.score(request)
    if not engine.info.limits.why_no_entropy:
        yield "entropies", engine.score(request._replace(word_starts=bitmap([5])))
    named = np.full((len(_IDS) - 1, 1), 5)
    yield "`prompt_logprob_token_ids`", engine.score_named(_IDS, _unshared(), 0, named)


async def is_deterministic(engine: Engine) -> bool:
    """Whether a sample's logprobs have the same bits alone, in a batch, and when scored."""
    try:
        return await asyncio.wait_for(_runs_agree(engine), _PATIENCE)
    except TimeoutError:
        raise StartupError(
            f"vLLM did not finish the test of `deterministic` in {_PATIENCE} seconds."
        ) from None


async def _runs_agree(engine: Engine) -> bool:
    limits = engine.info.limits
    length = min(_LONG_ENOUGH, limits.window - 1)
    ids = np.random.default_rng(0).integers(limits.vocab_size, size=length).tolist()
    start = length // 5

    def sample(first: int) -> Awaitable[list[Token]]:
        sampling = Sampling(logprobs=0, ignore_eos=True)
        return _tokens(
            engine, GenerateRequest(ids[:first], _unshared(), sampling, length - first, 0)
        )

    alone = await sample(start)
    others = np.linspace(1, length - 1, 15, dtype=int).tolist()
    in_a_batch, *_ = await asyncio.gather(*map(sample, [start, *others]))
    text = ids[:start] + [token.id for token in alone]
    scored = await engine.score(ScoreRequest(text, _unshared(), start, len(text) - 1, 1))
    runs = alone, in_a_batch, scored.rows.tokens()
    return len({tuple((token.id, token.logprob) for token in run) for run in runs}) == 1


async def _sample(engine: Engine, sampling: Sampling) -> None:
    try:
        await engine.check(sampling, PLAIN)
    except CompletionError:
        return  # A client would be refused too, and told why.
    await _tokens(engine, GenerateRequest(_IDS, _unshared(), sampling, 2, 0))


async def _tokens(engine: Engine, request: GenerateRequest) -> list[Token]:
    return [token async for step in engine.generate(request) for token in step.tokens]


def _unshared() -> CacheNamespace:
    return CacheNamespace(salt=secrets.token_hex(8))
