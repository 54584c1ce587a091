"""`lapstrake batch`: runs a file of requests, on a service of its own or on a running one."""

import argparse
import asyncio
import json
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import aiohttp
from filelock import FileLock, Timeout
from tqdm import tqdm

from lapstrake.commands.batch_files import BatchRequest, Results, read_requests, result_line
from lapstrake.commands.flags import add_flags, read_flags, read_settings
from lapstrake.commands.remote import NETWORK_ERRORS, Remote
from lapstrake.commands.session import open_session
from lapstrake.commands.terminal import escape_controls
from lapstrake.llm import LLM
from lapstrake.resuming import is_from_a_proxy
from lapstrake.settings import Settings
from router.json_types import Json
from shards.protocol.errors import SetupError

RETRY_SECONDS = 1.0
PATIENCE_SECONDS = 120.0  # for a service that is away, after which the run stops and can be resumed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, help="requests in OpenAI's batch format")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the results; a run that left it is resumed")
    parser.add_argument("--model", help="a hub id or a folder to serve; default: the one that the requests name")
    parser.add_argument("--layers", action="append", default=[], metavar="FIRST-LAST", help="one shard's range")
    parser.add_argument("--url", help="a running service, in place of --model")
    parser.add_argument("--concurrency", type=int, default=256, help="requests open at a time; default: 256")
    add_flags(parser, Settings, "For a service of its own.")


def run(args: argparse.Namespace) -> int:
    settings = read_flags(args, Settings)
    if args.url and (args.model or args.layers or settings):
        raise SetupError("Give either --url, or --model with any --layers and settings.")
    if args.concurrency < 1:
        raise SetupError("--concurrency must be at least 1.")
    requests = read_requests(args.input)
    model = None if args.url else args.model or _named_model(requests)
    output = args.output.resolve()
    if output.exists() and not output.is_file():
        raise SetupError(f"{args.output} is no plain file, which a run needs in order to be resumed.")
    with ExitStack() as stack:
        _lock(stack, output)
        results = Results(output, requests)
        pending = [request for request in requests if request not in results]
        failures: list[str] = []
        if pending:
            remote = _start(stack, model, args.layers, settings) if model else Remote(args.url)
            remote.status()  # a wrong URL or key is named at once
            bar = stack.enter_context(tqdm(total=len(requests), initial=len(requests) - len(pending), unit="request"))
            runner = _Runner(remote, results, bar, drops_model=bool(args.model))
            asyncio.run(runner.run(pending, args.concurrency))
            results.sort()
            failures = runner.failures
    if failures:
        raise SetupError(f"{len(failures)} of {len(requests)} requests failed, and run again next time. {failures[0]}")
    print(f"All {len(requests)} results are in {escape_controls(args.output)}.", file=sys.stderr)
    return 0


def _named_model(requests: list[BatchRequest]) -> str:
    names = {str(request.body["model"]) for request in requests if request.body.get("model")}
    if len(names) != 1:
        raise SetupError(f"The requests name {len(names)} models: give --model or --url.")
    return names.pop()


def _lock(stack: ExitStack, output: Path) -> None:
    path = output.with_name(f".{output.name}.lock")
    try:
        stack.enter_context(FileLock(path, timeout=0))
    except Timeout:
        raise SetupError(f"Another run is writing {output}.") from None
    except OSError as error:
        raise SetupError(f"{output} cannot be written ({error.strerror}).") from None
    stack.callback(path.unlink, missing_ok=True)


def _start(stack: ExitStack, model: str, layers: list[str], settings: Json) -> Remote:
    read_settings(Settings, settings | {"model": model}, given=settings)  # names a wrong flag
    print(f"Starting {escape_controls(model)}", file=sys.stderr)
    llm = stack.enter_context(LLM(model, layers=layers, **settings))
    remote = Remote(llm.url, direct=True)
    remote.key = llm.api_key
    return remote


class _Runner:
    def __init__(self, remote: Remote, results: Results, bar: tqdm, drops_model: bool) -> None:
        self.failures: list[str] = []
        self._remote = remote
        self._results = results
        self._bar = bar
        self._drops_model = drops_model  # so that a file that was written for another model runs

    async def run(self, requests: list[BatchRequest], concurrency: int) -> None:
        queue = iter(requests)
        async with open_session(self._remote.key, proxy=self._remote.proxy) as session:
            workers = [asyncio.create_task(self._work(session, queue)) for _ in range(min(concurrency, len(requests)))]
            try:
                await asyncio.gather(*workers)
            finally:
                for worker in workers:
                    worker.cancel()
                await asyncio.wait(workers)

    async def _work(self, session: aiohttp.ClientSession, queue: Iterator[BatchRequest]) -> None:
        for request in queue:
            status, request_id, data = await self._answer(session, request)
            try:
                body = json.loads(data)
                cause = None if status == 200 else body["error"]["message"]
            except (ValueError, KeyError, TypeError):
                raise SetupError(f"{self._remote.url} does not answer as Lapstrake does (status {status}).") from None
            self._results.add(request, result_line(request, status, request_id, body))
            if status != 200:
                self.failures.append(escape_controls(f"The first is {request.custom_id!r}: {cause}"))
                self._bar.set_postfix(failed=len(self.failures), refresh=False)
            self._bar.update()

    async def _answer(self, session: aiohttp.ClientSession, request: BatchRequest) -> tuple[int, str, bytes]:
        """The status, the request's id and the body. A full queue is waited for without limit."""
        body = {key: value for key, value in request.body.items() if not (key == "model" and self._drops_model)}
        away_since = None
        while True:
            try:
                async with session.post(self._remote.url + request.url, json=body, allow_redirects=False) as response:
                    data = await response.read()
                is_away = response.status == 503 or is_from_a_proxy(response.status, data)
                if not is_away and response.status != 429:
                    return response.status, response.headers.get("X-Request-Id", ""), data
            except NETWORK_ERRORS:
                is_away = True
            away_since = (away_since or time.monotonic()) if is_away else None
            if away_since and time.monotonic() > away_since + PATIENCE_SECONDS:
                raise SetupError(f"{self._remote.url} has stopped serving: run the same command again to go on.")
            await asyncio.sleep(RETRY_SECONDS)
