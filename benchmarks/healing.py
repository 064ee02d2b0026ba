"""Cut real prose and code inside words and at their ends, and go on with and without healing."""

import asyncio
import inspect
import math
import random
import re
import textwrap
import time
from contextlib import AbstractContextManager, closing
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from typing import Any, NamedTuple

import httpx
import numpy as np

from benchmarks.contenders import MODEL, Contender, start
from benchmarks.gpu_pace import SERVERS
from benchmarks.results import Results
from completiond.core.healing.draw import LEAST_SHARE, log_total
from completiond.core.healing.passes import Tree
from completiond.core.request.options import DialectOptions
from completiond.engines.base import ScoreRequest
from completiond.service.loading.start import load_service
from completiond.service.metrics import Metrics
from completiond.service.model import ServedModel
from completiond.settings import load_settings

CUTS, CONTEXT, SAMPLES, TIMED_CUTS = 100, 300, 10, 30
TEXTS = {
    "prose": " ".join(" ".join(topics[name].split()) for name in ("execmodel", "objects", "types")),
    "code": "".join(Path(inspect.getfile(each)).read_text() for each in (textwrap, random)),
}
"""From Python's own reference manual and library."""
INSIDE, AT_END = r"(?<=[a-zA-Z])[a-zA-Z]", r"(?<=[a-zA-Z])[^a-zA-Z]"
_CONTINUATION = re.compile(r"(?s).{10}.*?[a-zA-Z](?![a-zA-Z])|.+")
"""More than ten characters, up to the end of a word."""


class Cut(NamedTuple):
    before: str
    after: str


def cuts(text: str, place: str) -> list[Cut]:
    places = [match.start() for match in re.finditer(place, text) if match.start() > CONTEXT]
    chosen = random.Random(0).sample(places, CUTS)
    return [
        Cut(text[at - CONTEXT : at], _CONTINUATION.findall(text, at, at + 99)[0]) for at in chosen
    ]


def measure(results: Results) -> None:
    count_words()
    asyncio.run(count_bits())
    time_first_tokens(results, "embedded", start("embedded"))
    time_first_tokens(results, "vLLM at a GPU's pace", start("vllm", *SERVERS["vllm"]))


def count_words() -> None:
    with start("embedded") as server, server.running(), _client(server.url) as http:
        for kind, text in TEXTS.items():
            inside, at_end = cuts(text, INSIDE), cuts(text, AT_END)
            greedy, sampled = {"temperature": 0}, {"temperature": 1, "n": SAMPLES, "seed": 0}
            for row, cases, fields in (
                ("Cut words that are finished rightly, greedy", inside, greedy | {"max_tokens": 5}),
                ("Whole words that are spoilt, greedy", at_end, greedy),
                ("Whole words that are spoilt, sampled", at_end, sampled),
            ):
                sides = [
                    _are_right(http, cases, fields | {"token_healing": on}) for on in (False, True)
                ]
                plain, healed = (side.count(cases is inside) for side in sides)
                print(f"  {row}, of {len(sides[0])} in {kind}: {plain}, and {healed} with healing")


def _are_right(http: httpx.Client, cases: list[Cut], fields: dict[str, Any]) -> list[bool]:
    """For each choice, whether the word at the cut ends as it does in the text."""
    body = {"prompt": [case.before for case in cases], "max_tokens": 1} | fields
    choices = http.post("/v1/completions", json=body).raise_for_status().json()["choices"]
    each = len(choices) // len(cases)
    return [_word(c["text"]) == _word(cases[c["index"] // each].after) for c in choices]


def _word(text: str) -> str:
    return re.split("[^a-zA-Z]", text)[0]


async def count_bits() -> None:
    """No route gives the chance of a spelling, so this asks the engine as a request would."""
    settings = load_settings({"model": MODEL, "engine": "embedded", "dtype": "float32"})
    with closing(load_service(settings, Metrics())) as service:
        await service.start()
        for kind, text in TEXTS.items():
            for where, place in (("inside a word", INSIDE), ("at a word's end", AT_END)):
                cases = cuts(text, place)
                nats = np.sum([await _logprobs(service.model, case) for case in cases], 0)
                plain, healed = -nats / math.log(2) / sum(len(case.after) for case in cases)
                print(
                    f"  Bits per character after a cut {where}, in {kind}: {plain:.3f}, "
                    f"and {healed:.3f} with healing"
                )


async def _logprobs(model: ServedModel, cut: Cut) -> tuple[float, float]:
    """Of the true continuation, without and with healing.

    It can come as its own tokens after the prompt's, or with healing as the tokens of the uncut
    text. Other ways are not counted on either side.
    """
    plan = model.validator.plan({"prompt": cut.before, "token_healing": True}, DialectOptions())
    (prompt,), tokenizer, engine = plan.prompts, model.files.tokenizer, model.engine

    async def logprob(ids: list[int], first: int) -> float:
        scores = await engine.score(ScoreRequest(ids, plan.namespace, first, len(ids) - 1, 1))
        return float(scores.rows.logprobs[:, 0].sum())

    apart = prompt.ids + tokenizer.encode_inner(cut.after)
    plain = await logprob(apart, len(prompt.ids))
    if not (healing := prompt.healing):
        return plain, plain
    tree = Tree(healing, tokenizer.vocabulary, model.limits.vocab_size)
    passes = (
        engine.score_named(ids, plan.namespace, at, named) for ids, at, named in tree.passes()
    )
    branches = tree.branches([each.logprobs for each in await asyncio.gather(*passes)])
    total = log_total(np.concatenate([branch.weights for branch in branches]))
    uncut, ways = tokenizer.encode(cut.before + cut.after).ids, set()
    for branch in branches:
        if log_total(branch.weights) - total >= math.log(LEAST_SHARE):
            path = [*healing.context, *branch.path]
            for ids in (apart, uncut):
                if ids[: len(path)] == path and (
                    not branch.rest or ids[len(path)] in branch.tokens
                ):
                    ways.add(tuple(ids))
    found = [await logprob(list(ids), len(healing.context)) for ids in ways]
    return plain, float(np.logaddexp.reduce(found)) - total


def time_first_tokens(
    results: Results, engine: str, starting: AbstractContextManager[Contender]
) -> None:
    """Each cut is a sample, so the range of the ratios shows the worst."""
    with starting as server, server.running(), _client(server.url) as http:

        def milliseconds(body: dict[str, Any]) -> float:
            began = time.perf_counter()
            http.post("/v1/completions", json=body).raise_for_status()
            return 1000 * (time.perf_counter() - began)

        for where, place in (("inside a word", INSIDE), ("at a word's end", AT_END)):
            row = f"First token of a cached prompt that is cut {where}, {engine}"
            for before, _ in cuts(TEXTS["prose"], place)[:TIMED_CUTS]:
                body = {"prompt": before, "max_tokens": 1, "seed": 0}
                milliseconds(body)  # This caches the prompt.
                for side, healed in (("without", False), ("healed", True)):
                    times = [milliseconds(body | {"token_healing": healed}) for _ in range(3)]
                    results.add(row, "ms", side, median(times))


def _client(url: str) -> httpx.Client:
    return httpx.Client(base_url=url, trust_env=False, timeout=900)
