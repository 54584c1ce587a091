"""Compiles the kernels that published models launch, for GPUs that need not be here.

Layers run on the meta device, which holds no values. So this also shows that no layer reads one back to the host.
"""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

import triton
from triton.backends.compiler import GPUTarget
from triton.language import target_info
from triton.runtime import jit

from shards.backends.batch import Batch
from shards.backends.cuda import pdl
from shards.backends.cuda.backend import CudaBackend
from shards.backends.cuda.feed_forward import ExpertsKernel
from shards.backends.cuda.weights import Linear
from shards.backends.drafts import NO_DRAFTS
from shards.backends.reference import ReferenceBackend
from shards.checkpoint.encodings import E8M0, Encoding
from shards.checkpoint.formats import ONLINE_QUANTIZED, GroupedWeight
from shards.model.range_cache import Cache, CacheSize, layout_of
from shards.model.spec import Activation, ExpertsSpec, LinearSpec
from shards.protocol.messages import BLOCK, Span
from shards.protocol.options import INT8_CACHE
from tests.shapes import MODELS, Shapes, empty_range

pytestmark = [
    pytest.mark.kernels("cuda"),
    pytest.mark.skipif(triton.knobs.runtime.interpret, reason="TRITON_INTERPRET turns the compiler off"),
]

# Bytes that one block may take. sm_80 has 163 KiB, but sm_86 and sm_89 get the same kernels and have less.
SHARED_MEMORY = {80: 99 << 10, 90: 227 << 10}
CONTEXT = 32768
DENSE = {"_rotate_and_cache", "_attend", "_merge"}
SPARSE = {"_rotate_and_cache", "_attend_chosen", "_score_entries", "_store_entries"}
POOLING = {"_pool", "_advance_tails", "_splice"}
DELTA = {"_convolve", "_delta_rule", "_prepare_chunks", "_walk_chunks", "_splice"}
EVERY = {"_rms_norm", "_route", "_sort", "_grouped_gemm"}
PREFETCHING = ("_attend", "_attend_chosen", "_attend_expanded", "_grouped_gemm", "_walk_chunks")
# Layers of each kind, and their kernels. The last three have transformers' default sizes, which are the published ones.
SPANS = {
    "Qwen3.5-35B-A3B": (Span(2, 3), DENSE | DELTA),
    "DeepSeek-V3/5": (Span(2, 3), DENSE | {"_attend_expanded"}),
    "gpt-oss-20b": (Span(2, 3), DENSE),
    "Qwen3.8-Flash-Next": (Span(1, 3), SPARSE | POOLING | DELTA | {"_rotate"}),
    "gemma-4-26B-A4B": (Span(4, 5), DENSE),
    "GLM-5": (Span(2, 3), SPARSE | {"_rotate"}),
    "Nemotron-3-Nano-30B-A3B": (Span(4, 6), DENSE | {"_convolve", "_scan", "_splice"}),
    "glm5_next_text": (Span(2, 3), SPARSE | POOLING | DELTA | {"_sinkhorn"}),
    "deepseek_v4": (Span(1, 4), SPARSE | POOLING | {"_rotate", "_sinkhorn"}),
    "minimax_m3_vl_text": (Span(3, 3), SPARSE | {"_rotate"}),
}
M3_LAYERS = dict(num_hidden_layers=5, layer_types=["indexed_attention"] * 5)


def backend_of(name, dtype, kv_cache_dtype):
    shapes = MODELS.get(name) or Shapes(name, M3_LAYERS if "minimax" in name else {})
    model = empty_range(shapes, dtype, SPANS[name][0])
    model.module.to("meta")
    layouts = {index: layout_of(model, index, CONTEXT, 1024, kv_cache_dtype) for index in model.layers}
    backend = CudaBackend(ReferenceBackend(model, Cache(model, layouts, CacheSize(CONTEXT, 8, 0))))
    for layer in backend.needs.lookups:  # the host's part needs values
        backend.needs.lookups[layer] = lambda batch: backend.inputs._x.new_empty((len(batch.positions), 2560))
    return backend


def run(backend, *requests, drafts=()):
    """requests: (tokens before, new tokens)"""
    model, positions = backend.model, np.concatenate([np.arange(at, at + count) for at, count in requests])
    blocks = np.zeros((len(requests), positions.max() // BLOCK + 1), int)
    batch = Batch(positions, np.cumsum([0, *(count for _, count in requests)]), blocks, np.arange(len(requests)))
    batch.drafts = list(drafts)
    layout = backend.inputs.upload(
        batch, np.full((len(model.layers), len(positions), model.config.top_k), -1), model.span.layers
    )
    backend.launch_layers(model.span.layers, backend.inputs.view(layout), lambda: None)
    backend.needs.drafts.keep(batch)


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


CASES = [(name, "bfloat16", "auto", capability) for name in SPANS for capability in SHARED_MEMORY]
CASES += [(name, "float32", "auto", 80) for name in ("DeepSeek-V3/5", "GLM-5", "Qwen3.5-35B-A3B")]
CASES += [("gpt-oss-20b", "bfloat16", INT8_CACHE, 90), ("gemma-4-26B-A4B", "bfloat16", INT8_CACHE, 80)]


@pytest.mark.parametrize(("name", "dtype", "kv_cache_dtype", "capability"), CASES)
def test_kernels_compile_fit_and_serve_every_batch(compile_for, name, dtype, kv_cache_dtype, capability):
    backend, compiled = backend_of(name, dtype, kv_cache_dtype), compile_for(capability)
    assert not backend.fallbacks
    drafted = NO_DRAFTS.followed_by(count=1, accepted=0)
    run(backend, (0, 2), drafts=[drafted])  # as the start-up check does
    run(backend, (2, 518), drafts=[drafted.followed_by(count=0, accepted=1)])
    run(backend, (520, 1))
    kernels = list(compiled.values())
    assert {kernel.name for kernel in kernels} == EVERY | SPANS[name][1]
    for kernel in kernels:
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_MEMORY[capability], kernel.name
        assert kernel.metadata.launch_pdl == ("griddepcontrol.wait" in kernel.asm["ptx"]) == (capability >= 90)
        assert "tf32" not in kernel.asm["ptx"], kernel.name
        if kernel.name in (*PREFETCHING, "_score_entries", "_prepare_chunks"):
            assert ("mma" in kernel.asm["ptx"]) == (dtype != "float32"), kernel.name
        if kernel.name in PREFETCHING:
            assert "cp.async" in kernel.asm["ptx"] or dtype == "float32", f"{kernel.name} does not prefetch"

    run(backend, (0, 1))
    run(backend, (9000, 1), (30000, 3), (16, 1), (20000, 77))
    run(backend, (4096, 1024))
    run(backend, (31000, 700), (50, 1), (0, 65))
    run(backend, (9001, 24), (17, 1), drafts=[NO_DRAFTS.followed_by(count=23, accepted=0), NO_DRAFTS])
    assert len(compiled) == len(kernels), "a request would wait for the compiler"


ENCODINGS = {
    "nvfp4": Encoding("e2m1", torch.float8_e4m3fn, 16, row_scales=True),
    "mxfp4": Encoding("e2m1", E8M0, 32),
    "mxfp8": Encoding("e4m3", E8M0, 32),
    "w4a16": Encoding("uint4", torch.bfloat16, 32),
    "w8a16": Encoding("uint8", torch.bfloat16, 2048),
    "act-order": Encoding("uint4", torch.float16, 128, zero_points=True, reordered=True),
}


@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize("format", [*ENCODINGS, *ONLINE_QUANTIZED])
def test_quantised_products_compile_and_fit(compile_for, format, capability):
    def spec(*shape, part_rows=()):
        if format in ONLINE_QUANTIZED:
            return LinearSpec(ONLINE_QUANTIZED[format](shape, torch.bfloat16))
        return LinearSpec(GroupedWeight(shape, torch.bfloat16, ENCODINGS[format], part_rows))

    compiled = compile_for(capability)
    gate_up, down = spec(128, 1536, 2048, part_rows=[768, 768]), spec(128, 2048, 768)
    experts = ExpertsKernel(ExpertsSpec("", gate_up, down, Activation()))
    for tokens in (1, 520):
        x = torch.empty(tokens, 2048, dtype=torch.bfloat16, device="meta")
        Linear(spec(4096, 2048))(x)
        experts.outputs(x, torch.empty(tokens, 8, dtype=torch.int32, device="meta"))
    products = [kernel for kernel in compiled.values() if kernel.name == "_grouped_gemm"]
    assert len(products) == 6
    for kernel in products:
        assert kernel.asm["cubin"] and "mma" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= SHARED_MEMORY[capability]
