"""The requests of benchmarks/unkind.py. Each case checks its answers, and says in a few words what it got."""

import asyncio
import json
import random
import resource
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple

import aiohttp

from lapstrake.commands.load_generator import sample_text
from router.json_types import Json

CONTEXT = 131_072
MIB = 1 << 20
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
GENERATE = "/generate"
SMALL = {"prompt": "Hello", "max_tokens": 1}


class ResponseSummary(NamedTuple):
    status: int
    size: int
    start: bytes

    def __str__(self) -> str:
        if self.status == 200:
            return f"200, {self.size / MIB:.3g} MiB"
        return f"{self.status}, {json.loads(self.start)['error']['message'][:90]}"


class Client:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self.session = session

    async def post(self, path: str, body: Json | str | AsyncIterator[bytes], *statuses: int) -> ResponseSummary:
        """Reads the whole answer, whose status must be one of `statuses`."""
        data = json.dumps(body, separators=(",", ":")) if isinstance(body, dict) else body
        async with self.session.post(path, data=data) as response:
            start = b""
            size = 0
            async for piece in response.content.iter_any():
                start += piece[: 1000 - len(start)]
                size += len(piece)
                assert b'data: {"error"' not in piece, piece[-500:]
        assert response.status in statuses, (response.status, start)
        return ResponseSummary(response.status, size, start)

    async def another_client(self) -> str:
        began = time.monotonic()
        await self.post(COMPLETIONS, SMALL, 200)
        return f"another client waited {time.monotonic() - began:.2f} s"


Case = Callable[[Client], Awaitable[object]]
CASES: dict[str, Case] = {}


def case(function: Case) -> Case:
    CASES[function.__name__] = function
    return function


def send(requests: Case, url: str) -> str:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    async def run() -> str:
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout(600)) as session:
            return str(await requests(Client(session)))

    return asyncio.run(run())


def prose(size: int) -> str:
    text = sample_text()
    return (text * (size // len(text) + 1))[:size]


def token_ids(count: int) -> list[int]:
    """Always the same, so a longer prompt continues a shorter one."""
    return random.Random(0).choices(range(1000, 40_000), k=count)


def with_schema(schema: Json) -> Json:
    format = {"type": "json_schema", "json_schema": {"schema": schema}}
    return {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32, "response_format": format}


def kept_ids(choices: int) -> Json:
    params = {"n": choices, "max_new_tokens": 60, "ignore_eos": True, "custom_params": {"return_top_p_token_ids": True}}
    return {"text": "Hello", "sampling_params": params}


async def warm_up(client: Client) -> None:
    """Ordinary requests that fill a step, since a worker keeps the memory of its largest one. None needs a helper."""
    await client.post(COMPLETIONS, {"prompt": list(range(1024)), "echo": True, "logprobs": 1, "max_tokens": 1}, 200)
    await client.post(COMPLETIONS, {"prompt": ["a", "b"], "n": 128, "max_tokens": 2}, 200)


@case
async def nothing(client: Client) -> str:
    await asyncio.sleep(2)
    return await client.another_client()


@case
async def prompt_8mib(client: Client) -> ResponseSummary:
    """It comes first, so the start of the helpers' fork server counts against it."""
    return await client.post(COMPLETIONS, {"prompt": prose(8 * MIB)}, 400)


@case
async def message_2mib(client: Client) -> ResponseSummary:
    return await client.post(CHAT, {"messages": [{"role": "user", "content": prose(2 * MIB)}]}, 400)


@case
async def four_prompts_1mib(client: Client) -> str:
    body = {"prompt": prose(MIB)}
    refusals = asyncio.gather(*(client.post(COMPLETIONS, body, 400) for _ in range(4)))
    await asyncio.sleep(0.2)
    waited = await client.another_client()
    await refusals
    return f"400; {waited}"


@case
async def chain_of_refs(client: Client) -> ResponseSummary:
    chain: Json = {f"d{at}": {"$ref": f"#/$defs/d{at + 1}"} for at in range(3000)}
    return await client.post(CHAT, with_schema({"$defs": chain | {"d3000": {"const": 7}}, "$ref": "#/$defs/d0"}), 400)


@case
async def long_pattern(client: Client) -> ResponseSummary:
    return await client.post(CHAT, with_schema({"type": "string", "pattern": "a?" * 20_000}), 400)


@case
async def longest_pattern(client: Client) -> ResponseSummary:
    """The longest that is compiled at all."""
    return await client.post(CHAT, with_schema({"type": "string", "pattern": "a?" * 2048}), 200, 400)


@case
async def wrong_last_id(client: Client) -> ResponseSummary:
    return await client.post(COMPLETIONS, '{"prompt":[' + "1," * (4 * MIB - 8) + '"x"]}', 400)


@case
async def all_kept_ids(client: Client) -> ResponseSummary:
    return await client.post(GENERATE, kept_ids(16), 400)


@case
async def most_kept_ids(client: Client) -> ResponseSummary:
    """The most that `max_answer_mib` allows."""
    return await client.post(GENERATE, kept_ids(13), 200)


@case
async def echoed_logprobs(client: Client) -> ResponseSummary:
    body = {"prompt": token_ids(2000), "echo": True, "logprobs": 128, "n": 4, "max_tokens": 1}
    return await client.post(COMPLETIONS, body, 200)


@case
async def body_of_messages(client: Client) -> ResponseSummary:
    message = '{"role":"user","content":"a"}'
    return await client.post(CHAT, '{"messages":[' + ",".join([message] * (16 * MIB // 30)) + "]}", 400)


@case
async def body_of_keys(client: Client) -> ResponseSummary:
    keys = ",".join(f'"{key:07}":0.25' for key in range(32 * MIB // 15 - 10))
    return await client.post(COMPLETIONS, '{"prompt":"a","metadata":{' + keys + "}}", 200, 400)


@case
async def unfinished_uploads(client: Client) -> str:
    async def unfinished() -> AsyncIterator[bytes]:
        for _ in range(31):
            yield b" " * MIB
        await asyncio.Event().wait()

    async def upload() -> None:
        async with client.session.post(
            COMPLETIONS, data=unfinished(), headers={"Content-Length": str(32 * MIB)}
        ) as end:
            assert end.status == 429

    uploads = [asyncio.create_task(upload()) for _ in range(30)]
    await asyncio.sleep(5)
    await client.post(COMPLETIONS, SMALL | {"metadata": {"note": prose(4 * MIB)}}, 200)
    still_open = sum(each.cancel() for each in uploads)
    await asyncio.wait(uploads)
    for each in uploads:
        if not each.cancelled():
            each.result()
    return f"{30 - still_open} got a 429, {still_open} stayed open, and another client's 4 MiB were served"


@case
async def long_stops(client: Client) -> str:
    letter = json.loads((await client.post("/tokenize", {"prompt": "a"}, 200)).start)["tokens"][-1]
    body = {"prompt": "a", "max_tokens": 1100, "logit_bias": {letter: 100}}
    seconds = []
    for stops in ([], [f"{'a' * 1022}{at:02}" for at in range(64)]):
        began = time.monotonic()
        await client.post(COMPLETIONS, body | {"stop": stops}, 200)
        seconds.append(time.monotonic() - began)
    return f"200, in {seconds[1] / seconds[0]:.2f} times the time without stops"


@case
async def all_slots(client: Client) -> str:
    body = {"prompt": ["a", "b"], "n": 128, "max_tokens": 4000, "ignore_eos": True}
    hog = asyncio.create_task(client.post(COMPLETIONS, body))
    await asyncio.sleep(3)
    waited = await client.another_client()
    assert hog.cancel()
    await asyncio.wait([hog])
    return waited


@case
async def shared_prompt(client: Client) -> str:
    body = {"prompt": token_ids(32_768), "max_tokens": 4}
    await asyncio.gather(*(client.post(COMPLETIONS, body, 200) for _ in range(16)))
    return "16 times 200"


@case
async def repetition_penalty(client: Client) -> str:
    body = {"prompt": token_ids(32_768), "max_tokens": 200, "ignore_eos": True}
    await client.post(COMPLETIONS, body | {"max_tokens": 1}, 200)  # into the prefix cache
    seconds = []
    for penalty in (1.0, 1.1):
        began = time.monotonic()
        await client.post(COMPLETIONS, body | {"repetition_penalty": penalty}, 200)
        seconds.append(time.monotonic() - began)
    return f"200, in {seconds[1] / seconds[0]:.2f} times the time without it"


@case
async def streamed_experts(client: Client) -> ResponseSummary:
    body = {"prompt": token_ids(32_768), "n": 16, "return_routed_experts": True, "stream": True}
    return await client.post(COMPLETIONS, body, 200)


@case
async def many_small(client: Client) -> str:
    answers = await asyncio.gather(*(client.post(COMPLETIONS, SMALL, 200, 429) for _ in range(1200)))
    return ", ".join(f"{count} times {status}" for status, count in Counter(each.status for each in answers).items())


@case
async def many_health_checks(client: Client) -> str:
    """The router does nothing for these, so they show Serve's own share of `many_small`."""

    async def check() -> None:
        async with client.session.get("/health", raise_for_status=True) as response:
            await response.read()

    await asyncio.gather(*(check() for _ in range(1200)))
    return "1200 times 200"
