"""Fills a layer range from a checkpoint: maps each key, keeps the range's, and requires that nothing is left out."""

import logging
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from shards.checkpoint.config import ModelConfig
from shards.checkpoint.finite import require_finite
from shards.checkpoint.formats import PREQUANTIZED, SCALE_SUFFIXES, PrequantizedWeight, QuantizedWeight, weight_name
from shards.checkpoint.tensors import Checkpoint, Shape
from shards.model import hf
from shards.model.layer_range import EMBEDDING, HEAD, FileVersion, LayerRange
from shards.protocol.errors import SetupError

log = logging.getLogger("lapstrake")
PROGRESS_SECONDS = 2

Destination = Tensor | QuantizedWeight
Quantize = Callable[[str, Tensor, Tensor, Tensor], None]  # format name and values, then the codes and scales to fill


class Scales(NamedTuple):
    key: str  # on disk
    format: type[PrequantizedWeight]


class SourceTensor(NamedTuple):
    """A tensor of the checkpoint, and where it goes."""

    key: str  # on disk
    scales: Scales | None
    target: hf.Target


class LoadPlan:
    """Made from key names alone. `validate` then reads the files, and only `fill` changes a weight."""

    def __init__(self, model: LayerRange, checkpoint: Checkpoint, quantize: Quantize) -> None:
        self.model = model
        self.checkpoint = checkpoint
        self.quantize = quantize
        self.quantization = model.config.quantization
        if checkpoint.source is not model.config.source:
            model.config.require_same(ModelConfig.read(checkpoint.source))
        sources = self._map_keys()
        if model.device.type == "meta":
            self._tie_head(sources)
            self._keep_experts_quantized(sources)
        self.sources = {name: sources.get(name, []) for name in self._destinations()}  # by `state_dict` key
        self._require_complete()
        self._refuse_leftovers(sources)
        has_own_head = sources[HEAD] is not sources[EMBEDDING]
        self._redundant_head = sources[HEAD] if model.tied and has_own_head else []

    def validate(self) -> None:
        """Fetches the range's files, and checks every shape and dtype against their headers.

        For an update it also checks the values, since `fill` would find a NaN only after overwriting old weights.
        """
        for name, destination in self._destinations().items():
            for source in self.sources[name]:
                self._check_header(source, destination)
        if self.model.device.type != "meta":
            self._check_values()
        for head in self._redundant_head:
            self._require_equal(head.key, self.sources[EMBEDDING][0].key)

    def fill(self) -> None:
        copies = self._in_file_order()
        logged_at = time.monotonic()
        for done, (source, destination) in enumerate(copies):
            self._copy(source, destination)
            if time.monotonic() - logged_at > PROGRESS_SECONDS:
                logged_at = time.monotonic()
                log.info("Loading layers %s: %d%%", self.model.span, 100 * done // len(copies))

    # Planning, from key names.

    def _map_keys(self) -> dict[str, list[SourceTensor]]:
        target_of = hf.key_mapper(self.model.module)
        sources = defaultdict(list)
        for key in self.checkpoint.files:
            layer = re.search(r"\blayers\.(\d+)\.", key)
            outside_range = layer is not None and int(layer[1]) not in self.model.layers
            if outside_range or key.endswith(SCALE_SUFFIXES):
                continue
            target = target_of(weight_name(key))
            sources[target.key].append(SourceTensor(key, self._find_scales(key), target))
        if self.model.config.text.tie_word_embeddings and not (HEAD in sources and EMBEDDING in sources):
            tied = sources[EMBEDDING] or sources[HEAD]  # savers keep either name
            sources[HEAD] = tied
            sources[EMBEDDING] = tied
        return sources

    def _find_scales(self, key: str) -> Scales | None:
        """The format that config.json names is tried first, since two formats may name their scales alike."""
        declared = [self.quantization.format] if self.quantization else []
        for name in (*declared, *PREQUANTIZED):
            scale_key = PREQUANTIZED[name].find_scales(key, self.checkpoint.files)
            if scale_key:
                return Scales(scale_key, PREQUANTIZED[name])
        return None

    def _tie_head(self, sources: dict[str, list[SourceTensor]]) -> None:
        model = self.model
        holds_both_ends = len(model.layers) == model.config.num_layers
        stored_once = sources[HEAD] is sources[EMBEDDING]
        model.tied = holds_both_ends and stored_once and isinstance(model.module.lm_head.weight, Tensor)

    def _keep_experts_quantized(self, sources: dict[str, list[SourceTensor]]) -> None:
        """Experts stay in the checkpoint's format. All other quantised tensors are dequantised as they load."""
        if self.quantization is None:
            return
        format = PREQUANTIZED[self.quantization.format]
        for name, experts in list(self.model.expert_matrices()):
            if not sources[name] or not all(source.scales for source in sources[name]):
                continue
            if experts.transposed != format.transposed_experts:
                raise SetupError(
                    f"{format.name} experts are not served for {self.model.config.text.model_type}: "
                    "use the family's own quantised or unquantised checkpoint."
                )
            self.model.replace(name, format(tuple(experts.matrix.shape), self.quantization.block))

    def _destinations(self) -> dict[str, Destination]:
        destinations: dict[str, Destination] = {}
        for key, tensor in self.model.tensors().items():
            module_name = key.rpartition(".")[0]
            module = self.model.module.get_submodule(module_name)
            if isinstance(module, QuantizedWeight):
                destinations[module_name] = module
            else:
                destinations[key] = tensor
        return destinations

    def _require_complete(self) -> None:
        try:
            for name, destination in self._destinations().items():
                if 0 not in destination.shape:  # empty tensors, as of zero shared experts, may be left out
                    _require_filled_once(name, destination.shape[0], self.sources[name])
        except SetupError as error:
            unlisted = self.checkpoint.unlisted_key()
            if unlisted is None:
                raise
            raise SetupError(f"{error} The index is stale, since its files also hold {unlisted}: replace it.") from None

    def _refuse_leftovers(self, sources: dict[str, list[SourceTensor]]) -> None:
        """A weight or bias that a layer has no place for means that the config describes another model."""
        for name, found in sources.items():
            if found and name not in self.sources and re.fullmatch(r"model\.layers\.\d+\..*\.(weight|bias)", name):
                raise SetupError(f"The tensor {found[0].key} has no place in the model: correct config.json.")

    # Validation, which changes no weight.

    def _check_header(self, source: SourceTensor, destination: Destination) -> None:
        dtype = self.checkpoint.locate(source.key).dtype
        if dtype.itemsize == 1:  # codes
            fits = source.scales is not None and self.quantization is not None
        else:
            fits = source.scales is None and not isinstance(destination, PrequantizedWeight)
        if not fits:
            raise SetupError(
                f"The tensor {source.key} is {dtype} {'with' if source.scales else 'without'} scales, "
                "which does not fit the model's quantisation: restore the checkpoint and its config.json."
            )
        if source.scales:
            self._as_stored(source, destination).check(self.checkpoint, source.key, source.scales.key)
        elif dtype.is_floating_point:
            self.checkpoint.require_shape(source.key, _part_shape(destination, source.target))
        else:
            raise SetupError(f"The tensor {source.key} is {dtype}, which is not served: convert it.")

    def _check_values(self) -> None:
        """Reads every value. An update is validated several times, so the model remembers which files passed."""
        copies = self._in_file_order()
        keys = [source.key for source, _ in copies]
        keys += [source.scales.key for source, _ in copies if source.scales]
        paths = {self.checkpoint.locate(key).path for key in keys}
        files = {FileVersion.of(path) for path in paths}
        if files == self.model.scanned_files:
            return
        for source, destination in copies:
            read = self._read_codes if isinstance(destination, PrequantizedWeight) else self._read_values
            for _ in read(source, destination):
                pass
        self.model.scanned_files = files

    def _require_equal(self, head_key: str, embedding_key: str) -> None:
        """An update may store a head that this shard holds as one tensor with the embeddings."""
        head = self.checkpoint.locate(head_key)
        embedding = self.checkpoint.locate(embedding_key)
        alike = head.dtype == embedding.dtype and head.shape == embedding.shape
        pairs = zip(self.checkpoint.slices(head_key), self.checkpoint.slices(embedding_key))
        if not alike or not all(torch.equal(one, other) for (_, one), (_, other) in pairs):
            raise SetupError(f"The tensor {head_key} differs from {embedding_key}, to which it is tied: remove it.")

    # Reading and copying.

    def _in_file_order(self) -> list[tuple[SourceTensor, Destination]]:
        """Every copy to make, in the order that reads each file once, front to back."""

        def position(copy: tuple[SourceTensor, Destination]) -> tuple[object, int]:
            stored = self.checkpoint.locate(copy[0].key)
            return stored.path, stored.offset

        destinations = self._destinations()
        copies = [(source, destinations[name]) for name, sources in self.sources.items() for source in sources]
        return sorted(copies, key=position)

    def _copy(self, source: SourceTensor, destination: Destination) -> None:
        if isinstance(destination, Tensor):
            part = _part(destination, source.target)
            for rows, values in self._read_values(source, destination):
                part[rows].copy_(values)
            return
        codes = _part(destination.codes, source.target)
        scales = _part(destination.scales, source.target)
        if isinstance(destination, PrequantizedWeight):
            for rows, stored_codes, stored_scales in self._read_codes(source, destination):
                codes[rows].copy_(stored_codes)
                scales[rows].copy_(stored_scales)
        else:
            for rows, values in self._read_values(source, destination):
                self.quantize(destination.name, values, codes[rows], scales[rows])

    def _read_values(self, source: SourceTensor, destination: Destination) -> Iterator[tuple[slice, Tensor]]:
        """Slices of the first axis, dequantised if need be, and finite in the dtype that will hold them."""
        held_as = destination.dtype if isinstance(destination, Tensor) else torch.float32
        slices: Iterator[tuple[slice, Tensor]]
        if source.scales:
            decode = self._as_stored(source, destination).decode
            slices = ((rows, decode(codes, scales)) for rows, codes, scales in self._read_codes(source, destination))
        else:
            slices = self.checkpoint.slices(source.key)
        for rows, values in slices:
            require_finite(source.key, values, held_as)
            yield rows, values

    def _read_codes(self, source: SourceTensor, destination: Destination) -> Iterator[tuple[slice, Tensor, Tensor]]:
        assert source.scales is not None
        return self._as_stored(source, destination).read(self.checkpoint, source.key, source.scales.key)

    def _as_stored(self, source: SourceTensor, destination: Destination) -> PrequantizedWeight:
        """A weight with the format and shape that `source` must have. It stays on the meta device."""
        assert source.scales is not None and self.quantization is not None
        format = type(destination) if isinstance(destination, PrequantizedWeight) else source.scales.format
        return format(_part_shape(destination, source.target), self.quantization.block)


def _part(tensor: Tensor, target: hf.Target) -> Tensor:
    if target.expert is None:
        return tensor
    return tensor[target.expert].chunk(target.parts)[target.part]


def _part_shape(destination: Destination, target: hf.Target) -> Shape:
    if target.expert is None:
        return tuple(destination.shape)
    _, rows, *rest = destination.shape
    return (rows // target.parts, *rest)


def _require_filled_once(name: str, num_experts: int, sources: list[SourceTensor]) -> None:
    """Requires one tensor for the whole destination, or else one for each part of each expert."""
    if not sources:
        raise SetupError(f"The checkpoint has no tensor for {name}: restore it, or correct config.json.")
    whole = any(source.target.expert is None for source in sources)
    filled_by: dict[tuple[int | None, int] | None, str] = {}
    for key, _, target in sources:
        slot = None if whole else (target.expert, target.part)
        if slot in filled_by:
            raise SetupError(f"Both {filled_by[slot]} and {key} would fill {name}: remove one from the checkpoint.")
        if (target.expert or 0) >= num_experts:
            raise SetupError(f"The tensor {key} is beyond the model's {num_experts} experts: correct config.json.")
        filled_by[slot] = key
    if whole:
        return
    for expert in range(num_experts):
        if any((expert, part) not in filled_by for part in range(sources[0].target.parts)):
            raise SetupError(f"The checkpoint lacks a tensor for expert {expert} of {name}: restore it.")
