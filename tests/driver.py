"""Runs the scheduler without Ray. Hop calls run in a seeded random order, within what Ray would guarantee."""

import random
from dataclasses import dataclass, field, replace
from itertools import pairwise

from router.scheduling.admission import Seating
from router.scheduling.deadlines import Deadlines
from router.scheduling.metrics import Metrics
from router.scheduling.routes import chain_of
from router.scheduling.scheduler import Scheduler
from router.scheduling.shard_state import Peer
from shards.errors import StaleStep, StepError
from shards.fence import Fence

HANG_TIMEOUT = 10


class NeverReturns(Exception):
    """Raised by a toy worker in place of an answer that is lost."""


@dataclass(eq=False)
class HopCall:
    peer: Peer
    step: object
    needs: list  # the previous hop first, if there is one
    first: bool
    result: object = None


@dataclass(eq=False)
class Box:
    """Stands where a worker would."""

    run: object
    fence: Fence = field(default_factory=Fence)
    hung: bool = False
    dead: bool = False
    cut_off: set = field(default_factory=set)  # the boxes that its output does not reach


class Driver:
    def __init__(self, num_layers=8, num_experts=8, seed=0, caching=True, move_hand_overs=True, **options):
        self.now, self.random = 0.0, random.Random(seed)
        self.seating = Seating(num_layers, caching, move_hand_overs)
        self.metrics = Metrics("test", num_layers, num_experts)
        self.scheduler = Scheduler(self.seating, self.metrics, clock=lambda: self.now, **options)
        self.deadlines = Deadlines(self.scheduler, HANG_TIMEOUT)
        self.calls, self.flights, self.sent = [], [], []
        self.epoch = ""

    def join(self, info, run, **changes):
        own = str(self.random.random())
        return self.attach(replace(info, **{"hardware": own, "name": own} | changes), Box(run))

    def attach(self, info, box):
        box.fence.attach(self.epoch)
        peer = Peer(info, box)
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
            for index, ((peer, _), step) in enumerate(zip(flight.route, flight.steps(self.epoch))):
                needs = flight.handles[-1:] + [earlier.handles[index] for earlier in flight.after]
                flight.handles.append(HopCall(peer, step, needs, index == 0))
            self.calls += flight.handles
            self.flights.append(flight)
            self.sent.append(flight)
        events = [call for call in self.calls if self._can_run(call)]
        events += [flight for flight in self.flights if flight.handles[-1].result]
        if not events:
            return False
        if isinstance(event := self.random.choice(events), HopCall):
            self.calls.remove(event)
            event.result = self._run(event)
        else:
            self.flights.remove(event)
            if isinstance(event.handles[-1].result, BaseException):
                self._examine(event)
            self.scheduler.land(event, event.handles[-1].result)
        return True

    def _can_run(self, call):
        box = call.peer.worker
        arrives = call.first or box not in call.needs[0].peer.worker.cut_off
        return arrives and not box.hung and all(need.result for need in call.needs)

    def _run(self, call):
        errors = [need.result for need in call.needs if isinstance(need.result, BaseException)]
        if errors or call.peer.worker.dead:
            return errors[0] if errors else ConnectionError("dead")
        try:
            call.peer.worker.fence.admit(call.step)
            return call.peer.worker.run(call.step, None if call.first else call.needs[0].result)
        except NeverReturns:
            return None
        except StaleStep as error:
            return error
        except (RuntimeError, MemoryError) as error:
            return StepError.of(error, call.step.span)

    def _examine(self, flight):
        """What the engine's probes would find."""
        chain = chain_of(flight.route)
        for peer in chain:
            if peer.worker.dead or peer.worker.fence.epoch != self.epoch:
                self.scheduler.lose(peer, blame=peer.worker.dead)
        for sender, receiver in pairwise(chain):
            if receiver.worker in sender.worker.cut_off and {sender, receiver} <= set(self.seating.peers):
                self.scheduler.cut_link(sender, receiver)

    def wait(self, seconds):
        """Time passes, and the engine's timers fire. A hop counts as working on any step that it could run."""
        self.now += seconds
        self.scheduler.tick()
        for flight in self.deadlines.overdue():
            self._examine(flight)
            chain = chain_of(flight.route)
            steps = [call.step.id for call in self.calls if call.peer in chain and self._can_run(call)]
            steps += [flight.id] if flight.handles[-1].result else []
            if not flight.dropped and not self.deadlines.extend(flight, steps):
                self.scheduler.land(flight, TimeoutError())
        for peer in self.seating.peers:
            for other in [each for each in peer.unreachable if each.worker not in peer.worker.cut_off]:
                self.scheduler.mend_link(peer, other)

    def run(self, requests=(), until=lambda: False):
        self.scheduler.add(list(requests)) if requests else None
        while not until() and self.turn():
            pass
        return requests

    def finish(self, requests=(), seconds=1):
        """As `run`, but time passes whenever nothing else can happen."""
        self.run(requests)
        for _ in range(1000):
            if not (self.scheduler.requests or self.scheduler.flights):
                return requests
            self.wait(seconds)
            self.run()
        raise AssertionError("Requests are stuck")

    def count(self, name):
        return self.metrics.registry.get_sample_value(f"lapstrake_{name}_total", {"model_name": "test"})

    def assert_empty(self):
        seating = self.seating
        assert not (seating.waiting or seating.running or seating.lanes or seating.leaving or self.scheduler.flights)
        for pool in (pool for peer in seating.peers for pool in (peer.seats, peer.blocks, peer.states)):
            pool.audit()
            assert pool.available == pool.size
