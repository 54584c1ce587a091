"""Chooses a shard's backend. Tuned kernels must first agree with the reference, which also compiles them."""

import logging

import numpy as np
import torch

from shards.backend import Backend
from shards.batch import Batch
from shards.model import feed_forward_of
from shards.reference import ReferenceBackend

log = logging.getLogger("lapstrake")
TOKENS = 3
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.08}  # of what a layer adds, in norm


def choose_backend(reference: ReferenceBackend, setting: str, threads: int) -> Backend:
    """Overwrites block 0 and state slot 0 of the cache."""
    if setting == "transformers":
        return reference
    try:
        tuned = tuned_backend(reference, threads)
        check(tuned, reference)
    except Exception as error:
        log.error("THE TUNED KERNELS FAILED THEIR CHECK, so the slower transformers backend runs: %r", error)
        return reference
    return tuned


def tuned_backend(reference: ReferenceBackend, threads: int) -> Backend:
    from shards.cpu.backend import CpuBackend  # a GPU shard need not import Numba

    return CpuBackend(reference, threads)


@torch.inference_mode()
def check(tuned: Backend, reference: ReferenceBackend) -> None:
    """Runs a short prompt and one more token through a layer of each kind, and through the head."""
    model, cache = reference.model, reference.cache
    generator = torch.Generator().manual_seed(0)
    hidden = (0.1 * torch.randn(TOKENS + 1, model.config.text.hidden_size, generator=generator)).to(model.dtype)
    kinds = {
        (type(cache.layers[index]), model.config.window(index), type(feed_forward_of(layer))): index
        for index, layer in model.layers.items()
    }
    for index in kinds.values():
        layers, outputs = range(index, index + 1), []
        # The reference is given the tuned backend's experts, since rounding may flip a near-tie.
        experts = [np.full((1, count, model.config.top_k), -1) for count in (TOKENS, 1)]
        for backend in (tuned, reference):
            cache.copy_state(layers, -1, 0)
            parts = []
            for positions, ids in zip((np.arange(TOKENS), np.array([TOKENS])), experts):
                batch = Batch(positions, np.array([0, len(positions)]), np.zeros((1, 1), int), np.zeros(1, int))
                parts.append(backend.run(layers, hidden[positions], batch, ids, lambda: None).float().cpu())
            outputs.append(torch.cat(parts) - hidden)
        _compare(f"layer {index}", outputs[0], outputs[1], TOLERANCE[model.dtype])
    if model.module.lm_head is not None:
        last = hidden[:1].to(model.device)
        _compare("the head", tuned.logits(last), reference.logits(last), TOLERANCE[model.dtype])


def _compare(what: str, found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    error = float((found - expected).norm() / expected.norm().clamp(min=1e-6))
    if not error <= tolerance:
        raise ArithmeticError(f"{what} differs from the reference by {error:.2g} of its norm")
