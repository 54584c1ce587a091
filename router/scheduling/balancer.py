"""Estimates what a route would cost, from measured times, and proposes the routes worth considering."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import geometric_mean

from router.scheduling.routes import Chain, Hop, Route, chain_of, chains, cut, is_connected, prompt_step
from router.scheduling.shard_state import ShardState
from shards.protocol.messages import BLOCK, HopReport, Span

EQUAL_WITHIN = 1.25  # shards whose measured speeds differ by less count as equal
STICKY = 1.06  # hysteresis: a hand-over moves only for this gain, since each one in use is a batch of its own
HOP_SECONDS = 0.001  # the least that a hop costs
PROMPT_TOKENS_PER_STEP = 16  # roughly how many prompt tokens cost as much as one decoded token
TYPICAL_ANSWER = 128  # tokens, for weighing a route's speed against its cached prefix
REMEMBERED_ROUTES = 16  # their prefixes may still be cached
FORGET_SECONDS = 120.0  # an idle shard drifts back to average, so one bad spell does not shun it for good

Load = Mapping[Route, int]  # running requests


class Balancer:
    def __init__(self, num_layers: int, move_hand_overs: bool = True) -> None:
        self.num_layers = num_layers
        self.move_hand_overs = move_hand_overs
        self.layer_seconds: dict[int, float] = {}  # at slowness 1, by the bit length of the step's tokens
        self.head_layers = 1.0  # the head and sampling, in layers
        self.recent: dict[Route, None] = {}  # oldest first
        self.peak_running: dict[Chain, float] = {}  # each chain's most requests, decaying over time

    def measure(self, route: Route, tokens: int, num_samples: int, reports: Sequence[HopReport]) -> None:
        """A step's time depends on its size too, so each hop is compared with what is usual for that size."""
        seconds = [max(report.layer_seconds, 1e-7) / len(report.span.layers) for report in reports]
        level = geometric_mean(each / hop.shard.slowness for each, hop in zip(seconds, route))
        usual = self.layer_seconds[tokens.bit_length()] = _moving_average(
            self.layer_seconds.get(tokens.bit_length(), level), level, 0.25
        )
        for each, hop in zip(seconds, route):
            hop.shard.slowness = _moving_average(hop.shard.slowness, each / usual, 0.08)
        if num_samples == tokens:
            self.head_layers = _moving_average(
                self.head_layers, max(reports[-1].head_seconds / seconds[-1], 0.01), 0.08
            )

    def age(self, shards: Sequence[ShardState], seconds: float) -> None:
        """Exponential decay of what was measured."""
        kept = math.exp(-seconds / FORGET_SECONDS)
        for shard in shards:
            if not shard.running:
                shard.slowness **= kept
        self.peak_running = {chain: peak * kept for chain, peak in self.peak_running.items() if peak >= 1}

    def count(self, chain: Chain, load: Load) -> None:
        running = sum(count for route, count in load.items() if chain_of(route) == chain)
        self.peak_running[chain] = max(running, self.peak_running.get(chain, 0))

    def remember(self, route: Route) -> None:
        self.recent.pop(route, None)
        self.recent[route] = None
        if len(self.recent) > REMEMBERED_ROUTES:
            del self.recent[next(iter(self.recent))]

    def forget(self, shard: ShardState) -> None:
        self.recent = {route: None for route in self.recent if shard not in chain_of(route)}
        self.peak_running = {chain: peak for chain, peak in self.peak_running.items() if shard not in chain}

    def propose(
        self, shards: Sequence[ShardState], load: Load, tokens: int, answer: int
    ) -> tuple[list[Route], list[Route]]:
        """The best routes for a cold request, and other recent ones, which only a cached prefix would justify."""
        busy = self._busy(load)
        blocks = tokens // BLOCK + 1

        def price(hop: Hop) -> float:
            seconds = self._seconds(hop, hop.shard.slowness) + busy[hop.shard] + hop.shard.link_seconds + HOP_SECONDS
            return seconds * (1 if blocks <= hop.shard.blocks.available else 8)

        best = [self._hand_over(chain, load, tokens, answer) for chain in chains(shards, self.num_layers, price)]
        usable = set(shards)
        others = [route for route in self.recent if route not in best and usable.issuperset(chain_of(route))]
        return best, [route for route in others if is_connected(route)]

    def expected_seconds(self, route: Route, tokens: int) -> float:
        """The computing time of a step, from the nearest size that was measured."""
        if not self.layer_seconds:
            return 0.0
        size = tokens.bit_length()
        nearest = min(self.layer_seconds, key=lambda measured: abs(measured - size))
        layers = sum(len(span.layers) * shard.slowness for shard, span in route)
        return layers * self.layer_seconds[nearest] * 2 ** max(0, size - nearest)

    def cost(self, route: Route, load: Load, uncached: int, new_tokens: int) -> float:
        """Roughly the seconds to an answer. Busier and fuller shards break ties."""
        chain = chain_of(route)
        busy = self._busy(load)
        step, prompt = self._step_seconds(route, *self._others(chain, load), uncached)
        step += sum(busy[shard] for shard in chain) / 4
        crowding = 1 + max(shard.cache_used for shard in chain) ** 2
        return (step * new_tokens + prompt * uncached / PROMPT_TOKENS_PER_STEP) * crowding

    def _seconds(self, hop: Hop, slowness: float) -> float:
        layers = len(hop.span.layers) + self.head_layers * (hop.span.last == self.num_layers - 1)
        return layers * self._layer_seconds(slowness)

    def _layer_seconds(self, slowness: float) -> float:
        return slowness * (self.layer_seconds[min(self.layer_seconds)] if self.layer_seconds else 0.001)

    def _busy(self, load: Load) -> dict[ShardState, float]:
        busy: dict[ShardState, float] = defaultdict(float)
        for route, count in load.items():
            for hop in route:
                busy[hop.shard] += count * self._seconds(hop, hop.shard.slowness)
        return busy

    def _others(self, chain: Chain, load: Load) -> tuple[dict[str, float], int]:
        """The work of other chains on each piece of hardware, and how many requests this chain would have."""
        own = {route: count for route, count in load.items() if chain_of(route) == chain}
        others: dict[str, float] = defaultdict(float)
        for shard, seconds in self._busy({route: n for route, n in load.items() if route not in own}).items():
            others[shard.info.hardware] += seconds
        return others, sum(own.values()) + 1

    def _step_seconds(self, route: Route, others: dict[str, float], count: int, uncached: int) -> tuple[float, float]:
        """For a decoded token and for the prompt, if all `count` requests of the chain took this route.

        A lone token waits for the whole trip; a full pipeline, or a prompt of many chunks, for the busiest stage.
        """
        slownesses = [hop.shard.slowness for hop in route]
        if _equal(chain_of(route)):
            slownesses = [geometric_mean(slownesses)] * len(slownesses)
        own: dict[str, float] = defaultdict(float)
        for hop, slowness in zip(route, slownesses):
            own[hop.shard.info.hardware] += self._seconds(hop, slowness)
        trip = sum(own.values()) + sum(hop.shard.link_seconds + HOP_SECONDS for hop in route)
        # A smooth maximum, so that easing the second busiest stage counts too.
        busiest = sum((others.get(name, 0) + count * seconds) ** 8 for name, seconds in own.items()) ** (1 / 8)
        num_chunks = max(1.0, uncached / prompt_step(route, max(1, uncached)))
        own[route[-1].shard.info.hardware] -= self.head_layers * self._layer_seconds(
            slownesses[-1]
        )  # a prompt skips it
        return max(trip, busiest), (trip + (num_chunks - 1) * max(own.values())) / num_chunks

    def _hand_over(self, chain: Chain, load: Load, tokens: int, answer: int) -> Route:
        """Coordinate descent on the hand-over layers, from the ones in use or else from the ends of the ranges."""
        if not self.move_hand_overs:
            return cut(chain)
        start = next((route for route in reversed(self.recent) if load.get(route) and chain_of(route) == chain), None)
        start = start or cut(chain)
        others, count = self._others(chain, load)
        # Each hand-over is a batch of its own, so plan for the load that is coming and not for each stage of its rise.
        count = max(count, 0 if _equal(chain) else int(self.peak_running.get(chain, 0)))
        if count > 1:
            count = max(count, 2 * len(chain))
            answer = TYPICAL_ANSWER

        def cost(ends: list[int]) -> float:
            step, prompt = self._step_seconds(cut(chain, ends), others, count, tokens)
            return step * answer + prompt * tokens / PROMPT_TOKENS_PER_STEP

        ends = [hop.span.last for hop in start]
        first_cost = cost(ends)
        for _ in range(min(len(chain) - 1, 3)):
            for at in range(len(chain) - 1):
                lowest = max(chain[at + 1].layers.first - 1, ends[at - 1] + 1 if at else 0)
                reach = Span(lowest, min(chain[at].layers.last, ends[at + 1] - 1))
                choices = [end for end in reach.layers if end + 1 not in chain[at].info.joined]
                ends = min(([*ends[:at], end, *ends[at + 1 :]] for end in reversed(choices)), key=cost)
        return cut(chain, ends) if cost(ends) * STICKY < first_cost else start


def _equal(chain: Chain) -> bool:
    return max(shard.slowness for shard in chain) < EQUAL_WITHIN * min(shard.slowness for shard in chain)


def _moving_average(old: float, new: float, rate: float) -> float:
    """An exponential moving average in log space. Each sample is clipped, so that an outlier cannot carry it far."""
    return old * min(max(new / old, 0.25), 4) ** rate
