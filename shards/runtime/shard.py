"""A shard: one layer range, loaded and ready to run steps. It needs no Ray."""

import hashlib
import logging
import time
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn

from shards.backends.reference import ReferenceBackend
from shards.backends.selfcheck import choose_backend
from shards.checkpoint.config import ModelConfig
from shards.checkpoint.source import Source
from shards.checkpoint.tensors import Checkpoint
from shards.model.draft_head import DraftHead
from shards.model.draft_loading import plan_draft_head
from shards.model.layer_range import LayerRange
from shards.model.loading import LoadPlan
from shards.model.mapped_table import MappedTable
from shards.model.quantization import swap_in_quantized_weights
from shards.model.range_cache import Cache, CacheSize, LayerLayout, can_round_cache, layout_of, size_cache
from shards.protocol.errors import SetupError
from shards.protocol.messages import BLOCK, ShardInfo, Span, Weights
from shards.protocol.options import ShardOptions
from shards.runtime.drafting import Drafter
from shards.runtime.gpus import GpuUnfit, first_sentence, why_unusable
from shards.runtime.memory import GIB, Needs, cache_budget, free_bytes, require_host_room, why_too_large
from shards.runtime.predictor import Predictor
from shards.runtime.prefixes import PrefixTransfers
from shards.runtime.runner import Runner
from shards.store.client import open_client

if TYPE_CHECKING:
    from shards.backends.cuda.backend import CudaBackend

log = logging.getLogger("lapstrake")
DIGEST_SAMPLES = 1024  # per tensor
TUNED_CAPABILITY = (8, 0)  # the least that the Triton kernels need
TOKENS_PER_READ = {"cpu": 4, "cuda": 200}  # tokens that can be multiplied by a weight in the time of reading it


def plan_range(config: ModelConfig, options: ShardOptions) -> LoadPlan:
    """The range on the meta device, with every key accounted for. No weight is read."""
    if options.experts and not config.top_k:
        raise SetupError("This model has no routed experts to keep in host memory: leave out `experts`.")
    span = options.layers or Span(0, config.num_layers - 1)
    drafts = options.draft_head and span.last == config.num_layers - 1
    model = LayerRange(config, span, config.dtype(options.dtype), keep_embedding=drafts)
    model.draft_head = DraftHead(model) if drafts else None
    if options.quantization:
        for each in filter(None, (model, model.draft_head)):
            swap_in_quantized_weights(each, options.quantization)
    if options.kv_cache_dtype != "auto":
        _require_cache_to_round(model, options)
    model.keep_experts_on_host(options.experts)
    if model.draft_head and options.experts == "cpu":
        model.draft_head.keep_experts_on_host("cpu")
    return _plan_load(model, config.source, options)


def _require_cache_to_round(model: LayerRange, options: ShardOptions) -> None:
    """A range may have no such layer, as long as the model has one."""

    def has_one(part: LayerRange) -> bool:
        return any(can_round_cache(part, index) for index in part.layers)

    config = model.config
    whole = Span(0, config.num_layers - 1)
    if not has_one(model) and not has_one(LayerRange(config, whole, config.dtype(options.dtype))):
        raise SetupError(
            "`kv_cache_dtype` would change nothing, since this model has only the caches of MLA, sparse attention "
            "or recurrent layers, and those are never quantised: leave it out."
        )


def _plan_load(model: LayerRange, source: Source, options: ShardOptions) -> LoadPlan:
    checkpoint = Checkpoint(source, options.load_strategy, model.config.family.skip_files)
    plan = LoadPlan(model, checkpoint, quantize=_quantize_on_cpu)
    if model.draft_head:
        plan.draft_plan = plan_draft_head(model.draft_head, checkpoint, quantize=_quantize_on_cpu)
    return plan


def _quantize_on_cpu(format: str, values: Tensor, codes: Tensor, scales: Tensor) -> None:
    """Also for a GPU, so that shards on both kinds of device hold the same bits."""
    from shards.backends.cpu.weights import quantize_into  # loads Numba, which all else on a GPU does without

    quantize_into(format, values, codes, scales)


def needs_of(model: LayerRange, options: ShardOptions) -> Needs:
    return Needs(
        model.weight_bytes + _least_cache(model, options), on_host=model.host_bytes, experts=model.expert_bytes
    )


def _least_cache(model: LayerRange, options: ShardOptions) -> int:
    if options.cache_gib:
        return int(options.cache_gib * GIB)
    max_len = model.config.max_model_len(options.max_model_len)
    one_request = sum(layout.block_bytes + layout.slot_bytes for layout in _layouts(model, options, max_len).values())
    return 2 * one_request  # state slots may take only half of the cache


def cache_bytes_per_token(model: LayerRange, options: ShardOptions) -> float:
    """Without the windows and states, whose size is fixed."""
    max_len = model.config.max_model_len(options.max_model_len)
    return sum(layout.block_bytes for layout in _layouts(model, options, max_len).values()) / BLOCK


def _layouts(model: LayerRange, options: ShardOptions, max_len: int) -> dict[int, LayerLayout]:
    """By layer. A draft head counts as the layer after the model's last."""
    step_tokens = options.max_step_tokens
    layouts = {index: layout_of(model, index, max_len, step_tokens, options.kv_cache_dtype) for index in model.layers}
    if model.draft_head:
        layouts[model.config.num_layers] = layout_of(model.draft_head, 0, max_len, step_tokens)
    return layouts


def _sampled_digest(module: nn.Module) -> str:
    """From evenly spread samples: enough to tell two fine-tunes apart, without a second pass over memory."""
    digest = hashlib.sha256()
    tensors = [tensor for _, tensor in sorted(module.state_dict().items())]
    for table in module.modules():
        if isinstance(table, MappedTable):
            tensors.append(table(torch.arange(DIGEST_SAMPLES) * len(table.weight) // DIGEST_SAMPLES))
    for tensor in tensors:
        in_memory_order = tensor if tensor.is_contiguous() else tensor.mT
        flat = in_memory_order.flatten()
        stride = max(1, len(flat) // DIGEST_SAMPLES) | 1  # odd, so that the samples do not all fall in one column
        digest.update(flat[::stride].contiguous().view(torch.uint8).cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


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
        model = plan.model
        max_len = config.max_model_len(options.max_model_len)
        layouts = _layouts(model, options, max_len)

        free = free_bytes(device, options.gpu_share, options.gpu_memory_utilization)
        on_gpu = device.type == "cuda"
        host_bytes = model.host_bytes if on_gpu else 0
        if on_gpu:
            require_host_room(options, host_bytes)
            reason = why_too_large(options, needs_of(model, options), free)
            if reason:
                raise GpuUnfit(reason)
        budget = cache_budget(options, model.weight_bytes - host_bytes, free, on_gpu)
        size = size_cache(list(layouts.values()), budget, options.max_num_seqs, max_len)

        log.info("%s: loading layers %s (%.2f GiB) on %s", options.name, model.span, model.weight_bytes / GIB, device)
        if host_bytes:
            log.info("%s: %.2f GiB of that are experts, which stay in host memory", options.name, host_bytes / GIB)
        plan.validate()
        model.allocate(device)
        plan.fill()
        cache = Cache(model, {index: layouts[index] for index in model.layers}, size)

        self.model = model
        self.reference = ReferenceBackend(model, cache)
        self.threads = options.threads or torch.get_num_threads()
        self.runner = Runner(model, cache, choose_backend(self.reference, options.backend, self.threads))
        if head := model.draft_head:
            self.runner.drafter = self._drafter(head, Cache(head, {0: layouts[config.num_layers]}, size), options)
        self.warm_up(context=min(max_len, size.blocks * BLOCK))
        self.prefixes = self._open_store()
        self._store_draft_cache()
        self.info = self._info(size, max_len)
        log.info(
            "%s: ready in %.1f s on %s, %s backend, %s, %.2f GiB of cache",
            options.name,
            time.monotonic() - began,
            device,
            self.info.backend,
            self.info.dtype,
            size.nbytes / GIB,
        )

    def warm_up(self, context: int) -> None:
        backends = [(self.runner.backend, self.options)]
        if drafter := self.runner.drafter:
            head = drafter.predictor.backend
            options = replace(self.options, name=f"{self.options.name}'s draft head", spans=())
            backends += [(head, options), (head.mixers_only(), options)]
        for backend, options in backends:
            if backend.name == "cuda":
                from shards.runtime.warm_up import warm_up  # loads Triton

                warm_up(cast("CudaBackend", backend), options, context)

    def _drafter(self, head: DraftHead, cache: Cache, options: ShardOptions) -> Drafter:
        log.info("%s: its draft head runs as layer 0 of a model of its own", options.name)
        backend = choose_backend(ReferenceBackend(head, cache), options.backend, self.threads)
        predictor = Predictor(head, cache, backend, self.runner.backend)
        return Drafter(predictor, options.max_num_seqs, options.max_step_tokens)

    def _open_store(self) -> PrefixTransfers | None:
        client = open_client(self.options)
        runner = self.runner
        return PrefixTransfers(runner.cache, client, runner.top_k, runner.expert_dtype) if client else None

    def _store_draft_cache(self) -> None:
        """The head's weights change no token, so they are not among the `digests`. They do change its cache."""
        if self.prefixes and self.runner.drafter:
            predictor = self.runner.drafter.predictor
            layer = self.model.config.num_layers
            self.prefixes.add_draft_head(layer, predictor.cache, _sampled_digest(predictor.head.module))

    def _info(self, cache_size: CacheSize, max_len: int) -> ShardInfo:
        options = self.options
        model = self.model
        config = model.config
        dtype = config.dtype(options.dtype)
        quantization = config.quantization.format if config.quantization else options.quantization
        # A prefill step reads every expert, though each token is multiplied by only top_k of them.
        sparsity = config.num_experts // config.top_k if config.top_k else 1
        host_layers = model.host_layers if model.device.type == "cuda" else []
        precision = f"{dtype}/{quantization}"  # part of the prefix store's keys, so a default must add nothing
        if options.kv_cache_dtype != "auto":
            precision += f"/{options.kv_cache_dtype}"
        backend = self.runner.backend
        draft_backend = self.runner.drafter.predictor.backend if self.runner.drafter else None
        draft_fallbacks = draft_backend.fallbacks if draft_backend else ()
        return ShardInfo(
            name=options.name,
            layers=model.span,
            device=model.device.type,
            dtype=dtype,
            backend=backend.name,
            fallbacks=(*backend.fallbacks, *(f"In the draft head: {each}" for each in draft_fallbacks)),
            lost_kernels=options.backend == "auto" and ReferenceBackend in map(type, (backend, draft_backend)),
            standby=options.standby,
            has_draft_head=self.runner.drafter is not None,
            has_store=self.prefixes is not None,
            weight_bytes=model.weight_bytes,
            host_weight_bytes=model.host_bytes if host_layers else 0,
            host_expert_layers=tuple(host_layers),
            cache_bytes=cache_size.nbytes,
            blocks=cache_size.blocks,
            states=cache_size.states,
            seq_slots=options.max_num_seqs,
            max_step_tokens=options.max_step_tokens,
            max_model_len=max_len,
            model_identity={
                "config": config.digest,
                "revision": str(config.source.revision) if config.source.on_hub else "",
                "precision": precision,
            },
            digests=self._digests(),
            quantization=quantization,
            kv_cache_dtype=options.kv_cache_dtype,
            dense=tuple(self.runner.dense),
            joined=self.runner.joined,
            step_overhead=TOKENS_PER_READ["cpu" if host_layers else model.device.type] * sparsity,
        )

    def _digests(self) -> dict[int, str]:
        """By layer. The embeddings count as layer -1 and the head as -2."""
        modules = self.model.layers | {-1: self.model.embedding, -2: self.model.module.lm_head}
        return {index: _sampled_digest(module) for index, module in modules.items() if module is not None}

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
        if self.runner.drafter:
            self.runner.drafter.predictor.refresh()
        self._store_draft_cache()
        self.info = replace(self.info, weights=weights, digests=self._digests())
        return self.info
