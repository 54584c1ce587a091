"""Holds each key to its limits. They are kept in the router, so that they count the calls of all front ends.

Tokens are a leaky bucket that holds a minute's worth. Generated ones are charged at each tick, and not at each step.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from router.errors import RequestError
from router.limits import Quota
from router.scheduling.request import Request


@dataclass(eq=False)
class _Account:
    quota: Quota  # as its latest call gave it
    settled_at: float
    spent: float = 0.0  # tokens that have not yet leaked away
    charged: dict[Request, int] = field(default_factory=dict)  # its open requests' output tokens

    def settle(self, now: float) -> None:
        if limit := self.quota.tokens_per_minute:
            self.spent = max(0.0, self.spent - (now - self.settled_at) * limit / 60)
            self.spent += sum(len(request.output_tokens) - charged for request, charged in self.charged.items())
        self.charged = {request: len(request.output_tokens) for request in self.charged if request.finish is None}
        self.settled_at = now


class Quotas:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._accounts: dict[str, _Account] = {}  # by the key's name

    def require_room(self, quota: Quota, num_requests: int, prompt_tokens: int) -> None:
        """For a new call. One that is under way is never stopped."""
        if not (quota.max_running_requests or quota.tokens_per_minute):
            return
        account = self._account(quota)
        account.settle(self._clock())
        _require_places(quota, len(account.charged), num_requests)
        _require_tokens(quota, account.spent, prompt_tokens)

    def add(self, quota: Quota, requests: Iterable[Request], prompt_tokens: int) -> None:
        """Each request counts until it has a `finish`. The tokens that it comes with have been charged before."""
        account = self._account(quota)
        account.charged |= {request: len(request.output_tokens) for request in requests}
        if quota.tokens_per_minute:
            account.spent += prompt_tokens

    def tick(self) -> None:
        now = self._clock()
        for name, account in list(self._accounts.items()):
            account.settle(now)
            if not account.charged and (account.spent <= 0 or not account.quota.tokens_per_minute):
                del self._accounts[name]

    def running(self) -> dict[str, int]:
        """By key, the requests that run or wait."""
        return {name: sum(not each.finish for each in account.charged) for name, account in self._accounts.items()}

    def _account(self, quota: Quota) -> _Account:
        account = self._accounts.setdefault(quota.key, _Account(quota, self._clock()))
        account.quota = quota
        return account


def _require_places(quota: Quota, num_running: int, num_new: int) -> None:
    limit = quota.max_running_requests
    if not limit or num_running + num_new <= limit:
        return
    rule = f"The key {quota.key!r} may have {limit} requests running (`max_running_requests`)"
    if num_new > limit:
        raise RequestError(f"{rule}, and this call has {num_new} choices: split it.", "n")
    raise RequestError(f"{rule}, and has {num_running}: try again when one has ended.", status=429)


def _require_tokens(quota: Quota, spent: float, prompt_tokens: int) -> None:
    """A prompt above the limit runs once the bucket is empty, and the key then waits the longer."""
    limit = quota.tokens_per_minute
    if not limit or (excess := spent + min(prompt_tokens, limit) - limit) <= 0:
        return
    seconds = math.ceil(excess * 60 / limit)
    rule = f"The key {quota.key!r} may use {limit} tokens a minute (`tokens_per_minute`)"
    raise RequestError(f"{rule}: try again in {seconds} s.", status=429, retry_after=seconds)
