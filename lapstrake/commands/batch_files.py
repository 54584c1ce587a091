"""Files in OpenAI's batch format: requests in, and results out, one JSON object a line."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from shards.protocol.errors import SetupError

Json = dict[str, Any]
ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
BETWEEN = re.compile(r"[\s\ufeff,\[\]]*")  # so also a JSON array, and files that were joined with their BOMs
EXAMPLE = '{"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": {...}}'


class BatchRequest(NamedTuple):
    custom_id: str | int
    url: str
    body: Json

    @property
    def id(self) -> str:
        """From its content, so that a result is never taken for that of a request which has changed."""
        return f"batch_req_{hashlib.sha256(json.dumps(self, sort_keys=True).encode()).hexdigest()[:32]}"


def read_requests(path: Path) -> list[BatchRequest]:
    """All of them, so that a fault in the last line shows before a model is loaded."""
    requests = []
    lines: dict[str | int, int] = {}  # by custom id
    for line, fields in _values(path):
        try:
            request = _request(fields)
            if request.custom_id in lines:
                raise ValueError(f"has the same `custom_id` as line {lines[request.custom_id]}: give each its own")
        except ValueError as error:
            raise SetupError(f"Line {line} of {path} {error}.") from None
        lines[request.custom_id] = line
        requests.append(request)
    if not requests:
        raise SetupError(f"{path} holds no request: write one a line, as in {EXAMPLE}.")
    return requests


def _values(path: Path) -> Iterator[tuple[int, object]]:
    """Each JSON value, with the line on which it starts."""
    try:
        data = path.read_bytes()
        text = re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise SetupError(f"{path} cannot be read ({error.strerror}).") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SetupError(f"Line {line} of {path} is not UTF-8: save the file in that encoding.") from None
    decoder = json.JSONDecoder()
    line = 1
    start = end = 0
    while (following := BETWEEN.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", start, following)
        start = following
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise SetupError(f"Line {line} of {path} is not valid JSON ({error}): repair it.") from None
        yield line, value


def _request(fields: object) -> BatchRequest:
    if not isinstance(fields, dict) or not isinstance(fields.get("body"), dict):
        raise ValueError(f"has no `body` object: write it as in {EXAMPLE}")
    if type(fields.get("custom_id")) not in (str, int):
        raise ValueError("needs a `custom_id`, as a string")
    if str(fields.get("method") or "POST").strip().upper() != "POST":
        raise ValueError("has a `method` other than POST")
    url = "/" + str(fields.get("url")).strip().strip("/")
    if url not in ROUTES:
        raise ValueError(f"needs a `url` of {', '.join(ROUTES)}")
    if fields["body"].get("stream") or fields["body"].get("background"):
        raise ValueError("asks for `stream` or `background`, which a batch cannot hold: leave it out")
    return BatchRequest(fields["custom_id"], url, fields["body"])


def result_line(request: BatchRequest, status: int, request_id: str, body: object) -> bytes:
    response = {"status_code": status, "request_id": request_id, "body": body}
    result = {"id": request.id, "custom_id": request.custom_id, "response": response, "error": None}
    return json.dumps(result).encode() + b"\n"


class Results:
    """The output file, which is also the record of progress. Each result is appended as it comes."""

    def __init__(self, path: Path, requests: list[BatchRequest]) -> None:
        """Takes over an earlier run's successes. Its failures are tried again."""
        self.path = path
        self._order = [request.id for request in requests]
        self._places: dict[str, tuple[int, int]] = {}  # offset and size, by id
        try:
            path.touch()
            self._read({request.custom_id: id for request, id in zip(requests, self._order)})
            self.sort()
        except OSError as error:
            raise SetupError(f"{path} cannot be written ({error.strerror}).") from None

    def __contains__(self, request: BatchRequest) -> bool:
        return request.id in self._places

    def _read(self, ids: dict[str | int, str]) -> None:
        offset = 0
        with self.path.open("rb") as file:
            for number, line in enumerate(file, start=1):
                is_cut_short = not line.endswith(b"\n") and b'{"id": "batch_req_'.startswith(line[:18])
                if line.strip() and not is_cut_short:
                    self._take_over(line, offset, ids, where=f"Line {number} of {self.path}")
                offset += len(line)

    def _take_over(self, line: bytes, offset: int, ids: dict[str | int, str], where: str) -> None:
        try:
            result = json.loads(line)
            has_succeeded = result["response"]["status_code"] == 200
            is_ours = ids.get(result["custom_id"]) == result["id"]
        except (ValueError, KeyError, TypeError):
            raise SetupError(f"{where} is no result of a batch: choose another --output.") from None
        if has_succeeded and not is_ours:
            raise SetupError(f"{where} answers a request that has changed or gone: delete it, or choose another file.")
        if has_succeeded:
            self._places[result["id"]] = offset, len(line)

    def add(self, request: BatchRequest, line: bytes) -> None:
        try:
            with self.path.open("ab") as file:
                self._places[request.id] = file.tell(), len(line)
                file.write(line)
        except OSError as error:
            raise SetupError(f"{self.path} cannot be written ({error.strerror}): mend that, and run again.") from None

    def sort(self) -> None:
        """Rewrites the file in the order of the requests."""
        draft = self.path.with_name(f".{self.path.name}.draft")
        places = {}
        with self.path.open("rb") as old, draft.open("wb") as new:
            for id in filter(self._places.__contains__, self._order):
                offset, size = self._places[id]
                places[id] = new.tell(), size
                new.write(os.pread(old.fileno(), size, offset))
            new.flush()
            os.fsync(new.fileno())
        shutil.copymode(self.path, draft)
        draft.replace(self.path)
        self._places = places
