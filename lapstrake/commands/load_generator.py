"""Times any OpenAI server through /v1/completions."""

import asyncio
import json
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import aiohttp

from lapstrake.commands.session import open_session, read_events
from lapstrake.commands.terminal import escape_controls
from lapstrake.resuming import DONE
from shards.protocol.errors import SetupError

DISTINCT_TOKENS = 4  # prompts differ within about this many tokens
TRIES_PER_PROMPT = 100

Prompt = TypeVar("Prompt", str, list[int])
Json = dict[str, Any]


def sample_text() -> str:
    """Real prose that every Python has: its language reference."""
    from pydoc_data.topics import topics

    return " ".join(" ".join(dict.fromkeys(topics.values())).split())


class Prompts(Generic[Prompt]):
    """Stretches of a text or of its tokens. No two start alike, so none hits a prefix cache."""

    def __init__(self, source: Prompt, units_per_token: float = 1.0, seed: int | None = None) -> None:
        """A unit is an item of `source`: a character or a token."""
        self.source: Prompt = source
        self.units_per_token = units_per_token
        self.random = random.Random(seed)
        self.starts = set[tuple]()

    def take(self, count: int, tokens: int) -> list[Prompt]:
        length = max(1, round(tokens * self.units_per_token))
        start_length = round(DISTINCT_TOKENS * self.units_per_token)
        tries = TRIES_PER_PROMPT * count if length < len(self.source) else 0
        prompts = []
        for _ in range(tries):
            offset = self.random.randrange(len(self.source) - length)
            start = tuple(self.source[offset : offset + start_length])
            if start not in self.starts:
                self.starts.add(start)
                prompts.append(self.source[offset : offset + length])
            if len(prompts) == count:
                return prompts
        raise SetupError("The text is too short for these prompts: give a longer --text.")


class Timing(NamedTuple):
    """Of requests that were sent together."""

    seconds: float
    first_token_seconds: list[float]
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass
class Target:
    url: str
    model: str | None = None
    key: str | None = None
    stream: bool = True
    fields: Json = field(default_factory=lambda: {"temperature": 0})

    def run(self, prompts: Sequence[str | list[int]], max_tokens: int) -> Timing:
        """Sends all prompts at once."""
        try:
            return asyncio.run(self._run(prompts, max_tokens))
        except (aiohttp.ClientError, OSError, ValueError, LookupError) as error:
            cause = escape_controls(f"{type(error).__name__}: {error}")  # aiohttp's `repr` would show the key
            raise SetupError(f"{self.url} does not answer as an OpenAI server ({cause}): check the URL.") from None

    async def _run(self, prompts: Sequence[str | list[int]], max_tokens: int) -> Timing:
        base = self.url.rstrip("/").removesuffix("/v1") + "/v1"
        async with open_session(self.key) as session:
            if self.model is None:
                async with session.get(f"{base}/models", raise_for_status=True) as response:
                    self.model = (await response.json())["data"][0]["id"]
            body = {"model": self.model, "max_tokens": max_tokens, "ignore_eos": True} | self.fields
            if self.stream:
                body |= {"stream": True, "stream_options": {"include_usage": True}}
            began = time.perf_counter()
            requests = [self._complete(session, base, body | {"prompt": prompt}) for prompt in prompts]
            results = await asyncio.gather(*requests)
            seconds = time.perf_counter() - began
        usages = [usage for _, usage in results]
        details = [usage.get("prompt_tokens_details") or {} for usage in usages]
        return Timing(
            seconds=seconds,
            first_token_seconds=[first_token_at - began for first_token_at, _ in results],
            prompt_tokens=sum(usage["prompt_tokens"] for usage in usages),
            completion_tokens=sum(usage["completion_tokens"] for usage in usages),
            cached_tokens=sum(detail.get("cached_tokens") or 0 for detail in details),
        )

    async def _complete(self, session: aiohttp.ClientSession, base: str, body: Json) -> tuple[float, Json]:
        """When the first token came, and the server's own count of tokens."""
        async with session.post(f"{base}/completions", json=body) as response:
            if response.status != 200:
                raise ValueError(f"{response.status}: {(await response.text())[:300]}")
            if not self.stream:
                usage = (await response.json())["usage"]
                return time.perf_counter(), usage
            first_token_at = 0.0
            last = b"{}"
            async for data in read_events(response):
                if data != DONE:
                    first_token_at = first_token_at or time.perf_counter()
                    last = data
            event = json.loads(last)  # only the last event is parsed: the client shares the server's cores
            if "error" in event:
                raise ValueError(str(event["error"])[:300])
            return first_token_at, event["usage"]


def decode_rate(short: Timing, long: Timing) -> float:
    """The slope between two output lengths, which leaves out the prefill and all fixed costs."""
    return (long.completion_tokens - short.completion_tokens) / (long.seconds - short.seconds)
