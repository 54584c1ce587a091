"""What a front end has yet to tell the router of its ended calls. It is summed, so it stays small without a router."""

from collections import Counter
from collections.abc import Mapping

from router.history import Incidents
from router.link.messages import Report


class PendingReport:
    def __init__(self) -> None:
        self.calls = Counter[tuple[str, int]]()
        self._tokens = Counter[tuple[str, str]]()
        self._failures = Incidents()

    def count(self, key: str, status: int, tokens: Mapping[str, int]) -> None:
        self.calls[key, status] += 1
        self._tokens.update({(key, kind): count for kind, count in tokens.items()})

    def note_failure(self, cause: str, request_id: str | None) -> None:
        self._failures.note("failure", f"A request failed. {cause}", request_id=request_id)

    def message(self) -> Report:
        return Report(dict(self.calls), dict(self._tokens), self._failures.recent)
