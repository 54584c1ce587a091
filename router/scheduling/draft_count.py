"""How many drafts to ask of a head: the count that makes the most tokens a second, from what steps have measured.

With k drafts a round makes 1 + a1 + a1 * a2 + ... tokens, where aj is the acceptance of the j-th draft. What the k-th
draft adds to a round's time depends on the device, the route and the batch, so it is measured for each size of batch.
The count rises by one a step at most, and now and then probes a neighbour, which keeps both estimates fresh even at 0.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul
from statistics import median_low
from typing import NamedTuple

MOST_DRAFTS = 4
PRIOR_ACCEPTANCE = 0.6
PRIOR_TRIALS = 2.0  # the weight of that
BORROWED_TRIALS = 4.0  # the weight, for each later draft, of the acceptance of the one before
MEMORY = 0.95  # of acceptance, from one step to the next
PRIOR_COST = 1.2  # of a round, against one with a draft fewer
LEAST_COST = 1.02  # whatever noise says: so drafts that are never accepted are never worth it
COST_SAMPLES = 7
PROBE_SHARE = 0.01  # of the time, that probes may waste
PROBE_STEPS = (16, 256)  # the least and the most between two probes


class Round(NamedTuple):
    """One step, which verifies the drafts of the step before and makes those of the next."""

    requests: int
    verified: float  # drafts for each request, on average
    verify_seconds: float  # the whole trip, but for the head
    drafted: int
    draft_seconds: float


@dataclass
class BatchSize:
    """What is known of steps with about as many requests."""

    count: int = 0
    until_probe: float = PROBE_STEPS[0]
    probes_up: bool = True
    last: Round | None = None
    draft_seconds: dict[int, float] = field(default_factory=dict)  # the latest, by the number of drafts
    samples: dict[int, deque[float]] = field(default_factory=lambda: defaultdict(lambda: deque(maxlen=COST_SAMPLES)))
    costs: list[float] = field(default_factory=lambda: [PRIOR_COST] * MOST_DRAFTS)  # [k]: k + 1 drafts against k

    def count_and_seconds(self, step: Round) -> tuple[int, float]:
        """The drafts that a step verified, and the time that both making and verifying them took."""
        count = round(step.verified)
        return count, step.verify_seconds + self.draft_seconds.get(count, 0.0)


class DraftCount:
    def __init__(self) -> None:
        # By depth: the recent rounds in which all earlier drafts were accepted, and the share in which it was too.
        self._trials = [PRIOR_TRIALS] + [0.0] * (MOST_DRAFTS - 1)
        self._shares = [PRIOR_ACCEPTANCE] * MOST_DRAFTS
        self._sizes: dict[int, BatchSize] = defaultdict(BatchSize)

    def _size(self, requests: int) -> BatchSize:
        return self._sizes[requests.bit_length()]

    def _acceptance(self) -> list[float]:
        """By depth. One that was seldom tried of late is taken to be like the one before."""
        found = self._shares[:1]
        for trials, share in zip(self._trials[1:], self._shares[1:]):
            found.append((trials * share + BORROWED_TRIALS * found[-1]) / (trials + BORROWED_TRIALS))
        return found

    def choose(self, requests: int) -> int:
        """For a step in which so many requests decode."""
        size = self._size(requests)
        self._trials = [trials * MEMORY for trials in self._trials]
        tokens = accumulate(accumulate(self._acceptance(), mul, initial=1.0))
        times = list(accumulate(size.costs, mul, initial=1.0))
        rates = [made / time for made, time in zip(tokens, times)]
        target = best = rates.index(max(rates))
        size.until_probe -= 1
        if size.count == best and size.until_probe <= 0:
            size.probes_up = best == 0 or (best < MOST_DRAFTS and not size.probes_up)
            target = best + 1 if size.probes_up else best - 1
            wasted_steps = times[target] / times[best] * (1 - rates[target] / rates[best])
            size.until_probe = min(max(wasted_steps / PROBE_SHARE, PROBE_STEPS[0]), PROBE_STEPS[1])
        size.count = min(target, size.count + 1)
        return size.count

    def learn(self, drafted: int, accepted: int) -> None:
        for depth in range(min(drafted, accepted + 1)):
            self._trials[depth] += 1
            self._shares[depth] += ((depth < accepted) - self._shares[depth]) / self._trials[depth]

    def measure(self, new: Round) -> None:
        """Only successive rounds are compared, since contexts grow and other work comes and goes."""
        size = self._size(new.requests)
        old, size.last = size.last, new
        if new.drafted:
            size.draft_seconds[new.drafted] = new.draft_seconds
        if old is None or 8 * abs(new.requests - old.requests) > new.requests:
            return
        (fewer, short), (more, long) = sorted(map(size.count_and_seconds, (old, new)))
        if more == fewer + 1 and short > 0:
            size.samples[fewer].append(long / short)
            size.costs[fewer] = max(LEAST_COST, median_low(size.samples[fewer]))
