"""Penalties, masks and bans depend on earlier tokens, so whole sequences are counted here."""

from collections import Counter
from dataclasses import replace
from functools import cache

import pytest

from completiond.core.planning.plan import Dry, Opening, Sampling
from tests.support.reference import reference
from tests.support.sampling import assert_drawn_from, distribution

pytestmark = pytest.mark.slow
EOS, LINE, A, B, C, SPACE = 2, 14, 69, 70, 71, 297
LETTERS = {EOS: "", LINE: "\n", A: "A", B: "B", C: "C", SPACE: " "}
PROMPT, LENGTH = [1, 300, A, B, 301, LINE], 3


def chances(logits, sampling, bans):
    """Each sequence's chance, by following every way in which the manual lets it come about."""
    found = Counter()

    def follow(tokens, barred, released, chance):
        """`barred` has a set of ids for each place up to the next. Each token is one character."""
        text = "".join(LETTERS[token] for token in tokens)
        if starts := [text.find(ban) for ban in bans if ban in text]:
            at = max(min(starts), released)
            follow(tokens[:at], [*barred[:at], barred[at] | {tokens[at]}], released, chance)
        elif len(tokens) == LENGTH or sampling.stop_ids & set(tokens):
            found[tokens] += chance
        else:
            while text[released:] and not any(ban.startswith(text[released:]) for ban in bans):
                released += 1
            # The reference bars only a first token, so earlier ones count as resumed.
            rest = replace(sampling, min_tokens=sampling.min_tokens - len(tokens))
            opening = Opening(len(tokens), banned=barred[-1])
            shares = distribution(logits(tokens), rest, [*PROMPT, *tokens], 0, opening)
            for token in LETTERS:
                if shares[token] > 1e-9:
                    follow((*tokens, token), [*barred, set()], released, chance * shares[token])

    follow((), [set()], 0, 1.0)
    return found


STOPS_ON_B = {"ignore_eos": True, "stop_token_ids": [B]}
ON_EACH_ENGINE = [
    ([A, B, C], {"presence_penalty": -1, "frequency_penalty": 1.5}, {}),
    ([A, B, C], {"repetition_penalty": 1.06}, {}),
    ([EOS, A, B], {"min_tokens": 1}, {}),
    ([EOS, A, B], {"min_tokens": 2} | STOPS_ON_B, {"stop_ids": {B}}),
    ([A, B, C], {"banned_strings": ["AB", "CBC"]}, {}),
]
"""The ids that may come, a request's fields, and those of the reference that differ from them."""
DRY = {"dry_multiplier": 4, "dry_allowed_length": 1, "dry_sequence_breakers": []}
SHARED = [
    ([LINE, A, C], {"frequency_penalty": 2, "penalize_nl": False}, {"unpenalised_newline": LINE}),
    ([A, B, C], {"repetition_penalty": 1.06, "repetition_penalty_range": 2}, {}),
    ([A, B, C, LINE], {"custom_token_bans": [B]}, {"bad_words": [[B]]}),
    ([A, B, C], {"allowed_token_ids": [A, C], "top_p": 0.9}, {}),
    ([A, B, C], {"guided_regex": "[AB]{3}"}, {"allowed_token_ids": [A, B]}),
    ([EOS, A, B], {"ban_eos_token": True}, {"bad_words": [[EOS]]}),
    ([SPACE, A, B], {"bad_words": ["A"]}, {"bad_words": [[SPACE, A]]}),
    ([A, B, C], {"banned_strings": ["ABA", "BA"], "top_k": 2, "frequency_penalty": 1}, {}),
    ([A, B], DRY | {"dry_range": 3}, {"dry": Dry(4, 1.75, 1, 3, [])}),
    ([A, B], DRY | {"dry_sequence_breakers": ["A"]}, {"dry": Dry(4, 1.75, 1, 0, [A])}),
]
"""Both engines run the same code for these, and vLLM is slow on a CPU."""


@pytest.mark.parametrize(
    ("ids", "fields", "plainly"),
    ON_EACH_ENGINE + [pytest.param(*case, marks=pytest.mark.embedded) for case in SHARED],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_frequencies_of_three_tokens(tiny_server, tiny_model, ids, fields, plainly):
    """A bias leaves only a few tokens, and makes them equally likely at the first place."""
    logits = cache(lambda tokens: reference(tiny_model).logits([*PROMPT, *tokens])[-1].tolist())
    fields = fields | {"temperature": 1.5, "logit_bias": {t: 45 - logits(())[t] for t in ids}}
    same = {name: value for name, value in fields.items() if name in Sampling.__slots__}
    sampling = Sampling(**{"stop_ids": {EOS}} | same | plainly)
    due = chances(logits, sampling, fields.get("banned_strings", ()))
    reply = tiny_server.complete(
        PROMPT, n=200, max_tokens=LENGTH, seed=1, return_token_ids=True, **fields
    )
    drawn = [list(due).index(tuple(choice["token_ids"])) for choice in reply["choices"]]
    assert_drawn_from(drawn, list(due.values()))
