import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from completiond.core.errors import CompletionError
from completiond.engines.base import ScoreRequest
from completiond.engines.peers import Tally
from completiond.engines.score_cache import ScoreCache
from tests.support.scripted import ScriptedEngine, true_rows

SHARED = list(range(100, 160))


def cache_over(engine, size=2**20):
    return ScoreCache(engine, size, lambda _: None, Tally("size"))


def score(cache, ids, top_k, namespace):
    end = min(len(ids), cache._engine.info.limits.window - 1)
    return cache.score(ScoreRequest(ids, namespace, 1, end, top_k))


def assert_cold(scores, ids, top_k, window=8192):
    expected = true_rows(ids, 1, min(len(ids), window - 1), top_k)
    assert scores.rows.ids.tolist() == expected.ids.tolist()
    assert scores.rows.logprobs.tolist() == expected.logprobs.tolist()


prompts = st.lists(st.sampled_from([[0], [1], [2, 3], [1] * 9]), min_size=1, max_size=5)
requests = st.tuples(
    prompts.map(lambda parts: [token for part in parts for token in part][:24]),
    st.integers(1, 3),
    st.sampled_from([None, None, "tenant"]),
)


@settings(max_examples=300)
@given(
    st.lists(st.lists(requests, max_size=5), max_size=8), st.sampled_from([0, 1500, 6000, 2**20])
)
def test_cached_equals_cold_in_any_order_and_within_the_bound(waves, size):
    cache = cache_over(ScriptedEngine(window=24), size)

    async def scenario():
        for wave in waves:
            results = await asyncio.gather(*(score(cache, *request) for request in wave))
            for (ids, top_k, _), scores in zip(wave, results, strict=True):
                assert_cold(scores, ids, top_k, window=24)
            assert 0 <= cache.store.bytes <= size

    asyncio.run(scenario())


def starts_of(*waves, size=2**20):
    """Where the engine was asked to start, for each prompt that reached it."""
    engine = ScriptedEngine()
    cache = cache_over(engine, size)

    async def scenario():
        for wave in waves:
            await asyncio.gather(*(score(cache, *request) for request in wave))

    asyncio.run(scenario())
    return [start for _, start in engine.scored]


def test_only_what_is_new_is_computed():
    first, second = [*SHARED, 7, 8], [*SHARED, 9]
    assert starts_of(*([(ids, 1, None)] for ids in (first, second, first, SHARED[:30]))) == [1, 60]


def test_width_and_salt():
    waves = ([(SHARED, top_k, salt)] for top_k, salt in ((2, None), (1, None), (3, None), (1, "a")))
    assert starts_of(*waves) == [1, 1, 1]


def test_prompts_that_arrive_together_compute_each_shared_part_once():
    questions = [SHARED + [question] * 20 for question in (500, 600)]
    wave = [([*question, answer], 1, None) for question in questions for answer in (7, 8, 9)]
    assert sorted(starts_of(wave)) == [1, 60, 80, 80, 80, 80]


def test_the_least_recently_used_goes_first():
    a, b, c = ([([token] * 100, 1, None)] for token in (5, 6, 7))
    assert len(starts_of(a, b, a, c, a, size=7000)) == 3
    assert len(starts_of(a, b, a, c, b, size=7000)) == 4


class Gated(ScriptedEngine):
    """Its first call waits for a verdict."""

    async def score(self, *request):
        if not hasattr(self, "verdict"):
            self.verdict = asyncio.Future()
            await self.verdict
        return await super().score(*request)


@pytest.mark.parametrize("fate", ["cancelled", "failed"])
def test_followers_go_on_without_their_leader_and_strangers_never_wait(fate):
    engine = Gated()
    cache = cache_over(engine)

    async def scenario():
        leader, *followers = (
            asyncio.create_task(score(cache, [*SHARED, n], 1, None)) for n in (7, 8, 9)
        )
        await asyncio.sleep(0)
        await score(cache, [*SHARED[:3], *[5] * 50], 1, None)
        await score(cache, SHARED, 1, "another tenant")
        assert not any(task.done() for task in followers)
        if fate == "cancelled":
            leader.cancel()
        else:
            engine.verdict.set_exception(CompletionError("failed"))
        for last, task in zip((8, 9), followers, strict=True):
            assert_cold(await task, [*SHARED, last], 1)
        assert leader.cancelled() or leader.exception()

    asyncio.run(asyncio.wait_for(scenario(), 10))
    assert [start for _, start in engine.scored] == [1, 1, 3, 60]


def test_a_score_that_is_larger_than_the_cache_leaves_it_alone():
    cache = cache_over(engine := ScriptedEngine(), 8192)
    for ids in (SHARED, list(range(1000, 3000)), SHARED):
        assert_cold(asyncio.run(score(cache, ids, 1, None)), ids, 1)
    assert len(engine.scored) == 2
