"""When the vllm engine wakes a sequence's reader, on a clock that the test moves."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest

from completiond.core.choices.events import FLOOR, Token
from completiond.core.errors import CompletionError
from completiond.engines.base import AT_ONCE, Delivery
from completiond.engines.vllm.collector import BUSY, LONGEST_HOLD, MOST_HELD, Batcher, Collector
from completiond.engines.vllm.outputs import as_tokens, sampled_tokens

STREAM = Delivery(streamed=True, is_urgent=lambda ids: 7 in ids)
WHOLE = STREAM._replace(streamed=False)


@pytest.fixture
def handed_over(monkeypatch):
    """The groups in which a sequence's tokens reach its reader, one token to a step."""
    clock = SimpleNamespace(now=100.0)
    time = SimpleNamespace(monotonic=lambda: clock.now)
    monkeypatch.setattr("completiond.engines.vllm.collector.time", time)

    async def steps(delivery, ids, seconds, sequences=BUSY, then_silence=False):
        batcher, collector, groups = Batcher(), Collector(delivery, 0), []
        batcher.begin_step(sequences)
        for token in ids:
            clock.now += seconds
            batcher.begin_step(sequences)
            batcher.add(collector, [token])
            batcher.end_step()
            if collector.ready.done():
                groups.append(collector.take()[0])
        if then_silence:
            await asyncio.wait_for(collector.ready, 10)
            groups.append(collector.take()[0])
        return groups

    return lambda *arguments, **options: asyncio.run(steps(*arguments, **options))


@pytest.mark.parametrize(("step", "size"), [(0.0045, 5), (0.009, 3), (0.015, 2), (0.021, 1)])
def test_a_busy_stream_waits_for_only_the_steps_that_come_in_time(handed_over, step, size):
    assert handed_over(STREAM, [1] * 30, step) == [[1] * size] * (30 // size)
    assert (size - 1) * step <= LONGEST_HOLD < 0.025


def test_no_token_waits_in_a_quiet_engine_or_where_all_are_urgent(handed_over):
    assert handed_over(STREAM, [1, 2, 3], 0.001, BUSY - 1) == [[1], [2], [3]]
    assert handed_over(AT_ONCE, [0, 2, 3], 0.001) == [[0], [2], [3]]


def test_a_late_step_does_not_keep_tokens_waiting(handed_over):
    assert handed_over(STREAM, [1, 2], 0.001, then_silence=True) == [[1, 2]]


@pytest.mark.parametrize("delivery", [STREAM, WHOLE])
def test_a_token_that_could_end_the_choice_goes_at_once(handed_over, delivery):
    assert handed_over(delivery, [1, 2, 7, 3], 0.001) == [[1, 2, 7]]


def test_an_unstreamed_sequence_is_read_in_bounded_groups(handed_over):
    assert handed_over(WHOLE, [1] * (2 * MOST_HELD + 5), 1, 1) == [[1] * MOST_HELD] * 2


def read(logprobs, width, named=()):
    async def run():
        collector = Collector(AT_ONCE, width)
        collector.ids = [5]
        collector.tokens = as_tokens(np.array([[5, 6, 5, 8]]), np.array([logprobs], np.float32))
        return sampled_tokens(collector, named)

    return asyncio.run(run())


def test_a_row_is_cut_to_what_its_sequence_asked_for():
    row = [-2, -1, -2, -np.inf]
    assert read(row, 1) == [Token(5, -2, ())]
    assert read(row, 3) == [Token(5, -2, ((6, -1), (5, -2)))]
    assert read(row, 4, [8, 5, 6]) == [Token(5, -2, [(8, FLOOR), (5, -2), (6, -1)])]
    with pytest.raises(CompletionError, match="not numbers"):
        read([np.nan] * 4, 1)
