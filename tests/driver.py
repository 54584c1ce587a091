"""Runs the scheduler without Ray. Hop calls run in a seeded random order, within what Ray would guarantee."""

import random
from dataclasses import dataclass, field, replace
from itertools import count, pairwise

from router.link.messages import End
from router.scheduling.admission import Admission
from router.scheduling.deadlines import Deadlines
from router.scheduling.metrics import Metrics
from router.scheduling.routes import chain_of
from router.scheduling.scheduler import Scheduler
from router.scheduling.shard_state import ShardState
from router.sessions.table import RequestTable, Session
from shards.protocol.errors import StaleStep, StepError
from shards.protocol.feedback import feedback_of, run_filled
from shards.protocol.fence import Fence

HANG_TIMEOUT = 10


class NeverReturns(Exception):
    """Raised by a toy worker in place of an answer that is lost."""


@dataclass(eq=False)
class HopCall:
    shard: ShardState
    step: object
    needs: list  # the previous hop first, if there is one
    first: bool
    leader: object = None  # of a follower's first hop: the last hop of the step that it follows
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
        self.admission = Admission(num_layers, caching, move_hand_overs)
        self.metrics = Metrics("test", num_layers, num_experts)
        self.scheduler = Scheduler(self.admission, self.metrics, clock=lambda: self.now, **options)
        self.table = RequestTable(self.scheduler)
        self.session, self.keys = Session(), count()  # of the requests that are added here, with no front end
        self.deadlines = Deadlines(self.scheduler, HANG_TIMEOUT)
        self.calls, self.pending, self.sent = [], [], []
        self.hop_calls = {}  # by step
        self.epoch = ""
        self.reorders_results = True

    def join(self, info, run, **changes):
        own = str(self.random.random())
        return self.attach(replace(info, **{"hardware": own, "name": own} | changes), Box(run))

    def attach(self, info, box):
        box.fence.attach(self.epoch)
        shard = ShardState(info, box)
        self.admission.join(shard)
        return shard

    def join_shard(self, shard, **changes):
        return self.join(shard.info, shard.runner.step, **changes)

    def kill(self, shard):
        shard.worker.dead = True
        self.scheduler.lose(shard)
        self.process()

    def turn(self):
        """Sends what can be sent, then lets one thing happen. False when nothing can."""
        self.process()
        for step in self.scheduler.schedule():
            calls = self.hop_calls[step] = []
            for index, ((shard, _), message) in enumerate(zip(step.route, step.messages(self.epoch))):
                needs = calls[-1:] + [self.hop_calls[earlier][index] for earlier in step.after]
                leader = self.hop_calls[step.leader][-1] if step.leader and index == 0 else None
                calls.append(HopCall(shard, message, needs + [leader] * bool(leader), index == 0, leader))
            self.calls += calls
            self.pending.append(step)
            self.sent.append(step)
        events = [call for call in self.calls if self._can_run(call)]
        events += [
            step for step in self.pending[: None if self.reorders_results else 1] if self.hop_calls[step][-1].result
        ]
        if not events:
            return False
        if isinstance(event := self.random.choice(events), HopCall):
            self.calls.remove(event)
            event.result = self._run(event)
        else:
            self.pending.remove(event)
            if isinstance(self.hop_calls[event][-1].result, BaseException):
                self._examine(event)
            self.scheduler.on_result(event, self.hop_calls[event][-1].result)
            self.process()
        return True

    def _can_run(self, call):
        box = call.shard.worker
        arrives = call.first or box not in call.needs[0].shard.worker.cut_off
        return arrives and not box.hung and all(need.result for need in call.needs)

    def _run(self, call):
        errors = [need.result for need in call.needs if isinstance(need.result, BaseException)]
        if errors or call.shard.worker.dead:
            return errors[0] if errors else ConnectionError("dead")
        try:
            call.shard.worker.fence.admit(call.step)
            previous = call.leader and feedback_of(call.leader.result) if call.first else call.needs[0].result
            return run_filled(call.shard.worker.run, call.step, previous)
        except NeverReturns:
            return None
        except StaleStep as error:
            return error
        except (RuntimeError, MemoryError) as error:
            return StepError.of(error, call.step.span)

    def _examine(self, step):
        """What the step loop's probes would find."""
        chain = chain_of(step.route)
        for shard in chain:
            if shard.worker.dead or shard.worker.fence.epoch != self.epoch:
                self.scheduler.lose(shard, blame=shard.worker.dead)
        for sender, receiver in pairwise(chain):
            if receiver.worker in sender.worker.cut_off and {sender, receiver} <= set(self.admission.shards):
                self.scheduler.cut_link(sender, receiver)

    def wait(self, seconds):
        """Time passes, and the step loop's timers fire. A hop counts as working on any step that it could run."""
        self.now += seconds
        self.scheduler.tick()
        for step in self.deadlines.overdue():
            self._examine(step)
            chain = chain_of(step.route)
            step_ids = [call.step.id for call in self.calls if call.shard in chain and self._can_run(call)]
            step_ids += [step.id] if self.hop_calls[step][-1].result else []
            if not step.dropped and not self.deadlines.extend(step, step_ids):
                self.scheduler.on_result(step, TimeoutError())
        for shard in self.admission.shards:
            for other in [each for each in shard.unreachable if each.worker not in shard.worker.cut_off]:
                self.scheduler.mend_link(shard, other)
        self.process()

    def add(self, requests):
        """The scheduler gets these very objects."""
        self.scheduler.require_room(len(requests))
        for request in requests:
            request.arrived_at = self.now
        self.table.add(self.session, dict(zip(self.keys, requests)))

    def process(self):
        """Does for the added requests what a front end would."""
        self.table.collect()
        updates, self.session.updates = self.session.updates, []
        for update in updates:
            self.metrics.generation_tokens.inc(len(update.tokens))
            if update.details and update.details.finish:
                request = self.session.calls[update.key].requests[update.key]
                self.table.end(self.session, End(update.key, len(request.output_tokens), request.finish))

    def run(self, requests=(), until=lambda: False):
        self.add(requests) if requests else None
        while not until() and self.turn():
            pass
        return requests

    def finish(self, requests=(), seconds=1):
        """As `run`, but time passes whenever nothing else can happen."""
        self.run(requests)
        for _ in range(1000):
            if not (self.scheduler.requests or self.scheduler.pending):
                return requests
            self.wait(seconds)
            self.run()
        raise AssertionError("Requests are stuck")

    def count(self, name):
        self.process()
        return self.metrics.registry.get_sample_value(f"lapstrake_{name}_total", {"model_name": "test"})

    def assert_empty(self):
        admission = self.admission
        assert not (
            admission.waiting
            or admission.running
            or admission.running_by_route
            or admission.leaving
            or self.scheduler.pending
        )
        for pool in (pool for shard in admission.shards for pool in (shard.seq_slots, shard.blocks, shard.states)):
            pool.audit()
            assert pool.available == pool.size
