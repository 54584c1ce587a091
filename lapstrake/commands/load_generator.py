"""Times any OpenAI server through /v1/completions."""

import asyncio
import json
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import aiohttp

from shards.protocol.errors import SetupError


def sample_text() -> str:
    """Real prose that every Python has: its language reference."""
    from pydoc_data.topics import topics

    return " ".join(" ".join(dict.fromkeys(topics.values())).split())


class Prompts:
    """Stretches of a text or of its tokens. No two start alike, so none hits a prefix cache."""

    def __init__(self, source: Sequence, units_per_token: float = 1.0, seed: int | None = None) -> None:
        self.source = source
        self.units_per_token = units_per_token
        self.random = random.Random(seed)
        self.starts = set[tuple]()

    def take(self, count: int, tokens: int) -> list[Any]:
        length = max(1, round(tokens * self.units_per_token))
        prompts = []
        for _ in range(100 * count * (length < len(self.source))):
            at = self.random.randrange(len(self.source) - length)
            if (start := tuple(self.source[at : at + round(4 * self.units_per_token)])) not in self.starts:
                self.starts.add(start)
                prompts.append(self.source[at : at + length])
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
    fields: dict[str, Any] = field(default_factory=lambda: {"temperature": 0})

    def run(self, prompts: list[Any], max_tokens: int) -> Timing:
        try:
            return asyncio.run(self._run(prompts, max_tokens))
        except (aiohttp.ClientError, OSError, ValueError, LookupError) as error:
            raise SetupError(f"{self.url} does not answer as an OpenAI server ({error!r}): check the URL.") from None

    async def _run(self, prompts: list[Any], max_tokens: int) -> Timing:
        base = self.url.rstrip("/").removesuffix("/v1") + "/v1"
        async with aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {self.key}"} if self.key else None,
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
        ) as session:
            if self.model is None:
                async with session.get(f"{base}/models", raise_for_status=True) as response:
                    self.model = (await response.json())["data"][0]["id"]
            body = {"model": self.model, "max_tokens": max_tokens, "ignore_eos": True} | self.fields
            if self.stream:
                body |= {"stream": True, "stream_options": {"include_usage": True}}
            began = time.perf_counter()
            results = await asyncio.gather(*(self._one(session, base, body | {"prompt": each}) for each in prompts))
            seconds = time.perf_counter() - began
        usages = [usage for _, usage in results]
        return Timing(
            seconds, [first - began for first, _ in results], sum(usage["prompt_tokens"] for usage in usages),
            sum(usage["completion_tokens"] for usage in usages),
            sum((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0 for usage in usages),
        )  # fmt: skip

    async def _one(self, session: aiohttp.ClientSession, base: str, body: dict[str, Any]) -> tuple[float, dict]:
        """When the first token came, and the server's own count of tokens."""
        async with session.post(f"{base}/completions", json=body) as response:
            if response.status != 200:
                raise ValueError(f"{response.status}: {(await response.text())[:300]}")
            if not self.stream:
                usage = (await response.json())["usage"]
                return time.perf_counter(), usage
            first = 0.0
            last = b"{}"
            async for line in response.content:  # only the last event is parsed: the client shares the cores
                if line.startswith(b"data: {"):
                    first = first or time.perf_counter()
                    last = line[6:]
            if "error" in (event := json.loads(last)):
                raise ValueError(str(event["error"])[:300])
            return first, event["usage"]


def decode_rate(short: Timing, long: Timing) -> float:
    """The slope between two output lengths, which leaves out the prefill and all fixed costs."""
    return (long.completion_tokens - short.completion_tokens) / (long.seconds - short.seconds)
