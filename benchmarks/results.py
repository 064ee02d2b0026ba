"""Measurements, and the table of their medians and ratios."""

from collections import defaultdict
from dataclasses import dataclass, field
from statistics import median


@dataclass
class Results:
    """The first contender of a row is its baseline. Samples pair up in order."""

    rows: defaultdict[tuple[str, str], defaultdict[str, list[float]]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(list))
    )

    def add(self, row: str, unit: str, contender: str, value: float) -> None:
        print(f"  {row}, {contender}: {value:.4g} {unit}", flush=True)
        self.rows[row, unit][contender].append(value)

    def ratios(self, row: str, unit: str, contender: str) -> list[float]:
        """Above 1 is better than the baseline, for rates and for costs."""
        samples = self.rows[row, unit]
        pairs = zip(next(iter(samples.values())), samples[contender], strict=True)
        return [own / base if unit.endswith("/s") else base / own for base, own in pairs]

    def table(self) -> str:
        lines = []
        for (row, unit), samples in self.rows.items():
            lines.append(f"{row} ({unit})")
            for number, (contender, values) in enumerate(samples.items()):
                noise = (max(values) - min(values)) / 2 / median(values)
                line = f"  {contender:10} {median(values):9.4g}  noise ±{noise:.0%}"
                if number:
                    ratios = self.ratios(row, unit, contender)
                    line += f"  {median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
                lines.append(line)
        return "\n".join(lines)
