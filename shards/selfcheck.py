"""Chooses a shard's backend. Tuned kernels must first agree with the reference, which also compiles them."""

import logging

import numpy as np
import torch
from torch import Tensor

from shards.backend import Backend
from shards.batch import Batch
from shards.cache import Cache, PagedCache
from shards.errors import SetupError
from shards.messages import BLOCK
from shards.model import feed_forward_of
from shards.reference import ReferenceBackend

log = logging.getLogger("lapstrake")
TOKENS = 3
GPU_TOKENS = 520  # enough for the larger tiles, and for attention in parts: on a GPU these are kernels of their own
GPU_STEPS = 3  # of one token each, the last of which are replayed from a CUDA graph
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.08}  # of what a layer adds, in norm
AGREEMENT, JUDGED_FROM = 0.8, 32  # the share of experts that the reference must choose too, from so many tokens on


def choose_backend(reference: ReferenceBackend, setting: str, threads: int) -> Backend:
    """Overwrites the first blocks and state slot 0 of the cache."""
    if setting == "transformers":
        return reference
    device = reference.model.device
    try:
        tuned = tuned_backend(reference, threads)
        check(tuned, reference)
        if device.type == "cuda":
            check(tuned, reference, GPU_TOKENS, GPU_STEPS)
    except Exception as error:
        log.error("THE TUNED KERNELS FAILED THEIR CHECK, so the slower transformers backend runs: %r", error)
        if device.type == "cuda":
            _demand_usable(device)
        return reference
    return tuned


def _demand_usable(device: torch.device) -> None:
    """After an illegal access, every later call on the device fails, the reference's too."""
    try:
        torch.cuda.synchronize(device)
    except RuntimeError as error:
        raise SetupError(f"The tuned kernels left {device} unusable: set `backend: transformers`.") from error


def tuned_backend(reference: ReferenceBackend, threads: int) -> Backend:
    """A GPU shard need not import Numba, nor a CPU shard have Triton."""
    if reference.model.device.type == "cuda":
        from shards.cuda.backend import CudaBackend

        return CudaBackend(reference)
    from shards.cpu.backend import CpuBackend

    return CpuBackend(reference, threads)


@torch.inference_mode()
def check(tuned: Backend, reference: ReferenceBackend, tokens: int = TOKENS, steps: int = 1) -> None:
    """Runs a prompt and then single tokens through a layer of each kind, and through the head."""
    model, cache = reference.model, reference.cache
    paged = [layer for layer in cache.layers.values() if isinstance(layer, PagedCache)]
    tokens = min([tokens, *((layer.ring or len(layer.keys)) * BLOCK - steps for layer in paged)])
    generator = torch.Generator().manual_seed(0)
    hidden = (0.1 * torch.randn(tokens + steps, model.config.text.hidden_size, generator=generator)).to(model.dtype)
    kinds = {
        (type(cache.layers[index]), model.config.window(index), type(feed_forward_of(layer))): index
        for index, layer in model.layers.items()
    }
    for index in kinds.values():
        # The reference is given the tuned backend's experts, since rounding may flip a near-tie.
        experts = np.full((1, tokens + steps, model.config.top_k), -1)
        found, expected = (_added(backend, cache, index, hidden, experts, tokens) for backend in (tuned, reference))
        _compare(f"layer {index}", found, expected, TOLERANCE[model.dtype])
        _compare(f"the last token of layer {index}", found[-1], expected[-1], 2 * TOLERANCE[model.dtype])
        if tokens >= JUDGED_FROM and (experts >= 0).any():
            own = np.full_like(experts, -1)
            _added(reference, cache, index, hidden, own, tokens)
            if (share := (own[..., None] == experts[..., None, :]).any(-1).mean()) < AGREEMENT:
                raise ArithmeticError(f"layer {index} chooses only {share:.0%} of the reference's experts")
    if model.module.lm_head is not None:
        last = hidden[:1].to(model.device)
        _compare("the head", tuned.logits(last), reference.logits(last), TOLERANCE[model.dtype])


def _added(backend: Backend, cache: Cache, index: int, hidden: Tensor, experts: np.ndarray, prompt: int) -> Tensor:
    """What the layer adds to `hidden`, on the CPU. Each token after the prompt is a step of its own."""
    layers, positions, parts = range(index, index + 1), np.arange(len(hidden)), []
    blocks = np.arange(-(-len(hidden) // BLOCK))[None]
    cache.copy_state(layers, -1, 0)
    for rows in (slice(0, prompt), *(slice(at, at + 1) for at in range(prompt, len(hidden)))):
        batch = Batch(positions[rows], np.array([0, len(positions[rows])]), blocks, np.zeros(1, int))
        parts.append(backend.run(layers, hidden[rows].clone(), batch, experts[:, rows], lambda: None).float().cpu())
    return torch.cat(parts) - hidden


def _compare(what: str, found: Tensor, expected: Tensor, tolerance: float) -> None:
    error = float((found - expected).norm() / expected.norm().clamp(min=1e-6))
    if not error <= tolerance:
        raise ArithmeticError(f"{what} differs from the reference by {error:.2g} of its norm")
