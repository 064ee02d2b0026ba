"""`make bench`."""

import argparse
import sys
import time
import traceback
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
    llama_cpp,
    tables,
    updates,
    versus,
)
from benchmarks.load import WORKLOADS
from benchmarks.results import Results


def against_vllm_serve(results: Results) -> None:
    for number in range(options.rounds):
        print(f"Round {number + 1} of {options.rounds}", flush=True)
        versus.one_round(results, number, list(WORKLOADS), harness=not number)
    if options.chart:
        chart.draw(results, options.chart)


PARTS = {
    "gpu-pace": gpu_pace.measure,
    "corpora": corpora.measure,
    "corpora-growth": corpora.growth,
    "divergence": divergence.measure,
    "healing": healing.measure,
    "versus": against_vllm_serve,
    "features": features.measure,
    "tables": tables.measure,
    "drafts": drafts.measure,
    "llama.cpp": llama_cpp.measure,
    "updates": updates.measure,
    "growth": growth.measure,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("--only", nargs="+", choices=[*PARTS], default=[*PARTS])
parser.add_argument("--rounds", type=int, default=3, help="fresh starts beside vllm serve")
parser.add_argument("--chart", type=Path, help="where to write a PNG of the ratios")
options = parser.parse_args()


failed = []
print("Medians. Noise is half the range. Ratios are to each row's first line.")
for part in options.only:
    results, began = Results(), time.monotonic()
    try:
        PARTS[part](results)
    except Exception:  # The whole takes over an hour, which one failure should not cost.
        traceback.print_exc()
        failed.append(part)
    else:
        minutes = (time.monotonic() - began) / 60
        print(f"\n{part}, in {minutes:.1f} minutes:\n{results.table()}\n", flush=True)
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
