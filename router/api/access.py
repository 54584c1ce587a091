"""Who may call which kind of route."""

import hmac
from collections.abc import Callable
from typing import NamedTuple

from starlette.requests import Request as HttpRequest

from router.api.origin import from_another_origin
from router.errors import RequestError
from router.link.directory import Keys

AccessCheck = Callable[[HttpRequest], None]  # raises RequestError


class Access(NamedTuple):
    """`anyone`, `user` and `admin` are each the `AccessCheck` of one kind of route."""

    keys: Callable[[], Keys] = Keys  # they may change with the router
    open_controls: bool = False

    def anyone(self, raw_request: HttpRequest) -> None:
        pass

    def user(self, raw_request: HttpRequest) -> None:
        if self.keys().api and not self.key_of(raw_request):
            raise RequestError("Send the API key as `Authorization: Bearer KEY`.", status=401)

    def admin(self, raw_request: HttpRequest) -> None:
        if from_another_origin(raw_request.headers):
            raise RequestError("Controls take no requests from a web page of another origin.", status=403)
        if self.open_controls:
            return self.user(raw_request)
        admin_key = self.keys().admin
        if not admin_key:
            self.user(raw_request)
            raise RequestError("Controls are off: set LAPSTRAKE_ADMIN_KEY or `open_controls`.", status=403)
        if not _has_key(raw_request, admin_key):
            raise RequestError("Send the admin key as `Authorization: Bearer KEY`.", status=401)

    def key_of(self, raw_request: HttpRequest) -> str:
        """Which of the server's keys the caller has sent; empty if none."""
        keys = self.keys()
        return next((key for key in (keys.api, keys.admin) if key and _has_key(raw_request, key)), "")


def _has_key(raw_request: HttpRequest, key: str) -> bool:
    """OpenAI's clients send it as a bearer token, Anthropic's as `x-api-key`, and some put a dummy in the other."""
    scheme, _, token = raw_request.headers.get("authorization", "").partition(" ")
    offered = (token if scheme.lower() == "bearer" else "", raw_request.headers.get("x-api-key", ""))
    return any(hmac.compare_digest(each.encode("latin-1").strip(), key.encode()) for each in offered)
