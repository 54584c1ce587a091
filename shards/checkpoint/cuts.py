"""Where a model may be cut. Layers that share keys and values must run in one hop."""

from dataclasses import dataclass
from itertools import pairwise

from shards.protocol.errors import SetupError
from shards.protocol.messages import Span


@dataclass(frozen=True)
class Cuts:
    num_layers: int
    joined: tuple[int, ...] = ()  # the layers at which no hop may start

    @property
    def groups(self) -> list[Span]:
        """The shortest runs of layers between two legal cuts."""
        starts = [layer for layer in range(self.num_layers + 1) if layer not in self.joined]
        return [Span(first, end - 1) for first, end in pairwise(starts)]

    def usable(self, span: Span) -> Span:
        """The part of a range that lies between legal cuts. No route could use the rest."""
        if span.last >= self.num_layers:
            raise SetupError(f"The range {span} ends past the last layer: end it at {self.num_layers - 1}.")
        inside = [group for group in self.groups if span.first <= group.first and group.last <= span.last]
        if inside:
            return Span(inside[0].first, inside[-1].last)
        nearest = min(self.groups, key=lambda group: abs(group.first - span.first) + abs(group.last - span.last))
        raise SetupError(f"The range {span} allows no cut, since {self.explain(span)}: make it {nearest}.")

    def explain(self, span: Span) -> str:
        """A clause on the groups that the range cuts through."""
        touched = [group for group in self.groups if group.first <= span.last and span.first <= group.last]
        split = [group for group in touched if group.first < span.first or span.last < group.last]
        return " and ".join(f"layers {group} share keys and values" for group in split)
