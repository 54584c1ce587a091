"""Fair shares between calls, for when not all requests fit. A call is one HTTP request, with all its choices."""

import math
from collections import Counter
from collections.abc import Collection

from router.scheduling.request import CallShare, Request

# A call may keep this many sequence slots, or this part of those in use if that is fewer, however many others wait.
# The choices of a rollout group share their prompt's cache, so they gain from running together.
KEPT_SLOTS = 16
KEPT_PART = 1 / 4


class Shares:
    """The sequence slots in use, divided evenly between the calls that run or wait."""

    def __init__(self, running: Collection[Request], waiting: Collection[Request]) -> None:
        self._running = running
        self._held = Counter(request.call for request in running)
        self._waiting = Counter(request.call for request in waiting)
        even = len(running) / max(1, len(self._held.keys() | self._waiting.keys()))
        self.share = max(1, math.ceil(max(even, min(KEPT_SLOTS, KEPT_PART * len(running)))))

    def giving_way(self) -> set[CallShare]:
        """The calls that have their share, while another waits for its own."""
        if all(self._held[call] >= self.share for call in self._waiting):
            return set()
        return {call for call, held in self._held.items() if held >= self.share}

    def displaced_by(self, call: CallShare) -> list[Request]:
        """The requests that must yield their slots to a waiting call: the latest ones of the call that has most."""
        if not self._held:
            return []
        ((largest, held),) = self._held.most_common(1)
        count = min(held - self.share, self.share - self._held[call], self._waiting[call])
        if count <= 0:
            return []
        own = sorted((each for each in self._running if each.call is largest), key=lambda each: each.order)
        return own[-count:]
