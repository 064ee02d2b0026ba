"""Healing and bans, on a made-up model that may spell a text with any tokens."""

import asyncio
import random
from functools import cache
from types import MappingProxyType

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from completiond.core.choices.attempts import DISCARDS_PER_TOKEN, MOST_DISCARDS
from completiond.core.choices.events import Token
from completiond.core.request.options import DialectOptions
from completiond.engines.base import NamedScores, Step
from completiond.service.metrics import Metrics
from completiond.service.service import Service
from completiond.settings import Settings
from tests.support.plans import TOKENIZERS, files, validator
from tests.support.scripted import ScriptedEngine
from tests.support.servers import SMOL

PIECES = ["a", "b", "Ab", " ", "  ", " the", " beauti", "\n", "(", "é", "ß", "SS", "🍵", "東", "京"]
texts = st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join)


class Picking(ScriptedEngine):
    """`pick` is given a sequence and its masks."""

    logprobs = MappingProxyType({})

    async def score_named(self, ids, namespace, start, named):
        """Each row's tokens share about the same weight, so that any stem may be drawn."""
        assert len(ids) < self.info.limits.window
        noise = np.random.default_rng(self.seed).random(named.shape, np.float32)
        logprobs = -noise - np.log(np.count_nonzero(named, 1, keepdims=True).clip(1)) / 2
        for token, logprob in self.logprobs.items():
            logprobs[named == token] = logprob
        return NamedScores(logprobs, 0)

    async def generate(self, request):
        self.generated.append(request)
        ids, masks = list(request.ids), request.opening[1:]
        assert len(ids) + request.max_tokens <= self.info.limits.window
        for _ in range(request.max_tokens):
            ids.append(self.pick(ids, *masks))
            masks = ((), ())
            yield Step([Token(ids[-1], self.logprobs.get(ids[-1], -1.0))], 0)


@cache
def service(name, window):
    engine = Picking(window, vocab_size=len(files(name).tokenizer.vocabulary.bytes))
    return Service(Settings(), files(name), engine, Metrics())


def run(fields, pick, name=SMOL, window=1024, seed=7):
    """The choice, and the sequences that the engine was asked for."""
    serving = service(name, window)
    engine = serving.model.engine
    engine.pick, engine.generated, engine.seed = pick, [], seed

    async def complete():
        sent = fields | {"logprobs": 0, "seed": seed}
        with serving.admit() as ticket, await serving.completion(ticket, sent) as job:
            (whole,) = [choice async for choice in job.choices()]
        assert job.completion_tokens == len(whole.token_ids) or "best_of" in fields
        return whole

    return asyncio.run(complete()), engine.generated


def spellings(name, text):
    """Every token that is some run of the text's bytes."""
    vocabulary, data = files(name).tokenizer.vocabulary, text.encode()
    return sorted({token for at in range(len(data)) for token in vocabulary.within(data[at:])})


def from_pool(pool, seed):
    draws = random.Random(seed)

    def pick(ids, allowed, banned):
        return draws.choice([token for token in pool if token not in banned] or [300 + len(banned)])

    return pick


def spelt(name, ids):
    return b"".join(files(name).tokenizer.vocabulary.bytes[token] for token in ids)


@pytest.mark.parametrize("name", TOKENIZERS)
@settings(max_examples=60)
@given(text=texts, seed=st.integers(0, 99), count=st.integers(1, 3))
def test_prompt_and_reply_neither_lose_nor_repeat_a_byte(name, text, seed, count):
    fields = {"prompt": "We go " + text, "max_tokens": count, "ignore_eos": True}
    pick = from_pool(range(300, 340), seed)
    whole, _ = run(fields | {"token_healing": True}, pick, name, seed=seed)
    sent = spelt(name, validator(name).plan(fields, DialectOptions()).prompts[0].ids)
    seen = spelt(name, [*whole.prompt_ids, *whole.token_ids])
    assert seen.startswith(sent)
    assert whole.text == seen[len(sent) :].decode(errors="replace")
    assert len(whole.token_ids) == len(whole.entries) == count
    assert whole.entries[0].offset == len(fields["prompt"])


@pytest.mark.parametrize("name", [SMOL, "byte-fallback"])
@settings(max_examples=150)
@given(
    bans=st.lists(texts, min_size=1, max_size=3),
    stops=st.lists(texts, max_size=2),
    seed=st.integers(0, 99),
    switches=st.sets(st.sampled_from(["token_healing", "include_stop_str_in_output", "echo"])),
)
def test_no_ban_ends_in_new_text_however_it_is_spelt(name, bans, stops, seed, switches):
    pool = spellings(name, "".join(bans + stops) + "".join(bans).swapcase() + ".")
    fields = {"prompt": "Go a", "max_tokens": 24, "banned_strings": bans, "stop": stops}
    fields |= dict.fromkeys(switches, True)
    whole, attempts = run(fields, from_pool(pool, seed), name, seed=seed)
    new = whole.text.removeprefix("Go a" * ("echo" in switches))
    for ban in map(str.casefold, bans):
        assert ("go a" + new.casefold()).rfind(ban) + len(ban) <= max(4, len(ban) - 1)
    seen = spelt(name, [*whole.prompt_ids, *whole.token_ids]).decode(errors="replace")
    written = seen.partition("Go a")[2]
    ends = sorted((written.find(s) + len(s), -len(s)) for s in stops if s in written)
    if ends:
        end, back = ends[0]
        assert new == written[: end if "include_stop_str_in_output" in switches else end + back]
    else:
        assert new == written
        assert len(whole.token_ids) == 24 or whole.stop_reason == "banned_strings"
    # A healed choice may have begun with a guess at its spelling, whose tokens nobody saw.
    seeds = [attempt.seed for attempt in attempts]["token_healing" in switches :]
    assert len(set(seeds)) == len(seeds)


def writing(*wishes):
    """A model that writes the first of these texts that it still can."""
    options = [files().tokenizer.encode("Go" + wish).ids for wish in wishes]

    def pick(ids, allowed, banned):
        fitting = (each[len(ids)] for each in options if each[: len(ids)] == ids)
        return next(token for token in fitting if token not in banned)

    return pick


def test_a_match_goes_back_to_the_token_where_it_began():
    fields = {"prompt": "Go", "max_tokens": 4, "min_tokens": 3, "banned_strings": "Ran Down"}
    whole, (_, again) = run(fields, writing(" he ran down it", " he ran up it", " he went up it"))
    assert whole.text == " he went up it"
    assert (again.opening.resumed, again.sampling.min_tokens, again.max_tokens) == (1, 2, 3)
    assert spelt(SMOL, again.opening.banned) == b" ran"


@pytest.mark.parametrize(
    ("stop", "ban", "text"),
    [
        (" ran", " ran down", " he"),
        (" ran down", "ran", " he"),
        (" ran up", "ran", " he went up it"),
        (" down it all", "it", " he ran down here"),
    ],
)
def test_text_that_a_stop_removes_matches_no_ban(stop, ban, text):
    fields = {"prompt": "Go", "max_tokens": 4, "stop": stop, "banned_strings": ban}
    whole, _ = run(fields, writing(" he ran down it", " he ran down here", " he went up it"))
    assert whole.text == text


@pytest.mark.parametrize(("ban", "text"), [("go he", " we ran"), ("Go", " he ran")])
def test_a_match_may_begin_in_the_prompt_but_not_end_there(ban, text):
    fields = {"prompt": "Go", "max_tokens": 2, "banned_strings": ban}
    assert run(fields, writing(" he ran", " we ran"))[0].text == text


def test_a_loop_that_a_ban_took_back_does_not_count():
    fields = {"prompt": "Go", "max_tokens": 4, "banned_strings": " on on up"}
    fields["repetition_detection"] = {"max_pattern_size": 1, "min_count": 3}
    whole, _ = run(fields, writing(" on on up it", " up on on it"))
    assert (whole.text, whole.finish_reason) == (" up on on it", "length")


def test_best_of_ranks_healed_candidates_over_the_same_bytes(monkeypatch):
    """The token after the prompt's own spelling is the likeliest, but that spelling has a cost."""
    (longer,), (same,) = (files().tokenizer.encode(word).ids for word in (" world", " wor"))
    logprobs = dict.fromkeys(
        files().tokenizer.vocabulary.beyond(b" wor").tolist() + spellings(SMOL, " wor"), -99
    )
    monkeypatch.setattr(Picking, "logprobs", logprobs | {longer: -3, same: -9})
    fields = {"prompt": "Go wor", "max_tokens": 1, "token_healing": True}
    fields |= {"logit_bias": {longer: -6}}  # Now the two spellings are drawn equally often.
    assert {run(fields, lambda *_: 17, seed=seed)[0].text for seed in range(8)} == {"ld", "!"}
    assert run(fields | {"best_of": 8}, lambda *_: 17)[0].text == "ld"


def test_a_match_that_begins_in_sent_text_retracts_nothing():
    fields = {"prompt": "Go", "max_tokens": 4, "banned_strings": [" a bc", "b x y"]}
    whole, _ = run(fields, writing(" a b x y", " a bc d e", " a man is here"))
    assert whole.text == " a man is here"


def test_retries_are_bounded():
    tokenizer = files().tokenizer
    with_e = [t for t in range(300, 3000) if b"e" in tokenizer.vocabulary.bytes[t]]
    fields = {"prompt": "Go", "max_tokens": 500, "banned_strings": ["e"]}
    for pool in (with_e, [*with_e[:100], *tokenizer.encode("x").ids]):
        whole, attempts = run(fields, from_pool(pool, 0))
        assert (whole.finish_reason, whole.stop_reason) == ("stop", "banned_strings")
        assert len(attempts) <= 1 + MOST_DISCARDS + DISCARDS_PER_TOKEN * len(whole.token_ids)
    whole, attempts = run(fields | {"allowed_token_ids": with_e[:2]}, from_pool(with_e[:2], 0))
    assert (whole.stop_reason, len(attempts)) == ("banned_strings", 2)


@given(seed=st.integers(0, 40))
def test_a_prompt_that_heals_into_more_tokens_stays_in_the_window(seed):
    fields = {"prompt": "a Привет", "max_tokens": -1, "token_healing": True}
    window = len(files().tokenizer.encode(fields["prompt"])) + 1
    whole, _ = run(fields, from_pool([300], seed), window=window, seed=seed)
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
    healing = prompt.healing
    assert (healing and (spelt(SMOL, healing.context), spelt(SMOL, healing.own))) == (
        seen and (seen.encode(), taken.encode())
    )


@pytest.mark.parametrize(
    "fields", [{"prompt": "a th", "suffix": "b"}, {"prompt": "▁<PRE>a th▁<SUF>b▁<MID>"}]
)
def test_the_cursor_is_before_the_suffix(fields):
    name = "byte-fallback"
    (prompt,) = validator(name).plan(fields | {"token_healing": True}, DialectOptions()).prompts
    assert spelt(name, prompt.healing.own) == b" th"
    assert spelt(name, prompt.healing.context) == spelt(name, prompt.ids).replace(b" th", b"")
