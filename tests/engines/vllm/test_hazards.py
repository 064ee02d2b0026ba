"""Values that pass vLLM's own validation and then kill or hang its engine."""

import pytest

from tests.support.awkward import BEYOND
from tests.support.wire import refusal

PROMPT = [1, 290]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "logit_bias"),
        ({"min_tokens": 1, "stop_token_ids": list(range(20, 147))}, "stop_token_ids"),
        ({"seed": 2**63}, "seed"),
        ({"max_tokens": 2**31}, "max_tokens"),
        ({"top_k": 2.5}, "top_k"),
        ({"max_tokens": True}, "max_tokens"),
        ({"prompt": [1, True]}, "prompt"),
    ],
)
def test_refused_by_name(runner, fields, param):
    assert refusal(runner.post(**{"prompt": PROMPT} | fields))["param"] == param


@pytest.mark.parametrize("field", ["prompt", "stop_token_ids", "logit_bias"])
def test_an_id_that_only_the_tokenizer_has(speculating, unpadded, field):
    beyond = unpadded.tokenizer.convert_tokens_to_ids(BEYOND)
    value = {beyond: 1} if field == "logit_bias" else [beyond]
    assert refusal(speculating.post(**{"prompt": PROMPT, field: value}))["param"] == field


def test_text_and_constraints_where_the_tokenizer_is_larger_than_the_model(speculating):
    assert refusal(speculating.post(prompt=f"a{BEYOND}"))["param"] == "prompt"
    assert speculating.choice(PROMPT, guided_choice=["a", "e"])["text"] in ("a", "e")


@pytest.mark.parametrize(
    "fields",
    [
        {"stop_token_ids": list(range(45, 301))},
        {"stop_token_ids": list(range(174, 301))},
        {"stop_token_ids": list(range(175, 301)), "min_tokens": 1},
        {"stop_token_ids": [300.0], "max_tokens": 2.0, "top_k": 3.0, "seed": -(2**63)},
    ],
)
def test_served_at_the_edge(runner, fields):
    choice = runner.choice(PROMPT, logit_bias={300: 100}, return_token_ids=True, **fields)
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", 300)
    assert len(choice["token_ids"]) == 1 + fields.get("min_tokens", 0)
    assert runner.health() == "ready"
