"""Six requests with known right replies, through the OpenAI SDK, streamed and not."""

from statistics import mean

import openai
import pytest

from tests.support.servers import SMOL
from tests.support.wire import fold, label_bytes


@pytest.fixture(params=["whole", "streamed"])
def ask(request, server):
    def asked(prompt, **fields):
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            if request.param == "whole" or "best_of" in fields:
                reply = client.completions.create(model=SMOL, prompt=prompt, **fields).to_dict()
                return reply["choices"], reply["usage"]
            stream = client.completions.create(
                model=SMOL,
                prompt=prompt,
                stream=True,
                stream_options={"include_usage": True},
                **fields,
            )
            chunks = [chunk.to_dict() for chunk in stream]
            return fold(chunks), chunks[-1]["usage"]

    return asked


def test_scoring_a_sentence(ask):
    (choice,), usage = ask("The man turned on the faucet.", echo=True, max_tokens=0, logprobs=0)
    first, *rest = choice["logprobs"]["token_logprobs"]
    assert first is None
    assert rest == pytest.approx([-6.5620, -6.4180, -3.3619, -1.8330, -7.4065, -2.1201], abs=1e-3)
    assert choice["logprobs"]["text_offset"] == [0, 3, 7, 14, 17, 21, 28]
    assert choice["logprobs"]["top_logprobs"] is None
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (7, 0)


def test_scoring_split_characters(ask):
    (choice,), _ = ask("Tea 🍵 in 東京.", echo=True, max_tokens=0, logprobs=1)
    tokens = choice["logprobs"]["tokens"]
    assert len(tokens) == 12
    assert all(tokens)
    assert b"".join(map(label_bytes, tokens)).decode() == choice["text"] == "Tea 🍵 in 東京."
    assert choice["logprobs"]["text_offset"] == [0, 2, 3, 4, 4, 5, 8, 9, 9, 10, 10, 11]


def test_alternatives_inside_a_character(ask):
    (choice,), _ = ask("東京は日本の首", temperature=0, max_tokens=2, logprobs=5)
    assert choice["text"] == "都"
    logprobs = choice["logprobs"]
    assert [len(top) for top in logprobs["top_logprobs"]] == [5, 5]
    assert [next(iter(top)) for top in logprobs["top_logprobs"]] == logprobs["tokens"]
    assert [max(top.values()) for top in logprobs["top_logprobs"]] == logprobs["token_logprobs"]


def test_a_stop_of_three_tokens(ask):
    (choice,), usage = ask("1, 2, 3, 4,", temperature=0, stop=", 7", logprobs=0)
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == (
        " 5, 6",
        "stop",
        ", 7",
    )
    assert choice["logprobs"]["text_offset"] == [11, 12, 13, 14, 15]
    assert usage["completion_tokens"] == 8


def test_neighbouring_seeds_share_no_samples(ask):
    choices = ask("Once upon a time", n=3, seed=1)[0] + ask("Once upon a time", n=3, seed=2)[0]
    assert len({choice["text"] for choice in choices}) == 6


def test_best_of_picks_the_best_of_n(ask):
    fields = {"max_tokens": 4, "logit_bias": {"0": -100}, "seed": 5}
    (best,), usage = ask("Hi", best_of=4, **fields)
    candidates, _ = ask("Hi", n=4, logprobs=0, **fields)
    expected = max(candidates, key=lambda choice: mean(choice["logprobs"]["token_logprobs"]))
    assert (best["text"], best["seed"], best["index"]) == (expected["text"], expected["seed"], 0)
    assert best["logprobs"] is None
    assert usage["completion_tokens"] == 16
