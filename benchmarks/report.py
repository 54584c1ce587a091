"""Collects rounds of figures and prints them as a table."""

from collections import defaultdict
from statistics import median


class Report:
    def __init__(self) -> None:
        self.figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def add(self, work: str, who: str, value: float) -> None:
        self.figures[work][who].append(value)
        print(f"  {work}: {who} {value:.4g}", flush=True)

    def print(self) -> None:
        """Medians with their ranges, and the first entry's ratio to each other one."""
        for work, entries in self.figures.items():
            print(f"\n{work}")
            first = median(next(iter(entries.values())))
            for at, (who, values) in enumerate(entries.items()):
                ratio = f"first / this = {first / median(values):.2f}" if at and median(values) else ""
                print(f"  {who:<34}{median(values):>10.4g}  ({min(values):.4g}-{max(values):.4g})  {ratio}")
