"""Chooses a shard's backend. Tuned kernels must first agree with the reference, which also compiles them."""

import logging

import numpy as np
import torch
from torch import Tensor

from shards.backends.base import Backend
from shards.backends.batch import Batch
from shards.backends.drafts import NO_DRAFTS
from shards.backends.reference import ReferenceBackend
from shards.model.cache import PagedCache, PooledCache
from shards.model.layer_range import LayerRange
from shards.model.parts import feed_forward_of, mixer_of, router_of, routing_of
from shards.model.range_cache import Cache
from shards.protocol.errors import SetupError
from shards.protocol.messages import BLOCK

log = logging.getLogger("lapstrake")
TOKENS = 3
GPU_TOKENS = 520  # enough for the larger tiles, and for split-KV attention: on a GPU these are kernels of their own
GPU_HEAD_ROWS = 17  # enough for the larger tiles of a quantised head
GPU_STEPS = 3  # of one token each, the last of which are replayed from a CUDA graph
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.08}  # relative error of what a layer adds
ROUTED_TOKENS = 64
# The least share of experts that the reference must choose too. The rest may be near-ties, which rounding flips.
AGREEMENT = {torch.float32: 0.95, torch.float16: 0.9, torch.bfloat16: 0.8}


def choose_backend(reference: ReferenceBackend, setting: str, threads: int) -> Backend:
    """Overwrites the first blocks and state slot 0 of the cache."""
    if setting == "transformers":
        return reference
    device = reference.model.device
    log.info("Compiling and checking the kernels of layers %s", reference.model.span)
    try:
        tuned = tuned_backend(reference, threads)
        check(tuned, reference)
        check_routing(tuned, reference)
        if device.type == "cuda":
            check(tuned, reference, GPU_TOKENS, GPU_STEPS)
    except Exception as error:
        log.error("THE TUNED KERNELS FAILED THEIR CHECK, so the slower transformers backend runs: %r", error)
        if device.type == "cuda":
            _require_usable(device)
        return reference
    return tuned


def _require_usable(device: torch.device) -> None:
    """After an illegal access, every later call on the device fails, the reference's too."""
    try:
        torch.cuda.synchronize(device)
    except RuntimeError as error:
        raise SetupError(f"The tuned kernels left {device} unusable: set `backend: transformers`.") from error


def tuned_backend(reference: ReferenceBackend, threads: int) -> Backend:
    """A GPU shard need not import Numba, nor a CPU shard have Triton."""
    if reference.model.device.type == "cuda":
        from shards.backends.cuda.backend import CudaBackend

        return CudaBackend(reference, threads)
    from shards.backends.cpu.backend import CpuBackend

    return CpuBackend(reference, threads)


@torch.inference_mode()
def check(tuned: Backend, reference: ReferenceBackend, tokens: int = TOKENS, steps: int = 1) -> None:
    """Runs a prompt and then single tokens through a layer of each kind, and through the head."""
    model = reference.model
    cache = reference.cache
    tokens = min(tokens, _capacity(cache) - steps)
    hidden = _inputs(model, tokens + steps)
    layer_by_kind = {_kind(reference, index): index for index in model.layers}
    for index in layer_by_kind.values():
        # The reference is given the tuned backend's experts, since rounding may flip a near-tie.
        experts = np.full((1, tokens + steps, model.config.top_k), -1)
        if index in model.host_layers:  # on a CPU, the reference would take minutes over all of a large layer's experts
            experts[:, TOKENS:] = np.arange(model.config.top_k)
        found = _layer_update(tuned, reference, index, hidden, experts, tokens)
        expected = _layer_update(reference, reference, index, hidden, experts, tokens)
        tolerance = TOLERANCE[_coarsest_dtype(reference, index)]
        _compare(f"layer {index}", found, expected, tolerance)
        _compare(f"the last token of layer {index}", found[-1], expected[-1], 2 * tolerance)
    if model.module.lm_head is not None:
        last = hidden[: 1 if tokens <= TOKENS else GPU_HEAD_ROWS].to(model.device)
        _compare("the head", tuned.logits(last), reference.logits(last), TOLERANCE[model.dtype])


@torch.inference_mode()
def check_routing(tuned: Backend, reference: ReferenceBackend) -> None:
    """Compares the experts that one layer chooses. `check` cannot, since it forces them on the reference."""
    share = routing_agreement(tuned, reference)
    if share < min(AGREEMENT[_coarsest_dtype(reference, index)] for index in reference.model.layers):
        raise ArithmeticError(f"the router chooses only {share:.0%} of the reference's experts")


def routing_agreement(tuned: Backend, reference: ReferenceBackend) -> float:
    """The share of the tuned backend's experts that the reference chooses too, in the last routed layer."""
    model = reference.model
    cache = reference.cache
    routed = [index for index, layer in model.layers.items() if router_of(feed_forward_of(layer))]
    if not routed:
        return 1.0
    index = routed[-1]
    layers = range(index, index + 1)
    routing = routing_of(feed_forward_of(model.layers[index]), model.config.family)
    agreed = []
    for hidden in _inputs(model, ROUTED_TOKENS).split(_capacity(cache)):  # a small cache takes several prompts
        batch = _batch(model, np.arange(len(hidden)))
        found = np.full((1, len(hidden), model.config.top_k), -1)
        cache.copy_state(layers, -1, 0)
        tuned.run(layers, hidden.clone(), batch, found, lambda: None)
        cache.copy_state(layers, -1, 0)
        logits, expected = reference.route(index, hidden, batch)
        # Compared by score and not by id, so that an exact tie may go either way.
        scores = routing.choice_scores(logits).cpu()
        found_scores = scores.gather(1, torch.from_numpy(found[0]))
        expected_scores = scores.gather(1, expected.cpu())
        matches = (found_scores[:, :, None] == expected_scores[:, None, :]).any(2).sum(1)
        distinct = torch.tensor([len(set(ids)) for ids in found[0].tolist()])  # an expert chosen twice counts once
        agreed.append(torch.minimum(matches, distinct))
    return float(torch.cat(agreed).sum()) / (ROUTED_TOKENS * model.config.top_k)


def _coarsest_dtype(reference: ReferenceBackend, index: int) -> torch.dtype:
    """Two backends may round a key to different int8 codes, which lie about as far apart as bfloat16's values."""
    cache = reference.cache.layers[index]
    return torch.bfloat16 if isinstance(cache, PagedCache) and cache.scales is not None else reference.model.dtype


def _kind(reference: ReferenceBackend, index: int) -> tuple[object, ...]:
    layer = reference.model.layers[index]
    block = feed_forward_of(layer)
    modules = (mixer_of(layer), block, router_of(block))
    on_host = index in reference.model.host_layers
    return reference.cache.layouts[index].kind, reference.model.config.window(index), on_host, *map(type, modules)


def _capacity(cache: Cache) -> int:
    """The most tokens of one request that every layer holds without wrapping around."""
    parts = [part for layer in cache.parts.values() for part in layer.values()]
    pages = [part.ring or len(part.keys) for part in parts if isinstance(part, PagedCache)]
    pages += [len(part.entries) for part in parts if isinstance(part, PooledCache)]
    return min(pages, default=1 << 26) * BLOCK


def _inputs(model: LayerRange, count: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    width = model.streams * model.config.text.hidden_size
    return (0.1 * torch.randn(count, width, generator=generator)).to(model.dtype)


def _batch(model: LayerRange, positions: np.ndarray) -> Batch:
    """One request, in the first blocks and state slot 0, with stand-ins for what earlier layers would hand on."""
    config = model.config
    earlier = np.arange(positions[-1] + 1, dtype=np.int32)
    carried = {"indices": torch.from_numpy(np.where(earlier <= positions[:, None], earlier, -1)).to(model.device)}
    if width := config.option("hidden_size_per_layer_input"):
        shape = (len(positions), config.num_layers, width)
        carried["layer_inputs"] = torch.ones(shape, dtype=model.dtype, device=model.device)
    return Batch(
        positions=positions,
        starts=np.array([0, len(positions)]),
        blocks=np.arange(positions[-1] // BLOCK + 1)[None],
        states=np.zeros(1, int),
        tokens=positions % config.text.vocab_size,
        carried=carried,
    )


def _layer_update(
    backend: Backend, reference: ReferenceBackend, index: int, hidden: Tensor, experts: np.ndarray, prompt: int
) -> Tensor:
    """What the layer adds to `hidden`, on the CPU. Each token after the prompt is a step of its own.

    Where the layer has a state that drafts must stay out of, a tuned backend gets the second token as a draft.
    """
    layers = range(index, index + 1)
    positions = np.arange(len(hidden))
    parts = []
    reference.cache.copy_state(layers, -1, 0)
    steps = [(slice(0, prompt), NO_DRAFTS)]
    if backend is not reference and reference.cache.layouts[index].is_overwritten:
        drafted = NO_DRAFTS.followed_by(count=1, accepted=0)
        steps = [(slice(0, 2), drafted), (slice(2, prompt), drafted.followed_by(count=0, accepted=1))]
    steps += [(slice(row, row + 1), NO_DRAFTS) for row in range(prompt, len(hidden))]
    for rows, drafts in steps:
        batch = _batch(reference.model, positions[rows])
        batch.drafts = [drafts]
        output = backend.run(layers, hidden[rows].clone(), batch, experts[:, rows], lambda: None)
        parts.append(output.float().cpu())
    return torch.cat(parts) - hidden


def _compare(what: str, found: Tensor, expected: Tensor, tolerance: float) -> None:
    error = float((found - expected).norm() / expected.norm().clamp(min=1e-6))
    if not error <= tolerance:  # NaN fails too
        raise ArithmeticError(f"{what} differs from the reference by {error:.2g} of its norm")
