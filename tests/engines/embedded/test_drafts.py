"""Drafts save steps and change nothing. Every comparison uses `==`."""

import pytest

from completiond.engines.embedded.loading.model import LoadedModel
from completiond.engines.embedded.scheduling.drafts import Drafter
from tests.support.servers import SMOL

pytestmark = [pytest.mark.embedded, pytest.mark.slow]
CODE = """def mean(values):
    total = 0
    for value in values:
        total += value
    return total / len(values)
"""
PROMPT = f"{CODE}\n# The same again:\n{CODE}\n# The same again:\ndef mean("
FIELDS = [
    {"temperature": 0},
    {"temperature": 0.9, "top_p": 0.95, "n": 2},
    {"repetition_penalty": 1.1, "presence_penalty": 0.3, "frequency_penalty": 0.2},
    {"guided_regex": r"values\):\n[a-z =0\n]{30,60}"},
    {"bad_words": ["for value"]},
    {"banned_strings": ["total += value"]},
    {"stop": ["in values"]},
    {"stop_token_ids": [327]},
    {"max_tokens": 5},
]


def test_replies_are_the_same_in_fewer_steps(open_model, monkeypatch):
    forward, calls, replies, steps = LoadedModel.forward, [], {}, {}
    monkeypatch.setattr(LoadedModel, "forward", lambda *a: calls.append(1) or forward(*a))
    common = {"max_tokens": 28, "seed": 1, "temperature": 0.5, "logprobs": 3}
    for limit in (0, 8):
        with open_model(SMOL, {"draft_tokens": limit}, strict=True) as model:
            for number, fields in enumerate(FIELDS):
                calls.clear()
                replies[limit, number] = model.complete(PROMPT, **common | fields).choices
                steps[limit, number] = len(calls)
    for number in range(len(FIELDS)):
        assert replies[8, number] == replies[0, number]
        assert steps[8, number] < steps[0, number]
    assert 3 * steps[8, 0] < steps[0, 0]


def test_a_draft_that_fails_its_step_fails_no_request(open_model, tiny_model, monkeypatch):
    forward, refused, prompt = LoadedModel.forward, [], [5, 6, 7, 8] * 4

    def no_drafts(model, ids, spans, rows):
        if len(rows) > 1:
            refused.append(ids)
            raise FloatingPointError
        return forward(model, ids, spans, rows)

    with open_model(tiny_model) as model:
        expected = model.complete(prompt, seed=1, logprobs=1).choices
        monkeypatch.setattr(LoadedModel, "forward", no_drafts)
        assert model.complete(prompt, seed=1, logprobs=1).choices == expected
    assert refused


def test_drafts_grow_while_right_and_need_more_to_go_on_when_wrong():
    drafter, ids = Drafter(8), [*range(100), 0, 1, 2]
    for size in (2, 4, 8, 8):
        assert drafter.draft(ids, 11) == list(range(ids[-1] + 1, ids[-1] + 1 + size))
        ids += range(ids[-1] + 1, ids[-1] + 2 + size)
    assert len(drafter.draft(ids, 3)) == 3
    ids += [50, 51, 52]
    assert drafter.draft(ids, 11) == []
    ids += [53]
    assert drafter.draft(ids, 11) == [54, 55, 56, 57]
