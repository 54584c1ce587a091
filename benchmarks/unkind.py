"""Sends unkind requests beside a steady stream, and reports the stream's longest gap and the growth of memory.

It starts its own service on loopback. The model has the default model's tokenizer and context, and two tiny layers of
random weights: the figures are the cost of serving a request, without the model's arithmetic.
"""

import argparse
import http.client
import json
import re
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks import servers
from benchmarks.unkind_requests import CASES, CONTEXT, send, warm_up

MAX_GAP_SECONDS = 0.5
MAX_GROWTH_MIB = 512
MAX_GROWTH_MIB_OF = {"prompt_8mib": 200}
SAMPLE_SECONDS = 0.05
# The kind of a process, by a word in its command line.
KINDS = {
    "router.api.helpers": "helpers",
    ":api": "front end",
    ":Router": "router",
    "ProxyActor": "proxy",
    ":Worker": "workers",
}


def write_model(folder: Path) -> None:
    from transformers import AutoTokenizer

    from tests.checkpoints import build, write_checkpoint

    tokenizer = AutoTokenizer.from_pretrained(servers.MODEL)
    config, tensors = build(
        "qwen3_moe",
        vocab_size=len(tokenizer),
        max_position_embeddings=CONTEXT,
        num_hidden_layers=2,
        num_attention_heads=1,
        num_key_value_heads=1,
        num_experts=32,
        num_experts_per_tok=16,
        moe_intermediate_size=16,
    )
    write_checkpoint(folder, config, tensors)
    tokenizer.save_pretrained(folder)


class SteadyStream(threading.Thread):
    """The bystander. It notes when each of its tokens arrives."""

    def __init__(self, url: str) -> None:
        super().__init__(daemon=True)
        self.times: list[float] = []
        self._wanted = True
        self._connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=120)
        body = {"prompt": "A clinker hull", "max_tokens": CONTEXT - 64, "ignore_eos": True, "stream": True}
        self._connection.request("POST", "/v1/completions", json.dumps(body))
        self.start()

    def run(self) -> None:
        with suppress(OSError, http.client.HTTPException):
            response = self._connection.getresponse()
            while self._wanted and (line := response.readline()):
                if line.startswith(b'data: {"id"'):
                    self.times.append(time.monotonic())
        self._connection.close()

    def wait_for_token(self) -> None:
        seen = len(self.times)
        while len(self.times) == seen:
            if not self.is_alive():
                raise RuntimeError("The steady stream has ended")
            time.sleep(0.01)

    def close(self) -> float:
        """Returns the longest gap."""
        self._wanted = False
        self.join()
        return max(later - earlier for earlier, later in zip(self.times, self.times[1:]))


class MemoryWatch(threading.Thread):
    """Samples the memory of all the service's processes, and ends the service where it passes the cap."""

    def __init__(self, server: servers.Server, cap_mib: int) -> None:
        super().__init__(daemon=True)
        self._server = server
        self._cap_mib = cap_mib
        self._idle = self._sample()
        self.peak_growth = Counter[str]()  # MiB by kind of process, when their sum was largest
        self.start()

    def _sample(self) -> Counter[str]:
        """Resident MiB without mapped files. Pages that several processes share count once."""
        kib = Counter[str]()
        for root in self._server.roots:
            for process in (root, *root.children(recursive=True)):
                with suppress(psutil.Error, OSError, KeyError):
                    title = " ".join(process.cmdline())
                    kind = next((kind for word, kind in KINDS.items() if word in title), "Ray")
                    if kind == "helpers":
                        kib[kind] += _sizes(process, "smaps_rollup")["Pss_Anon"]
                    else:
                        sizes = _sizes(process, "status")
                        kib[kind] += sizes["RssAnon"]
                        kib["object store"] = max(kib["object store"], sizes["RssShmem"])
        return Counter({kind: size >> 10 for kind, size in kib.items()})

    def run(self) -> None:
        while self.peak_growth.total() < self._cap_mib:
            growth = self._sample() - self._idle
            self.peak_growth = max(self.peak_growth, growth, key=Counter.total)
            time.sleep(SAMPLE_SECONDS)
        print(f"The service grew by more than {self._cap_mib} MiB, and is ended.", flush=True)
        self._server.close()


def _sizes(process: psutil.Process, file: str) -> dict[str, int]:
    text = Path(f"/proc/{process.pid}/{file}").read_text()
    return {name: int(kib) for name, kib in re.findall(r"(\w+):\s+(\d+) kB", text)}


class Row(NamedTuple):
    case: str
    gap: float
    growth: Counter[str]
    seconds: float
    outcome: str

    @property
    def meets_targets(self) -> bool:
        return self.gap < MAX_GAP_SECONDS and self.growth.total() < MAX_GROWTH_MIB_OF.get(self.case, MAX_GROWTH_MIB)

    def __str__(self) -> str:
        figures = f"{self.case:<20}{self.gap:>7.2f}{self.growth.total():>13}{self.seconds:>9.1f}"
        shares = ", ".join(f"{kind} {mib}" for kind, mib in self.growth.most_common() if mib >= 10)
        return f"{figures}  {'met   ' if self.meets_targets else 'MISSED'}  {shares}\n    {self.outcome}"


def measure(case: str, url: str, sender: ProcessPoolExecutor, memory: MemoryWatch) -> Row:
    stream = SteadyStream(url)
    stream.wait_for_token()
    memory.peak_growth = Counter()
    began = time.monotonic()
    outcome = sender.submit(send, CASES[case], url).result()
    seconds = time.monotonic() - began
    time.sleep(0.5)  # what the request left to clean up counts too
    stream.wait_for_token()
    return Row(case, stream.close(), memory.peak_growth, seconds, outcome)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default all: {', '.join(CASES)}")
    parser.add_argument("--cap-mib", type=int, default=2048, help="the growth at which the service is ended")
    args = parser.parse_args()
    unknown = set(args.cases) - set(CASES)
    if unknown:
        parser.error(f"no such case: {min(unknown)}")

    rows = []
    # The sender has its own process, so that building a large body does not delay the stream's reader.
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as sender:
        write_model(Path(folder))
        shards = [{"layers": layers, "device": "cpu", "threads": 1, "cache_gib": 0.25} for layers in ("0-0", "1-1")]
        server = servers.lapstrake("unkind", model=folder, shards=shards)
        try:
            with server.running() as target:
                sender.submit(send, warm_up, target.url).result()
                memory = MemoryWatch(server, args.cap_mib)
                print(f"{'':<20}{'gap, s':>7}{'growth, MiB':>13}{'took, s':>9}  (growth is since the warm-up)")
                for case in args.cases or CASES:
                    rows.append(measure(case, target.url, sender, memory))
                    print(rows[-1], flush=True)
        finally:
            server.close()
            print(f"The service's log is {server.log}")
    sys.exit(0 if all(row.meets_targets for row in rows) else 1)


if __name__ == "__main__":
    main()
