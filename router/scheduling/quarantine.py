"""Finds the request that makes steps fail. Suspects run alone, so that the next failure is known to be their own."""

from collections.abc import Collection, Iterable

from router.scheduling.admission import Admission
from router.scheduling.allocation import Allocation
from router.scheduling.request import Request
from router.scheduling.routes import Route, chain_of
from router.scheduling.shard_state import ShardState

SUSPECT = 2  # strikes at which a request must run alone
GUILTY = 4  # strikes at which it fails
FREE_SETBACKS = 8  # failures without a strike, so that even those cannot go on for ever


class Quarantine:
    def __init__(self, admission: Admission) -> None:
        self.admission = admission
        self.suspects: set[Request] = set()

    def excuse(self, request: Request) -> bool:
        """For a failure that is most likely not the request's own. False once it has had too many of them."""
        request.setbacks += 1
        return request.setbacks <= FREE_SETBACKS

    def strike(self, request: Request, strikes: int, shards: Collection[ShardState] = ()) -> bool:
        """Returns whether it is guilty. `shards` live on and may be at fault, so their copies get a try first."""
        if request not in self.suspects:
            request.strikes = min(request.strikes + strikes, SUSPECT)
            if request.strikes == SUSPECT:
                self.suspects.add(request)
            return False
        avoided_before = len(request.failed_on)
        for shard in shards:
            if self.admission.can_avoid(request, request.failed_on | {shard}):
                request.failed_on.add(shard)
        if len(request.failed_on) > avoided_before:
            return False
        request.strikes += strikes
        return request.strikes >= GUILTY

    def clear(self, request: Request) -> None:
        """It got further than ever, or has ended."""
        request.strikes = request.setbacks = 0
        request.failed_on.clear()
        self.suspects.discard(request)

    def on_trial(self) -> Allocation | None:
        """The suspect whose turn it is."""
        running = self.admission.running
        admitted = (running[request] for request in self.suspects if request in running)
        return min(admitted, key=lambda allocation: allocation.request.order, default=None)

    def allowed(self, route: Route, on_trial: Allocation | None, in_flight: Iterable[Route]) -> list[Allocation]:
        """Those of a route's requests that may go into its next step."""
        if on_trial and not set(chain_of(route)).isdisjoint(chain_of(on_trial.route)):
            busy = {shard for other in in_flight for shard in chain_of(other)}
            return [on_trial] if route == on_trial.route and busy.isdisjoint(chain_of(route)) else []
        on_route = self.admission.running_by_route[route]
        if not self.suspects:
            return list(on_route)
        return [allocation for allocation in on_route if allocation.request not in self.suspects]
