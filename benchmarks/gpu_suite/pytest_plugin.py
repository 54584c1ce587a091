"""Records each test's outcome as it comes, and leaves out those that have passed before."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from benchmarks.gpu_suite.results import FAILED, INCOMPLETE, PASSED, SKIPPED, Results
from benchmarks.gpu_suite.running import JOB_VARIABLE

MISSING_MODULE = re.compile(r"No module named '(?!lapstrake|router|shards|tests|benchmarks)(\w+)'")


def _job() -> dict:
    return json.loads(Path(os.environ[JOB_VARIABLE]).read_text())


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # xdist's workers send their reports to this process
        config.pluginmanager.register(Recorder(_job()))


@pytest.hookimpl(trylast=True)  # after -k and -m
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    job = _job()
    done = set(job["done"])
    items[:] = [item for item in items[: job["most"]] if item.nodeid not in done]


@pytest.hookimpl(trylast=True)
def pytest_runtest_logfinish() -> None:
    """After an illegal access, every later test in the process would fail too. xdist starts another."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            print(f"The last test left the GPU unusable: {error}", file=sys.stderr, flush=True)
            os._exit(1)


class Recorder:
    def __init__(self, job: dict) -> None:
        self.results = Results(Path(job["results"]))
        self.step = job["step"]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._record(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._record(report)

    def _record(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        text = report.longreprtext
        outcome, detail = PASSED, ""
        if missing := MISSING_MODULE.search(text):
            outcome, detail = INCOMPLETE, f"{missing[1]} is not installed"
        elif isinstance(report.longrepr, tuple):
            outcome, detail = SKIPPED, report.longrepr[2].removeprefix("Skipped: ")
        elif report.failed:
            errors = [line[1:].strip() for line in text.splitlines() if line.startswith("E ")]
            outcome, detail = FAILED, " ".join(errors or text.split())[:300]
            print(f"\n{report.nodeid}\n{text}", flush=True)  # now, since the step may be cut off before its summary
        self.results.add(step=self.step, test=report.nodeid, outcome=outcome, detail=detail)
