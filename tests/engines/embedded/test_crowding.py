"""Small requests beside large ones on the embedded engine, counted in steps of a tiny model."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from completiond.engines.embedded.loading.model import LoadedModel
from completiond.engines.embedded.scheduling.inbox import Inbox
from tests.support.reference import reference
from tests.support.wire import assert_close

pytestmark = [pytest.mark.embedded, pytest.mark.slow]
SMALL = [7, 8, 9, 10]
POOL_OF_256 = {"kv_cache_mib": 1 / 8}


@pytest.fixture
def open_model(open_model):
    """Drafts fill whatever room a step has, which depends on when the requests arrive."""
    return lambda name, arguments=(), **options: open_model(
        name, dict(arguments, draft_tokens=0), **options
    )


class Steps:
    """Holds the engine in the first step for which `crowded(spans)` holds, until SMALL arrives."""

    def __init__(self, monkeypatch, crowded):
        self.all, self.held, arrived = [], threading.Event(), threading.Event()
        forward, put = LoadedModel.forward, Inbox.put

        def watched_forward(model, ids, spans, rows):
            self.all.append(ids)
            if not self.held.is_set() and crowded(spans):
                self.before = len(self.all)
                self.held.set()
                assert arrived.wait(60)
            return forward(model, ids, spans, rows)

        def watched_put(inbox, sequence):
            small = sequence.ids == SMALL
            put(inbox, sequence)
            if small:
                arrived.set()

        monkeypatch.setattr(LoadedModel, "forward", watched_forward)
        monkeypatch.setattr(Inbox, "put", watched_put)

    def of_a_small_request(self, model):
        """The four steps after it arrives, each of which must give it a token."""
        assert self.held.wait(60)
        model.complete(SMALL, max_tokens=4, logit_bias={0: 100})
        first, *rest = self.all[self.before : self.before + 4]
        assert set(SMALL) <= set(first)
        assert [0 in ids for ids in rest] == [True] * 3
        return [first, *rest]


@pytest.mark.parametrize("arguments", [POOL_OF_256, {"max_num_seqs": 3}], ids=["memory", "batch"])
def test_long_streams_let_a_small_request_by_and_keep_their_text(
    open_model, tiny_model, monkeypatch, arguments
):
    def stream(seed):
        fields = {"ignore_eos": True, "frequency_penalty": 0.5, "logit_bias": {0: -100}}
        reply = model.complete([20 + seed] * 4, max_tokens=-1, seed=seed, logprobs=0, **fields)
        return reply.choices[0].model_dump()

    with ThreadPoolExecutor(6) as pool:
        with open_model(tiny_model, max_model_len=100) as model:
            expected = list(pool.map(stream, range(6)))
        with open_model(tiny_model, arguments, max_model_len=100) as model:
            steps = Steps(monkeypatch, lambda spans: max(span.end for span in spans) == 60)
            crowded = pool.map(stream, range(6))
            steps.of_a_small_request(model)
            assert_close(list(crowded), expected)
    recomputed = sum(map(len, steps.all)) - 6 * 99 - 7
    assert (recomputed > 0) == (arguments is POOL_OF_256)


def test_a_preempted_prompt_is_scored_once_and_rightly(open_model, tiny_model, monkeypatch):
    prompts = [list(range(20, 156)), list(range(200, 320))]  # Together they fill the pool.
    arguments = POOL_OF_256 | {"max_num_batched_tokens": 32}
    with ThreadPoolExecutor(1) as pool, open_model(tiny_model, arguments) as model:
        steps = Steps(monkeypatch, lambda spans: len(spans) == 2 and spans[1].end >= 32)
        scored = pool.submit(model.score, prompts, logprobs=2)
        steps.of_a_small_request(model)
        reply = scored.result()
    assert reply.usage.prompt_tokens_details.cached_tokens == 0
    for ids, choice in zip(prompts, reply.choices, strict=True):
        assert_close(choice.logprobs.token_logprobs, [None, *reference(tiny_model).scores(ids)])


def test_a_scoring_batch_stays_out_of_a_small_requests_steps(open_model, tiny_model, monkeypatch):
    prompts = [[20 + number] * 200 for number in range(60)]
    with ThreadPoolExecutor(1) as pool, open_model(tiny_model) as model:
        steps = Steps(monkeypatch, lambda spans: len(spans) > 2)
        scored = pool.submit(model.score, prompts)
        assert list(map(len, steps.of_a_small_request(model))) == [4, 1, 1, 1]
        assert len(scored.result().choices) == 60


def test_a_closed_stream_is_in_no_later_step(open_model, tiny_model, monkeypatch):
    with open_model(tiny_model) as model:
        steps = Steps(monkeypatch, lambda spans: spans[0].end == 20)
        stream = model.stream([20], max_tokens=-1, ignore_eos=True, logprobs=0)
        next(stream)
        assert steps.held.wait(60)
        stream.close()
        model.complete(SMALL, max_tokens=30, ignore_eos=True)
    assert list(map(len, steps.all[steps.before :])) == [4] + [1] * 29
