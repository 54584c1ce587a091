"""Runs the scheduler without Ray. Hop calls run in a seeded random order, within what Ray would guarantee."""

import random
from dataclasses import dataclass, field, replace

from router.metrics import Metrics
from router.peer import Peer
from router.scheduler import Scheduler
from router.seating import Seating
from shards.fence import Fence


@dataclass(eq=False)
class HopCall:
    peer: Peer
    step: object
    needs: list  # the previous hop first, if there is one
    first: bool
    result: object = None


@dataclass
class Box:
    """Stands where a worker would."""

    run: object
    fence: Fence = field(default_factory=Fence)
    hung: bool = False
    dead: bool = False


class Driver:
    def __init__(self, num_layers=8, num_experts=8, seed=0, caching=True, move_hand_overs=True, **options):
        self.now, self.random = 0.0, random.Random(seed)
        self.seating = Seating(num_layers, caching, move_hand_overs)
        self.metrics = Metrics("test", num_layers, num_experts)
        self.scheduler = Scheduler(self.seating, self.metrics, clock=lambda: self.now, **options)
        self.calls, self.flights, self.sent = [], [], []

    def join(self, info, run, **changes):
        peer = Peer(replace(info, **{"hardware": str(self.random.random())} | changes), Box(run))
        self.seating.join(peer)
        return peer

    def join_shard(self, shard, **changes):
        return self.join(shard.info, shard.runner.step, **changes)

    def kill(self, peer):
        peer.worker.dead = True
        self.scheduler.lose(peer)

    def turn(self):
        """Sends what can be sent, then lets one thing happen. False when nothing can."""
        for flight in self.scheduler.schedule():
            for index, ((peer, _), step) in enumerate(zip(flight.route, flight.steps(""))):
                needs = flight.handles[-1:] + [earlier.handles[index] for earlier in flight.after]
                flight.handles.append(HopCall(peer, step, needs, index == 0))
            self.calls += flight.handles
            self.flights.append(flight)
            self.sent.append(flight)
        events = [call for call in self.calls if all(need.result for need in call.needs) and not call.peer.worker.hung]
        events += [flight for flight in self.flights if flight.handles[-1].result]
        if not events:
            return False
        if isinstance(event := self.random.choice(events), HopCall):
            self.calls.remove(event)
            event.result = self._run(event)
        else:
            self.flights.remove(event)
            for hop in event.route:
                if hop.peer.worker.dead:
                    self.scheduler.lose(hop.peer)
            self.scheduler.land(event, event.handles[-1].result)
        return True

    def _run(self, call):
        errors = [need.result for need in call.needs if isinstance(need.result, BaseException)]
        if errors or call.peer.worker.dead:
            return errors[0] if errors else ConnectionError("dead")
        try:
            call.peer.worker.fence.admit(call.step)
            return call.peer.worker.run(call.step, None if call.first else call.needs[0].result)
        except (RuntimeError, MemoryError) as error:
            return error

    def run(self, requests=(), until=lambda: False):
        self.scheduler.add(list(requests)) if requests else None
        while not until() and self.turn():
            pass
        return requests

    def count(self, name):
        return self.metrics.registry.get_sample_value(f"lapstrake_{name}_total", {"model_name": "test"})

    def assert_empty(self):
        seating = self.seating
        assert not (seating.waiting or seating.running or seating.lanes or seating.leaving or self.scheduler.flights)
        for pool in (pool for peer in seating.peers for pool in (peer.seats, peer.blocks, peer.states)):
            pool.audit()
            assert pool.available == pool.size
