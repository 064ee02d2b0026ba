"""The chart on the performance page."""

from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from benchmarks.results import Results

_ENGINES = {"vllm": "#1f66ad", "embedded": "#e2883c"}


def draw(results: Results, path: Path) -> None:
    rows = [row for row, samples in results.rows.items() if {"peer", "embedded"} <= samples.keys()]
    rows = [(name, unit) for name, unit in rows if "computed" not in unit]
    figure = Figure(figsize=(8, 0.6 * len(rows) + 1.2), layout="constrained")
    axes = figure.subplots()
    for shift, (engine, colour) in zip((-0.19, 0.19), _ENGINES.items(), strict=True):
        ratios = [median(results.ratios(*row, engine)) for row in rows]
        places = [number + shift for number in range(len(rows))]
        bars = axes.barh(places, ratios, 0.36, color=colour, label=f"{engine} engine")
        axes.bar_label(bars, fmt="%.1fx", padding=3)
    axes.axvline(1, color="#444", linewidth=0.8, linestyle=":")
    axes.set_yticks(range(len(rows)), [name for name, _ in rows])
    axes.set_xlabel("times as fast as vllm serve (dotted line), on two CPU cores")
    axes.margins(x=0.1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=130)
