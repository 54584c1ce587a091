"""A seeded simulation of a front end and the scheduler under every fault that they must survive, over toy shards."""

import random
from collections import Counter
from functools import partial

import pytest

from router.frontend.outputs import RequestStream
from router.link.packing import pack, unpack
from router.scheduling.ngram_drafter import NgramDrafter
from router.scheduling.request import Finish
from shards.protocol.fence import epoch_after
from shards.protocol.messages import BLOCK, Span
from tests import toy
from tests.driver import Driver, NeverReturns
from tests.front_end import TOKEN_LISTS, FrontEnd
from tests.toy_requests import assert_right, request

RANGES = [Span(0, 3), Span(0, 5), Span(2, 7), Span(4, 5), Span(4, 7)]
CACHES = [7, 8, 14]  # blocks. The least holds any prompt, and an open-ended request outgrows the most
OPEN_ENDED = 4000
HUNGRY = 99  # a token that always runs out of memory


class Guesser(NgramDrafter):
    """Drafts the truth up to a random point, since the toy model never repeats itself."""

    def is_promising(self):
        return len(self.tokens) % 3 > 0

    def propose(self, most):
        choose = random.Random(len(self.tokens))
        drafts = toy.answer(self.tokens, min(most, choose.randint(1, 6)))[0]
        return [(token + (choose.random() < 0.2)) % toy.VOCABULARY for token in drafts]


class World:
    """Every range always has a shard, and a broken link has a way around it or is mended, so a route is alive."""

    def __init__(self, seed):
        self.choose = random.Random(seed)
        self.options = {"async_scheduling": seed % 3 > 0}
        self.driver = Driver(seed=seed, **self.options)
        self.front = FrontEnd(self.driver, self.drafter)
        self.submissions = []
        self.superseded = []
        self.states = self.choose.choice([0, 0, 3, 12])
        self.stems = [[self.choose.randrange(5) for _ in range(70)] for _ in range(2)]
        self.requests = []
        self.ends = Counter()
        self.faults = Counter()  # by id, that each request has met since its last token
        self.armed = None  # the error of a coming step
        self.hung = []
        for span in RANGES:
            self.add_shard(span)

    def add_shard(self, span):
        choose = self.choose
        shard = toy.ToyShard(
            span,
            blocks=choose.choice(CACHES),
            states=self.states,
            seq_slots=choose.choice([2, 8]),
            step_tokens=choose.choice([5, 32]),
            seconds=choose.choice([0.001, 0.003]),
        )
        self.driver.join(shard.info, lambda step, previous: self.run_step(shard, step, previous), name=str(span))

    def run_step(self, shard, step, previous):
        if any(HUNGRY in chunk.tokens for chunk in step.chunks):
            raise MemoryError
        if self.armed and self.strike(self.driver.scheduler.requests, most=0):
            error, self.armed = self.armed, None
            raise error
        return shard(step, previous)

    def strike(self, requests, most):
        """Faults are unrelated to the requests. Several in a row under one would rightly be taken for its own."""
        if any(self.faults[each.id] > most or HUNGRY in each.tokens for each in requests):
            return False
        self.faults.update(each.id for each in requests if each in self.driver.admission.running)
        return True

    def submit(self):
        choose = self.choose
        earlier = choose.choice(self.requests).tokens[:90] if self.requests and choose.random() < 0.3 else None
        prompt = earlier or choose.choice(self.stems)[: choose.randint(1, 70)]
        prompt = prompt + [choose.randrange(5)] * choose.randint(0, 3) + [HUNGRY] * (choose.random() < 0.03)
        max_tokens = OPEN_ENDED if choose.random() < 0.08 else choose.randint(1, 20)
        size = 1 if max_tokens > 20 else choose.choice([1, 1, 1, 6])
        ids = [str(len(self.requests) + index) for index in range(size)]
        stop_ids = [choose.randrange(toy.VOCABULARY)] * (max_tokens <= 20 and choose.random() < 0.3)
        call = [request(prompt, max_tokens, stop_ids, id=id, returns_experts=True) for id in ids]
        self.add(call, resume_key=ids[0])

    def add(self, call, resume_key, is_new=True):
        self.requests += call
        streams = [RequestStream(new, notify=partial(self.note, new)) for new in call]
        for stream in streams:
            stream.read_tokens()
            stream.notify() if stream.request.finish else None
        self.submissions.append(self.front.outputs.add(streams, resume_key, is_new))

    def drafter(self, request):
        return Guesser(request.tokens) if self.choose.random() < 0.3 else None

    def note(self, request):
        if request.finish:
            self.ends.update([request])
        else:
            self.faults.pop(request.id, 0)

    def exchange(self):
        """Messages take their time, but keep their order."""
        self.front.send()
        for deliver in (self.front.deliver_to_router, self.front.deliver_to_front_end):
            if self.choose.random() < 0.7:
                deliver()

    def leave(self):
        """A client leaves, and may come back at once: the router then has at least what that client had."""
        if not self.submissions:
            return
        submission = self.submissions.pop(self.choose.randrange(len(self.submissions)))
        seen = [stream.request for stream in submission.streams.values()]
        self.front.outputs.drop(submission, may_resume=True)
        if self.choose.random() < 0.5 and (parked := self.driver.table.claim(submission.resume_key)):
            call = list(unpack(pack(dict(enumerate(parked)), 0), TOKEN_LISTS, 0).values())
            assert all(new.tokens[: len(old.tokens)] == old.tokens for old, new in zip(seen, call))
            self.add(call, submission.resume_key, is_new=False)

    def abort(self):
        if unfinished := self.driver.scheduler.requests:
            self.driver.scheduler.end(self.choose.choice(unfinished), Finish("abort"))

    def lose_shard(self):
        shard = self.choose.choice(self.driver.admission.ready)
        if not self.strike([allocation.request for allocation in self.driver.admission.on(shard)], most=0):
            return
        if self.choose.random() < 0.5:
            self.driver.kill(shard)
        else:  # it wakes up later, and its old steps then go on down their routes
            shard.worker.hung = True
            self.hung.append(shard)
            self.driver.scheduler.lose(shard)
        self.add_shard(shard.layers)

    def wake_shard(self):
        if self.hung:
            self.hung.pop().worker.hung = False

    def fail_step(self):
        self.armed = self.choose.choice([RuntimeError, MemoryError, NeverReturns])

    def drain(self):
        shard = self.choose.choice(self.driver.admission.ready)
        shard.draining = True
        self.add_shard(shard.layers)

    def cut_link(self):
        self.mend_links()
        sender, receiver = self.choose.sample(self.driver.admission.shards, 2)
        sender.worker.cut_off.add(receiver.worker)

    def mend_links(self):
        for shard in self.driver.admission.shards:
            shard.worker.cut_off.clear()

    def pause(self):
        """As a trainer does: the steps in flight settle, and the requests are retracted or stay in place."""
        driver = self.driver
        driver.scheduler.paused = True
        while driver.run() or driver.scheduler.pending:
            driver.wait(1)
        for each in list(driver.admission.running) if self.choose.random() < 0.5 else ():
            driver.admission.requeue(each)
        self.flush()
        driver.scheduler.paused = False

    def flush(self):
        self.driver.admission.flush()

    def replace_router(self):
        """The first one has died, or else goes on sending steps. Those on their way still reach the shards."""
        old, new = self.driver, Driver(seed=self.choose.random(), **self.options)
        new.epoch = epoch_after(old.epoch)
        for shard in old.admission.ready:
            new.attach(shard.info, shard.worker)
        old.scheduler.paused = self.choose.random() < 0.5
        self.superseded = [*self.superseded[-1:], old]
        self.driver = new
        self.front.link(new)

    def break_link(self):
        self.driver.table.close(self.front.session)
        self.front.link(self.driver)

    def wait(self):
        self.driver.wait(0.25)
        for shard in list(self.driver.admission.shards):
            if shard.draining and not shard.running:
                self.driver.kill(shard)

    def live(self, turns):
        rates = {
            self.submit: 0.016,
            self.abort: 0.003,
            self.leave: 0.004,
            self.break_link: 0.001,
            self.lose_shard: 0.006,
            self.wake_shard: 0.014,
            self.fail_step: 0.004,
            self.drain: 0.002,
            self.cut_link: 0.002,
            self.mend_links: 0.002,
            self.pause: 0.002,
            self.flush: 0.002,
            self.replace_router: 0.002,
            self.wait: 0.1,
        }
        for _ in range(turns):
            (event,) = self.choose.choices([*rates, lambda: None], [*rates.values(), 1 - sum(rates.values())])
            event()
            self.exchange()
            for driver in (*self.superseded, self.driver):
                driver.turn()
        self.armed = None
        self.mend_links()
        self.front.exchange()
        self.driver.finish()
        self.front.exchange()


@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(10, 30))]
)
def test_every_request_ends_once_and_right_and_nothing_leaks(seed):
    world = World(seed)
    world.live(1500)
    assert world.ends == Counter(world.requests)
    for each in world.requests:
        assert_right(each)
        assert each.sampling.stop_ids.isdisjoint(token.id for token in each.output_tokens[:-1])
        if error := each.finish.error:
            assert error.status == 500 and HUNGRY in each.tokens
        elif each.finish.reason == "length":
            assert len(each.output_tokens) == each.max_tokens or len(each.tokens) > BLOCK * min(CACHES)
    world.driver.assert_empty()
    assert not (world.front.session.calls or world.front.outputs.num_requests)

    # No fault leaves a mark: once time has passed, a request gets full steps and all the cache there is.
    for _ in range(20):
        world.driver.wait(3600)
    assert all(shard.step_limit.tokens == shard.info.max_step_tokens for shard in world.driver.admission.shards)
    (last,) = world.driver.finish([request([1] * 100, OPEN_ENDED)])
    holders = ([shard for shard in world.driver.admission.ready if layer in shard.layers.layers] for layer in range(8))
    assert len(last.tokens) - 1 == min(max(shard.positions for shard in shards) for shards in holders)
