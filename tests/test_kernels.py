"""The CPU kernels beyond float32 (half precision, int8 and int4), on other CPUs, and how they are compiled."""

import os
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path
from subprocess import PIPE, Popen

import numpy as np
import pytest
import torch

from shards.backends.cpu.jit import USE_BFLOAT16_DOT
from shards.backends.cpu.kernel_cache import CPU_NAME
from shards.checkpoint.formats import QuantizedWeight
from shards.protocol.errors import SetupError
from tests import hops, oracle
from tests.cases import TUNED, sample
from tests.checkpoints import build, write_checkpoint

ROOT = Path(__file__).parent.parent
KINDS = ["granitemoe", "qwen3_5_moe", "deepseek_v3", "gpt_oss"]
WIDE = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128}
PROMPTS = [oracle.prompt(150), oracle.prompt(9)]


@pytest.mark.parametrize("family", sample([*KINDS, *TUNED], [*KINDS, "qwen4_moe", "deepseek_v4"]))
def test_in_bfloat16_a_token_gets_the_same_bits_in_any_batch(checkpoint, family):
    route = [(hops.load(checkpoint(family), dtype="bfloat16"), (0, 7))]
    alone, batched = hops.generate(route, PROMPTS[:1], 8)[0], hops.generate(route, PROMPTS, 8, chunk=7)[0]
    assert (alone.output_tokens, alone.logprobs) == (batched.output_tokens, batched.logprobs)
    np.testing.assert_array_equal(alone.experts, batched.experts)


FIRST_REQUESTS = """
import sys
from numba.core import event
from tests import hops, oracle
for folder in sys.argv[1:]:
    route = [(hops.load(folder, span), span) for span in ((0, 3), (4, 7))]
    with event.install_recorder("numba:compiler_lock") as taken:
        hops.generate(route, [oracle.prompt(150), oracle.prompt(9), [1]], 3, chunk=100)
    print(len(taken.buffer))
"""


@pytest.mark.parametrize("families", [KINDS, pytest.param(TUNED, marks=pytest.mark.exhaustive)], ids=["plain", "other"])
def test_no_request_waits_for_the_compiler(checkpoint, families):
    """In a process of its own, since this one holds whatever kernels the other tests needed."""
    command = [sys.executable, "-c", FIRST_REQUESTS, *map(checkpoint, families)]
    assert subprocess.check_output(command, cwd=ROOT, text=True).split() == ["0"] * len(families)


@pytest.mark.parametrize(
    ("family", "format"),
    sample(
        product(["granitemoe", "qwen3_5_moe", "deepseek_v3", "llama"], ["int8", "int4"]),
        always=[("granitemoe", "int4"), ("qwen3_5_moe", "int8"), ("deepseek_v3", "int4")],
    ),
)
def test_quantised_shards_equal_transformers_on_the_rounded_weights(tmp_path, family, format):
    error = {"int8": 0.009, "int4": 0.085}[format]
    folder = write_checkpoint(tmp_path / "wide", *build(family, **WIDE))
    shard, plain = hops.load(folder, quantization=format), hops.load(folder, dtype="bfloat16", backend="transformers")
    assert shard.info.quantization == format and not shard.runner.backend.fallbacks
    assert shard.info.weight_bytes < 0.75 * plain.info.weight_bytes
    model = oracle.load(str(folder))
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())  # a tied head is rounded apart
    packed = {name: each for name, each in shard.model.module.named_modules() if isinstance(each, QuantizedWeight)}
    assert {each.name for each in packed.values()} == {"int8", format}
    for name, each in packed.items():
        weight, rounded = model.get_parameter(name), each.dequantize(slice(None))
        assert (rounded - weight).norm() < error * weight.norm()
        weight.data = rounded
    truth = oracle.greedy(folder, PROMPTS[1], 6)
    for each in (shard, hops.load(folder, quantization=format, backend="transformers")):
        (run,) = hops.generate([(each, (0, 7))], PROMPTS[1:], 6, forced=truth.experts)
        assert run.output_tokens == truth.tokens
        np.testing.assert_allclose(run.logprobs, truth.chosen(), atol=5e-3)  # tokens are rounded to 16 bits


@pytest.mark.parametrize(("name", "cause"), [("deepseek_v3-fp8", "of its own"), ("llama", "multiple of 128")])
def test_what_cannot_be_quantised_is_refused(checkpoint, name, cause):
    with pytest.raises(SetupError, match=cause):
        hops.load(checkpoint(name), quantization="int8")


def host_has(*features):
    from llvmlite import binding

    return all(binding.get_host_cpu_features().get(name) for name in features)


AVX2 = "+avx,+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512vl"
ZEN = f"{AVX512},+avx512bf16,+avx512vbmi,-sse4a"  # without AMD's own instructions, so that Intel can run it
TARGETS = {
    "this CPU": ({}, []),
    "avx2": ({"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": AVX2}, ["avx2", "fma"]),
    "avx512": ({"NUMBA_CPU_NAME": "skylake-avx512", "NUMBA_CPU_FEATURES": AVX512}, ["avx512bw"]),
    "zen 4": ({"NUMBA_CPU_NAME": "znver4", "NUMBA_CPU_FEATURES": ZEN}, ["avx512bf16", "avx512vbmi"]),
    "zen 5": ({"NUMBA_CPU_NAME": "znver5", "NUMBA_CPU_FEATURES": ZEN}, ["avx512bf16", "avx512vbmi"]),
    "128-bit vectors": ({"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "+f16c"}, ["f16c"]),
    "Arm's SDOT layout": ({"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": f"{AVX2},+dotprod"}, ["avx2", "fma"]),
}


COLD_COMPILE = [pytest.mark.kernels("cpu")]


@pytest.mark.parametrize(
    "target", [pytest.param(target, marks=() if target == "this CPU" else COLD_COMPILE) for target in TARGETS]
)
def test_the_kernels_are_right_when_built_for_each_cpu(target):
    environment, needs = TARGETS[target]
    if not host_has(*needs):
        pytest.skip(f"this CPU cannot run {target}")
    if environment.get("NUMBA_CPU_NAME") == (CPU_NAME if USE_BFLOAT16_DOT else "skylake-avx512"):
        pytest.skip("this CPU takes the same path")
    script = Path(__file__).with_name("portable_kernels.py")
    formats = [] if target == "this CPU" else ["--all"]  # each of them compiles a microkernel
    subprocess.run([sys.executable, script, *formats], env=os.environ | environment, check=True)


COMPILES = """
import sys, numpy as np
from shards.backends.cpu.struct_refs import struct_ref
print(sys.modules["shards"].__file__, flush=True)
for dtype in input().split():
    struct_ref(np.zeros(1, dtype))
print(len(struct_ref.signatures), struct_ref.stats.cache_misses.total())
"""


def test_shards_that_start_together_compile_each_kernel_once_wherever_they_are_installed(tmp_path):
    shutil.copytree(ROOT / "shards", tmp_path / "shards")
    options = dict(stdin=PIPE, stdout=PIPE, text=True, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")})
    children = {home: Popen([sys.executable, "-c", COMPILES], cwd=home, **options) for home in (ROOT, tmp_path)}
    for home, child in children.items():
        assert Path(child.stdout.readline()).is_relative_to(home)
    for child, dtypes in zip(children.values(), ("int8 int16 int32", "int32 int16 int8")):
        print(dtypes, file=child.stdin, flush=True)
    counts = [np.array(child.communicate()[0].split(), int) for child in children.values()]
    assert sum(counts).tolist() == [6, 3]


FOLDERS = """
from shards.backends.cpu.kernel_cache import PACKAGE, Locator
print(*(Locator.get_suitable_cache_subpath(str(PACKAGE / f"{name}.py")) for name in input().split()))
"""


def test_a_change_to_a_file_renews_the_kernels_that_are_compiled_from_it_and_no_others(tmp_path):
    shutil.copytree(ROOT / "shards", tmp_path / "shards")
    with (tmp_path / "shards/backends/cpu/codegen/gemm_tile.py").open("a") as file:
        print("# changed", file=file)
    renewed = dict(matmul=True, mixers=True, struct_refs=True, pointwise=False, recurrence=False)
    before, after = (
        subprocess.check_output([sys.executable, "-c", FOLDERS], cwd=home, input=" ".join(renewed), text=True).split()
        for home in (ROOT, tmp_path)
    )
    assert dict(zip(renewed, map(str.__ne__, before, after))) == renewed


ATTENDS = """
import hashlib, numpy as np
from shards.backends.cpu.paged_attention import attend, kv_pages
shapes = (200, 64), (16, 2, 16, 16), (16, 2, 16, 16)
q, keys, values = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes)
pages = np.arange(16)[None], np.array([0, 200]), np.arange(200)
out = attend(q, kv_pages(keys, values), *pages, 0.25, np.empty(0, np.float32), 2)
print(attend.stats.cache_misses.total(), hashlib.sha256(out).hexdigest())
"""


@pytest.mark.kernels("cpu")
def test_a_kernel_gives_the_same_bits_when_it_was_just_compiled_and_when_it_is_loaded(tmp_path):
    options = dict(cwd=ROOT, stdout=PIPE, text=True, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)})
    cold, warm = (Popen([sys.executable, "-c", ATTENDS], **options).communicate()[0].split() for _ in range(2))
    assert (cold[0], warm[0]) == ("1", "0") and cold[1] == warm[1]
