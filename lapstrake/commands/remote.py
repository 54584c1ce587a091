"""Calls a running service for the commands, and turns every failure into one sentence."""

import argparse
import asyncio
import ipaddress
import json
import os
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
from aiohttp.http import HttpProcessingError

from lapstrake.commands.session import open_session
from lapstrake.commands.terminal import escape_controls
from lapstrake.resuming import DONE, RETRY_SECONDS, ResumingReader, is_from_a_proxy
from shards.protocol.errors import SetupError

DEFAULT_URL = "http://127.0.0.1:8000"
STATUS_TIMEOUT_SECONDS = 10
NETWORK_ERRORS = (aiohttp.ClientError, HttpProcessingError, OSError)
FORMAT_ERRORS = (ValueError, KeyError, TypeError)  # from reading JSON that is not what Lapstrake sends

Json = dict[str, Any]


def add_url(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", nargs="?", default=DEFAULT_URL, help=f"with any route prefix; default: {DEFAULT_URL}")


class Remote:
    def __init__(self, url: str, direct: bool = False) -> None:
        """`direct` bypasses any HTTP proxy, as calls to loopback always do."""
        self.url = _base_url(url)
        self.key = os.environ.get("LAPSTRAKE_API_KEY", "").strip()
        if not self.key.isprintable():
            raise SetupError("LAPSTRAKE_API_KEY holds a control character: correct it.")
        self.proxy = None if direct else _proxy_for(self.url)

    def status(self) -> Json:
        status = asyncio.run(self._get("/v1/status"))
        if not isinstance(status, dict) or not {"model", "shards", "routes"} <= status.keys():
            raise self._not_lapstrake()
        return status

    def is_healthy(self) -> bool:
        """Whether a whole route is ready. It needs no key."""
        try:
            asyncio.run(self._get("/health"))
        except SetupError:
            return False
        return True

    async def events(self, path: str, body: Json) -> AsyncGenerator[Json, None]:
        """A stream that breaks is resumed. There is no timeout: a request may wait in the queue, or for a shard."""
        body = body | {"stream": True, "resumable": True}
        reader = ResumingReader()
        with self._errors_as_sentences():
            while True:
                async with aclosing(self._attempt(path, body, reader)) as events:
                    async for data in events:
                        if data == DONE:
                            return
                        event = json.loads(data)
                        if "error" in event:
                            raise SetupError(f"The answer failed: {escape_controls(event['error']['message'])}")
                        yield event
                await asyncio.sleep(RETRY_SECONDS)

    async def _attempt(self, path: str, body: Json, reader: ResumingReader) -> AsyncGenerator[bytes, None]:
        """The data of one connection's events. Where that breaks, it raises unless another is to be tried."""
        try:
            async with self._request("POST", path, body, reader.headers) as response:
                if response.status >= 300:
                    has_died = is_from_a_proxy(response.status, await response.read())
                    if has_died and reader.may_retry(was_connected=True):
                        return
                    raise await self._refusal(response)
                with suppress(aiohttp.ClientError):
                    async for chunk in response.content.iter_any():
                        for data in reader.feed(chunk):
                            yield data
        except aiohttp.ClientConnectionError as error:
            if reader.may_retry(was_connected=not isinstance(error, aiohttp.ClientConnectorError)):
                return
            raise
        if not (reader.last_id and reader.may_retry(was_connected=True)):
            raise SetupError(f"The answer from {self.url} broke off: see the server's log.")

    async def _get(self, path: str) -> object:
        with self._errors_as_sentences():
            async with self._request("GET", path, timeout=STATUS_TIMEOUT_SECONDS) as response:
                if response.status >= 300:
                    raise await self._refusal(response)
                return json.loads(await response.read())

    @asynccontextmanager
    async def _request(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        headers: dict[str, str] | None = None,
        timeout: float | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        async with (
            open_session(self.key, timeout, self.proxy) as session,
            session.request(method, self.url + path, json=body, headers=headers, allow_redirects=False) as response,
        ):
            yield response

    @contextmanager
    def _errors_as_sentences(self) -> Iterator[None]:
        try:
            yield
        except SetupError:  # it is a ValueError, but already says what is wrong
            raise
        except NETWORK_ERRORS as error:
            cause = escape_controls(_cause(error))[:100]
            raise SetupError(f"No answer from {self.url} ({cause}): check the URL, and that the server runs.") from None
        except FORMAT_ERRORS:
            raise self._not_lapstrake() from None

    async def _refusal(self, response: aiohttp.ClientResponse) -> SetupError:
        if response.status == 401 and self.key:
            return SetupError("The server refuses the key in LAPSTRAKE_API_KEY: correct it.")
        if response.status == 401:
            return SetupError("The server needs a key: set LAPSTRAKE_API_KEY.")
        if response.status != 404:
            with suppress(*NETWORK_ERRORS, *FORMAT_ERRORS):
                message = json.loads(await response.read())["error"]["message"]
                return SetupError(f"The server answers {response.status}: {escape_controls(message)}")
        return self._not_lapstrake(f" (status {response.status})")

    def _not_lapstrake(self, detail: str = "") -> SetupError:
        return SetupError(f"{self.url} does not answer as Lapstrake does{detail}: check the URL and its route prefix.")


def _base_url(typed: str) -> str:
    """With a scheme, and without `/v1`."""
    url = typed if "://" in typed else f"http://{typed}"
    is_plain = typed.isascii() and typed.isprintable() and not set(typed) & set(" ?#")
    with suppress(ValueError):
        parts = urlsplit(url)
        if is_plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username:
            return url.rstrip("/").removesuffix("/v1")
    raise SetupError(f"The URL {typed!r} is not understood: write it as in {DEFAULT_URL}.")


def _proxy_for(url: str) -> str | None:
    """From `http_proxy`, `https_proxy` and `no_proxy`. aiohttp's `trust_env` would also send passwords from .netrc."""
    parts = urlsplit(url)
    proxy = getproxies().get(parts.scheme)
    if not proxy or _is_loopback(str(parts.hostname)) or proxy_bypass(parts.netloc):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _cause(error: Exception) -> str:
    """In the system's words where it has any, such as "Connection refused"."""
    if isinstance(error, TimeoutError):
        return "timed out"
    if isinstance(error, aiohttp.ClientConnectorError):
        system_error = error.os_error
        if isinstance(system_error, ConnectionError) and system_error.errno:
            return os.strerror(system_error.errno)  # asyncio's own text is "Connect call failed"
        return system_error.strerror or str(system_error)
    if isinstance(error, aiohttp.ClientResponseError):  # its `str` may hold the proxy's URL, with a password
        return error.message
    return str(error)
