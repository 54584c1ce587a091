"""The results: a line of JSON for each as it comes, so that a run can be cut off at any time, and a summary of them."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.gpu_suite.steps import ROOT, Step

Record = dict[str, Any]  # of a step, of one of its tests (with `test`), of a line of figures (`row`), or `machine`
PASSED, FAILED, SKIPPED, TIMED_OUT = "passed", "failed", "skipped", "out of time"
INCOMPLETE = "incomplete"  # some of its tests lack a module
SHOWN_FAILURES = 20  # for each step


def code_digest() -> str:
    """Of the product's source, so that a summary can say which results are of older code."""
    paths = sorted(path for package in ("lapstrake", "router", "shards") for path in (ROOT / package).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:8]


class Results:
    def __init__(self, path: Path) -> None:
        self.path = path

    def add(self, **record: Any) -> None:
        with self.path.open("a") as file:
            file.write(f"\n{json.dumps(record)}")  # a line that was cut off spoils no other

    def read(self) -> list[Record]:
        records = []
        for line in self.path.read_text().splitlines() if self.path.exists() else ():
            with suppress(ValueError):
                records.append(json.loads(line))
        return records

    def of_step(self, name: str) -> Record:
        """Its latest outcome. A later skip does not hide what it did when it ran."""
        records = [each for each in self.read() if each.get("step") == name and each.keys() >= {"outcome", "code"}]
        ran = [each for each in records if each["outcome"] != SKIPPED]
        return (ran or records or [{}])[-1]

    def tests(self) -> dict[str, Record]:
        """Each test's latest outcome."""
        latest: dict[str, Record] = {}
        for record in self.read():
            if "test" in record:
                latest.pop(record["test"].partition("::")[0], None)  # its file, which once could not be imported
                latest[record["test"]] = record
        return latest

    def summary(self, steps: Sequence[Step], code: str) -> str:
        machines = dict.fromkeys(each["machine"] for each in self.read() if "machine" in each)
        lines = ["# GPU suite", "", *machines, "", "| step | outcome | seconds | detail |", "|---|---|---|---|"]
        for step in steps:
            record = self.of_step(step.name)
            older = " (older code)" if record.get("code", code) != code else ""
            outcome = record.get("outcome", "not run") + older
            lines.append(f"| {step.name} | {outcome} | {record.get('seconds', '')} | {record.get('detail', '')} |")
        for step in steps:
            if details := [*self._rows(step), *self._tests_not_passed(step)]:
                lines += ["", f"## {step.name}: {step.what}", "", *details]
        return "\n".join(lines) + "\n"

    def _rows(self, step: Step) -> list[str]:
        """Those of its latest run."""
        rows: list[str] = []
        for record in self.read():
            if record.get("step") == step.name and "began" in record:
                rows.clear()
            if record.get("step") == step.name and "row" in record:
                rows.append(record["row"])
        return rows

    def _tests_not_passed(self, step: Step) -> Iterator[str]:
        tests = [each for each in self.tests().values() if each["step"] == step.name]
        failed = [each for each in tests if each["outcome"] == FAILED]
        yield from (f"- failed: {each['test']}: {each['detail']}" for each in failed[:SHOWN_FAILURES])
        if len(failed) > SHOWN_FAILURES:
            yield f"- and {len(failed) - SHOWN_FAILURES} more failed"
        reasons = Counter(each["detail"] for each in tests if each["outcome"] in (SKIPPED, INCOMPLETE))
        yield from (f"- {count} skipped: {reason}" for reason, count in reasons.items())
