"""Fills a layer range from a checkpoint: maps each key, keeps the range's, and requires that nothing is left out."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from shards.checkpoint.config import ModelConfig
from shards.checkpoint.encodings import common_encoding
from shards.checkpoint.finite import require_finite
from shards.checkpoint.formats import GroupedWeight, QuantizedWeight
from shards.checkpoint.layouts import LAYOUTS, Slices, StoredWeight
from shards.checkpoint.quantized_keys import (
    TRANSPOSED_SCALES_SUFFIX,
    UNUSED_SUFFIXES,
    QuantizedKeys,
    find_keys,
    weight_name,
)
from shards.checkpoint.tensors import Checkpoint, Shape
from shards.model import hf
from shards.model.layer_range import HEAD, FileVersion, LayerRange
from shards.model.mapped_table import TableSource
from shards.model.quantization import StoredAs, keep_quantized
from shards.protocol.errors import SetupError

log = logging.getLogger("lapstrake")

Destination = Tensor | QuantizedWeight
Quantize = Callable[[str, Tensor, Tensor, Tensor], None]  # format name and values, then the codes and scales to fill


class SourceTensor(NamedTuple):
    """A tensor of the checkpoint, and where it goes."""

    key: str  # on disk
    quantized: QuantizedKeys | None
    target: hf.Target

    @property
    def keys(self) -> list[str]:
        """Of all the tensors that it takes."""
        return list(filter(None, self.quantized or [self.key]))


class LoadPlan:
    """Made from key names alone. `validate` then reads the files, and only `fill` changes a weight."""

    def __init__(self, model: LayerRange, checkpoint: Checkpoint, quantize: Quantize) -> None:
        self.model = model
        self.checkpoint = checkpoint
        self.quantize = quantize
        self.quantization = model.config.quantization
        self.draft_plan: LoadPlan | None = None  # of the range's draft head, where the checkpoint has one
        self._require_same_model()
        sources = self._map_keys()
        if model.device.type == "meta":
            self._tie_head(sources)
            self._keep_quantized(sources)
        self.sources = {name: sources.get(name, []) for name in self._destinations()}  # by `state_dict` key
        self._require_complete()
        self.tables = [self._table_source(name, sources) for name in model.tables]
        self._stray_biases = self._refuse_leftovers(sources)
        has_own_head = sources[HEAD] is not sources[model.embedding_key]
        self._redundant_head = sources[HEAD] if model.tied and has_own_head else []

    @property
    def mapped_bytes(self) -> dict[int, int]:
        """By layer: the size of the tables that stay on disk."""
        return {int(name.split(".")[2]): table.nbytes for name, table in zip(self.model.tables, self.tables)}

    def validate(self) -> None:
        """Fetches the range's files, and checks every shape and dtype against their headers.

        For an update it also checks the values, since `fill` would find a NaN only after overwriting old weights.
        """
        keys = [key for sources in self.sources.values() for source in sources for key in source.keys]
        keys += [key for table in self.tables for key in table.keys]
        self.checkpoint.download([*keys, *self._stray_biases], f"Downloading layers {self.model.span}")
        # Once more: only a file tells the dtype of its scales, which had to be assumed while it was on the hub.
        expanded = self._keep_quantized(defaultdict(list, self.sources)) if self.model.device.type == "meta" else []
        for name, destination in self._destinations().items():
            for source in self.sources[name]:
                self._check_header(source, destination)
        for key in self._stray_biases:
            if self.checkpoint.read(key).any():
                raise SetupError(f"The tensor {key} has no place in the model: correct config.json.")
        if expanded:
            log.warning(
                "%s and %d more matrices are held in %s: they are fused with weights of another format",
                expanded[0],
                len(expanded) - 1,
                self.model.dtype,
            )
        for table in self.tables:
            table.validate()
        if self.model.device.type != "meta":
            self._check_values()
        for head in self._redundant_head:
            self._require_equal(head.key, self.sources[self.model.embedding_key][0].key)
        if self.draft_plan:
            self.draft_plan.validate()

    def fill(self) -> None:
        copies = self._in_file_order()
        with self.checkpoint.reading_ahead([source.key for source, _ in copies], f"Loading layers {self.model.span}"):
            for source, destination in copies:
                self._copy(source, destination)
        for table in self.tables:
            table.attach()
        if self.draft_plan:
            self.draft_plan.fill()

    # Planning, from key names.

    def _require_same_model(self) -> None:
        if self.checkpoint.source is not self.model.config.source:
            self.model.config.require_same(ModelConfig.read(self.checkpoint.source))

    def _candidates(self) -> dict[str, str]:
        """The keys on disk that may be the range's, each with the name to map."""
        return {key: key for key in self.checkpoint.files if self._may_be_in_range(key)}

    def _map_keys(self) -> dict[str, list[SourceTensor]]:
        model = self.model
        target_of = hf.key_mapper(model.module, model.config.family.key_rules)
        names = self._candidates()
        quantized = {key: find_keys(key, self.checkpoint.files) for key in names}
        beside_codes = {key for found in quantized.values() if found for key in found[1:]}
        sources = defaultdict(list)
        for key, found in quantized.items():
            if key in beside_codes or key.endswith(UNUSED_SUFFIXES):
                continue
            target = target_of(weight_name(names[key]))
            if self._may_be_in_range(target.key):
                sources[target.key].append(SourceTensor(key, found, target))
        embedding = model.embedding_key
        if model.config.text.tie_word_embeddings and not (HEAD in sources and embedding in sources):
            tied = sources[embedding] or sources[HEAD]  # savers keep either name
            sources[HEAD] = tied
            sources[embedding] = tied
        return sources

    def _may_be_in_range(self, key: str) -> bool:
        layer = re.search(r"\blayers\.(\d+)\.", key)
        return layer is None or int(layer[1]) in self.model.layers

    def _table_source(self, name: str, sources: dict[str, list[SourceTensor]]) -> TableSource:
        shards = sorted(sources.pop(name, []), key=lambda source: source.target.part)
        missing = next((number for number, source in enumerate(shards) if source.target.part != number), None)
        if not shards or missing is not None:
            raise SetupError(f"The checkpoint has no tensor for shard {missing or 0} of {name}: restore it.")
        scale = next((source.key for source in sources[f"{name}_scale"]), None)
        if shards[0].quantized:
            scale = shards[0].quantized.scales
        return TableSource(self.model.tables[name], self.checkpoint, [source.key for source in shards], scale)

    def _tie_head(self, sources: dict[str, list[SourceTensor]]) -> None:
        model = self.model
        holds_both_ends = model.embedding is not None and model.module.lm_head is not None
        stored_once = sources[HEAD] is sources[model.embedding_key]
        model.tied = holds_both_ends and stored_once and isinstance(model.module.lm_head.weight, Tensor)

    def _keep_quantized(self, sources: dict[str, list[SourceTensor]]) -> list[str]:
        """As `keep_quantized`. In a checkpoint that is FP8 throughout, only the experts stay so."""
        if self.quantization is None:
            return []
        self._refuse_requantized_stacks(sources, self.quantization.format)

        def stored_as(name: str, shape: Shape) -> StoredAs:
            found = [] if name == HEAD and self.model.tied else sources[name]
            encodings = {self._stored(each, shape).encoding if each.quantized else None for each in found}
            return StoredAs(encodings or {None}, parts=found[0].target.parts if found else 1)

        return keep_quantized(self.model, stored_as, dense=self.quantization.format != "fp8")

    def _refuse_requantized_stacks(self, sources: dict[str, list[SourceTensor]], format: str) -> None:
        """Experts that transformers holds transposed are served only as gpt-oss's `_blocks`.

        Other tools split them into one module for each expert, or pack them along the other axis.
        """
        modules = tuple(f"{name}." for name, experts in self.model.experts() if experts.is_transposed)
        for source in (each for name, found in sources.items() if name.startswith(modules) for each in found):
            is_quantized = source.quantized or source.key.endswith(TRANSPOSED_SCALES_SUFFIX)
            if is_quantized and not source.key.endswith("_blocks"):
                raise SetupError(
                    f"{format} experts are not served for {self.model.config.text.model_type}: "
                    "use the family's own quantised or unquantised checkpoint."
                )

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
                optional = 0 in destination.shape or name in self.model.computed  # empty, as of zero shared experts
                if self.sources[name] or not optional:
                    _require_filled_once(name, destination.shape[0], self.sources[name])
        except SetupError as error:
            unlisted = self.checkpoint.unlisted_key()
            if unlisted is None:
                raise
            raise SetupError(f"{error} The index is stale, since its files also hold {unlisted}: replace it.") from None

    def _refuse_leftovers(self, sources: dict[str, list[SourceTensor]]) -> list[str]:
        """A weight or bias that a layer has no place for means that the config describes another model.

        But AutoGPTQ saves a bias of zeros for every layer that has none. Returns the keys that must be such.
        """
        stray_biases = []
        for name, found in sources.items():
            in_layer = re.fullmatch(r"model\.layers\.(\d+)\.(.*)\.(weight|bias)", name)
            if not found or not in_layer or name in self.sources or self._is_shared(int(in_layer[1]), in_layer[2]):
                continue
            key = found[0].key
            if key.removesuffix(".bias") + ".qweight" not in self.checkpoint.files:
                raise SetupError(f"The tensor {key} has no place in the model: correct config.json.")
            stray_biases.append(key)
        return stray_biases

    def _is_shared(self, layer: int, module: str) -> bool:
        """Whether the layer uses an earlier one's module instead. Checkpoints may hold its unused own."""
        config = self.model.config
        if ".indexer." in f"{module}.":
            return config.reuses_indices(layer)
        return config.kv_source(layer) != layer and module.startswith(("self_attn.k", "self_attn.v"))

    # Validation, which changes no weight.

    def _check_header(self, source: SourceTensor, destination: Destination) -> None:
        stored = self.checkpoint.locate(source.key)
        dtype = stored.dtype
        has_whole_elements = source.quantized is None or dtype == torch.float8_e4m3fn
        is_other_stack = len(stored.shape) == 3 and stored.shape != tuple(destination.shape)
        if source.target.transposable and has_whole_elements and is_other_stack:
            self._read_transposed(source)
        if _holds_integers(destination):
            if dtype not in (torch.int32, torch.int64):
                raise SetupError(f"The tensor {source.key} is {dtype}, but must hold integers: restore it.")
            self.checkpoint.require_shape(source.key, tuple(destination.shape))
            return
        if dtype.itemsize == 1 or weight_name(source.key) != source.key:  # codes
            fits = source.quantized is not None and self.quantization is not None and len(destination.shape) > 1
        else:
            fits = source.quantized is None and not isinstance(destination, GroupedWeight)
        if not fits:
            raise SetupError(
                f"The tensor {source.key} is {dtype} {'with' if source.quantized else 'without'} scales, "
                "which does not fit the model's quantisation: restore the checkpoint and its config.json."
            )
        if source.quantized:
            self._check_quantized(source, destination)
        elif dtype.is_floating_point:
            self.checkpoint.require_shape(source.key, _part_shape(destination, source.target))
        else:
            raise SetupError(f"The tensor {source.key} is {dtype}, which is not served: convert it.")

    def _check_quantized(self, source: SourceTensor, destination: Destination) -> None:
        stored = self._stored(source, _part_shape(destination, source.target))
        stored.check()
        if not isinstance(destination, GroupedWeight):
            return
        same_parts = destination.order is None or len(destination.part_rows) % source.target.parts == 0
        if not same_parts or common_encoding([stored.encoding, destination.encoding]) != destination.encoding:
            raise SetupError(
                f"The tensor {source.key} is not stored like the one that it would replace, for instance with scales "
                "of another dtype: save the weights as those that are served were."
            )

    def _read_transposed(self, source: SourceTensor) -> None:
        self.checkpoint.transposed.add(source.key)
        if source.quantized and len(self.checkpoint.locate(source.quantized.scales).shape) == 3:
            self.checkpoint.transposed.add(source.quantized.scales)

    def _check_values(self) -> None:
        """Reads every value. An update is validated several times, so the model remembers which files passed."""
        copies = self._in_file_order()
        paths = {self.checkpoint.locate(key).path for source, _ in copies for key in source.keys}
        files = {FileVersion.of(path) for path in paths}
        if files == self.model.scanned_files:
            return
        for source, destination in copies:
            read = self._read_packed if isinstance(destination, GroupedWeight) else self._read_values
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
        part = partial(_part, target=source.target)
        if isinstance(destination, GroupedWeight):
            for rows, packed in self._read_packed(source, destination):
                destination.store(part, rows, packed)
            return
        for rows, values in self._read_values(source, destination):
            if isinstance(destination, Tensor):
                part(destination)[rows].copy_(values)
            else:
                self.quantize(destination.name, values, part(destination.codes)[rows], part(destination.scales)[rows])

    def _read_values(self, source: SourceTensor, destination: Destination) -> Iterator[tuple[slice, Tensor]]:
        """Slices of the first axis, dequantised if need be, and finite in the dtype that will hold them."""
        held_as = destination.dtype if isinstance(destination, Tensor) else torch.float32
        slices: Iterator[tuple[slice, Tensor]]
        if source.quantized:
            stored = self._stored(source, _part_shape(destination, source.target))
            slices = ((rows, stored.encoding.decode(packed)) for rows, packed in stored.read())
        else:
            slices = self.checkpoint.slices(source.key)
        for rows, values in slices:
            if held_as.is_floating_point:
                require_finite(source.key, values, held_as)
            elif source.target.key.endswith(".tid2eid"):
                self._require_experts(source.key, values)
            yield rows, values

    def _require_experts(self, key: str, ids: Tensor) -> None:
        """Kernels index by a table of experts without checking bounds."""
        count = self.model.config.num_experts
        if ids.min() < 0 or ids.max() >= count:
            raise SetupError(f"The tensor {key} names an expert beyond the model's {count}: restore it.")

    def _read_packed(self, source: SourceTensor, destination: Destination) -> Slices:
        """Slices of the first axis, in the destination's encoding."""
        assert isinstance(destination, GroupedWeight)
        stored = self._stored(source, _part_shape(destination, source.target))
        return ((rows, destination.encoding.widen(packed, stored.encoding)) for rows, packed in stored.read())

    def _stored(self, source: SourceTensor, shape: Shape) -> StoredWeight:
        assert source.quantized is not None and self.quantization is not None
        scheme = self.quantization.scheme_of(source.quantized)
        return LAYOUTS[scheme.kind](self.checkpoint, source.quantized, scheme, shape)


def _holds_integers(destination: Destination) -> bool:
    return isinstance(destination, Tensor) and not destination.is_floating_point()


def _part(tensor: Tensor, target: hf.Target) -> Tensor:
    matrix = tensor if target.expert is None else tensor[target.expert]
    return matrix if target.parts == 1 else matrix.chunk(target.parts, target.axis)[target.part]


def _part_shape(destination: Destination, target: hf.Target) -> Shape:
    shape = list(destination.shape if target.expert is None else destination.shape[1:])
    shape[target.axis] //= target.parts
    return tuple(shape)


def _require_filled_once(name: str, num_experts: int, sources: list[SourceTensor]) -> None:
    """Requires one tensor for the whole destination, or else one for each part, of each expert if it has any."""
    if not sources:
        raise SetupError(f"The checkpoint has no tensor for {name}: restore it, or correct config.json.")
    whole = any(source.target.expert is None and source.target.parts == 1 for source in sources)
    filled_by: dict[tuple[int | None, int] | None, str] = {}
    for key, _, target in sources:
        slot = None if whole else (target.expert, target.part)
        if slot in filled_by:
            raise SetupError(f"Both {filled_by[slot]} and {key} would fill {name}: remove one from the checkpoint.")
        if target.expert is not None and target.expert >= num_experts:
            raise SetupError(f"The tensor {key} is beyond the model's {num_experts} experts: correct config.json.")
        filled_by[slot] = key
    if whole:
        return
    if sources[0].target.expert is None:
        if len(sources) < sources[0].target.parts:
            raise SetupError(f"The checkpoint lacks a tensor that joins {sources[0].key} in {name}: restore it.")
        return
    for expert in range(num_experts):
        if any((expert, part) not in filled_by for part in range(sources[0].target.parts)):
            raise SetupError(f"The checkpoint lacks a tensor for expert {expert} of {name}: restore it.")
