"""Healing and bans, on a made-up model that may spell a text with any tokens."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from completiond.core.choice import Choice
from completiond.core.events import Token, fold
from completiond.core.options import DialectOptions
from completiond.core.steering import DISCARDS_PER_TOKEN, MOST_DISCARDS, Steering
from tests.support.plans import TOKENIZERS, files, validator
from tests.support.servers import SMOL

PIECES = ["a", "b", "Ab", " ", "  ", " the", " beauti", "\n", "(", "é", "ß", "SS", "🍵", "東", "京"]
texts = st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join)


def steer(fields, pick, name=SMOL, window=1024):
    """The choice, and the attempts that made it. `pick` is given a sequence and its first masks."""
    checker = validator(name, window)
    plan = checker.plan(fields | {"logprobs": 0}, DialectOptions())
    (prompt,) = plan.prompts
    steering = Steering(plan, prompt, checker.tokenizer, checker.limits, 7)
    choice = Choice(plan, prompt, checker.tokenizer.vocabulary, 0, 7)
    deltas, attempts = [], []
    while not choice.finished:
        if not (attempt := steering.attempt()):
            choice.heal(steering.context, steering.pending) if not choice.sampled else None
            deltas += choice.end(*steering.ending)
            break
        attempts.append(attempt)
        ids, masks = (
            list(attempt.ids),
            (attempt.sampling.first_allowed, attempt.sampling.first_banned),
        )
        while steering.wanted and not choice.finished:
            ids.append(pick(ids, *masks))
            assert len(ids) <= min(len(attempt.ids) + attempt.max_tokens, window)
            masks = ((), ())
            for token in steering.push(Token(ids[-1], -1.0)):
                if not choice.sampled:
                    choice.heal(steering.context, steering.pending)
                deltas += [] if choice.finished else choice.push(token)
    return fold(deltas), attempts


def spellings(name, text):
    """Every token that is some run of the text's bytes."""
    vocabulary, data = files(name).tokenizer.vocabulary, text.encode()
    return sorted({token for at in range(len(data)) for token in vocabulary.within(data[at:])})


def from_pool(pool, seed):
    draws = random.Random(seed)

    def pick(ids, allowed, banned):
        if allowed:  # Its first tokens are the few that lie within the prompt.
            return draws.choice(allowed[: draws.choice([2, None])])
        return draws.choice([token for token in pool if token not in banned] or [300 + len(banned)])

    return pick


def spelt(name, ids):
    return b"".join(files(name).tokenizer.vocabulary.bytes[token] for token in ids)


@pytest.mark.parametrize("name", TOKENIZERS)
@settings(max_examples=60)
@given(text=texts, seed=st.integers(0, 99), count=st.integers(1, 3))
def test_prompt_and_reply_neither_lose_nor_repeat_a_byte(name, text, seed, count):
    fields = {"prompt": "We go " + text, "max_tokens": count, "ignore_eos": True}
    whole, _ = steer(fields | {"token_healing": True}, from_pool(range(300, 340), seed), name)
    sent = spelt(name, validator(name).plan(fields, DialectOptions()).prompts[0].ids)
    seen = spelt(name, [*whole.prompt_ids, *whole.token_ids])
    assert seen.startswith(sent)
    assert whole.text == seen[len(sent) :].decode(errors="replace")
    assert len(whole.token_ids) == len(whole.entries) == count
    assert whole.entries[0].offset == len(fields["prompt"])


@pytest.mark.parametrize("name", [SMOL, "byte-fallback"])
@settings(max_examples=150)
@given(bans=st.lists(texts, min_size=1, max_size=3), seed=st.integers(0, 99), healing=st.booleans())
def test_no_ban_appears_however_it_is_spelt(name, bans, seed, healing):
    pool = spellings(name, "".join(bans) + "".join(bans).swapcase() + ".")
    fields = {"prompt": "Go a", "max_tokens": 24, "token_healing": healing, "banned_strings": bans}
    whole, attempts = steer(fields, from_pool(pool, seed), name)
    assert not any(ban.casefold() in whole.text.casefold() for ban in bans)
    seen = spelt(name, [*whole.prompt_ids, *whole.token_ids]).decode(errors="replace")
    assert seen.endswith("Go a" + whole.text)
    assert len(whole.token_ids) == 24 or whole.stop_reason == "banned_strings"
    assert len({attempt.seed for attempt in attempts}) == len(attempts)


def writing(*wishes):
    """A model that writes the first of these texts that it still can."""
    options = [files().tokenizer.encode("Go" + wish).ids for wish in wishes]

    def pick(ids, allowed, banned):
        fitting = (each[len(ids)] for each in options if each[: len(ids)] == ids)
        return next(token for token in fitting if token not in banned)

    return pick


def test_a_match_goes_back_to_the_token_where_it_began():
    fields = {"prompt": "Go", "max_tokens": 4, "min_tokens": 3, "banned_strings": "Ran Down"}
    whole, (_, again) = steer(fields, writing(" he ran down it", " he ran up it", " he went up it"))
    assert whole.text == " he went up it"
    sampling = again.sampling
    assert (sampling.resumed, sampling.min_tokens, again.max_tokens) == (1, 2, 3)
    assert spelt(SMOL, sampling.first_banned) == b" ran"


def test_a_match_that_begins_in_sent_text_retracts_nothing():
    fields = {"prompt": "Go", "max_tokens": 4, "banned_strings": [" a bc", "b x y"]}
    whole, _ = steer(fields, writing(" a b x y", " a bc d e", " a man is here"))
    assert whole.text == " a man is here"


def test_retries_are_bounded():
    tokenizer = files().tokenizer
    with_e = [t for t in range(300, 3000) if b"e" in tokenizer.vocabulary.bytes[t]]
    fields = {"prompt": "Go", "max_tokens": 500, "banned_strings": ["e"]}
    for pool in (with_e, [*with_e[:100], *tokenizer.encode("x").ids]):
        whole, attempts = steer(fields, from_pool(pool, 0))
        assert (whole.finish_reason, whole.stop_reason) == ("stop", "banned_strings")
        assert len(attempts) <= 1 + MOST_DISCARDS + DISCARDS_PER_TOKEN * len(whole.token_ids)
    whole, attempts = steer(fields | {"allowed_token_ids": with_e[:2]}, from_pool(with_e[:2], 0))
    assert (whole.stop_reason, len(attempts)) == ("banned_strings", 2)


@given(seed=st.integers(0, 40))
def test_a_prompt_that_heals_into_more_tokens_stays_in_the_window(seed):
    fields = {"prompt": "a Привет", "max_tokens": -1, "token_healing": True}
    window = len(files().tokenizer.encode(fields["prompt"])) + 1
    whole, _ = steer(fields, from_pool([300], seed), window=window)
    assert whole.finish_reason == "length"
    assert len(whole.prompt_ids) < len(whole.prompt_ids) + len(whole.token_ids) <= window


@pytest.mark.parametrize(
    ("fields", "seen", "taken"),
    [
        ({"prompt": "saw a "}, "saw a", " "),
        ({"prompt": "a beauti"}, "a", " beauti"),
        ({"prompt": "nump"}, "<|endoftext|>", "nump"),
        ({"prompt": "a<|im_end|>"}, None, None),
        ({"prompt": ""}, None, None),
        ({"prompt": [504, 555]}, None, None),
        ({"prompt": "a beauti", "max_tokens": 0}, None, None),
    ],
)
def test_what_is_taken_back(fields, seen, taken):
    (prompt,) = validator().plan(fields | {"token_healing": True}, DialectOptions()).prompts
    assert (prompt.healing and (spelt(SMOL, prompt.healing.ids), prompt.healing.text)) == (
        seen and (seen.encode(), taken.encode())
    )


@pytest.mark.parametrize(
    "fields", [{"prompt": "a th", "suffix": "b"}, {"prompt": "▁<PRE>a th▁<SUF>b▁<MID>"}]
)
def test_the_cursor_is_before_the_suffix(fields):
    name = "byte-fallback"
    (prompt,) = validator(name).plan(fields | {"token_healing": True}, DialectOptions()).prompts
    assert prompt.healing.text == b" th"
    assert spelt(name, prompt.healing.ids) == spelt(name, prompt.ids).replace(b" th", b"")
