"""The limits and timeouts that can change while a service runs."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Limits:
    """The settings of the same names."""

    max_queued_requests: int
    max_answer_mib: int
    max_expert_series: int
    recovery_timeout_s: float
    resume_timeout_s: float
    hang_timeout_s: float


@dataclass(frozen=True)
class Overrides:
    """One deployment's `user_config`. A wrong one changes nothing, and leaves its `error`."""

    values: dict[str, Any] = field(default_factory=dict)  # fields of `Limits`
    error: str | None = None
