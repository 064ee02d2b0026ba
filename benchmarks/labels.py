"""The API's CPU time for a classifier's labels, in front of an engine as fast as a GPU."""

import random

from benchmarks.contenders import Contender
from benchmarks.load import Body, send
from benchmarks.results import Results

_QUERY = "Is the following review of a kettle positive? Answer yes or no.\n\n"
_WORDS = "the kettle boils water quickly but its lid rattles and I would never buy another".split()  # noqa: SIM905


def measure(results: Results, field: dict[str, Contender], items: int = 1000) -> None:
    draws = random.Random(0)
    for repeat in range(6):
        bodies = [reviews(draws, items) for _ in range(10)]
        for name, server in field.items():
            with server.running():
                before = server.cpu_seconds
                send(server.url, bodies, 1, "/generative_scoring")
                cost = 1e6 * (server.cpu_seconds - before) / (items * len(bodies))
            if repeat:  # The first only warms up.
                results.add("two labels for many items", "µs/item", name, cost)


def reviews(draws: random.Random, count: int) -> Body:
    items = [" ".join(draws.choices(_WORDS, k=40)) + "\nAnswer:" for _ in range(count)]
    return {"query": _QUERY, "items": items, "label_token_ids": [9805, 787]}
