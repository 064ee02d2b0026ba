"""Both engines against vLLM's own server."""

import random
from contextlib import ExitStack

from benchmarks.contenders import Contender, start
from benchmarks.harness import compare
from benchmarks.load import SCORE, Body, Workload, as_continuations, few_shot, send, streams, tokens
from benchmarks.results import Results

NAMES = ("peer", "vllm", "embedded")


def one_round(results: Results, number: int, workloads: list[Workload], *, harness: bool) -> None:
    """Start each server afresh. They take turns on each repeat, as a shared host's speed drifts."""
    draws = random.Random(number)
    with ExitStack() as servers:
        started = {name: servers.enter_context(start(name)) for name in _order(number)}
        field = {name: started[name] for name in NAMES}
        warm_up = [*streams(draws, 2, 4, logprobs=5), {"prompt": tokens(draws, 40), **SCORE}]
        for name, server in field.items():
            results.add("start to ready", "s", name, server.seconds_to_ready)
            with server.running():
                send(server.url, warm_up, 3)
        for workload in workloads:
            for repeat in range(workload.repeats):
                bodies, rates, computed = workload.make(draws), {}, {}
                for name in _order(number + repeat):
                    with field[name].running():
                        before = field[name].computed_tokens()
                        rates[name] = workload.rate(field[name].url, bodies)
                        computed[name] = field[name].computed_tokens() - before
                for name in NAMES:
                    results.add(workload.name, workload.unit, name, rates[name])
                    results.add(workload.name, "prompt tokens computed", name, computed[name])
                if workload.make is few_shot:
                    _own_route(results, field, rates["peer"], as_continuations(bodies))
        if harness:
            compare(results, {name: field[name] for name in ("vllm", "embedded")})


def _own_route(
    results: Results, field: dict[str, Contender], peer_rate: float, bodies: list[Body]
) -> None:
    """The peer has no such route, so its rate is that of the same answers through `echo`."""
    row, answers = "few-shot, /v1/loglikelihood", sum(len(b["continuations"]) for b in bodies)
    results.add(row, "answers/s", "peer", peer_rate)
    for name in ("vllm", "embedded"):
        with field[name].running():
            seconds = send(field[name].url, bodies, 4, "/v1/loglikelihood")
        results.add(row, "answers/s", name, answers / seconds)


def _order(turn: int) -> tuple[str, ...]:
    """Each goes first in turn, so that none always follows the same neighbour."""
    first = turn % len(NAMES)
    return NAMES[first:] + NAMES[:first]
