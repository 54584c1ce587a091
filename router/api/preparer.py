"""Keeps input processing off the event loop.

A small body is processed in a thread. A large body goes to a helper process with limits on CPU time and memory. So does
a trial compilation of each new JSON schema, which could take any time or crash.
"""

import asyncio
import hashlib
import os
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from router.api.helpers.pool import ForkServer, Lane
from router.api.helpers.server import Job
from router.api.http import read_json, validate
from router.api.input_processor import GenerationParams, InputProcessor
from router.api.resumption import Ticket
from router.api.schemas import GeneratingRequest
from router.api.uploads import SMALL_BODY_BYTES, Upload
from router.text.replies.constraint import Constraint
from router.text.replies.grammar import Grammar

Result = TypeVar("Result")
JOB_MODULES = (
    "router.api.anthropic.responder",
    "router.api.responses.responder",
    "router.api.chat",
    "router.api.completions",
    "router.api.sglang",
    "router.api.tokenization",
)
SMALL_BODY_OBJECTS = 512  # some templates take time in the square of the messages
MEDIUM_BODY_BYTES = 1 << 20
BODY_SECONDS = 10.0
BODY_SECONDS_PER_MIB = 4.0
BODY_MEMORY = 256 << 20
BODY_MEMORY_PER_TOKEN = 1024  # of the context, where that is more
GRAMMAR_SECONDS = 10.0
GRAMMAR_MEMORY = 192 << 20
# llguidance recurses along a schema's references. What fits a helper's stack fits the front end's easily.
HELPER_STACK = 4 << 20
FRONT_END_STACK = 16 << 20
REMEMBERED_GRAMMARS = 4096


def make_responder(
    processor: InputProcessor,
    responder_class: Callable[..., Result],
    schema: type[GeneratingRequest],
    ticket: Ticket,
    data: bytes,
    **stored: object,
) -> Result:
    fields = read_json(data)
    body = validate(fields, schema)
    ticket = ticket.for_body(fields, resumable=body.resumable, stream=body.stream)
    del fields  # it can be large
    return responder_class(processor, body, ticket, **stored)


class Preparer:
    def __init__(self, processor: InputProcessor) -> None:
        self._processor = processor
        processor.warm_up()
        self.fork_server = ForkServer(processor, preload=JOB_MODULES)
        cores = os.cpu_count() or 1
        self._small = ThreadPoolExecutor(2, "prepare")
        self._medium = Lane(self.fork_server, width=min(8, max(2, cores // 2)))
        self._large = Lane(self.fork_server, width=min(4, max(1, cores // 4)))
        self._trials = Lane(self.fork_server, width=2)
        self._builders = ThreadPoolExecutor(4, "grammar")
        self._passed: dict[bytes, None] = {}  # an LRU set: the digests of grammars that passed their trial
        self._on_trial: dict[bytes, asyncio.Task[None]] = {}

    async def run(
        self, upload: Upload, work: Callable[..., Result], *args: object, attached: Collection[bytes] = ()
    ) -> Result:
        """Returns `work(processor, *args, the body's bytes)`. `attached` is JSON in `args` that counts as body."""
        size = upload.size + sum(map(len, attached))
        upload.file.seek(0)
        if size <= SMALL_BODY_BYTES:
            data = upload.file.read()
            if sum(each.count(b"{") for each in (data, *attached)) <= SMALL_BODY_OBJECTS:
                return await asyncio.wrap_future(self._small.submit(work, self._processor, *args, data))
            upload.file.seek(0)
        job = Job(
            work,
            args,
            cpu_seconds=BODY_SECONDS + BODY_SECONDS_PER_MIB * size / 2**20,
            memory_bytes=max(BODY_MEMORY, BODY_MEMORY_PER_TOKEN * self._processor.model.max_model_len),
        )
        lane = self._medium if size <= MEDIUM_BODY_BYTES else self._large
        return await lane.run(job, "Reading, rendering and tokenising the request", data=upload.file)

    async def constraints(self, per_prompt: list[GenerationParams]) -> dict[Grammar, list[Constraint]]:
        """A constraint for each choice. Matchers cannot be pickled, so they are compiled again after the trial."""
        counts: Counter[Grammar] = Counter()
        for params in per_prompt:
            if params.grammar:
                counts[params.grammar] += params.fields.n
        if not counts:
            return {}
        if any(grammar.schemas for grammar in counts):
            await self._require_trial_passed(counts)
        with _thread_stack_size(FRONT_END_STACK):
            building = self._builders.submit(self._processor.grammars.build, counts)
        return await asyncio.wrap_future(building)

    async def _require_trial_passed(self, counts: Mapping[Grammar, int]) -> None:
        """Concurrent requests with the same grammars share one trial, and later requests skip it."""
        digest = _digest(counts)
        if digest not in self._passed:
            if digest not in self._on_trial:
                self._on_trial[digest] = asyncio.create_task(self._run_trial(counts))
                self._on_trial[digest].add_done_callback(lambda _: self._on_trial.pop(digest))
            await asyncio.shield(self._on_trial[digest])
        self._passed.pop(digest, None)
        self._passed[digest] = None
        if len(self._passed) > REMEMBERED_GRAMMARS:
            del self._passed[next(iter(self._passed))]

    async def _run_trial(self, counts: Mapping[Grammar, int]) -> None:
        param = next(iter(counts)).param
        job = Job(_trial, (counts,), cpu_seconds=GRAMMAR_SECONDS, memory_bytes=GRAMMAR_MEMORY)
        await self._trials.run(job, f"{param} cannot be enforced: its grammar", param)


def _trial(processor: InputProcessor, counts: Mapping[Grammar, int], data: bytes) -> None:
    """Runs in a helper process: compiles the grammars on a small stack, and discards the result."""

    def compile_all() -> None:
        for grammar in counts:
            processor.grammars.check(grammar)
        processor.grammars.build(counts)

    with _thread_stack_size(HELPER_STACK), ThreadPoolExecutor(1) as thread:
        thread.submit(compile_all).result()


def _digest(counts: Mapping[Grammar, int]) -> bytes:
    digest = hashlib.sha256()
    for grammar, count in counts.items():
        digest.update(f"{count} {len(grammar.lark)} {grammar.lark}".encode(errors="surrogatepass"))
    return digest.digest()


@contextmanager
def _thread_stack_size(stack_bytes: int) -> Iterator[None]:
    before = threading.stack_size(stack_bytes)
    try:
        yield
    finally:
        threading.stack_size(before)
