"""Who may call which kind of route."""

import hmac
from collections.abc import Callable
from typing import NamedTuple

from starlette.requests import Request as HttpRequest

from router.api.callers import ADMIN_KEY_NAME, ANONYMOUS, API_KEY_NAME, Caller
from router.api.keys_file import KeysFile
from router.api.origin import from_another_origin
from router.errors import RequestError
from router.limits import Quota
from router.link.directory import Keys
from router.link.messages import KeyNames

AccessCheck = Callable[[HttpRequest], None]  # raises RequestError
CALLER = "lapstrake.caller"  # its key in the ASGI scope


class Access(NamedTuple):
    """`anyone`, `user` and `admin` are each the `AccessCheck` of one kind of route."""

    keys: Callable[[], Keys] = Keys  # they may change with the router
    open_controls: bool = False
    keys_file: KeysFile | None = None

    def anyone(self, raw_request: HttpRequest) -> None:
        pass

    def user(self, raw_request: HttpRequest) -> None:
        if self.caller(raw_request) is None:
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
        if not _is_among(admin_key, _offered_keys(raw_request)):
            raise RequestError("Send the admin key as `Authorization: Bearer KEY`.", status=401)

    def caller(self, raw_request: HttpRequest) -> Caller | None:
        """None if it lacks a key that the service asks for. A call keeps its caller, even if the keys change."""
        scope = raw_request.scope
        if CALLER not in scope:
            scope[CALLER] = self._identify(_offered_keys(raw_request))
        return scope[CALLER]

    def _identify(self, offered: list[bytes]) -> Caller | None:
        """The file comes first, so it can limit any key."""
        for secret in offered:
            if self.keys_file and (caller := self.keys_file.callers.find(secret)):
                return caller
        for name, key in self._environment_keys().items():
            if _is_among(key, offered):
                return Caller(Quota(name), key)
        return ANONYMOUS if self._is_open else None

    def key_of(self, raw_request: HttpRequest) -> str:
        """Which of the server's keys the caller has sent; empty if none."""
        return (self.caller(raw_request) or ANONYMOUS).secret

    def names(self) -> KeyNames:
        names = (*self._environment_keys(), *([ANONYMOUS.name] if self._is_open else []))
        if self.keys_file is None:
            return KeyNames(names)
        return KeyNames(names + self.keys_file.callers.names, self.keys_file.error)

    @property
    def _is_open(self) -> bool:
        return not (self.keys().api or self.keys_file)

    def _environment_keys(self) -> dict[str, str]:
        keys = self.keys()
        return {name: key for name, key in ((API_KEY_NAME, keys.api), (ADMIN_KEY_NAME, keys.admin)) if key}


def _offered_keys(raw_request: HttpRequest) -> list[bytes]:
    """OpenAI's clients send it as a bearer token, Anthropic's as `x-api-key`, and some put a dummy in the other."""
    scheme, _, token = raw_request.headers.get("authorization", "").partition(" ")
    offered = (token if scheme.lower() == "bearer" else "", raw_request.headers.get("x-api-key", ""))
    return [each.encode("latin-1").strip() for each in offered]


def _is_among(key: str, offered: list[bytes]) -> bool:
    return any(hmac.compare_digest(each, key.encode()) for each in offered)
