"""Runs the tests and benchmarks that need a GPU, and writes each result as it comes.

A step that fails or runs out of time does not stop the next. Run the command again to go on: it leaves out the steps
and tests that have passed.
"""

import argparse
import math
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu_suite.results import INCOMPLETE, PASSED, SKIPPED, Results, code_digest
from benchmarks.gpu_suite.running import StepRunner
from benchmarks.gpu_suite.steps import Step, all_steps

MOST_JOBS = 12  # each has a CUDA context
LEAST_SHARE = 0.5  # of its limit, without which a benchmark is not begun. Tests can stop anywhere.
LEAST_TEST_SECONDS = 45
REHEARSED_TESTS = 1  # of a step
DESCRIBE_GPU = """
import torch, triton, transformers
versions = ", ".join(f"{each.__name__} {each.__version__}" for each in (torch, triton, transformers))
card = torch.cuda.get_device_properties(0)
print(f"{card.name}, {card.total_memory / 2**30:.0f} GiB; {versions}")
"""
REHEARSAL = "A rehearsal on the CPU"


def arguments() -> argparse.Namespace:
    listing = "\n".join(f"  {step.stage} {step.name:<15}{step.seconds:>4} s  {step.what}" for step in all_steps())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu_suite",
        description=__doc__,
        epilog=f"Stage, step and time limit:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("steps", nargs="*", metavar="STEP", help="names of steps, or numbers of stages; default: all")
    add("--out", type=Path, default=Path("build/gpu-suite"), help="for results.jsonl, summary.md and log.txt")
    add("--budget", type=float, default=math.inf, metavar="SECONDS", help="for the whole command")
    add("--limit", type=float, metavar="SECONDS", help="for each step, in place of its own")
    add("--again", action="store_true", help="also run what has passed")
    add("--jobs", type=int, default=min(MOST_JOBS, max(1, len(os.sched_getaffinity(0)) - 2)), help="for tests")
    add("--rehearse", action="store_true", help="on the CPU, at small sizes, with one test of each step")
    args = parser.parse_args()
    known = {word for step in all_steps() for word in (step.name, str(step.stage))}
    if unknown := [word for word in args.steps if word not in known]:
        parser.error(f"there is no step {unknown[0]}: --help lists them")
    if not all(value > 0 for value in (args.budget, args.jobs, 1 if args.limit is None else args.limit)):
        parser.error("--budget, --limit and --jobs must be above 0")
    return args


def chosen_steps(steps: Sequence[Step], words: Sequence[str]) -> list[Step]:
    """In the order in which they are named."""
    named = (step for word in words for step in steps if word in (step.name, str(step.stage)))
    return list(dict.fromkeys(named)) if words else list(steps)


def describe_gpu() -> str:
    """Without a GPU the tests would pass under the interpreter, and seem to have run on one."""
    probe = subprocess.run([sys.executable, "-c", DESCRIBE_GPU], capture_output=True, text=True)
    if probe.returncode:
        cause = probe.stderr.strip().rpartition("\n")[2]
        raise SystemExit(f"No GPU can be used ({cause}): repair that, or give --rehearse.")
    return probe.stdout.splitlines()[-1]


def why_skipped(step: Step, limit: float, seconds_left: float) -> str | None:
    if missing := [module for module in step.needs if not find_spec(module)]:
        return f"not installed: {', '.join(missing)}"
    if seconds_left < min(LEAST_SHARE * limit, LEAST_TEST_SECONDS if step.is_tests else math.inf):
        return f"only {max(0, seconds_left):.0f} s of --budget were left"
    return None


def run_steps(steps: Sequence[Step], args: argparse.Namespace, deadline: float) -> int:
    results = Results(args.out / "results.jsonl")
    runner = StepRunner(
        results, args.out / "log.txt", args.jobs, REHEARSED_TESTS if args.rehearse else None, args.again
    )
    code = code_digest()
    chosen = chosen_steps(steps, args.steps)
    for step in chosen:
        if results.of_step(step.name).get("outcome") == PASSED and not args.again:
            print(f"{step.name}: passed before", flush=True)
            continue
        began = time.monotonic()
        limit = args.limit or step.seconds
        if reason := why_skipped(step, limit, deadline - began):
            outcome, detail = SKIPPED, reason
        else:
            print(f"{step.name}: {step.what}", flush=True)
            outcome, detail = runner.run(step, min(limit, deadline - began))
        results.add(step=step.name, outcome=outcome, detail=detail, seconds=round(time.monotonic() - began), code=code)
        print(f"{step.name}: {outcome}. {detail}", flush=True)
        (args.out / "summary.md").write_text(results.summary(steps, code))
    print(f"\nSee {args.out / 'summary.md'}.")
    return int(any(results.of_step(step.name)["outcome"] not in (PASSED, SKIPPED, INCOMPLETE) for step in chosen))


def main() -> int:
    args = arguments()
    deadline = time.monotonic() + args.budget
    results = Results(args.out / "results.jsonl")
    if any((each["machine"] == REHEARSAL) != args.rehearse for each in results.read() if "machine" in each):
        raise SystemExit(f"{args.out} would mix a rehearsal with a GPU's results: give another --out.")
    machine = REHEARSAL if args.rehearse else describe_gpu()
    if args.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    args.out.mkdir(parents=True, exist_ok=True)
    results.add(machine=machine)
    print(machine, flush=True)
    return run_steps(all_steps(args.rehearse), args, deadline)


if __name__ == "__main__":
    sys.exit(main())
