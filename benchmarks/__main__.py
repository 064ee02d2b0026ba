"""`make bench`."""

import argparse
from pathlib import Path

from benchmarks import chart, front_end, versus
from benchmarks.load import WORKLOADS
from benchmarks.results import Results

PARTS = ("scoring", "streams", "harness", "front-end")

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
parser.add_argument("--rounds", type=int, default=3, help="fresh starts of each server")
parser.add_argument("--chart", type=Path, help="where to write a PNG of the ratios")
options = parser.parse_args()

results = Results()
workloads = [
    w for w in WORKLOADS if ("streams" if "stream" in w.name else "scoring") in options.only
]
if set(options.only) != {"front-end"}:
    for number in range(options.rounds):
        print(f"Round {number + 1} of {options.rounds}", flush=True)
        versus.one_round(
            results, number, workloads, harness="harness" in options.only and not number
        )
    if options.chart:
        chart.draw(results, options.chart)
if "front-end" in options.only:
    front_end.throughput(results)
    front_end.growth()
    front_end.stall()
print(
    f"\nMedians. Noise is half the range. Ratios are to each row's first line.\n{results.table()}"
)
