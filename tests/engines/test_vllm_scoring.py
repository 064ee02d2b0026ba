"""The passes that scoring asks of vLLM, with faults that a real run cannot force."""

import asyncio
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from completiond.core.errors import CompletionError
from completiond.core.planning.plan import CacheNamespace
from completiond.engines.base import ScoreRequest
from completiond.engines.progress import Progress
from completiond.engines.vllm.ranks import choose_rank
from completiond.engines.vllm.scoring import Pass, score
from tests.support.scripted import true_rows

WINDOW = 40


def scored(ids, start, end, processed=False, spoil=lambda _: None):
    async def submit(prompt, params):
        length, top_k = len(prompt), params["logprobs"]
        assert 0 < length < WINDOW + processed
        assert not (processed and "allowed_token_ids" in params)
        rows = true_rows(prompt, 1, 1, top_k)[:0]
        if "prompt_logprobs" in params:
            rows = true_rows(prompt, params["prompt_logprob_start"] + 1, length - 1, top_k)
            spoil(rows)
        forced = params.get("allowed_token_ids", [])
        return Pass(rows, true_rows(prompt + forced, length, length, top_k), 0)

    request = ScoreRequest(ids, CacheNamespace(), start, end, 2)
    return asyncio.run(score(submit, request, can_force=not processed)).rows


@settings(max_examples=300)
@given(data=st.data(), length=st.integers(1, WINDOW), processed=st.booleans())
def test_one_pass_gives_the_rows_of_any_span(data, length, processed):
    ids = list(range(10, 10 + length))
    end = data.draw(st.integers(1, min(length, WINDOW - 1)))
    start = data.draw(st.integers(1, end))
    rows, expected = scored(ids, start, end, processed), true_rows(ids, start, end, 2)
    assert [part.tolist() for part in rows.arrays] == [part.tolist() for part in expected.arrays]


@pytest.mark.parametrize(("column", "junk"), [("logprobs", float("nan")), ("ids", 999)])
def test_a_bad_row_is_never_returned(column, junk):
    def spoil(rows):
        getattr(rows, column)[-1, 0] = junk

    with pytest.raises(CompletionError, match="no valid logprobs"):
        scored(list(range(30)), 22, 30, spoil=spoil)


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
