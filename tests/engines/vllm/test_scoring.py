"""Scores equal a plain forward pass, however the runner's cache, chunks and preemption fall."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.awkward import IMPOSSIBLE, TIED_PROMPT
from tests.support.servers import wait_for
from tests.support.wire import assert_close, open_request


@pytest.fixture
def check(runner, right):
    def checked(ids, top_k=2):
        reply = runner.complete(ids, echo=True, max_tokens=0, logprobs=top_k)
        logprobs = reply["choices"][0]["logprobs"]
        scores = [max(score, -9999.0) for score in right.scores(ids)]
        assert_close(logprobs["token_logprobs"], [None, *scores])
        best = right.logits(ids).log_softmax(-1)[:-1].topk(top_k).values.tolist()
        assert_close([list(top.values())[:top_k] for top in logprobs["top_logprobs"][1:]], best)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    return checked


@pytest.mark.parametrize("shared", [64, 65])
def test_chunked_and_then_cached_around_a_block_border(check, tokens, shared):
    prefix = tokens(shared)
    assert check([*prefix, 5, *tokens(8)]) == 0
    assert check([*prefix, 6, *tokens(8)]) >= 32


def test_a_prefix_that_generation_cached_beyond_what_was_scored(runner, check, tokens):
    ids = tokens(104)
    check(ids[:40])
    runner.complete(ids[:100], max_tokens=1)
    assert check(ids) == 32


def test_a_token_whose_logit_is_minus_infinity(runner, check, tokens):
    """vLLM is made to sample the last token of a full window, and of a cached block."""
    prefix = tokens(64)
    check([*prefix, 5])
    check([*prefix, IMPOSSIBLE, 7])
    check([*prefix, *tokens(191), IMPOSSIBLE])


def test_echo_breaks_a_tie_as_generation_does(runner):
    fields = {"max_tokens": 1, "temperature": 0, "return_token_ids": True}
    generated = runner.choice(TIED_PROMPT, **fields)["token_ids"]
    for top_k in (1, 5):
        # The first time the engine scores the prompt, and the second the score cache has it.
        for _ in range(2):
            echoed = runner.choice(TIED_PROMPT, echo=True, logprobs=top_k, **fields)
            assert echoed["token_ids"] == generated


def test_a_preempted_sample_keeps_its_text(runner, tokens):
    """Each of four sequences grows into a third block, and the cache has eleven."""
    prompts, fields = (
        [tokens(63) for _ in range(4)],
        {"max_tokens": 9, "ignore_eos": True, "seed": 1},
    )
    before = runner.metric("vllm:num_preemptions_total")
    crowded = runner.complete(prompts, **fields)["choices"]
    assert runner.metric("vllm:num_preemptions_total") > before
    assert crowded[3]["text"] == runner.choice(prompts[3], **fields)["text"]


def test_a_preempted_prompt_keeps_its_scores(runner, check, tokens):
    """Three endless sequences hold nine blocks, so the prompt's second chunk finds no room."""
    prefix = tokens(40)
    check(prefix)
    before = runner.metric("vllm:num_preemptions_total")
    endless = {"prompt": [tokens(65) for _ in range(3)], "max_tokens": -1, "ignore_eos": True}
    with ThreadPoolExecutor(1) as pool:
        with open_request(runner, endless):
            wait_for(lambda: runner.metric("vllm:num_requests_running") == 3, 120)
            scored = pool.submit(check, prefix + tokens(110))
            wait_for(lambda: runner.metric("vllm:num_preemptions_total") > before, 120)
        scored.result()


def test_continuations_of_a_cached_context_and_past_the_window(runner, right, tokens):
    context, given = tokens(64), [tokens(3), [IMPOSSIBLE], tokens(200)]
    reply = runner.post("/v1/loglikelihood", context=context, continuations=given).json()
    whole = context + given[2]
    expected = [
        sum(right.scores(context + given[0])[-3:]),
        -9999.0,
        sum(right.scores(whole[:256])[63:] + right.scores(whole[-256:])[-8:]),
    ]
    assert_close([row["logprob"] for row in reply["data"]], expected, tolerance=5e-3)
