"""Calls a running service for the commands, and turns every failure into one sentence."""

import argparse
import ipaddress
import json
import os
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPException
from typing import Any
from urllib.parse import urlsplit

from lapstrake.commands.terminal import escape_controls
from shards.protocol.errors import SetupError

DEFAULT_URL = "http://127.0.0.1:8000"
ANSWER_SECONDS = 10


def add_url(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", nargs="?", default=DEFAULT_URL, help=f"with any route prefix; default: {DEFAULT_URL}")


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would send the key along, to any host."""

    def redirect_request(self, *details: Any, **named: Any) -> None:
        return None


class Remote:
    def __init__(self, url: str, direct: bool = False) -> None:
        """`direct` passes by any HTTP proxy, as calls to loopback always do."""
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        try:
            parts = urlsplit(self.url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username
        except ValueError:
            valid = False
        if not valid or not (url.isascii() and url.isprintable()) or set(url) & set(" ?#"):
            raise SetupError(f"The URL {url!r} is not understood: write it as in {DEFAULT_URL}.")
        self.key = os.environ.get("LAPSTRAKE_API_KEY", "").strip()
        if not self.key.isprintable():
            raise SetupError("LAPSTRAKE_API_KEY holds a control character: correct it.")
        proxies = urllib.request.ProxyHandler({} if direct or _loopback(str(parts.hostname)) else None)
        self._opener = urllib.request.build_opener(proxies, _NoRedirects)

    def status(self) -> dict[str, Any]:
        with self._open("/v1/status", None, ANSWER_SECONDS) as response:
            status = json.load(response)
        if not isinstance(status, dict) or not {"model", "shards", "routes"} <= status.keys():
            raise self._stranger()
        return status

    def events(self, path: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """With no time limit: a request may wait in the queue, or for a shard to restart."""
        with self._open(path, json.dumps(body | {"stream": True}).encode(), None) as response:
            for line in response:
                if line.strip() == b"data: [DONE]":
                    return
                if line.startswith(b"data:"):
                    if "error" in (event := json.loads(line[5:])):
                        raise SetupError(f"The answer failed: {escape_controls(event['error']['message'])}")
                    yield event
        raise SetupError(f"The answer from {self.url} broke off: see the server's log.")

    @contextmanager
    def _open(self, path: str, data: bytes | None, timeout: float | None) -> Iterator[Any]:
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        if self.key:
            request.add_header("Authorization", f"Bearer {self.key}".encode().decode("latin-1"))
        try:
            with self._opener.open(request, timeout=timeout) as response:
                yield response
        except urllib.error.HTTPError as error:
            raise self._refusal(error) from None
        except (OSError, HTTPException) as error:
            reason = getattr(error, "reason", error)
            cause = escape_controls(getattr(reason, "strerror", None) or reason)[:100]
            raise SetupError(f"No answer from {self.url} ({cause}): check the URL, and that the server runs.") from None
        except (ValueError, KeyError, TypeError):
            raise self._stranger() from None

    def _stranger(self, how: str = "") -> SetupError:
        return SetupError(f"{self.url} does not answer as Lapstrake does{how}: check the URL and its route prefix.")

    def _refusal(self, error: urllib.error.HTTPError) -> SetupError:
        if error.code == 401:
            fault = (
                "refuses the key in LAPSTRAKE_API_KEY: correct it" if self.key else "needs a key: set LAPSTRAKE_API_KEY"
            )
            return SetupError(f"The server {fault}.")
        with error, suppress(OSError, HTTPException, ValueError, KeyError, TypeError):
            if error.code != 404:
                return SetupError(
                    f"The server answers {error.code}: {escape_controls(json.load(error)['error']['message'])}"
                )
        return self._stranger(f" (status {error.code})")


def _loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
