"""The layers that routes may ask of a shard, for which a GPU records its graphs at the start."""

from collections.abc import Sequence

from shards.protocol.messages import Span


def likely_spans(own: Span, ranges: Sequence[Span], hand_overs_move: bool) -> tuple[Span, ...]:
    """Those with hand-overs at the ends of ranges come first, and then those that have moved least from there.

    `ranges` are those of all shards that are known. A shard that joins a service knows only its own.
    """
    after_others = sorted({other.last + 1 for other in ranges if other.last + 1 in own.layers})
    usual_firsts = [0] * (own.first == 0) + after_others
    if not usual_firsts:
        return tuple(Span(first, own.last) for first in own.layers)
    if not hand_overs_move:
        return tuple(Span(first, own.last) for first in usual_firsts)
    receivers = [other for other in ranges if own.last + 1 in other.layers]
    earliest_last = min((other.first - 1 for other in receivers), default=own.last)
    spans = [
        Span(first, last)
        for first in range(own.first, usual_firsts[-1] + 1)
        for last in range(max(first, earliest_last), own.last + 1)
    ]

    def distance(span: Span) -> int:
        return min(usual - span.first for usual in usual_firsts if usual >= span.first) + own.last - span.last

    return tuple(sorted(spans, key=distance))
