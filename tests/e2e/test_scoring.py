import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.reference import reference
from tests.support.servers import SMOL, run_server
from tests.support.wire import assert_close, refusal

pytestmark = pytest.mark.slow
TEXT = "Tea 🍵 is drunk in 東京, and the man turned on the faucet to fill the kettle again. " * 3
SCORE = {"echo": True, "max_tokens": 0, "logprobs": 0}
GPT2 = pytest.param("openai-community/gpt2", marks=pytest.mark.embedded)
"""On vLLM, test_ranks.py scores a model of this kind."""


@pytest.fixture(scope="module", params=[SMOL, GPT2])
def pair(request, engine):
    if request.param == SMOL:
        yield request.getfixturevalue("server"), reference(SMOL)
    else:
        with run_server(engine, request.param) as server:
            yield server, reference(request.param)


def test_logprobs_and_greedy_text_equal_transformers(pair):
    server, right = pair
    ids = right.encode(TEXT)
    new = right.greedy(ids, 12)
    logprobs = right.logits(ids + new).log_softmax(-1)
    for prompt in (TEXT, ids):
        choice = server.choice(prompt, echo=True, logprobs=3, temperature=0, max_tokens=12)
        assert choice["text"] == right.tokenizer.decode(ids + new)
        assert_close(choice["logprobs"]["token_logprobs"], [None, *right.scores(ids + new)])
        first, *tops = choice["logprobs"]["top_logprobs"]
        assert first is None
        assert_close(
            [list(top.values())[:3] for top in tops], logprobs[:-1].topk(3).values.tolist()
        )


def test_what_harnesses_ask_for_equals_plain_generation(server):
    fields = {"temperature": 0, "max_tokens": 1, "logprobs": 2}
    plain = server.choice("The capital of France is", **fields)
    for _ in ("cold", "cached"):
        echoed = server.choice("The capital of France is", echo=True, **fields)
        assert_close(
            {name: rows[-1:] for name, rows in echoed["logprobs"].items()}, plain["logprobs"]
        )


def test_a_bos_of_ours_is_seen_but_not_listed(tiny_server, tiny_model):
    right = reference(tiny_model)
    ids = right.encode("hello 🍵 world")
    assert ids[0] == 1
    reply = tiny_server.complete(["hello 🍵 world"], **SCORE)
    (choice,) = reply["choices"]
    assert choice["text"] == "hello 🍵 world"
    assert_close(choice["logprobs"]["token_logprobs"], [None, *right.scores(ids)[1:]])
    assert reply["usage"]["prompt_tokens"] == len(ids)
    own = tiny_server.choice(ids, **SCORE)["logprobs"]
    assert own["tokens"][0] == "<s>"
    assert_close(own["token_logprobs"], [None, *right.scores(ids)])


@pytest.mark.parametrize("length", [1, 2, 1023, 1024])
def test_prompts_up_to_the_whole_window_are_scored(tiny_server, tiny_model, length):
    ids = random.Random(length).choices(range(4, 370), k=length)
    for _ in ("cold", "cached"):
        got = tiny_server.choice(ids, **SCORE)["logprobs"]["token_logprobs"]
        assert_close(got, [None, *reference(tiny_model).scores(ids)])
    too_long = refusal(tiny_server.post(prompt=ids, max_tokens=1025 - length))
    assert too_long["code"] == "context_length_exceeded"


def test_a_shared_prefix_is_computed_once(server, smol):
    draws = random.Random(1)
    shared = draws.choices(range(100, 40000), k=200)
    prompts = [shared + draws.choices(range(100, 40000), k=6) for _ in range(8)]
    hits = server.metric("completiond_score_cache_hit_tokens_total")
    with ThreadPoolExecutor(5) as pool:
        requests = [prompts[:4], *prompts[4:]]
        replies = list(pool.map(lambda prompt: server.complete(prompt, n=2, **SCORE), requests))
    cached = sum(reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies)
    assert 7 * 192 <= cached <= 7 * 200
    assert server.metric("completiond_score_cache_hit_tokens_total") - hits == 7 * 199
    last = replies[-1]["choices"][1]["logprobs"]["token_logprobs"]
    assert_close(last, [None, *smol.scores(prompts[-1])])


@pytest.mark.parametrize("fields", [SCORE, {"max_tokens": 2}], ids=["scoring", "generation"])
def test_cache_salt_separates_tenants(tiny_server, fields):
    ids = random.Random(str(fields)).choices(range(4, 370), k=100)

    def cached(salt):
        usage = tiny_server.complete(ids, cache_salt=salt, **fields)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    assert [cached(salt) for salt in ("a", "a", "b", None, "b")] == [
        False,
        True,
        False,
        False,
        True,
    ]
