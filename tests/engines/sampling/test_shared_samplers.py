"""The shared samplers, on batches as vLLM gives them, against a plain reference."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import TypicalLogitsWarper

from completiond.core.planning.plan import PLAIN, Dry, Opening, Sampling, Xtc
from completiond.engines.sampling import chain
from completiond.engines.sampling.batch import HostTokens, host_history
from completiond.engines.sampling.params import split
from tests.support.sampling import distribution, dry_repeats

SIZE = 45
DRY = Dry(0.8, 1.75, 2, 0, [])
EVERYTHING = Sampling(
    temperature=3,
    allowed_token_ids=range(1, SIZE),
    bad_words=[[3], [1, 2, 4]],
    repetition_penalty=1.2,
    presence_penalty=0.5,
    dry=DRY,
    top_n_sigma=3,
    min_p=0.01,
    top_k=30,
    top_p=0.95,
    typical_p=0.9,
    xtc=Xtc(1, 0.05, [2]),
)
PIECES = [b"", b"a", b"b", b"c", b"ab", b"bc", b"ca", b"abc", b"cab", b"a" * 700]
PACKED = b"".join(piece + b"\xff" for piece in PIECES + [b"x"] * (SIZE - len(PIECES)))
RETRY = Opening(3, banned=[5])


def process(logits, cases, upload=torch.from_numpy):
    """Cases are `(sampling, ids, picked)`, with or without an opening.

    Returns what each leaves to the engine.
    """
    tokens, rows, rests = {}, [], []
    for place, (sampling, ids, picked, *opening) in enumerate(cases):
        params, rest = split(sampling, *opening or [PLAIN], 0)
        rests.append(rest)
        if params:
            start = len(ids) - picked
            tokens[place] = HostTokens(ids[:start], ids[start:])
            rows.append(tokens[place].row(place, params))
    chain.process(logits, rows, host_history(tokens, upload), upload)
    return rests


def random_case(draws):
    """A few tokens make up the history, so that it has repeats and meets bad words."""

    def few(most, size=5):
        return draws.choices(range(size), k=draws.randint(1, most))

    ids = few(6) * draws.randint(1, 3) + few(20)
    picked = draws.randrange(len(ids)) * draws.randrange(2)
    dry = Dry(draws.random() * 3, draws.choice([1, 1.1, 1.75]), draws.randint(1, 3), 0, [])
    fields = {
        "temperature": draws.choice([0, 0.3, 1.6, 4]),
        "temperature_last": True,
        "allowed_token_ids": few(60, draws.choice([5, SIZE])),
        "bad_words": [few(4) for _ in few(8)],
        "allowed": few(40, SIZE),
        "banned": few(9, SIZE),
        "resumed": draws.randrange(len(ids) - picked),
        "repetition_penalty": draws.choice([0.7, 1.4]),
        "unpenalised_newline": draws.randrange(5),
        "repetition_penalty_range": draws.randint(1, 6),
        "presence_penalty": draws.uniform(-2, 2),
        "frequency_penalty": draws.uniform(-1, 1),
        "dry": dry._replace(range=draws.choice([0, 1, 7, 99]), breakers=few(2, 12)),
        "top_n_sigma": draws.uniform(0.1, 3),
        "min_p": draws.uniform(0, 0.3),
        "top_k": draws.randint(2, 20),
        "top_p": draws.random(),
        "typical_p": draws.random(),
        "xtc": Xtc(1, draws.uniform(0, 0.3), few(9, SIZE)),
    }
    share = draws.choice([0.15, 0.5])
    chosen = {name: value for name, value in fields.items() if draws.random() < share}
    opening = Opening(**{name: chosen.pop(name) for name in Opening._fields if name in chosen})
    return Sampling(**chosen), ids, picked, opening


def left_to_the_engine(logits, rest, ids, picked):
    """What an engine makes of a row. It knows only the fields that vLLM has."""
    names = ["temperature", "min_p", "top_k", "top_p"]
    names += ["repetition_penalty", "presence_penalty", "frequency_penalty"]
    own = Sampling(**{name: getattr(rest, name) for name in names})
    assert own.temperature <= 2
    return distribution(logits.tolist(), own, ids, picked)


@pytest.mark.parametrize("seed", range(6))
def test_a_mixed_batch_matches_the_reference_and_each_row_alone(seed, monkeypatch):
    monkeypatch.setattr(chain, "_MOST_HISTORY", 500)
    draws, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    cases = [random_case(draws) for _ in range(200)]
    raw = 2 * torch.randn(len(cases), SIZE, generator=generator)
    raw[:, 4], raw[:, 9] = -torch.inf, raw[:, 8]
    logits = raw.clone()
    rests = process(logits, cases)
    for before, after, rest, case in zip(raw, logits, rests, cases, strict=True):
        if expected := distribution(before.tolist(), *case):
            got = left_to_the_engine(after, rest, *case[1:3])
            assert got == pytest.approx(expected, abs=1e-4), case
        else:
            (left,) = after.isfinite().nonzero().flatten().tolist() or [None]
            assert left is not None or set(case[0].allowed_token_ids) == {4}
        alone = before[None].clone()
        process(alone, [case])
        assert torch.equal(alone[0], after)


@pytest.mark.parametrize("mass", [0.05, 0.5, 0.95])
def test_typical_p_keeps_what_transformers_keeps(mass):
    logits = 3 * torch.randn(20, 500, generator=torch.Generator().manual_seed(0))
    expected = TypicalLogitsWarper(mass)(None, logits / 0.7).isfinite()
    process(logits, [(Sampling(temperature=0.7, typical_p=mass), [1], 0)] * len(logits))
    assert torch.equal(logits.isfinite(), expected)


@pytest.mark.parametrize(
    "ids",
    [
        [0, 1, 2] * 230,
        [*random.Random(0).choices(range(SIZE), k=300), 7] * 2 + [3],
        random.Random(1).choices(range(SIZE), k=300) * 2,
        # The Thue-Morse sequence, on which polynomial hashes collide.
        [number.bit_count() % 2 for number in range(3 * 2048)],
    ],
    ids=["loop", "left", "twice", "thue-morse"],
)
def test_dry_measures_long_repeats_exactly(ids):
    dry, logits = Dry(1, 1.001, 1, 0, []), torch.zeros(1, SIZE)
    process(logits, [(Sampling(dry=dry), ids, 0)])
    repeats = dry_repeats(ids, dry)
    expected = [-(1.001 ** (repeats[t] - 1)) if t in repeats else 0 for t in range(SIZE)]
    assert logits[0].tolist() == pytest.approx(expected, rel=1e-5)


def test_a_collision_of_hashes_cannot_index_out_of_bounds(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bitwise_xor_", lambda hashes, _: hashes.zero_())
    for length in range(1, 20):
        logits = torch.zeros(1, SIZE)
        process(logits, [(Sampling(dry=DRY), [1] * length, 0)])
        assert logits[0, 2] == 0


@pytest.mark.parametrize("dry", [DRY, Dry(1e300, 1e300, 2, 0, []), Dry(1e-300, 2, 2, 0, [])])
def test_dry_breaks_a_loop_that_fills_a_long_window_and_leaves_a_token(dry):
    ids, logits = [1, 2] * 2**15, torch.zeros(2, SIZE)
    forced = Sampling(dry=dry, allowed_token_ids=[1])
    process(logits, [(Sampling(dry=dry), ids, 0), (forced, ids, 0)])
    assert logits[0].tolist() == [0, -torch.inf] + [0] * (SIZE - 2)
    assert logits[1].softmax(0)[1] == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"top_n_sigma": 1e-300},
        {"top_n_sigma": 1e300},
        {"typical_p": 0},
        {"typical_p": 1 - 1e-16, "top_p": 1e-300, "temperature": 1e-5},
        {"xtc": Xtc(1, 0, []), "min_p": 1},
        {"xtc": Xtc(1, 1, []), "top_k": 2**40},
        {"top_n_sigma": 1, "repetition_penalty": 1e6, "bad_words": [[SIZE + 9], [1, SIZE + 9]]},
    ],
)
def test_extreme_values_leave_a_token(fields):
    logits = torch.tensor([range(SIZE), [3] * SIZE, [0] + [-torch.inf] * (SIZE - 1)]).float()
    process(logits, [(Sampling(**fields), [0, 1], 1)] * 3)
    assert logits.amax(1).isfinite().all()


@pytest.mark.parametrize("seed", range(20))
def test_a_breaker_ends_a_repeat_however_it_is_tokenized(seed):
    draws, cases = random.Random(seed), []
    for _ in range(12):
        texts = [bytes(draws.choices(b"abc", k=draws.randint(2, 5))) for _ in range(2)]
        dry = Dry(1, 1.5, 1, draws.choice([0, 9]), [], texts[: draws.randint(1, 2)], PACKED)
        loop = draws.choices(range(len(PIECES) - 1), k=draws.randint(1, 6))
        cases.append((Sampling(dry=dry), [len(PIECES) - 1] * 2 + loop * draws.randint(1, 3), 0))
    logits = torch.zeros(len(cases), SIZE)
    process(logits, cases)
    for row, (sampling, ids, _) in zip(logits, cases, strict=True):
        dry = sampling.dry
        ids = ids[-dry.range :]
        texts = [b"".join(PIECES[token] for token in ids[:end]) for end in range(len(ids) + 1)]
        ending = [
            at
            for at in range(len(ids))
            for size in range(len(texts[at]) + 1, len(texts[at + 1]) + 1)
            if texts[at + 1][:size].endswith(tuple(dry.breaker_texts))
        ]
        unbroken = len(ids) - 1 - max(ending, default=-1)
        expected = torch.zeros(SIZE)
        for token, length in dry_repeats(ids, dry).items():
            expected[token] = -(1.5 ** (min(length, unbroken) - 1)) if unbroken else 0
        torch.testing.assert_close(row, expected.masked_fill(expected < -1000, -torch.inf))


def test_nothing_is_read_back_from_the_device():
    """A meta tensor has no values, so reading one fails, as does a shape that depends on them."""
    logits = torch.empty(5, SIZE, device="meta")
    cases = [(EVERYTHING, [1, 2] * 9, 0, RETRY), (Sampling(), [1], 0), (EVERYTHING, [1, 2] * 4, 2)]
    by_text = replace(EVERYTHING, dry=DRY._replace(breaker_texts=[b"ab"], token_bytes=PACKED))
    cases[1:2] = [(Sampling(), [1], 0), (by_text, [1, 2] * 5, 0), (by_text, [3], 0)]
    rows = [HostTokens([1, 2] * 9, []).row(0, split(s, RETRY, 0)[0]) for s in (EVERYTHING, by_text)]
    assert all(any(map(stage.acts_on, rows)) for stage in chain._STAGES)
    process(logits, cases, lambda array: torch.from_numpy(array).to("meta"))


def test_the_number_of_operations_does_not_grow_with_the_batch_or_the_window():
    class Counter(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            self.count += 1
            return function(*arguments, **options or {})

    def operations(rows, length):
        with Counter() as counter:
            process(torch.zeros(rows, SIZE), [(EVERYTHING, [1, 2] * length, 0, RETRY)] * rows)
        return counter.count

    assert operations(2, 100) == operations(60, 4000)


def test_the_number_of_threads_changes_nothing():
    raw = 3 * torch.randn(1, 150_001, generator=torch.Generator().manual_seed(0))
    ids = np.random.default_rng(0).integers(4, size=70_001).tolist()
    sampling = replace(EVERYTHING, allowed_token_ids=(), top_k=0, min_p=0, xtc=None)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(raw.clone())
            process(results[-1], [(sampling, ids, 50)])
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature_last": True, "temperature": 0.5, "top_k": 5},
        {"temperature_last": True, "min_p": 0.1},
        {"repetition_penalty_range": 64},
        {"dry": DRY._replace(multiplier=0), "xtc": Xtc(0, 0.1, [])},
        {"temperature": 0, "typical_p": 0.5},
    ],
)
def test_fields_that_change_nothing_are_left_to_the_engine(fields):
    assert split(Sampling(**fields), PLAIN, 0) == (None, Sampling(**fields))
