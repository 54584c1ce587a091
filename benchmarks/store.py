"""The first token of a long prompt: computed, and then loaded from the prefix store by a restarted service."""

import argparse
import tempfile
import time
from contextlib import closing

from benchmarks import servers
from benchmarks.report import Report

WRITE_SECONDS = 3.0  # for the last blocks to reach the store, since the service is then killed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, default=8192)
    args = parser.parse_args()
    prompts = servers.token_prompts().take(1, args.context)
    report = Report()
    with tempfile.TemporaryDirectory() as folder:
        for name in ("computed", "after a restart"):
            with closing(servers.lapstrake(name, prefix_store=folder)) as server, server.running() as target:
                timing = target.run(prompts, 1)
                report.add("s to the first token", name, timing.seconds)
                report.add("cached tokens", name, timing.cached_tokens)
                time.sleep(WRITE_SECONDS)
    report.print()


if __name__ == "__main__":
    main()
