"""A client for multi-turn rollouts. It loads neither torch nor Ray.

A conversation keeps its tokens, asks each turn only for the routed experts that it lacks, and merges them.
A turn is a resumable stream, so it outlives its connection and its front end.

The errors of the HTTP libraries are part of the interface: callers catch urllib's from `Conversation`, and aiohttp's
from `AsyncConversation`. That is why the two classes do not share one library.
"""

import asyncio
import base64
import copy
import http.client
import json
import time
import urllib.error
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp
import numpy as np

from lapstrake.collation import Batch, collate
from lapstrake.resuming import DONE, MAX_RESENDS, RETRY_SECONDS, ResumingReader, is_from_a_proxy

__all__ = ["AsyncConversation", "Batch", "Conversation", "RoutingError", "ServerError", "Turn", "collate"]

_Json = dict[str, Any]
_FIRST_AND_LAST = 1 << 31  # a `stream_interval` that leaves only those two events
_READ_BYTES = 1 << 20
_CANNOT_RESUME = (409, 410)


class ServerError(Exception):
    """The server refused a turn, or failed at it. The conversation is as it was."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{status}: {message}")
        self.status = status
        self.message = message


class RoutingError(Exception):
    """A turn's routed experts leave a gap or overlap the earlier ones. The conversation is as it was."""


@dataclass(frozen=True)
class Turn:
    text: str
    tokens: list[int]
    logprobs: list[float]  # after temperature
    finish_reason: str  # "stop", "length" or "abort"
    cached_tokens: int
    weight_versions: list[dict[str, Any]]  # {"version", "start", "end"} over `tokens`


class _Exchange(ResumingReader):
    """One turn's request, through all its connections."""

    def __init__(self, num_choices: int) -> None:
        super().__init__()
        self._num_choices = num_choices
        self._finished: dict[int, _Json] = {}  # by choice
        self._num_restarts = 0

    @property
    def answers(self) -> list[_Json]:
        """Empty until every choice is whole."""
        is_whole = len(self._finished) == self._num_choices
        return [self._finished[index] for index in range(self._num_choices)] if is_whole else []

    def on_chunk(self, chunk: bytes) -> None:
        for data in self.feed(chunk):
            if data == DONE:
                continue
            event = json.loads(data)
            if "error" in event:
                raise ServerError(event["error"]["code"], event["error"]["message"])
            if event["meta_info"]["finish_reason"]:
                self._finished[event.get("index", 0)] = event

    def on_plain_response(self, status: int, data: bytes) -> None:
        """For a response that is no stream. It returns without an answer if the request is to be sent again."""
        if status == 200:
            answer = json.loads(data)
            self._finished = dict(enumerate(answer if isinstance(answer, list) else [answer]))
        elif status in _CANNOT_RESUME and self.last_id and self._num_restarts < MAX_RESENDS:
            self._num_restarts += 1
            self.last_id = ""  # the caller has seen nothing yet, so the turn can start over
            self._finished = {}
        elif not (is_from_a_proxy(status, data) and self.may_retry(was_connected=True)):
            raise ServerError(status, _error_message(data))


class _History:
    def __init__(
        self, url: str, *, api_key: str | None = None, routed_experts: bool = True, timeout: float | None = None
    ) -> None:
        self.tokens: list[int] = []
        self.logprobs: list[float | None] = []  # of each token that was sampled; None for those that were given
        self.turns: list[Turn] = []
        self._url = f"{url.rstrip('/')}/generate"
        self._timeout = timeout
        self._wants_experts = routed_experts
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._parts: list[np.ndarray] = []  # each turn's rows of routed experts

    @property
    def routed_experts(self) -> np.ndarray:
        """int32 [len(tokens) - 1, layers, top_k]. Row i is the routing of token i as input."""
        if len(self._parts) > 1:
            self._parts = [np.concatenate(self._parts)]
        return self._parts[0] if self._parts else np.empty((0, 0, 0), np.int32)

    @property
    def _num_rows(self) -> int:
        return sum(map(len, self._parts))

    def _fork(self) -> Self:
        fork = copy.copy(self)
        fork.tokens = list(self.tokens)
        fork.logprobs = list(self.logprobs)
        fork.turns = list(self.turns)
        fork._parts = list(self._parts)
        return fork

    def _branches(self, body: _Json, answers: list[_Json]) -> list[Self]:
        forks = [self._fork() for _ in answers]
        for fork, answer in zip(forks, answers):
            fork._accept(body, answer)
        return forks

    def _body(self, tokens: Sequence[int], sampling_params: _Json, n: int = 1) -> _Json:
        if sampling_params.get("n", 1) != 1:
            raise ValueError("A conversation follows one answer: for `n` of them, use `sample`.")
        body = {
            "input_ids": [*self.tokens, *map(int, tokens)],
            "sampling_params": sampling_params | {"n": n, "stream_interval": _FIRST_AND_LAST},
            "return_logprob": True,
            "stream": True,
            "resumable": True,
        }
        if self._wants_experts:
            body |= {"return_routed_experts": True, "routed_experts_start_len": self._num_rows}
        return body

    def _accept(self, body: _Json, answer: _Json) -> Turn:
        """Adds the answer to a request's `body` to the history."""
        meta = answer["meta_info"]
        turn = Turn(
            text=answer["text"],
            tokens=answer["output_ids"],
            logprobs=[entry[0] for entry in meta["output_token_logprobs"]],
            finish_reason=meta["finish_reason"]["type"],
            cached_tokens=meta["cached_tokens"],
            weight_versions=meta["weight_versions"],
        )
        if turn.finish_reason == "abort" and not turn.tokens:
            self.turns.append(turn)
            return turn  # nothing was computed, so the same tokens can be sent again
        tokens = body["input_ids"] + turn.tokens
        if self._wants_experts:
            self._parts.append(self._new_rows(meta, end=len(tokens) - 1))
        self.logprobs += [None] * (len(body["input_ids"]) - len(self.logprobs))
        self.logprobs += turn.logprobs
        self.turns.append(turn)
        self.tokens = tokens
        return turn

    def _new_rows(self, meta: _Json, end: int) -> np.ndarray:
        """A turn's routed experts, which must reach from the rows held so far to position `end`."""
        if "routed_experts" not in meta:
            raise RoutingError("The answer holds no routed experts, which would leave a gap.")
        start = meta["routed_experts_start_len"]
        shape = meta["routed_experts_shape"]  # [rows, layers, top_k]
        ids = np.frombuffer(base64.b64decode(meta["routed_experts"]), "<i4")
        num_rows = ids.size // (shape[1] * shape[2])
        _require_no_gap(start - self._num_rows, "start")
        _require_no_gap(end - (start + num_rows), "end")
        return ids.reshape(shape).copy()


class Conversation(_History):
    def generate(self, tokens: Sequence[int] = (), **sampling_params: Any) -> Turn:
        """Appends `tokens`, then the model's answer. The keywords are /generate's `sampling_params`."""
        body = self._body(tokens, sampling_params)
        return self._accept(body, self._answers(body)[0])

    def sample(self, tokens: Sequence[int] = (), *, n: int, **sampling_params: Any) -> list[Self]:
        """A group: `n` copies of this conversation, each with `tokens` and another answer. This one stays as it is."""
        body = self._body(tokens, sampling_params, n)
        return self._branches(body, self._answers(body))

    def _answers(self, body: _Json) -> list[_Json]:
        exchange = _Exchange(body["sampling_params"]["n"])
        while True:
            try:
                self._send(body, exchange)
            except (OSError, http.client.HTTPException) as error:
                cause = getattr(error, "reason", error)  # urllib wraps what happens before the request is sent
                was_connected = isinstance(cause, ConnectionResetError | BrokenPipeError | http.client.HTTPException)
                may_retry = not isinstance(cause, TimeoutError) and exchange.may_retry(was_connected=was_connected)
                if not (exchange.answers or may_retry):
                    raise
            if exchange.answers:
                return exchange.answers
            time.sleep(RETRY_SECONDS)

    def _send(self, body: _Json, exchange: _Exchange) -> None:
        request = urllib.request.Request(self._url, json.dumps(body).encode(), self._headers | exchange.headers)
        try:
            response = _open(request, self._timeout)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            if response.headers.get_content_type() != "text/event-stream":
                return exchange.on_plain_response(response.status, response.read())
            while chunk := response.read1(_READ_BYTES):
                exchange.on_chunk(chunk)
        if not exchange.answers:
            raise http.client.IncompleteRead(b"")


class AsyncConversation(_History):
    _lock: asyncio.Lock | None = None

    async def generate(self, tokens: Sequence[int] = (), **sampling_params: Any) -> Turn:
        """As `Conversation.generate`. Turns of one conversation run one after another."""
        self._lock = self._lock or asyncio.Lock()
        async with self._lock:
            body = self._body(tokens, sampling_params)
            return self._accept(body, (await self._answers(body))[0])

    async def sample(self, tokens: Sequence[int] = (), *, n: int, **sampling_params: Any) -> list[Self]:
        """As `Conversation.sample`, from the conversation as it is now."""
        start = self._fork()
        start._lock = None  # each branch gets its own
        body = start._body(tokens, sampling_params, n)
        return start._branches(body, await start._answers(body))

    async def _answers(self, body: _Json) -> list[_Json]:
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
            return await asyncio.wait_for(self._exchange(session, body), self._timeout or None)

    async def _exchange(self, session: aiohttp.ClientSession, body: _Json) -> list[_Json]:
        exchange = _Exchange(body["sampling_params"]["n"])
        while True:
            try:
                await self._send(session, body, exchange)
            except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError) as error:
                was_connected = not isinstance(error, aiohttp.ClientConnectorError)
                if not (exchange.answers or exchange.may_retry(was_connected=was_connected)):
                    raise
            if exchange.answers:
                return exchange.answers
            await asyncio.sleep(RETRY_SECONDS)

    async def _send(self, session: aiohttp.ClientSession, body: _Json, exchange: _Exchange) -> None:
        async with session.post(self._url, json=body, headers=self._headers | exchange.headers) as response:
            if response.content_type != "text/event-stream":
                return exchange.on_plain_response(response.status, await response.read())
            async for chunk in response.content.iter_any():
                exchange.on_chunk(chunk)
        if not exchange.answers:
            raise aiohttp.ClientPayloadError("The stream broke off")


class _KeepKeyAtOrigin(urllib.request.HTTPRedirectHandler):
    """By itself urllib sends the key along a redirect to any origin. aiohttp does not."""

    def redirect_request(self, req: urllib.request.Request, *details: Any, **named: Any) -> Any:
        redirected = super().redirect_request(req, *details, **named)
        if redirected and urlsplit(redirected.full_url)[:2] != urlsplit(req.full_url)[:2]:  # scheme, host, port
            redirected.remove_header("Authorization")
        return redirected


def _open(request: urllib.request.Request, timeout: float | None) -> Any:
    """A service on this machine is out of a proxy's reach."""
    is_local = urlsplit(request.full_url).hostname in ("127.0.0.1", "::1", "localhost")
    return _opener(is_local).open(request, timeout=timeout)


@cache
def _opener(is_direct: bool) -> urllib.request.OpenerDirector:
    return urllib.request.build_opener(_KeepKeyAtOrigin, urllib.request.ProxyHandler({} if is_direct else None))


def _error_message(data: bytes) -> str:
    try:
        return json.loads(data)["error"]["message"]
    except (ValueError, KeyError, TypeError):  # not Lapstrake's error: a proxy's, say
        return data.decode(errors="replace")[:500]


def _require_no_gap(gap: int, side: str) -> None:
    """A negative gap is an overlap."""
    if gap:
        kind = "a gap" if gap > 0 else "an overlap"
        raise RoutingError(f"The turn's rows leave {kind} of {abs(gap)} at their {side}.")


def post_json(url: str, body: _Json, api_key: str | None) -> Any:
    """One plain call, for the package's other clients."""
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {})
    try:
        with _open(urllib.request.Request(url, json.dumps(body).encode(), headers), timeout=None) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        raise ServerError(error.code, _error_message(error.read())) from None
