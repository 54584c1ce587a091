"""What scheduling a step ahead gains, over shards that sleep as a host does for its GPU, or over the default model.

The router's engine runs in this process, without HTTP, over real workers and their sockets or actor calls. The same
streams go on while `async_scheduling` is switched off and on in turn.
"""

import argparse
import asyncio
import os
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

import psutil
import ray

from benchmarks.report import Report
from benchmarks.servers import CORES, MODEL
from benchmarks.workers import Sleeping
from lapstrake import own_cluster
from router.cluster.ray_workers import RayDirectory
from router.cluster.transport import RayTransport
from router.engine import Engine
from router.link.messages import Process
from router.scheduling.request import Request
from router.sessions.table import Session
from shards.actor.transfer.calls import CONCURRENCY_GROUPS
from shards.actor.worker import Worker
from shards.protocol.messages import NAMESPACE, Sampling, Span
from shards.protocol.options import ShardOptions
from tests import local_cluster

RANGES = {1: [Span(0, 23)], 2: [Span(0, 14), Span(10, 23)]}  # by the number of hops
MODEL_INFO = replace(local_cluster.MODEL, num_layers=24, num_experts=32, top_k=8)
SETTLING_STEPS = 3  # after a switch
TIMED_SECONDS = 0.3


class Bench(Engine):
    async def compare(self, report: Report, work: str, streams: int, rounds: int) -> None:
        requests = [Request([100 + index] * 8, Sampling(temperature=0), max_tokens=4000) for index in range(streams)]
        session = Session()
        self.table.add(session, dict(enumerate(requests)))
        self.wake()
        for _ in range(rounds):
            for name, is_on in (("waiting", False), ("ahead", True)):
                self._scheduler.async_scheduling = is_on
                report.add(f"{work}, {streams} streams: ms for a step", name, 1000 * await _step_seconds(requests[-1]))
        self.table.close(session)
        await self._steps.settled()

    def leave_sockets(self) -> None:
        for shard in self._admission.shards:
            shard.address = ""


async def _step_seconds(request: Request) -> float:
    async def progress(least: int) -> tuple[int, float]:
        while len(request.output_tokens) < least:
            assert not request.finish, "the answer is over: use fewer rounds"
            await asyncio.sleep(0.05)
        return len(request.output_tokens), request.token_at

    first, began = await progress(len(request.output_tokens) + SETTLING_STEPS)
    await asyncio.sleep(TIMED_SECONDS)
    last, ended = await progress(first + 8)
    return (ended - began) / (last - first)


@asynccontextmanager
async def service(hops: int, worker_class: type[Worker], options: ShardOptions) -> AsyncIterator[Bench]:
    actor_class = ray.remote(concurrency_groups={"control": 1, "store": 2} | CONCURRENCY_GROUPS)(worker_class)
    name = f"{hops}-hops"
    workers = [
        actor_class.options(
            name=f"{name}/{span}", namespace=NAMESPACE, allow_out_of_order_execution=True, enable_task_events=False
        ).remote(
            replace(options, layers=span, name=str(span)),
            gpus="",
            settings_digest=local_cluster.OPTIONS.settings_digest,
        )
        for span in RANGES[hops]
    ]
    await asyncio.gather(*(worker.load.remote() for worker in workers))
    transport = RayTransport()
    await transport.listen()
    bench = Bench(MODEL_INFO, local_cluster.OPTIONS, RayDirectory(name), transport, Process(os.getpid(), ""))
    try:
        await local_cluster.until(bench.status.next_route)
        yield bench
    finally:
        bench.close()
        for worker in workers:
            ray.kill(worker)


async def measure(args: argparse.Namespace, report: Report, seconds_file: Path) -> None:
    sleeping = type("Sleeping", (Sleeping,), {"seconds_file": seconds_file})
    options = ShardOptions(MODEL, quantization=None if args.real == "bfloat16" else args.real, cache_gib=1.0)
    if not args.real:  # as on a GPU's host, which has cores to spare: the router does not displace a worker
        options = replace(options, cpu_affinity=(CORES[-1],))
        for thread in psutil.Process().threads():
            os.sched_setaffinity(thread.id, CORES[:1])
    for hops in args.hops:
        async with service(hops, Worker if args.real else sleeping, options) as bench:
            for way in args.ways:
                if way == "ray":
                    bench.leave_sockets()
                for step_ms in [0] if args.real else args.step_ms:
                    draft = seconds_file.with_suffix(".draft")  # so that no worker reads it half written
                    draft.write_text(str(step_ms / 1000))
                    draft.replace(seconds_file)
                    work = f"{hops} hops, {way}, {args.real or f'{step_ms:g} ms of sleep'}"
                    for streams in args.streams:
                        await bench.compare(report, work, streams, args.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hops", type=int, nargs="+", choices=list(RANGES), default=list(RANGES))
    parser.add_argument("--ways", nargs="+", choices=["sockets", "ray"], default=["sockets", "ray"])
    parser.add_argument("--step-ms", type=float, nargs="+", default=[3], help="that the shards sleep in all")
    parser.add_argument("--real", choices=["bfloat16", "int8", "int4"], help="run the model instead")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16, 128])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    args.ways.sort(reverse=True)  # there is no way back to the sockets
    report = Report()
    with own_cluster.patient_raylets(), own_cluster.without_api_server():
        ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=200 << 20)
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure(args, report, Path(folder) / "seconds"))
    report.print()


if __name__ == "__main__":
    main()
