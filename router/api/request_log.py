"""The log line of a call: one JSON object, which docs/monitoring.md describes."""

import json
import logging
from datetime import UTC, datetime
from logging.handlers import WatchedFileHandler
from pathlib import Path

from router.api.records import Summary
from router.json_types import Json
from shards.protocol.errors import SetupError

log = logging.getLogger("lapstrake.requests")
MAX_ROUTES = 16


def send_log_to(path: str) -> None:
    """In place of the process's own log. Front ends may share the file, and logrotate may move it."""
    try:
        log.addHandler(WatchedFileHandler(Path(path).expanduser()))
    except OSError as error:
        cause = f"cannot be written ({error.strerror})"
        raise SetupError(f"`request_log_file` {path!r} {cause}: make its folder on every front end's node.") from None
    log.propagate = False


def write_line(call: Summary, trace_id: str | None) -> None:
    log.info("%s", json.dumps(_fields(call) | {"trace_id": trace_id}))  # escaped, so no header can break the line


def error_text(call: Summary) -> str | None:
    """The message of a 400 may repeat what a chat template or a grammar's compiler said of the input."""
    if call.error is None:
        return None
    if call.status == 400:
        return f"`{call.error.param}` is wrong." if call.error.param else "The body is wrong."
    return call.error.message


def _fields(call: Summary) -> Json:
    phases = [phase for of_choice in call.phases for phase in of_choice]
    recoveries = [[phase for phase in of_choice if phase.name == "recovery"] for of_choice in call.phases]
    recovery_seconds = max((sum(phase.end - phase.start for phase in each) for each in recoveries), default=0)
    return {
        "event": "request",
        "time": datetime.fromtimestamp(call.unix_time, UTC).isoformat(timespec="milliseconds"),
        "request_id": call.request_id,
        "id": call.response_id,
        "path": call.path,
        "key": call.key,
        "status": call.status,
        "end": call.end,
        "error": error_text(call),
        "choices": len(call.phases),
        "prompt_tokens": call.tokens.prompt,
        "cached_tokens": call.tokens.cached,
        "completion_tokens": call.tokens.generation,
        "prepare_s": _between(call.arrived_at, call.submitted_at),
        "queue_s": _between(call.submitted_at, call.ended_at if call.admitted_at is None else call.admitted_at),
        "first_token_s": _between(call.arrived_at, call.first_token_at),
        "total_s": _between(call.arrived_at, call.ended_at),
        "routes": list(dict.fromkeys(phase.route for phase in phases if phase.route))[:MAX_ROUTES],
        "recoveries": sum(map(len, recoveries)),
        "recovery_s": round(recovery_seconds, 4),
        "preemptions": sum(phase.name == "preemption" for phase in phases),
        "resumed": call.is_resumed,
    }


def _between(start: float | None, end: float | None) -> float | None:
    return None if start is None or end is None else round(end - start, 4)
