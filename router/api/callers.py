"""Whom a key stands for."""

import hashlib
import hmac
from collections.abc import Iterable
from dataclasses import dataclass, field

from router.limits import NO_QUOTA, Quota

# The keys of the environment go by the names of their variables.
API_KEY_NAME = "LAPSTRAKE_API_KEY"
ADMIN_KEY_NAME = "LAPSTRAKE_ADMIN_KEY"


@dataclass(frozen=True)
class Caller:
    quota: Quota = NO_QUOTA
    secret: str = field(default="", repr=False)
    has_private_cache: bool = False

    @property
    def name(self) -> str:
        return self.quota.key

    def salt(self, requested: str) -> str:
        """For the prefix cache. A private one follows from the secret, so no other caller's `cache_salt` reaches it."""
        if not self.has_private_cache:
            return requested
        return hmac.new(self.secret.encode(), b"prefix cache", "sha256").hexdigest() + requested


ANONYMOUS = Caller()  # where the service asks for no key
RESERVED_NAMES = (API_KEY_NAME, ADMIN_KEY_NAME, ANONYMOUS.name)


class Callers:
    """Looks keys up by their digests, so that the time it takes says nothing of a secret."""

    def __init__(self, callers: Iterable[Caller]) -> None:
        self._by_digest = {hashlib.sha256(caller.secret.encode()).digest(): caller for caller in callers}
        self.all = list(self._by_digest.values())
        self.names = tuple(dict.fromkeys(caller.name for caller in self.all))

    def find(self, secret: bytes) -> Caller | None:
        return self._by_digest.get(hashlib.sha256(secret).digest())
