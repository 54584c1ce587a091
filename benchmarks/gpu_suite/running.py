"""Runs one step in a process of its own, so that no crash, hang or lost GPU ends the others."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import psutil

from benchmarks.gpu_suite.results import FAILED, INCOMPLETE, PASSED, TIMED_OUT, Record, Results
from benchmarks.gpu_suite.steps import ROOT, Step

POLL_SECONDS = 0.5
END_SECONDS = 5  # that killed processes may take
JOB_VARIABLE = "LAPSTRAKE_GPU_SUITE_JOB"  # names the JSON file that tells the pytest plugin what to do
ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
PYTEST = "--all -q --tb=short --continue-on-collection-errors -p benchmarks.gpu_suite.pytest_plugin"
PYTEST_RAN = (0, 1, 5)  # exit codes: all passed, some failed, none were left


@dataclass
class StepRunner:
    results: Results
    log: Path  # of all steps' output
    jobs: int  # processes for tests
    most_tests: int | None  # of a step
    again: bool  # also the tests that have passed

    def run(self, step: Step, seconds: float) -> tuple[str, str]:
        """Returns the outcome, and what to say of it."""
        first_record = len(self.results.read())
        self.results.add(step=step.name, began=time.strftime("%Y-%m-%d %H:%M:%S"))
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:  # a killed step leaves files
            job = Path(scratch, "job.json")
            job.write_text(json.dumps(self._job(step)))
            path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
            own = {JOB_VARIABLE: str(job), "TMPDIR": scratch, "PYTHONPATH": path}
            code = self._watch(step, seconds, os.environ | ENVIRONMENT | own)
        outcome, detail = PASSED, ""
        if step.is_tests:
            outcome, detail = _judge_tests(self.results.read()[first_record:])
        if code is None:
            return TIMED_OUT, f"stopped after {seconds:.0f} s. {detail}".strip()
        if code not in (PYTEST_RAN if step.is_tests else [0]) or (code == 1 and outcome == PASSED):
            last_line = self.log.read_text(errors="replace").strip().rpartition("\n")[2]
            return FAILED, f"exit code {code}: {last_line[:300]}"
        return outcome, detail

    def _job(self, step: Step) -> Record:
        done = [test for test, record in self.results.tests().items() if record["outcome"] == PASSED]
        return {
            "results": str(self.results.path.absolute()),
            "step": step.name,
            "done": [] if self.again else done,
            "most": self.most_tests,
        }

    def _command(self, step: Step) -> list[str]:
        command = [sys.executable, "-m", step.module, *shlex.split(step.arguments)]
        if step.is_tests:
            command += PYTEST.split()
            if self.jobs > 1 and find_spec("xdist"):
                command += [f"--numprocesses={self.jobs}", "--dist=load", "--max-worker-restart=100"]
        return command

    def _watch(self, step: Step, seconds: float, environment: dict[str, str]) -> int | None:
        """Returns the exit code, or None at the limit."""
        command = self._command(step)
        deadline = time.monotonic() + seconds
        with self.log.open("a") as log:
            print(f"\n=== {step.name}: {shlex.join(command)}", file=log, flush=True)
            figures = log if step.is_tests else subprocess.PIPE
            child = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=figures, stderr=log, errors="replace")
        reader = threading.Thread(target=self._record_figures, args=(step, child.stdout or ()), daemon=True)
        reader.start()
        root = psutil.Process(child.pid)
        family = {root}  # gathered as it runs, since an orphan cannot be traced
        try:
            while child.poll() is None and time.monotonic() < deadline:
                with suppress(psutil.NoSuchProcess):
                    family.update(root.children(recursive=True))
                time.sleep(POLL_SECONDS)
            return child.returncode
        finally:
            _kill(family)
            reader.join(END_SECONDS)

    def _record_figures(self, step: Step, lines: Iterable[str]) -> None:
        """All that a benchmark prints to standard output."""
        for line in lines:
            self.results.add(step=step.name, row=line.rstrip())
            print(line.rstrip(), flush=True)


def _kill(processes: set[psutil.Process]) -> None:
    """Waits for them, so that the next step finds the GPU's memory free."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(list(processes), timeout=END_SECONDS)


def _judge_tests(records: list[Record]) -> tuple[str, str]:
    counts = Counter({each["test"]: each["outcome"] for each in records if "test" in each}.values())
    outcome = next((outcome for outcome in (FAILED, INCOMPLETE) if counts[outcome]), PASSED)
    return outcome, ", ".join(f"{count} {name}" for name, count in counts.items()) or "no test has run"
