"""A shard: one layer range, loaded and ready to run steps. It needs no Ray."""

import hashlib
import logging
import time
from dataclasses import replace

import torch
from torch import Tensor

from shards.backends.reference import ReferenceBackend
from shards.backends.selfcheck import choose_backend
from shards.checkpoint.config import ModelConfig
from shards.checkpoint.source import Source
from shards.checkpoint.tensors import Checkpoint
from shards.model.cache import Cache, layout_of, size_cache
from shards.model.layer_range import LayerRange
from shards.model.loading import LoadPlan
from shards.model.quantization import swap_in_quantized_weights
from shards.protocol.errors import SetupError
from shards.protocol.messages import ShardInfo, Span, Weights
from shards.protocol.options import ShardOptions
from shards.runtime.gpus import GpuUnfit, first_sentence, why_unusable
from shards.runtime.memory import GIB, cache_budget, free_bytes, why_too_large
from shards.runtime.runner import Runner

log = logging.getLogger("lapstrake")
DIGEST_SAMPLES = 1024  # per tensor
TUNED_CAPABILITY = (8, 0)  # the least that the Triton kernels need
TOKENS_PER_READ = {"cpu": 4, "cuda": 200}  # roughly how many can be multiplied by a weight in the time of reading it


def plan_range(config: ModelConfig, options: ShardOptions) -> LoadPlan:
    """The range on the meta device, with every key accounted for. No weight is read."""
    model = LayerRange(config, options.layers or Span(0, config.num_layers - 1), config.dtype(options.dtype))
    if options.quantization:
        swap_in_quantized_weights(model, options.quantization, options.device)
    return _plan_load(model, config.source, options)


def _plan_load(model: LayerRange, source: Source, options: ShardOptions) -> LoadPlan:
    checkpoint = Checkpoint(source, options.load_strategy, model.config.family.skip_files)
    return LoadPlan(model, checkpoint, quantize=_quantize_on_cpu)


def _quantize_on_cpu(format: str, values: Tensor, codes: Tensor, scales: Tensor) -> None:
    from shards.backends.cpu.weights import quantize_into  # loads Numba, which planning and GPU shards do without

    quantize_into(format, values, codes, scales)


def least_bytes(model: LayerRange, options: ShardOptions) -> int:
    """What a shard needs in order to start: its weights, and `cache_gib` or else the cache of one short request."""
    if options.cache_gib:
        return model.weight_bytes + int(options.cache_gib * GIB)
    max_len = model.config.max_model_len(options.max_model_len)
    layouts = [layout_of(model, index, max_len, options.max_step_tokens) for index in model.layers]
    return model.weight_bytes + 2 * sum(layout.nbytes for layout in layouts)  # twice: slots get only a part


class Shard:
    def __init__(self, options: ShardOptions) -> None:
        self.options = options
        if options.device == "cuda":
            self._load_on_gpu(options)
        else:
            self._load(options)

    def _load_on_gpu(self, options: ShardOptions) -> None:
        reason = why_unusable(allow_amd=not options.cpu_fallback)
        if reason is None:
            if options.backend == "auto" and torch.cuda.get_device_capability() < TUNED_CAPABILITY:
                log.warning("%s: the GPU is older than Ampere, so transformers' slower layers run", options.name)
                options = replace(options, backend="transformers")
            try:
                self._load(options)
                return
            except GpuUnfit as error:
                reason = str(error)
            except (torch.OutOfMemoryError, torch.AcceleratorError) as error:
                reason = f"the GPU failed during the start ({first_sentence(error)})"
        if options.cpu_fallback:
            raise GpuUnfit(reason)
        raise SetupError(
            f"The shard {options.name} cannot run on its GPU, since {reason}: change that, or set `device: auto`."
        )

    def _load(self, options: ShardOptions) -> None:
        began = time.monotonic()
        device = torch.device(options.device)
        config = ModelConfig.read(Source(options.model, options.revision))
        plan = plan_range(config, options)
        self.model = model = plan.model
        max_len = config.max_model_len(options.max_model_len)
        layouts = {index: layout_of(model, index, max_len, options.max_step_tokens) for index in model.layers}
        free = free_bytes(device, options.gpu_share)
        if device.type == "cuda" and (reason := why_too_large(options, least_bytes(model, options), free)):
            raise GpuUnfit(reason)
        budget = cache_budget(options, model.weight_bytes, free, device.type == "cuda")
        size = size_cache(list(layouts.values()), budget, options.max_num_seqs, max_len)
        log.info("%s: loading layers %s (%.2f GiB) on %s", options.name, model.span, model.weight_bytes / GIB, device)
        plan.validate()
        model.allocate(device)
        plan.fill()
        cache = Cache(model, layouts, size)
        self.reference = ReferenceBackend(model, cache)
        self.threads = options.threads or torch.get_num_threads()
        self.runner = Runner(model, cache, choose_backend(self.reference, options.backend, self.threads))
        dtype = config.dtype(options.dtype)
        quantization = config.quantization.format if config.quantization else options.quantization
        self.info = ShardInfo(
            name=options.name, layers=model.span, device=device.type, dtype=dtype, backend=self.runner.backend.name,
            weight_bytes=model.weight_bytes, cache_bytes=size.nbytes, blocks=size.blocks, states=size.states,
            seq_slots=options.max_num_seqs, max_step_tokens=options.max_step_tokens, max_model_len=max_len,
            supports_rollback=all(layout.supports_rollback for layout in layouts.values()),
            model_identity={
                "config": config.digest,
                "revision": str(config.source.revision) if config.source.on_hub else "",
                "precision": f"{dtype}/{quantization}",
            },
            digests=self._digests(), quantization=quantization, dense=tuple(self.runner.dense),
            fallbacks=self.runner.backend.fallbacks,
            step_overhead=TOKENS_PER_READ[device.type] * (config.num_experts // config.top_k if config.top_k else 1),
        )  # fmt: skip
        log.info(
            "%s: ready in %.1f s on %s, %s backend, %s, %.2f GiB of cache", options.name, time.monotonic() - began,
            device, self.info.backend, dtype, size.nbytes / GIB,
        )  # fmt: skip

    def _digests(self) -> dict[int, str]:
        """From evenly spread samples: enough to tell two fine-tunes apart, without a second pass over memory."""
        digests = {}
        whole = self.model.module
        ends = {-1: whole.model.embed_tokens, -2: whole.lm_head}
        for index, layer in (self.model.layers | {index: end for index, end in ends.items() if end}).items():
            digest = hashlib.sha256()
            for _, tensor in sorted(layer.state_dict().items()):
                flat = (tensor if tensor.is_contiguous() else tensor.mT).flatten()
                samples = flat[:: max(1, len(flat) // DIGEST_SAMPLES) | 1].contiguous()
                digest.update(samples.view(torch.uint8).cpu().numpy().tobytes())
            digests[index] = digest.hexdigest()[:16]
        return digests

    def check_weights(self, weights: Weights) -> LoadPlan:
        """Everything that can be known about another checkpoint without changing a weight."""
        source = self.model.config.source if weights.folder is None else Source(weights.folder, hub=False)
        plan = _plan_load(self.model, source, self.options)
        plan.validate()
        return plan

    def load_weights(self, weights: Weights) -> ShardInfo:
        """Overwrites the weights in place. After a failure they are a mix, until a later call succeeds."""
        self.check_weights(weights).fill()
        self.runner.backend.refresh()
        self.info = replace(self.info, weights=weights, digests=self._digests())
        return self.info
