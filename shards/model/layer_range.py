"""A layer range of the text-only model: transformers' modules, with everything outside the range dropped."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from shards.checkpoint.config import ModelConfig
from shards.model import hf
from shards.model.hf import Module
from shards.model.mapped_table import MappedTable
from shards.model.parts import (
    EMBEDDINGS,
    FINAL_NORMS,
    LAYER_INPUTS,
    STREAM_MERGERS,
    child_of,
    correction_bias_of,
    empty_shared_experts_of,
    expert_matrices_of,
    expert_matrix_names,
    experts_of,
    feed_forward_of,
    in_host_memory,
    keep_in_host_memory,
    ngram_of,
    router_of,
)
from shards.model.spec import LinearSpec
from shards.protocol.errors import SetupError
from shards.protocol.messages import Span
from shards.protocol.options import ExpertsSetting

if TYPE_CHECKING:
    from shards.model.draft_head import DraftHead

HEAD = "lm_head.weight"
PAGE_BYTES = 4096


class FileVersion(NamedTuple):
    """Changes whenever the file is written or replaced."""

    path: Path
    inode: int
    size: int
    ctime_ns: int

    @classmethod
    def of(cls, path: Path) -> "FileVersion":
        stat = path.stat()
        return cls(path, stat.st_ino, stat.st_size, stat.st_ctime_ns)


class NoSharedExperts(nn.ModuleDict):
    """Replaces a shared MLP of width 0, and keeps its empty tensors. It tests as false, so `describe` leaves it out."""

    def __bool__(self) -> bool:
        return False

    def forward(self, x: Tensor) -> Tensor:
        return torch.zeros_like(x)


class LayerRange:
    """Starts on the meta device; `allocate` gives it memory, and a load plan fills it."""

    def __init__(self, config: ModelConfig, span: Span, dtype: str, keep_embedding: bool = False) -> None:
        self.config = config
        self.span = span = config.cuts.usable(span)
        self.streams = config.streams
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.device = torch.device("meta")
        try:
            self.module = hf.empty_model(config.text, self.dtype)
        except Exception as error:
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            raise SetupError(f"No model can be built from config.json ({cause}): repair it.") from error
        body = self.module.model
        self.layers: dict[int, Module] = {index: body.layers[index] for index in span.layers}
        for index in range(config.num_layers):
            if index not in self.layers:
                body.layers[index] = nn.Identity()
        for block in map(feed_forward_of, self.layers.values()):
            for name in empty_shared_experts_of(block):
                setattr(block, name, NoSharedExperts(dict(getattr(block, name).named_children())))
        self.embedding_key = next(f"model.{name}.weight" for name in EMBEDDINGS if hasattr(body, name))
        if span.first > 0:
            _drop(body, *LAYER_INPUTS, *(() if keep_embedding else EMBEDDINGS))
        if span.last < config.num_layers - 1:
            _drop(body, *STREAM_MERGERS, *FINAL_NORMS)
            self.module.lm_head = None
        self.embedding: Module = child_of(body, *EMBEDDINGS)
        self.stream_merger: Module = child_of(body, *STREAM_MERGERS)
        self.final_norm: Module = child_of(body, *FINAL_NORMS)
        self.draft_head: DraftHead | None = None
        self._map_tables()
        # These follow from the config, so a checkpoint need not hold them.
        self.computed = {key for key, tensor in self.module.state_dict().items() if not tensor.is_meta}
        self._keep_float32()
        self.scanned_files: set[FileVersion] = set()  # of the latest update, whose values were found finite
        self.tied = False  # whether the head and the embeddings are one tensor
        self.embedding_scale: float = getattr(config.text, "embedding_multiplier", 1.0)
        if config.option("mup_enabled"):
            self.embedding_scale = config.text.hidden_size**0.5
        self.logit_divisor: float = getattr(config.text, "logits_scaling", 1.0) / (config.option("logit_scale") or 1)
        self.logit_cap: float | None = config.option("final_logit_softcapping")

    def _map_tables(self) -> None:
        for ngram in filter(None, map(ngram_of, self.layers.values())):
            hashing = ngram.ple_embedding
            hf.compute_buffers(self.module, hashing, [name for name, _ in hashing.named_buffers()])
            hashing.ngram_embedding = MappedTable(hashing.ngram_embedding)
        self.tables = {  # by the key that each would have in the `state_dict`
            f"{name}.weight": module for name, module in self.module.named_modules() if isinstance(module, MappedTable)
        }

    def _keep_float32(self) -> None:
        """Routers are float32 in every family: experts' scores differ by less than half precision's rounding.

        That holds whatever a checkpoint or a later update stores, and costs little, since routers are small.
        """
        tensors = self.module.state_dict(keep_vars=True)
        for key in hf.kept_in_float32(self.module, self.dtype):
            tensors[key].data = tensors[key].data.float()
        if self.config.family.float32_head and self.module.lm_head is not None:
            self.module.lm_head.float()
        for block in map(feed_forward_of, self.layers.values()):
            router = router_of(block)
            if router is None:
                continue
            router.float().register_forward_pre_hook(_input_to_float32)
            bias = correction_bias_of(block)
            if bias is not None:
                bias.data = bias.data.float()

    def tensors(self) -> dict[str, Tensor]:
        """What a checkpoint must fill, by `state_dict` key."""
        tensors = self.module.state_dict()
        if self.tied:
            del tensors[HEAD]
        return tensors

    @property
    def weight_bytes(self) -> int:
        own = sum(tensor.nbytes for tensor in self.tensors().values())
        return own + (self.draft_head.weight_bytes if self.draft_head else 0)

    def experts(self) -> Iterator[tuple[str, Module]]:
        """Each layer's routed experts, with their name in the `state_dict`."""
        found = {experts_of(feed_forward_of(layer)) for layer in self.layers.values()}
        return ((name, module) for name, module in self.module.named_modules() if module in found)

    @property
    def expert_bytes(self) -> int:
        own = sum(tensor.nbytes for _, experts in self.experts() for tensor in experts.state_dict().values())
        return own + (self.draft_head.expert_bytes if self.draft_head else 0)

    def keep_experts_on_host(self, setting: ExpertsSetting) -> None:
        """Those of all layers, or of the first so many that have any. `allocate` then leaves them off the GPU."""
        count = None if setting == "cpu" else setting
        for _, experts in list(self.experts())[:count]:
            keep_in_host_memory(experts)

    @property
    def host_layers(self) -> list[int]:
        return [index for index, layer in self.layers.items() if in_host_memory(experts_of(feed_forward_of(layer)))]

    def _host_tensors(self) -> dict[str, Tensor]:
        prefixes = tuple(f"{name}." for name, experts in self.experts() if in_host_memory(experts))
        return {key: tensor for key, tensor in self.tensors().items() if key.startswith(prefixes)}

    @property
    def host_bytes(self) -> int:
        """The part of `weight_bytes` that stays in host memory."""
        own = sum(tensor.nbytes for tensor in self._host_tensors().values())
        return own + (self.draft_head.host_bytes if self.draft_head else 0)

    def expert_matrices(self) -> Iterator[tuple[str, LinearSpec]]:
        """The matrices of those experts, with their key in the `state_dict`."""
        for name, experts in self.experts():
            for leaf, linear in zip(expert_matrix_names(experts), expert_matrices_of(experts)):
                yield f"{name}.{leaf}", linear

    def replace(self, name: str, module: nn.Module) -> None:
        """Puts `module` in the place of the parameter or submodule with this dotted name."""
        parent_name, _, leaf = name.rpartition(".")
        parent = self.module.get_submodule(parent_name)
        if isinstance(getattr(parent, leaf), Tensor):
            delattr(parent, leaf)  # torch refuses to assign a module to a parameter's name
        setattr(parent, leaf, module)

    def allocate(self, device: torch.device) -> None:
        self.device = device
        transposed = {name for name, linear in self.expert_matrices() if linear.transposed}
        on_host = self._host_tensors().keys()
        tensors = {}
        for key, meta in self.tensors().items():
            place = torch.device("cpu") if key in on_host else device
            if key in self.computed:
                tensors[key] = meta.to(place)
            elif key in transposed:  # kernels read [experts, out, in], so the family gets a transposed view of that
                tensors[key] = zeros(tuple(meta.mT.shape), meta.dtype, place).mT
            else:
                tensors[key] = zeros(tuple(meta.shape), meta.dtype, place)
        if self.tied:
            tensors[HEAD] = tensors[self.embedding_key]
        self.module.load_state_dict(tensors, assign=True)
        for prefix, module in self.module.named_modules():  # the buffers that no checkpoint holds, such as the rope's
            for name, buffer in module.named_buffers(recurse=False):
                if f"{prefix}.{name}" not in on_host:
                    setattr(module, name, buffer.to(device))
        if self.draft_head:
            self.draft_head.allocate(device)


def _drop(body: Module, *names: str) -> None:
    for name in names:
        if hasattr(body, name):
            setattr(body, name, None)


def _input_to_float32(router: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return inputs[0].float(), *inputs[1:]


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On the CPU, memory comes from numpy, which asks for huge pages and touches nothing until it is used."""
    if device.type != "cpu" or 0 in shape:
        return torch.zeros(shape, dtype=dtype, device=device)
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + PAGE_BYTES, np.uint8)
    skip = -memory.ctypes.data % PAGE_BYTES  # aligned, since the hardware prefetches within a page
    return torch.from_numpy(memory[skip : skip + size]).view(dtype).view(shape)
