"""The steps, in the order of their worth."""

from pathlib import Path
from typing import NamedTuple

from shards.protocol.options import INT8_CACHE

ROOT = Path(__file__).parent.parent.parent
BASE = ("torch", "triton", "transformers")
TESTING = (*BASE, "pytest", "hypothesis")
SCHEDULING = (*BASE, "pydantic", "msgspec")
SERVING = (*SCHEDULING, "ray", "fastapi", "uvicorn", "zmq", "llguidance", "opentelemetry", "redis")
QWEN3 = "Qwen3-30B-A3B"
HYBRID = "Qwen3.5-35B-A3B"
WHOLE = "tests/test_cuda_whole_models.py"
FORMATS = "tests/test_cuda_formats.py"
OLDER = ("tests/test_cuda_kernels.py", "tests/test_sampling.py", "tests/test_cuda.py")
FOR_OTHER_GPUS = "tests/test_cuda_compile.py"
SMALL_SIZES = "--small --prompt 24 --new 2 --step-tokens 32 --repeats 1 --streams 1 2"


class Step(NamedTuple):
    name: str
    stage: int  # 1: results, 2: under Ray, 3: speed, 4: profiles
    seconds: float  # its limit
    what: str
    module: str  # that `python -m` runs
    arguments: str
    needs: tuple[str, ...]  # modules

    @property
    def is_tests(self) -> bool:
        return self.module == "pytest"


def all_steps(rehearsal: bool = False) -> list[Step]:
    """A `rehearsal` runs on the CPU, at small sizes."""
    files = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("tests/test_cuda*.py"))
    features = " ".join(file for file in files if file not in (WHOLE, FORMATS, FOR_OTHER_GPUS, *OLDER))
    everything = " ".join(file for file in [*files, "tests/test_sampling.py"] if file != FOR_OTHER_GPUS)

    def tests(name: str, seconds: float, what: str, arguments: str) -> Step:
        return Step(name, 1, seconds, what, "pytest", arguments, TESTING)

    def served(name: str, seconds: float, what: str, arguments: str, *needs: str) -> Step:
        arguments += " --device cpu --small" * rehearsal
        return Step(name, 2, seconds, what, "benchmarks.gpu_served", arguments, (*SERVING, *needs))

    def speed(name: str, seconds: float, what: str, arguments: str, *needs: str) -> Step:
        arguments += f" --device cpu {SMALL_SIZES}" * rehearsal
        return Step(name, 3, seconds, what, "benchmarks.gpu", arguments, (*BASE, *needs))

    def profile(name: str, model: str) -> Step:
        step = speed(name, 90, f"time by kernel, {model}", f"{model} --new 16 --repeats 1")
        return step._replace(stage=4, module="benchmarks.gpu_profile")

    alone = "--peer none --repeats 1"
    long = f"--prompt 8192 --streams 1 --new 16 {alone}"
    far = f"{QWEN3} --prompt 16384 --streams 1 4 --new 32 {alone}"
    drafts = "build/draft-model --device cuda"
    if rehearsal:
        drafts = "build/rehearsed-draft-model --train-seconds 1 --rounds 1 --widen 1"
    return [
        tests("caches", 180, "whole models of each cache kind", f"{WHOLE} -k 'kind_of_cache or as_it_starts'"),
        tests("formats", 150, "whole models in each weight format", f"{WHOLE} {FORMATS} -k 'a_format_ or with_and'"),
        tests("features", 180, "the other files of CUDA tests", f"{features} -m 'not exhaustive'"),
        served("kill", 240, "two shards under Ray Serve, with a kill", "kill"),
        served("ahead", 240, "decode under Ray Serve, with and without a step ahead", "ahead"),
        speed("qwen3", 150, f"{QWEN3} beside transformers, 1 and 16 streams", QWEN3),
        speed("hybrid", 150, f"{HYBRID} beside transformers, 1 and 16 streams", HYBRID),
        speed("qwen3-256", 120, f"{QWEN3} beside transformers, 256 streams", f"{QWEN3} --streams 256 --repeats 1"),
        speed("hybrid-256", 120, f"{HYBRID} beside transformers, 256 streams", f"{HYBRID} --streams 256 --repeats 1"),
        speed("vllm", 400, "both beside vLLM", f"{QWEN3} {HYBRID} --streams 1 16 256 --peer vllm", "vllm"),
        profile("profile-qwen3", QWEN3),
        profile("profile-hybrid", HYBRID),
        speed("long-prompts", 150, "the chunked delta rule and expanded MLA", f"{HYBRID} DeepSeek-V3/5 {long}"),
        speed("long-context", 90, "decode at a long context", far),
        speed("int8-cache", 90, "the same with an 8-bit cache", f"{far} --kv-cache-dtype {INT8_CACHE}"),
        speed("no-graphs", 60, "decode without graphs", f"{QWEN3} --no-graphs --new 8 {alone}"),
        speed("host", 240, "experts in host memory", f"{QWEN3} --experts cpu --prompt 128 --new 16 {alone}", "numba"),
        Step("drafts", 3, 240, "a small trained draft head", "benchmarks.speculation", drafts, SCHEDULING),
        served("host-kill", 300, "the kill, with experts in host memory", "kill --experts 4", "numba"),
        tests("mixers", 240, "sparse attention, Mamba2, KDA", "tests/test_tuned_mixers.py -k cuda"),
        tests("rest", 480, "every CUDA test that has not passed yet", everything),
    ]
