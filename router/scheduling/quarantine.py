"""Finds the request that makes steps fail. Suspects run alone, so that the next failure is known to be their own."""

from collections.abc import Collection, Iterable

from router.scheduling.admission import Seating
from router.scheduling.allocation import Tenancy
from router.scheduling.request import Request
from router.scheduling.routes import Route, chain_of
from router.scheduling.shard_state import Peer

SUSPECT, GUILTY = 2, 4  # strikes at which a request must run alone, and at which it fails
FREE_SETBACKS = 8  # failures without a strike, so that even those cannot go on for ever


class Quarantine:
    def __init__(self, seating: Seating) -> None:
        self.seating = seating
        self.suspects: set[Request] = set()

    def excuse(self, request: Request) -> bool:
        """For a failure that is most likely not the request's own. False once it has had too many of them."""
        request.setbacks += 1
        return request.setbacks <= FREE_SETBACKS

    def strike(self, request: Request, strikes: int, shards: Collection[Peer] = ()) -> bool:
        """Returns whether it is guilty. `shards` live on and may be at fault, so their copies get a try first."""
        if request not in self.suspects:
            request.strikes = min(request.strikes + strikes, SUSPECT)
            if request.strikes == SUSPECT:
                self.suspects.add(request)
            return False
        avoided_before = len(request.failed_on)
        for peer in shards:
            if self.seating.can_avoid(request, request.failed_on | {peer}):
                request.failed_on.add(peer)
        if len(request.failed_on) > avoided_before:
            return False
        request.strikes += strikes
        return request.strikes >= GUILTY

    def clear(self, request: Request) -> None:
        """It got further than ever, or has ended."""
        request.strikes = request.setbacks = 0
        request.failed_on.clear()
        self.suspects.discard(request)

    def on_trial(self) -> Tenancy | None:
        """The suspect whose turn it is."""
        running = self.seating.running
        seated = (running[request] for request in self.suspects if request in running)
        return min(seated, key=lambda tenancy: tenancy.request.order, default=None)

    def allowed(self, route: Route, on_trial: Tenancy | None, in_flight: Iterable[Route]) -> list[Tenancy]:
        """Those of a route's requests that may go into its next step."""
        if on_trial and not set(chain_of(route)).isdisjoint(chain_of(on_trial.route)):
            busy = {peer for other in in_flight for peer in chain_of(other)}
            return [on_trial] if route == on_trial.route and busy.isdisjoint(chain_of(route)) else []
        lane = self.seating.lanes[route]
        return [tenancy for tenancy in lane if tenancy.request not in self.suspects] if self.suspects else list(lane)
