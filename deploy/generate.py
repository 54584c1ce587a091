"""`python -m deploy.generate` writes the shipped RayServices with the planner, from each model's config and index."""

import argparse
import re
import shlex
import textwrap
from pathlib import Path

from lapstrake.commands import plan
from lapstrake.planning.kuberay import ray_service

# The arguments of `lapstrake plan`.
SHIPPED = {
    "cpu": "ibm-granite/granite-3.1-1b-a400m-instruct --device 4xcpu:5GiB --cores 2",
    "gpu": "Qwen/Qwen3-235B-A22B-Instruct-2507-FP8 --device 4x79GiB@a --device 4x79GiB@b --survive 1 --cores 8 "
    "--gpu-memory-utilization 0.95 --max-model-len 32K --concurrency 64 --typical-length 4K --max-num-seqs 256 "
    "--max-num-batched-tokens 4096",
}
HEADER = """\
# Written by deploy/generate.py, as by this command, but with no `revision`:
{command}
# It needs the Secret `lapstrake`, and takes traffic at lapstrake-serve-svc:8000. See docs/deployment.md.
"""


def manifest(name: str, folder: Path | None = None) -> str:
    """`folder` holds the model's config and index, in place of the hub."""
    model, *options = shlex.split(SHIPPED[name])
    parser = argparse.ArgumentParser()
    plan.add_arguments(parser)
    args = parser.parse_args([str(folder or model), *options])
    _, planned, fields = plan.make_plan(args)
    fields.pop("revision", None)  # a service pins the hub's latest when it starts
    command = f"lapstrake plan {SHIPPED[name]} --kuberay --output FILE"
    words = re.sub(r" (?!--)", "\0", command)  # a flag stays on the line of its value
    lines = textwrap.wrap(words, 116, initial_indent="#   ", subsequent_indent="#     ", break_on_hyphens=False)
    service = ray_service(planned, fields | {"model": model}, cores=args.cores)
    return HEADER.format(command="\n".join(lines).replace("\0", " ")) + plan.as_yaml(service)


if __name__ == "__main__":
    for name in SHIPPED:
        (Path(__file__).parent / name / "rayservice.yaml").write_text(manifest(name))
