"""What several request processes can take at a GPU's pace, beside vLLM's own.

A small machine cannot run them all at once, so a ceiling is the work over the CPU time of the
busiest process.
"""

import random
from contextlib import ExitStack

from benchmarks.contenders import start
from benchmarks.gpu_pace import SERVERS, WORKLOADS, run
from benchmarks.results import Results

FIELD = {"peer, 4": ("peer", 4), "vllm, 1": ("vllm", 1), "vllm, 4": ("vllm", 4)}


def measure(results: Results) -> None:
    draws = random.Random(0)
    with ExitStack() as stack:
        field = {}
        for name, (kind, count) in FIELD.items():
            command, env = SERVERS[kind]
            command = [*command, f"--api-server-count={count}"]
            field[name] = stack.enter_context(start(name, command, env))
        for workload in WORKLOADS:
            for repeat in range(4):
                bodies = workload.make(draws)
                for name, server in field.items():
                    with server.running():
                        before = server.computed_tokens()
                    cost, _ = run(server, workload, bodies if repeat else bodies[:32])
                    with server.running():
                        computed = server.computed_tokens() - before
                    if repeat:  # The first only warms up.
                        row = f"ceiling, {workload.name}"
                        results.add(row, f"{workload.unit}s/s", name, 1e6 / cost)
                        if workload.unit == "request":
                            results.add(row, "prompt tokens computed", name, computed)
        for name, server in field.items():
            memory = sum(each.memory_full_info().pss for each in server.front_end())
            results.add("memory of the processes before the engine", "MiB", name, memory / 2**20)
