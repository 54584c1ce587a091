"""The GPU suite goes on after any failure, and resumes. Small programs stand for its steps."""

import math
import sys
import time
from argparse import Namespace
from textwrap import dedent

import psutil
import pytest

from benchmarks.gpu_suite import __main__ as suite
from benchmarks.gpu_suite.results import Results
from benchmarks.gpu_suite.steps import ROOT, Step, all_steps

PROGRAM = """
    import subprocess, sys, time
    print("| a figure |")
    if sys.argv[1] == "hang":
        print(f"| {subprocess.Popen(['sleep', '600'], start_new_session=True).pid} |")
        time.sleep(600)
    if sys.argv[1] == "fail":
        raise ValueError("it broke")
"""
TESTS = """
    import pathlib, pytest

    def test_passes():
        with pathlib.Path(__file__).with_name("runs").open("a") as runs:
            runs.write("x")

    def test_fails_until_mended():
        assert pathlib.Path(__file__).with_name("mended").exists(), "not mended"

    def test_skips():
        pytest.skip("needs two GPUs")
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Returns the exit code, and the summary."""
    (tmp_path / "program.py").write_text(dedent(PROGRAM))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    def run(steps, *chosen, budget=math.inf):
        args = Namespace(steps=chosen, out=tmp_path, limit=None, again=False, jobs=1, rehearse=False)
        return suite.run_steps(steps, args, time.monotonic() + budget), (tmp_path / "summary.md").read_text()

    return run


def program(name, seconds=300, needs=()):
    return Step(name, 3, seconds, "", "program", name, needs)


def test_no_step_stops_the_next_and_a_second_run_goes_on(run, tmp_path, capsys):
    steps = [program("fail"), program("lacks", needs=("sys", "no_such_module")), program("good"), program("long", 9000)]
    code, summary = run(steps, budget=1000)
    assert code == 1
    assert "exit code 1: ValueError: it broke" in summary and "| good | passed |" in summary
    assert "| lacks | skipped | 0 | not installed: no_such_module |" in summary and "s of --budget were left" in summary
    assert summary.count("| a figure |") == 2  # also of the one that failed

    with (tmp_path / "results.jsonl").open("a") as file:
        file.write('\n{"step": "cut off')
    code, summary = run(steps, "good", "long")
    assert code == 0 and "good: passed before" in capsys.readouterr().out
    assert "| long | passed |" in summary and "| fail | failed |" in summary


@pytest.mark.exhaustive
def test_a_step_that_hangs_is_stopped_with_all_that_it_started(run, tmp_path):
    code, summary = run([program("hang", seconds=5)])
    assert code == 1 and "| hang | out of time |" in summary
    pid = int([each["row"] for each in Results(tmp_path / "results.jsonl").read() if "row" in each][1].strip("| "))
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.exhaustive
def test_tests_resume_one_by_one(run, tmp_path):
    (tmp_path / "conftest.py").write_text(
        "def pytest_addoption(parser): parser.addoption('--all', action='store_true')"
    )
    (tmp_path / "test_some.py").write_text(dedent(TESTS))
    (tmp_path / "test_lacking.py").write_text("import no_such_module")
    steps = [Step("tests", 1, 300, "", "pytest", f"{tmp_path} --rootdir {tmp_path}", ())]
    code, summary = run(steps)
    assert code == 1 and "- failed: test_some.py::test_fails_until_mended: AssertionError: not mended" in summary
    assert "- 1 skipped: needs two GPUs" in summary and "- 1 skipped: no_such_module is not installed" in summary
    (tmp_path / "mended").touch()
    code, summary = run(steps)
    assert code == 0 and "| tests | incomplete |" in summary and "failed" not in summary
    assert (tmp_path / "runs").read_text() == "x"


def test_every_step_names_files_that_exist():
    for step in all_steps():
        files = [word for word in step.arguments.split() if word.endswith(".py")]
        assert all((ROOT / file).exists() for file in files or [f"{step.module.replace('.', '/')}.py"]), step.name


def test_a_rehearsal_never_counts_for_a_gpu(tmp_path, monkeypatch):
    Results(tmp_path / "results.jsonl").add(machine=suite.REHEARSAL)
    monkeypatch.setattr(sys, "argv", ["gpu_suite", "--out", str(tmp_path)])
    with pytest.raises(SystemExit, match="would mix a rehearsal"):
        suite.main()
