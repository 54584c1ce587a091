"""Compiles the kernels that published models launch, for GPUs that need not be here.

Layers run on the meta device, which holds no values. So this also shows that no layer reads one back to the host.
"""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

import triton
from transformers import AutoConfig
from triton.backends.compiler import GPUTarget
from triton.runtime import jit

from shards.batch import Batch
from shards.cache import Cache, CacheSize, layout_of
from shards.checkpoint.config import ModelConfig
from shards.cuda.backend import CudaBackend
from shards.families import family_of
from shards.messages import BLOCK, Span
from shards.model import LayerRange
from shards.packed import Packed
from shards.reference import ReferenceBackend

pytestmark = pytest.mark.skipif(triton.knobs.runtime.interpret, reason="TRITON_INTERPRET turns the compiler off")

# Bytes that one block may take. sm_80 has 163 KiB, but sm_86 and sm_89 get the same kernels and have less.
SHARED_MEMORY = {80: 99 << 10, 90: 227 << 10}
CONTEXT = 32768
MODELS = {  # type, layers of each kind, the experts' format, shapes
    "Qwen3.5-35B-A3B": ("qwen3_5_moe_text", Span(2, 3), None, dict(
        hidden_size=2048, num_attention_heads=16, num_key_value_heads=2, head_dim=256, num_experts=256,
        num_experts_per_tok=8, moe_intermediate_size=512, shared_expert_intermediate_size=512, linear_num_key_heads=16,
        linear_num_value_heads=32, linear_key_head_dim=128, linear_value_head_dim=128,
    )),
    "DeepSeek-V3": ("deepseek_v3", Span(2, 3), ("fp8", 128), dict(
        hidden_size=7168, num_attention_heads=128, q_lora_rank=1536, kv_lora_rank=512, qk_nope_head_dim=128,
        qk_rope_head_dim=64, v_head_dim=128, n_routed_experts=256, num_experts_per_tok=8, moe_intermediate_size=2048,
        n_group=8, topk_group=4,
    )),
    "gpt-oss-120b": ("gpt_oss", Span(2, 3), ("mxfp4", 32), dict(
        hidden_size=2880, num_attention_heads=64, num_key_value_heads=8, head_dim=64, num_local_experts=128,
        num_experts_per_tok=4, intermediate_size=2880, sliding_window=128,
    )),
}  # fmt: skip
KERNELS = {"_rms_norm", "_rotate", "_attend", "_merge", "_route", "_sort", "_multiply", "_combine"}


def backend_of(name, dtype):
    model_type, span, packing, shapes = MODELS[name]
    config = ModelConfig(None, family_of(model_type), AutoConfig.for_model(model_type, **shapes), dtype, None)
    model = LayerRange(config, span, dtype)
    for _, experts in list(model.experts()) if packing else []:
        for leaf in ("gate_up_proj", "down_proj"):
            weight = getattr(experts, leaf)
            delattr(experts, leaf)
            shape = (weight.mT if experts.is_transposed else weight).shape
            setattr(experts, leaf, Packed(packing[0], tuple(shape), packing[1]))
    model.module.model.rotary_emb.to("meta")
    layouts = {index: layout_of(model, index, CONTEXT, 1024) for index in model.layers}
    return CudaBackend(ReferenceBackend(model, Cache(model, layouts, CacheSize(CONTEXT, 8, 0))))


def run(backend, *requests):
    """requests: (tokens before, new tokens)"""
    model, positions = backend.model, np.concatenate([np.arange(at, at + count) for at, count in requests])
    blocks = np.zeros((len(requests), positions.max() // BLOCK + 1), int)
    batch = Batch(positions, np.cumsum([0, *(count for _, count in requests)]), blocks, np.arange(len(requests)))
    step = backend.stage(batch, np.full((len(model.layers), len(positions), model.config.top_k), -1))
    x = torch.empty(len(positions), model.config.text.hidden_size, dtype=model.dtype, device="meta")
    backend.queue(model.span.layers, x, step, lambda: None)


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

        monkeypatch.setattr(jit, "driver", SimpleNamespace(active=active))
        monkeypatch.setattr(jit.JITFunction, "run", build)
        return compiled

    return install


CASES = [(name, "bfloat16", capability) for name in MODELS for capability in SHARED_MEMORY]


@pytest.mark.parametrize(("name", "dtype", "capability"), [*CASES, ("DeepSeek-V3", "float32", 80)])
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
        assert "tf32" not in kernel.asm["ptx"], kernel.name
        if kernel.name in ("_attend", "_multiply"):
            assert ("mma" in kernel.asm["ptx"]) == (dtype != "float32"), kernel.name
            assert "cp.async" in kernel.asm["ptx"] or dtype == "float32", f"{kernel.name} does not prefetch"

    run(backend, (0, 1))
    run(backend, (9000, 1), (30000, 3), (16, 1), (20000, 77))
    run(backend, (4096, 1024))
    assert len(compiled) == len(kernels), "a request would wait for the compiler"
