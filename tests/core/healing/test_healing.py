"""Healing on a made-up model that knows a few documents, each in the tokenizer's own spelling.

So the right answer needs no tokenizer: it is those of the documents that begin with the prompt.
"""

import asyncio
import math
import random
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from completiond.core.choices.events import FLOOR, Token
from completiond.core.healing.draw import Spellings, first_token_bias
from completiond.core.healing.passes import Branch, Tree
from completiond.core.healing.stems import MOST_STEMS
from completiond.core.planning.plan import Sampling, Xtc
from completiond.engines.base import NamedScores, Step
from completiond.service.metrics import Metrics
from completiond.service.service import Service
from completiond.settings import Settings
from tests.support.plans import TOKENIZERS, files, plan
from tests.support.sampling import assert_drawn_from, distribution
from tests.support.scripted import ScriptedEngine
from tests.support.servers import SMOL

PROSE = [
    *["So we got there."] * 3,
    "So we got there and then we'll rest.",
    "So we got therefore to the theremin.",
    "So we got the red hat, which isn't hers.",
    "So we got them a beautiful hatchet.",
    "So we got them a beautician for 1,250 dollars.",
    "So we go on about internationalization and antidisestablishmentarianism.",
]
CODE = [
    "def add(a, b):\n    return a + b\n\n\nx = 1",
    "def add(a, b):\n    if a:\n        return  12345\n\nprint(add(**terms))",
    "def add(a, b):\n\tif a:\n\t\treturn self.__dict__['a'];\r\n\r\n}",
    "def addition():\n" + " " * 40 + "pass  # " + "=" * 70 + "\n",
]
CHINESE = [
    "他说、我们的首都是北京。",
    "他说、我们的首相喝了一杯🍵。",
    "他说、我的问题是 東京在哪里。",
]


class Corpus(ScriptedEngine):
    """It draws each of the documents equally often, and nothing else."""

    def __init__(self, name, documents):
        self.tokenizer = tokenizer = files(name).tokenizer
        super().__init__(vocab_size=len(tokenizer.vocabulary.bytes))
        self._next, self.passes = defaultdict(Counter), 0
        for text in documents:
            ids = [*tokenizer.encode(text).ids, tokenizer.eos_ids[0]]
            for at, token in enumerate(ids):
                self._next[tuple(ids[:at])][token] += 1

    def after(self, ids):
        return self._next[tuple(t for t in ids if t not in self.tokenizer.document_start)]

    def logprobs(self, ids, named):
        counts, row = self.after(ids), np.full(len(named), FLOOR, np.float32)
        for token, count in counts.items():
            row[named == token] = math.log(count / counts.total())
        return row

    def rows(self, ids, start, named):
        assert len(named) == len(ids) - 1 - start
        return np.array([self.logprobs(ids[:at], row) for at, row in enumerate(named, start + 1)])

    async def score_named(self, ids, namespace, start, named):
        self.passes += 1
        await asyncio.sleep(0)
        return NamedScores(self.rows(ids, start, named), 0)

    async def generate(self, request):
        self.generated.append(self.passes)
        ids, draws = list(request.ids), random.Random(request.seed)
        for _ in range(request.max_tokens):
            await asyncio.sleep(0)
            ids.append(draws.choice([*self.after(ids).elements()] or [300]))
            yield Step([Token(ids[-1])], 0)


def known(name):
    """T5 keeps no Chinese, and no white space but one blank between two words."""
    return PROSE if "t5" in name else PROSE + CODE + CHINESE


@cache
def service(name):
    return Service(Settings(), files(name), Corpus(name, known(name)), Metrics())


def choices(name, prompt, **fields):
    serving = service(name)

    async def complete():
        sent = {"prompt": prompt, "token_healing": True, "max_tokens": 99, "seed": 1} | fields
        with serving.admit() as ticket, await serving.completion(ticket, sent) as job:
            return sorted([choice async for choice in job.choices()])

    return asyncio.run(complete())


@pytest.mark.parametrize("name", TOKENIZERS)
def test_at_every_cut_the_spellings_weigh_what_the_documents_do(name):
    model, documents = service(name).model.engine, known(name)
    texts = {each[:at] for each in documents for at in range(1, len(each) + 1)}
    for text in sorted(map(str.rstrip, texts) if "t5" in name else texts):
        (prompt,) = plan({"prompt": text, "token_healing": True}, name).prompts
        seen, share = prompt.ids, 1.0
        if healing := prompt.healing:
            tree = Tree(healing, model.tokenizer.vocabulary, model.info.limits.vocab_size)
            assert len(tree) <= 1 + MOST_STEMS
            branches = tree.branches([model.rows(*each) for each in tree.passes()])
            seen, share = healing.context, sum(np.exp(each.weights).sum() for each in branches)
        due = sum(each.startswith(text) for each in documents)
        assert share * model.after(seen).total() == pytest.approx(due), text


@pytest.mark.parametrize("name", [SMOL, "byte-fallback"])
@pytest.mark.parametrize(
    "prompt",
    [
        "So we got the",
        "So we got there",
        "So we got them a beauti",
        "def add(a, b):\n ",
        "他说、我",
    ],
)
def test_whole_texts_come_as_often_as_the_documents_that_begin_so(name, prompt):
    due = Counter(each for each in known(name) if each.startswith(prompt))
    drawn = [list(due).index(prompt + choice.text) for choice in choices(name, prompt, n=150)]
    assert_drawn_from(drawn, [count / due.total() for count in due.values()])


def test_a_prompt_is_weighed_once_and_its_first_candidate_does_not_wait_for_that():
    model, calls = service(SMOL).model.engine, []
    for n in (1, 40):
        model.passes, model.generated = 0, []
        choices(SMOL, "So we got there", n=n)
        calls.append(model.passes)
        assert model.generated[0] == 0
    assert calls[0] == calls[1] <= 1 + MOST_STEMS


def test_a_seed_replays_whether_or_not_its_candidate_had_to_wait():
    for choice in choices(SMOL, "So we got the", n=30):
        assert choices(SMOL, "So we got the", seed=choice.seed)[0].text == choice.text


def test_a_ban_takes_away_only_the_spellings_that_begin_it():
    drawn = [each.text for each in choices(SMOL, "So we got the", n=200, banned_strings="there")]
    texts = [each.removeprefix("So we got the") for each in PROSE[5:8]]
    assert_drawn_from(list(map(texts.index, drawn)), [1 / 3] * 3)


def test_a_hot_draw_and_a_bias_cannot_lift_a_stem_of_no_weight():
    light = Branch((), [], b"a", np.array([1]), np.float32([-10]))
    sampling = Sampling(temperature=5, temperature_last=True)
    spellings = Spellings([Branch((0,), [0.0]), light], [np.zeros(1), np.array([100.0])], sampling)
    draws = np.random.default_rng(0)
    assert not any(spellings.draw(draws, ()).token for _ in range(100))


WEIGHTS = [-1.5, -3.0, -1.0, -2.0, -2.5, -6.0, -1.7, -3.5, -4.0]
"""Two spellings that end with the prompt, and two stems whose last tokens have the ids 2 to 8."""
BRANCHES = [
    Branch((0,), WEIGHTS[:1]),
    Branch((1, 1), [-1.0, -2.0]),
    Branch((), [], b"ab", np.arange(2, 6), np.float32(WEIGHTS[2:6])),
    Branch((1,), [-1.0], b"b", np.arange(6, 9), np.float32(WEIGHTS[6:]) + 1),
]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0.5, "top_p": 0.9},
        {"temperature": 1.5, "top_k": 4},
        {"temperature": 0.7, "min_p": 0.1},
        {"temperature": 4, "temperature_last": True, "min_p": 0.1, "top_p": 0.9},
        {"top_n_sigma": 1},
        {"typical_p": 0.5},
        {"xtc": Xtc(0.5, 0.1, [6])},
        {"logit_bias": {0: -100, 3: 2, 6: -1}, "bad_words": [[1], [2]]},
        {"allowed_token_ids": [3, 4, 6], "min_tokens": 1, "stop_ids": frozenset([0, 4])},
    ],
    ids=str,
)
def test_spellings_are_drawn_as_tokens_would_be_but_no_mask_acts_on_the_prompt(fields):
    sampling = Sampling(**fields)
    bias = first_token_bias(sampling, len(WEIGHTS))
    biases = [bias[each.tokens] if each.rest else np.zeros(1) for each in BRANCHES]
    spellings, draws = Spellings(BRANCHES, biases, sampling), np.random.default_rng(0)
    plain = replace(
        sampling,
        logit_bias={token: by for token, by in sampling.logit_bias.items() if token > 1},
        bad_words=[word for word in sampling.bad_words if word[0] > 1],
        allowed_token_ids=sampling.allowed_token_ids and [0, 1, *sampling.allowed_token_ids],
        stop_ids=sampling.stop_ids - {0, 1},
        xtc=sampling.xtc and sampling.xtc._replace(kept=[0, 1, *sampling.xtc.kept]),
    )
    either = [distribution(WEIGHTS, plain, [], 0, xtc_acts=acts) for acts in (False, True)]
    assert_drawn_from([spellings.draw(draws, ()).number for _ in range(3000)], np.mean(either, 0))


def test_greedy_takes_the_heaviest_spelling():
    assert choices(SMOL, "So we got the", temperature=0, max_tokens=1)[0].text == "re"
    assert choices(SMOL, "So we got there", temperature=0, max_tokens=1)[0].text in (".", " and")
