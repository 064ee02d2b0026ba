"""Scoring where the V1 runner's unwritten rows look right, which a real run cannot force."""

import asyncio
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from completiond.core.errors import CompletionError
from completiond.core.plan import CacheNamespace
from completiond.engines.base import ScoreRequest
from completiond.engines.progress import Progress
from completiond.engines.vllm.ranks import choose_rank
from completiond.engines.vllm.scoring import Pass, Scorer
from tests.support.scripted import true_rows

BLOCK, WINDOW = 4, 40


class FakeVllm:
    """`held` tokens are in its KV cache. Unwritten rows look right, as reused memory can."""

    def __init__(self, held, preempt=False, processed=False):
        self.held, self.preempt, self.processed = held, preempt, processed
        self.computed = []

    async def submit(self, ids, params):
        length, top_k = len(ids), params["logprobs"]
        assert 0 < length < WINDOW + self.processed
        assert not (self.processed and "allowed_token_ids" in params)
        cached = min(self.held, length - 1) // BLOCK * BLOCK
        if params.get("skip_reading_prefix_cache", "prompt_logprobs" in params):
            cached = 0
        self.computed.append(length - cached)
        prompt = true_rows(ids, 1, 1, top_k)[:0]
        if "prompt_logprobs" in params:
            prompt = true_rows(ids, 1, length - 1, top_k)
            if cached:
                prompt.logprobs[: cached + (BLOCK if self.preempt else 0)] = -0.125
        sampled = true_rows(ids + params.get("allowed_token_ids", []), length, length, top_k)
        return Pass(prompt, sampled, cached, self.preempt)

    def score(self, ids, start, top_k=2):
        request = ScoreRequest(ids, CacheNamespace(), start, min(len(ids), WINDOW - 1), top_k)
        return asyncio.run(Scorer(BLOCK, False, self.processed).score(self.submit, request))


@settings(max_examples=300)
@given(
    data=st.data(),
    length=st.integers(1, WINDOW),
    held=st.integers(0, WINDOW),
    preempt=st.booleans(),
    processed=st.booleans(),
)
def test_rows_are_right_whatever_is_cached(data, length, held, preempt, processed):
    ids, last = list(range(10, 10 + length)), min(length, WINDOW - 1)
    start = data.draw(st.integers(1, last))
    rows, expected = (
        FakeVllm(held, preempt, processed).score(ids, start).rows,
        true_rows(ids, start, last, 2),
    )
    assert rows.ids.tolist() == expected.ids.tolist()
    assert rows.logprobs.tolist() == expected.logprobs.tolist()
    assert rows.ranks.tolist() == expected.ranks.tolist()


@pytest.mark.parametrize(
    ("held", "start", "computed"),
    [
        (22, 22, [10]),
        (20, 20, [10, 4]),
        (28, 22, [2, 4, 4]),
        (28, 6, [2, 28]),
        (28, 1, [30]),
    ],
)
def test_little_is_computed_twice(held, start, computed):
    vllm = FakeVllm(held)
    vllm.score(list(range(30)), start)
    assert vllm.computed == computed


@pytest.mark.parametrize(("column", "junk"), [("logprobs", float("nan")), ("ids", 999)])
def test_a_bad_row_is_scored_again_cold_and_never_returned(column, junk):
    class Corrupt(FakeVllm):
        always = False

        async def submit(self, ids, params):
            output = await super().submit(ids, params)
            if output.prompt and (output.cached or self.always):
                getattr(output.prompt, column)[-1, 0] = junk
            return output

    ids, vllm = list(range(30)), Corrupt(22)
    assert vllm.score(ids, 22).rows.logprobs.tolist() == true_rows(ids, 22, 30, 2).logprobs.tolist()
    vllm.always = True
    with pytest.raises(CompletionError):
        vllm.score(ids, 22)


def test_a_prefix_stays_on_one_rank_until_it_would_idle_the_others():
    prompts = [[*range(40), end] for end in range(100, 164)]
    assert len({choose_rank(ids, [1, 0, 2, 1]) for ids in prompts}) == 1
    assert len({choose_rank([first, *range(40)], [0] * 4) for first in range(50)}) == 4
    loads = [0] * 4
    for ids in prompts:
        loads[choose_rank(ids, loads)] += 1
    assert min(loads) >= 10


def test_silence_counts_only_with_work_in_hand_and_is_not_forgiven(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(
        "completiond.engines.progress.time", SimpleNamespace(monotonic=lambda: clock.now)
    )
    progress = Progress()
    for expected in (5, 10):
        clock.now += 100
        with progress:
            clock.now += 5
        assert progress.stalled_for == expected
    progress.beat()
    assert progress.stalled_for == 0
