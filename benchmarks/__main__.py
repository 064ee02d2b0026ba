"""`make bench`."""

import argparse
from pathlib import Path

from benchmarks import (
    chart,
    corpora,
    divergence,
    drafts,
    features,
    gpu_pace,
    growth,
    healing,
    labels,
    llama_cpp,
    processes,
    tables,
    updates,
    versus,
)
from benchmarks.load import WORKLOADS
from benchmarks.results import Results

VERSUS = ("scoring", "streams", "harness")
PARTS = {
    "gpu-pace": gpu_pace.measure,
    "processes": processes.measure,
    "labels": labels.measure,
    "llama.cpp": llama_cpp.measure,
    "drafts": drafts.measure,
    "features": features.measure,
    "healing": healing.measure,
    "tables": tables.measure,
    "corpora": corpora.measure,
    "corpora-growth": corpora.growth,
    "divergence": divergence.measure,
    "updates": updates.measure,
    "growth": growth.measure,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("--only", nargs="+", choices=[*VERSUS, *PARTS], default=[*VERSUS, *PARTS])
parser.add_argument("--rounds", type=int, default=3, help="fresh starts beside vllm serve")
parser.add_argument("--chart", type=Path, help="where to write a PNG of the ratios")
options = parser.parse_args()

results = Results()
workloads = [
    w for w in WORKLOADS if ("streams" if "stream" in w.name else "scoring") in options.only
]
if any(part in options.only for part in VERSUS):
    for number in range(options.rounds):
        print(f"Round {number + 1} of {options.rounds}", flush=True)
        versus.one_round(
            results, number, workloads, harness="harness" in options.only and not number
        )
    if options.chart:
        chart.draw(results, options.chart)
for part, measure in PARTS.items():
    if part in options.only:
        measure(results)
print(
    f"\nMedians. Noise is half the range. Ratios are to each row's first line.\n{results.table()}"
)
