from hypothesis import given
from hypothesis import strategies as st

from router.scheduling.balancer import TYPICAL_ANSWER, Balancer
from router.scheduling.routes import format_spans, held_by_fewer, runs_each_layer_once
from router.scheduling.shard_state import ShardState
from shards.protocol.messages import Span
from tests.toy import ToyShard

LAYERS = 12
spans = st.tuples(st.integers(0, LAYERS - 1), st.integers(0, LAYERS - 1)).map(lambda ends: Span(*sorted(ends)))


def routes(ranges, num_layers, slownesses=()):
    shards = [ShardState(ToyShard(span).info) for span in ranges]
    for shard, slowness in zip(shards, slownesses):
        shard.slowness = slowness
    return Balancer(num_layers).propose(shards, {}, 1, TYPICAL_ANSWER)[0]


@given(st.lists(spans, max_size=7), st.lists(st.floats(0.1, 10), min_size=7), st.booleans())
def test_any_covering_set_of_ranges_runs_each_layer_once(ranges, slownesses, fill):
    missing = set(range(LAYERS)) - {layer for span in ranges for layer in span.layers}
    gaps = held_by_fewer(1, ranges, LAYERS)
    assert {layer for gap in gaps for layer in gap.layers} == missing
    found = routes(ranges + gaps * fill, LAYERS, slownesses)
    assert bool(found) == (fill or not missing)
    for route in found:
        assert [layer for hop in route for layer in range(hop.span.first, hop.span.last + 1)] == list(range(LAYERS))
        assert all(shard.layers.first <= span.first <= span.last <= shard.layers.last for shard, span in route)


def test_equal_shards_hand_over_at_the_end_of_a_range():
    (route,) = routes([Span(20, 24), Span(0, 22)], 25)
    assert [hop.span for hop in route] == [Span(0, 22), Span(23, 24)]


def test_tiling_allows_no_gap_and_no_repeat():
    assert runs_each_layer_once([Span(0, 3), Span(4, 7)], 8)
    assert not any(runs_each_layer_once([Span(0, 3), second], 8) for second in (Span(3, 7), Span(5, 7), Span(4, 6)))


def test_layers_without_a_spare():
    assert format_spans(held_by_fewer(2, [Span(0, 14), Span(10, 22), Span(23, 23)], 24)) == "0-9, 15-23"
