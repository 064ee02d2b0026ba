"""What requests may hand to an engine that serves first come, first served, and what they keep."""

import math
import weakref
from contextlib import ExitStack

import pytest

from completiond.core.choices.choice import Choice
from tests.support.scripted import ScriptedEngine, scripted_server
from tests.support.servers import wait_for
from tests.support.wire import open_request

LARGE = {"prompt": "a", "n": 4096}


def stuck_engine(sequences, prefill_tokens=math.inf):
    engine = ScriptedEngine(capacity=(sequences, prefill_tokens))
    engine.pause = 600
    return engine


def test_room_that_a_neighbour_leaves_is_used_at_once():
    with scripted_server(stuck_engine(64)) as server, ExitStack() as neighbour:
        neighbour.enter_context(open_request(server, LARGE))
        wait_for(lambda: server.engine.active == 56)
        with open_request(server, LARGE | {"prompt": [5]}):
            wait_for(lambda: server.engine.active == 60)
            neighbour.close()
            wait_for(lambda: sum(ids == [5] for ids, _ in server.engine.generated) == 56)


def test_several_large_requests_leave_room_for_a_small_one():
    with scripted_server(stuck_engine(64)) as server, ExitStack() as requests:
        for active in (56, 60, 61):
            requests.enter_context(open_request(server, LARGE))
            wait_for(lambda active=active: server.engine.active == active)
        assert server.metric("completiond_queued_sequences") == 3 * 4096 - 61


def test_freed_room_goes_to_the_request_with_less_than_its_share():
    engine = ScriptedEngine(capacity=(64, math.inf))
    engine.pause = 0.002
    with scripted_server(engine) as server, open_request(server, LARGE | {"max_tokens": 50}):
        wait_for(lambda: engine.active == 56)
        with open_request(server, LARGE | {"prompt": [5], "max_tokens": 8000}):
            wait_for(lambda: sum(ids == [5] for ids, _ in engine.generated) >= 28)
            assert len(engine.generated) < 2000


@pytest.mark.parametrize(("score_cache_mib", "handed_over"), [(0, 4), (1, 50)])
def test_a_shared_prefix_counts_as_prefill_unless_it_is_cached(score_cache_mib, handed_over):
    prompts = [[5] * 195 + [number] * 5 for number in range(10, 60)]
    body = {"prompt": prompts, "echo": True, "logprobs": 0, "max_tokens": 0}
    with (
        scripted_server(stuck_engine(64, 1000), score_cache_mib=score_cache_mib) as server,
        open_request(server, body),
    ):
        wait_for(lambda: server.metric("completiond_active_sequences") >= handed_over)
        assert server.metric("completiond_queued_sequences") == 50 - handed_over


def test_best_of_keeps_no_losers(monkeypatch):
    class Text(str):
        __slots__ = ["__weakref__"]

    texts, most, push = [], 0, Choice.push

    def tracked(choice, token):
        nonlocal texts, most
        deltas = [delta._replace(text=Text(delta.text)) for delta in push(choice, token)]
        texts = [text for text in texts if text() is not None]
        texts += [weakref.ref(delta.text) for delta in deltas]
        most = max(most, len(texts))
        return deltas

    with scripted_server(ScriptedEngine(capacity=(8, math.inf))) as server:
        fields = {"seed": 1, "max_tokens": 2, "logprobs": 0}
        everything = server.complete("a", n=1000, **fields)["choices"]
        monkeypatch.setattr(Choice, "push", tracked)
        best = server.complete("a", n=3, best_of=1000, **fields)["choices"]
    everything.sort(key=lambda choice: -sum(choice["logprobs"]["token_logprobs"]))
    assert [choice["seed"] for choice in best] == [choice["seed"] for choice in everything[:3]]
    assert 0 < most <= 2 * (3 + 8)
