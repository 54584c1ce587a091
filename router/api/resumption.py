"""The ids of a resumable stream's events. Each says all that any front end needs in order to go on from there.

    TOKEN.CREATED.OWNER.BODY.CHECKSUM.PLACES

`PLACES` has twice the tokens shown of each choice, plus one once it has finished, then the number of closing events.
`CHECKSUM` covers those tokens, so that a stream never goes on from text other than what its client has.
"""

import hashlib
import hmac
import json
import re
import secrets
import time
import zlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from router.api.callers import ANONYMOUS, Caller
from router.api.records import CallRecord
from router.errors import RequestError
from router.json_types import Json
from router.scheduling.request import Request

HEADER = "Last-Event-ID"
MAX_RESUMABLE_CHOICES = 128  # each lengthens every id
EVENT_ID = re.compile(
    r"(?P<token>[0-9a-f]{32})\.(?P<created>[0-9]{1,12})\.(?P<owner>[0-9a-f]{8})\.(?P<body>[0-9a-f]{16})"
    r"\.(?P<checksum>[0-9a-f]{8})\.(?P<places>[0-9]{1,10}(?:-[0-9]{1,10})+)"
)


class Place(NamedTuple):
    """How much of one choice a client has."""

    num_tokens: int = 0
    is_finished: bool = False


class Cursor(NamedTuple):
    """How much of a stream a client has."""

    places: list[Place]
    num_closing: int  # events after those of the choices, such as the usage
    checksum: int


@dataclass(frozen=True)
class Ticket:
    """All that is random about one HTTP request. A resumed request has the ticket of its first attempt."""

    token: str
    created: int  # Unix time
    signature: str  # of the token, by the caller's key
    body_digest: str = ""  # empty unless it is resumable
    cursor: Cursor | None = None  # None unless it is resumed
    record: CallRecord | None = None  # added once the body is read, since it cannot travel to a helper process

    @classmethod
    def of(cls, last_event_id: str | None, key: str) -> "Ticket":
        if not last_event_id:
            token = secrets.token_hex(16)
            return cls(token, int(time.time()), sign(token, key))
        fields = EVENT_ID.fullmatch(last_event_id.strip())
        if not fields:
            raise RequestError(f"{HEADER} is not the id of an event of this server.", HEADER)
        signature = sign(fields["token"], key)
        if not hmac.compare_digest(signature[:8], fields["owner"]):
            raise RequestError("Only the key that began a stream can resume it.", HEADER, status=403)
        *places, num_closing = map(int, fields["places"].split("-"))
        cursor = Cursor([Place(each // 2, each % 2 == 1) for each in places], num_closing, int(fields["checksum"], 16))
        return cls(fields["token"], int(fields["created"]), signature, fields["body"], cursor)

    def for_body(self, fields: Json, *, resumable: bool, stream: bool) -> "Ticket":
        """`fields` are the body's, whose spacing and order of keys do not count."""
        if resumable and not stream:
            raise RequestError("`resumable` needs `stream` to be true: only events have ids.", "resumable")
        digest = ""
        if resumable:
            digest = hashlib.blake2b(json.dumps(fields, sort_keys=True).encode(), digest_size=8).hexdigest()
        if self.cursor and digest != self.body_digest:
            raise RequestError(f"{HEADER} belongs to another request: send the same body again.", HEADER)
        return replace(self, body_digest=digest)

    @property
    def caller(self) -> Caller:
        return (self.record and self.record.caller) or ANONYMOUS

    @property
    def resume_key(self) -> str:
        """Its name in the router. An event's id does not give it away, so no other key can get at the tokens."""
        return self.signature + self.body_digest if self.body_digest else ""

    def seed(self, given: int | None, prompt_index: int) -> int:
        """The client's seed, or else one that follows from the token."""
        if given is not None:
            return given
        return int.from_bytes(hashlib.blake2b(f"{self.token}/{prompt_index}".encode(), digest_size=8).digest())


def sign(token: str, key: str) -> str:
    return hmac.new(key.encode(), token.encode(), "sha256").hexdigest()


class EventIds:
    """Follows a stream as it is written."""

    def __init__(self, ticket: Ticket, requests: Sequence[Request]) -> None:
        self._prefix = f"{ticket.token}.{ticket.created}.{ticket.signature[:8]}.{ticket.body_digest}"
        self._requests = requests
        self._num_tokens = [0] * len(requests)
        self._crcs = list(range(len(requests)))  # by choice, over its tokens so far
        self._places = ["0"] * (len(requests) + 1)
        self.checksum = 0

    def after_choice(self, index: int, place: Place) -> str:
        request = self._requests[index]
        new = request.tokens[request.prompt_len + self._num_tokens[index] : request.prompt_len + place.num_tokens]
        crc = zlib.crc32(array("i", new), self._crcs[index])
        self.checksum ^= self._crcs[index] ^ crc
        self._crcs[index] = crc
        self._num_tokens[index] = place.num_tokens
        self._places[index] = str(2 * place.num_tokens + place.is_finished)
        return self._present()

    def after_closing(self, num_closing: int) -> str:
        self._places[-1] = str(num_closing)
        return self._present()

    def _present(self) -> str:
        return f"{self._prefix}.{self.checksum:08x}.{'-'.join(self._places)}"
