"""What splitting costs and gives on the default model: balancing, hops, delay and long contexts."""

import argparse
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from subprocess import PIPE, Popen

import psutil

from benchmarks.peers import bare_decode
from benchmarks.report import Report
from benchmarks.servers import CORES, MODEL, shards_of, token_prompts
from benchmarks.workers import Distant, Slowed
from lapstrake.commands.load_generator import Target
from router.json_types import JsonValue
from tests import serving


class Bench:
    def __init__(self, site: serving.Site, rounds: int) -> None:
        self.site = site
        self.rounds = range(rounds)
        self.report = Report()
        self.prompts = token_prompts()

    def start(self, name: str, ranges: Sequence[str], pinned: bool = False, **args: JsonValue) -> serving.Server:
        return self.site.start(name, MODEL, shards_of(ranges, pinned), **{"dtype": "auto", "speculation": False} | args)

    def decode(self, server: serving.Server) -> float:
        return bare_decode(Target(server.url), self.prompts, 1)

    def cores(self) -> None:
        """The most that a second core can give: two that are threads of one physical core give little."""
        code = (
            "import os, sys, time, torch; os.sched_setaffinity(0, [int(sys.argv[1])]); torch.set_num_threads(1)\n"
            "x = torch.ones(1024, 1024); print(flush=True); input(); began = time.perf_counter()\n"
            "for _ in range(100): x @ x\n"
            "print(100 * 2 * 1024**3 / (time.perf_counter() - began) / 1e9)"
        )
        for who, cores in (("two cores", CORES[:2]), ("one core", CORES[:1])):
            commands = [[sys.executable, "-c", code, str(core)] for core in cores]
            children = [Popen(each, stdin=PIPE, stdout=PIPE, bufsize=0) for each in commands]
            for child in children:
                assert child.stdout
                child.stdout.readline()
            for child in children:
                assert child.stdin
                child.stdin.write(b"\n")
            self.report.add("float32 GFLOP/s", who, sum(float(child.communicate()[0]) for child in children))

    def balancing(self, factors: tuple[int, int] = (2, 1)) -> None:
        """The first shard is twice as slow as the second."""
        worker = type("Slowed", (Slowed,), {"factors": factors})
        moving = self.start("moving", ["0-17", "6-23"], pinned=True, worker_class=worker)
        fixed = self.start("fixed", ["0-11", "12-23"], pinned=True, worker_class=worker)
        Target(moving.url).run(self.prompts.take(4, 4), 20)  # lets the router measure
        for _ in self.rounds:
            for who, server in (("moving hand-over", moving), ("fixed middle split", fixed)):
                timing = Target(server.url).run(self.prompts.take(16, 4), 32)
                self.report.add(f"slowed {factors} times, tokens/s", who, timing.completion_tokens / timing.seconds)
        self.site.stop("moving", "fixed")

    def balancing_apart(self) -> None:
        """Both shards at half that speed. On two cores, that leaves the router and the client room of their own."""
        self.balancing((4, 2))

    def hops(self) -> None:
        """Through Ray, as between machines. Two at a time, for memory's sake: each beside the one-hop service."""
        with tempfile.TemporaryDirectory() as folder:
            delay = Path(folder, "delay")
            worker = type("Distant", (Distant,), {"delay_file": delay})
            delay.write_text("0")
            whole = self.start("hops1", ["0-23"], local_links=False)
            for count in (2, 4, 8):
                ranges = [f"{first}-{first + 24 // count - 1}" for first in range(0, 24, 24 // count)]
                server = self.start(f"hops{count}", ranges, worker_class=worker, local_links=False)
                for _ in self.rounds:
                    self.report.add(f"decode beside {count} hops, tokens/s", "1 hop", self.decode(whole))
                    for ms in (0, 1, 10):
                        delay.write_text(str(ms / 1000))
                        who = f"{count} hops, {ms} ms each"
                        self.report.add(f"decode beside {count} hops, tokens/s", who, self.decode(server))
                self.site.stop(f"hops{count}")
            self.site.stop("hops1")

    def context(self) -> None:
        server = self.start("context", ["0-14", "10-23"])
        target = Target(server.url)
        workers = [psutil.Process(shard["pid"]) for shard in server.shards().values()]
        target.run(self.prompts.take(1, 512), 4)
        base = sum(worker.memory_info().rss for worker in workers)
        weights = sum(shard["weight_bytes"] for shard in server.shards().values())
        self.report.add("MiB resident in each shard beyond its weights", "mean", (base - weights) / 2 / 2**20)
        for length in (1600, 4096, 16000):
            before = sum(worker.memory_info().rss for worker in workers)
            (prompt,) = self.prompts.take(1, length)
            cold = target.run([prompt], 1).seconds
            grown = sum(worker.memory_info().rss for worker in workers) - before
            self.report.add("KiB of memory for each token", f"at {length}", grown / length / 1024)
            self.report.add("s to the first token, cold", f"at {length}", cold)
            for _ in self.rounds:
                timing = target.run([prompt + self.prompts.take(1, 32)[0]], 33)
                (first,) = timing.first_token_seconds
                self.report.add("s to the first token of the next turn", f"at {length}", first)
                self.report.add("ms for a decoded token", f"at {length}", 1000 * (timing.seconds - first) / 32)
        self.site.stop("context")


def main() -> None:
    parts: dict[str, Callable[[Bench], None]] = {
        part.__name__: part for part in (Bench.cores, Bench.balancing, Bench.balancing_apart, Bench.hops, Bench.context)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; default: all")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with serving.site() as site:
        bench = Bench(site, args.rounds)
        for name in args.parts or parts:
            parts[name](bench)
    bench.report.print()


if __name__ == "__main__":
    main()
