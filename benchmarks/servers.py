"""Starts Lapstrake and its peers on loopback. Only the one being measured runs: the others are stopped by signal."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import yaml

from lapstrake.commands.load_generator import Prompts, Target, sample_text
from router.json_types import Json, JsonValue
from shards.checkpoint.source import Source
from shards.protocol.errors import SetupError
from tests.ports import free_port

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CORES = sorted(os.sched_getaffinity(0))
THREADS = len(CORES)
SPIN = {"GOMP_SPINCOUNT": "10000"}  # where several processes take turns on the same cores
# What a Lapstrake worker arranges for itself: threads that keep their cores, and huge pages.
TUNED = {"OMP_PROC_BIND": "true", "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
# Keeps a head of Ray's own on this machine, and leaves its housekeeping as it is.
OFFLINE_RAY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "TPU_VISIBLE_CHIPS": "",
}


def token_prompts() -> Prompts:
    from transformers import AutoTokenizer

    return Prompts(AutoTokenizer.from_pretrained(MODEL)(sample_text(), verbose=False)["input_ids"], seed=0)


class Server:
    """Some processes and the URL at which they answer."""

    def __init__(self, name: str, port: int, commands: Sequence[Sequence[object]], environment: dict[str, str]) -> None:
        self.name = name
        self.target = Target(f"http://127.0.0.1:{port}")
        self.peak_bytes = 0
        self.log = Path(tempfile.mkdtemp(prefix="lapstrake-bench-")) / "log"
        self.roots: list[psutil.Process] = []
        began = time.perf_counter()
        with self.log.open("w") as log:
            for command in commands:
                if self.roots:
                    time.sleep(0.5)  # a later command connects to the earlier ones
                child = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=os.environ | environment)
                self.roots.append(psutil.Process(child.pid))
        try:
            while not self._answers():
                if self.roots[-1].status() == psutil.STATUS_ZOMBIE or time.perf_counter() - began > 600:
                    raise RuntimeError(f"{name} did not start: see {self.log}")
                time.sleep(0.25)
        except BaseException:
            self.close()
            raise
        self.start_seconds = time.perf_counter() - began
        self._signal("suspend")

    def _answers(self) -> bool:
        with suppress(SetupError):
            return bool(self.target.run(["Hello"], 1))
        return False

    def _processes(self) -> list[psutil.Process]:
        return [each for root in self.roots if root.is_running() for each in (root, *root.children(recursive=True))]

    def _signal(self, what: str) -> None:
        for process in self._processes():
            with suppress(psutil.NoSuchProcess):
                getattr(process, what)()

    def _note_memory(self) -> None:
        """Proportional set size now, plus how far each process has fallen from its own peak."""
        total = 0
        for process in self._processes():
            with suppress(psutil.Error, OSError, KeyError):
                lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
                status = dict(line.split(":", 1) for line in lines)
                fallen = int(status["VmHWM"].split()[0]) - int(status["VmRSS"].split()[0])
                total += process.memory_full_info().pss + 1024 * fallen
        self.peak_bytes = max(self.peak_bytes, total)

    @contextmanager
    def running(self) -> Iterator[Target]:
        self._signal("resume")
        time.sleep(1.5)  # timers that came due meanwhile fire now
        try:
            yield self.target
        finally:
            self._signal("suspend")
            self._note_memory()

    def close(self) -> None:
        self._signal("kill")


def shards_of(ranges: Sequence[str], pinned: bool) -> list[Json]:
    """`pinned` gives each a core of its own. Otherwise they all use every core."""
    return [
        {"layers": layers, "cache_gib": 1.0, "threads": None} | ({"cpu_affinity": [CORES[at]]} if pinned else {})
        for at, layers in enumerate(ranges)
    ]


def lapstrake(
    name: str,
    ranges: Sequence[str] = ("0-14", "10-23"),
    pinned: bool = False,
    checkout: Path | None = None,
    bare_serve_run: bool = False,
    **args: JsonValue,
) -> Server:
    """As users start it. Speculation is off unless asked for, since a long forced answer tends to repeat itself."""
    port = free_port()
    path = Path(tempfile.mkdtemp(prefix="lapstrake-bench-")) / "serve_config.yaml"
    args = {"model": MODEL, "shards": shards_of(ranges, pinned), "speculation": False} | args
    app = {"name": "lapstrake", "import_path": "lapstrake:build", "args": args}
    path.write_text(yaml.safe_dump({"http_options": {"host": "127.0.0.1", "port": port}, "applications": [app]}))
    command = [sys.executable, "-m", "lapstrake.cli", "serve", "--no-check", "--config", path]
    if bare_serve_run:
        if not Path("~/ray_bootstrap_config.yaml").expanduser().exists():
            raise SystemExit("Ray's own head would ask cloud metadata addresses: see docs/deployment.md to stop that.")
        command = [Path(sys.executable).with_name("serve"), "run", path]
    if checkout:
        command = ["env", "--chdir", checkout, f"PYTHONPATH={checkout}", *command]
    return Server(name, port, [command], OFFLINE_RAY if bare_serve_run else {})


def llama_cpp(name: str, folder: Path, gguf: Path, slots: int, context: int, options: str, rpc: bool = False) -> Server:
    port = free_port()
    workers = [free_port(), free_port()] if rpc else []
    worker = next(folder.glob("*rpc-server")) if rpc else None
    commands = [[worker, "-H", "127.0.0.1", "-p", each, "-t", THREADS] for each in workers]
    main = [folder / "llama-server", "-m", gguf, "--host", "127.0.0.1", "--port", port, "-t", THREADS, "-np", slots]
    main += ["-c", context, "--cache-ram", 0, *options.split()]
    if rpc:
        main += ["--rpc", ",".join(f"127.0.0.1:{each}" for each in workers), "-ngl", 99]
    return Server(name, port, [*commands, main], SPIN if rpc else TUNED)


def vllm(python: Path) -> Server:
    port = free_port()
    folder = Source(MODEL).folder
    command = [python.with_name("vllm"), "serve", folder, "--host", "127.0.0.1", "--port", port, "--dtype", "bfloat16"]
    cores = ",".join(map(str, CORES))  # by default it would keep one for its front end
    environment = {
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": cores,
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_OFFLINE": "1",
    }
    return Server("vLLM", port, [[*command, "--max-model-len", 8192]], environment)


def transformers() -> Server:
    port = free_port()
    return Server("transformers", port, [[sys.executable, "-m", "benchmarks.generate_server", MODEL, port]], {})
