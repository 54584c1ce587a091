"""Compiles the kernels that published models launch, for GPUs that need not be here.

Layers run on the meta device, which holds no values. So this also shows that no layer reads one back to the host.
"""

from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("triton")

import triton
from triton.backends.compiler import GPUTarget
from triton.language import target_info
from triton.runtime import jit

from benchmarks.shapes import empty_range
from shards.backends.batch import Batch
from shards.backends.cuda import pdl
from shards.backends.cuda.backend import CudaBackend
from shards.backends.reference import ReferenceBackend
from shards.model.range_cache import Cache, CacheSize, layout_of
from shards.protocol.messages import BLOCK, Span

pytestmark = [
    pytest.mark.kernels("cuda"),
    pytest.mark.skipif(triton.knobs.runtime.interpret, reason="TRITON_INTERPRET turns the compiler off"),
]

# Bytes that one block may take. sm_80 has 163 KiB, but sm_86 and sm_89 get the same kernels and have less.
SHARED_MEMORY = {80: 99 << 10, 90: 227 << 10}
CONTEXT = 32768
SPANS = {"Qwen3.5-35B-A3B": Span(2, 3), "DeepSeek-V3/5": Span(2, 3), "gpt-oss-20b": Span(2, 3)}  # a layer of each kind
KERNELS = {"_rms_norm", "_rotate_and_cache", "_attend", "_merge", "_route", "_sort", "_grouped_gemm"}


def backend_of(name, dtype):
    model = empty_range(name, dtype, SPANS[name])
    model.module.model.rotary_emb.to("meta")
    layouts = {index: layout_of(model, index, CONTEXT, 1024) for index in model.layers}
    return CudaBackend(ReferenceBackend(model, Cache(model, layouts, CacheSize(CONTEXT, 8, 0))))


def run(backend, *requests):
    """requests: (tokens before, new tokens)"""
    model, positions = backend.model, np.concatenate([np.arange(at, at + count) for at, count in requests])
    blocks = np.zeros((len(requests), positions.max() // BLOCK + 1), int)
    batch = Batch(positions, np.cumsum([0, *(count for _, count in requests)]), blocks, np.arange(len(requests)))
    layout = backend.inputs.upload(batch, np.full((len(model.layers), len(positions), model.config.top_k), -1))
    backend.launch_layers(model.span.layers, backend.inputs.view(layout), lambda: None)


@pytest.fixture
def compile_for(monkeypatch):
    """Makes each launch compile instead, specialised as Triton would on that GPU. Returns the kernels so far."""

    def install(capability):
        compiled, target, device, launch = {}, GPUTarget("cuda", capability, 32), object(), jit.JITFunction.run
        active = SimpleNamespace(
            get_current_device=lambda: device, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )

        def build(function, *args, warmup, **kwargs):
            kernel = launch(function, *args, warmup=True, **kwargs)
            compiled[kernel.hash] = kernel

        for module in (jit, target_info):
            monkeypatch.setattr(module, "driver", SimpleNamespace(active=active))
        pdl.pdl_enabled.cache_clear()
        monkeypatch.setattr(jit.JITFunction, "run", build)
        return compiled

    yield install
    pdl.pdl_enabled.cache_clear()


CASES = [(name, "bfloat16", capability) for name in SPANS for capability in SHARED_MEMORY]


@pytest.mark.parametrize(("name", "dtype", "capability"), [*CASES, ("DeepSeek-V3/5", "float32", 80)])
def test_kernels_compile_fit_and_serve_every_batch(compile_for, name, dtype, capability):
    backend, compiled = backend_of(name, dtype), compile_for(capability)
    assert not backend.fallbacks
    run(backend, (0, 520))  # as the start-up check does
    run(backend, (520, 1))
    kernels = list(compiled.values())
    recurrent = {"_convolve", "_delta_rule"} if "Qwen" in name else set()
    assert {kernel.name for kernel in kernels} == KERNELS | recurrent
    for kernel in kernels:
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_MEMORY[capability], kernel.name
        assert kernel.metadata.launch_pdl == ("griddepcontrol.wait" in kernel.asm["ptx"]) == (capability >= 90)
        assert "tf32" not in kernel.asm["ptx"], kernel.name
        if kernel.name in ("_attend", "_grouped_gemm"):
            assert ("mma" in kernel.asm["ptx"]) == (dtype != "float32"), kernel.name
            assert "cp.async" in kernel.asm["ptx"] or dtype == "float32", f"{kernel.name} does not prefetch"

    run(backend, (0, 1))
    run(backend, (9000, 1), (30000, 3), (16, 1), (20000, 77))
    run(backend, (4096, 1024))
    assert len(compiled) == len(kernels), "a request would wait for the compiler"
