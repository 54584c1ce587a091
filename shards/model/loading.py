"""Fills a layer range from a checkpoint: map each key, keep the range's, and demand that nothing is left out."""

import logging
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from shards.checkpoint.config import ModelConfig
from shards.checkpoint.finite import EXPONENTS, require_finite
from shards.checkpoint.formats import MXFP4_GROUP, QuantizedWeight
from shards.checkpoint.quant_config import FP8_SCALES, SCALE_SUFFIXES
from shards.checkpoint.tensors import Checkpoint
from shards.model import hf
from shards.model.describe import EXPERT_MATRICES
from shards.model.layer_range import LayerRange
from shards.model.quantization import convert
from shards.protocol.errors import SetupError

log = logging.getLogger("lapstrake")
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


class Piece(NamedTuple):
    key: str  # on disk
    scale: str | None  # on-disk key of its scales
    target: hf.Target


class LoadPlan:
    """Made from key names alone. `validate` then reads the files, and only `fill` changes a weight."""

    def __init__(self, model: LayerRange, checkpoint: Checkpoint) -> None:
        self.model = model
        self.checkpoint = checkpoint
        self.quantization = model.config.quantization
        if checkpoint.source is not model.config.source:
            model.config.require_same(ModelConfig.read(checkpoint.source))
        pieces = self._map()
        if model.device.type == "meta":
            self._shape_model(pieces)
        self.pieces = {name: pieces.get(name, []) for name in self._destinations()}
        try:
            for name, destination in self._destinations().items():
                if 0 not in destination.shape:  # as with no shared experts, whose empty tensors may be left out
                    _require_once(name, destination.shape[0], self.pieces[name])
        except SetupError as error:
            if key := checkpoint.unlisted_key():
                raise SetupError(f"{error} The index is stale, since its files also hold {key}: replace it.") from None
            raise
        self._refuse_leftovers(pieces)
        self._second_head = pieces[HEAD] if model.tied and pieces[HEAD] is not pieces[EMBEDDING] else []

    def _map(self) -> dict[str, list[Piece]]:
        target_of = hf.key_mapper(self.model.module)
        keys = self.checkpoint.files
        pieces = defaultdict(list)
        for key in keys:
            layer = re.search(r"\blayers\.(\d+)\.", key)
            if (layer and int(layer[1]) not in self.model.layers) or key.endswith(SCALE_SUFFIXES):
                continue
            stem = key.removesuffix("_blocks")
            scales = [f"{stem}_scales"] if stem != key else [key + suffix for suffix in FP8_SCALES]
            target = target_of(stem)
            pieces[target.key].append(Piece(key, next((name for name in scales if name in keys), None), target))
        if self.model.config.text.tie_word_embeddings and not (HEAD in pieces and EMBEDDING in pieces):
            pieces[HEAD] = pieces[EMBEDDING] = pieces[EMBEDDING] or pieces[HEAD]  # savers keep either name
        return pieces

    def _shape_model(self, pieces: dict[str, list[Piece]]) -> None:
        """Ties the head, and swaps expert matrices that are compressed on disk for ones that stay so."""
        model = self.model
        whole = len(model.layers) == model.config.num_layers
        model.tied = whole and pieces[HEAD] is pieces[EMBEDDING] and isinstance(model.module.lm_head.weight, Tensor)
        for name, experts in list(model.experts()):
            for leaf in EXPERT_MATRICES:
                found = pieces[f"{name}.{leaf}"]
                if self.quantization and found and all(piece.scale for piece in found):
                    if experts.is_transposed != (self.quantization.format == "mxfp4"):
                        raise SetupError(
                            f"{self.quantization.format} experts are not served for {model.config.text.model_type}: "
                            "use the family's own quantised or unquantised checkpoint."
                        )
                    weight = getattr(experts, leaf)
                    shape = tuple((weight.mT if experts.is_transposed else weight).shape)
                    format, block = self.quantization
                    group = MXFP4_GROUP if format == "mxfp4" else block[1] if block else shape[-1]
                    delattr(experts, leaf)
                    setattr(experts, leaf, QuantizedWeight(format, shape, group))

    def _destinations(self) -> dict[str, Tensor | QuantizedWeight]:
        found: dict[str, Tensor | QuantizedWeight] = {}
        for key, tensor in self.model.tensors().items():
            owner = key.rpartition(".")[0]
            module = self.model.module.get_submodule(owner)
            found.update({owner: module} if isinstance(module, QuantizedWeight) else {key: tensor})
        return found

    def _refuse_leftovers(self, pieces: dict[str, list[Piece]]) -> None:
        """A weight or bias that a layer has no place for means that the config describes another model."""
        for name, found in pieces.items():
            if found and name not in self.pieces and re.fullmatch(r"model\.layers\.\d+\..*\.(weight|bias)", name):
                raise SetupError(f"The tensor {found[0].key} has no place in the model: correct config.json.")

    def validate(self) -> None:
        """Fetches the range's files, and checks every shape and type against their headers.

        For an update it also checks the values, since `fill` would find a NaN only after overwriting old weights.
        """
        for name, destination in self._destinations().items():
            for piece in self.pieces[name]:
                format = destination.format if isinstance(destination, QuantizedWeight) else None
                mxfp4 = format == "mxfp4"
                shape = _piece_shape(destination.shape, piece.target)
                self._check_type(piece, format in ("fp8", "mxfp4"), mxfp4)
                stored = (*shape[:-1], shape[-1] // MXFP4_GROUP, MXFP4_GROUP // 2) if mxfp4 else shape
                _require_shape(piece.key, self.checkpoint.locate(piece.key).shape, stored)
                if piece.scale:
                    self._check_scales(piece.scale, shape, mxfp4)
        if self.model.device.type != "meta":
            self._scan()
        for head in self._second_head:
            self._require_equal(head.key, self.pieces[EMBEDDING][0].key)

    def _scan(self) -> None:
        """Reads every value. An update is validated several times, so the model remembers which files passed."""
        work = self._work()
        paths = {self.checkpoint.locate(key).path for piece, _ in work for key in (piece.key, piece.scale) if key}
        files = {(path, (stat := path.stat()).st_ino, stat.st_size, stat.st_ctime_ns) for path in paths}
        if files != self.model.scanned_files:
            for piece, destination in work:
                for _ in self._slices(piece, destination):
                    pass
            self.model.scanned_files = files

    def _check_type(self, piece: Piece, packed: bool, mxfp4: bool) -> None:
        dtype = self.checkpoint.locate(piece.key).dtype
        compressed = dtype.itemsize == 1
        if compressed != bool(piece.scale) or (packed and not compressed) or (compressed and not self.quantization):
            raise SetupError(
                f"The tensor {piece.key} is {dtype} {'with' if piece.scale else 'without'} scales, "
                "which does not fit the model's quantisation: restore the checkpoint and its config.json."
            )
        if not (dtype == (torch.uint8 if mxfp4 else torch.float8_e4m3fn) if compressed else dtype.is_floating_point):
            raise SetupError(f"The tensor {piece.key} is {dtype}, which is not served: convert it.")

    def _check_scales(self, key: str, shape: tuple[int, ...], mxfp4: bool) -> None:
        """`shape` is that of the values they scale."""
        _, _, dtype, grid = self.checkpoint.locate(key)
        if len(shape) < 2 or (dtype not in EXPONENTS and (mxfp4 or not dtype.is_floating_point)):
            raise SetupError(f"The tensor {key} holds {dtype} scales of a kind that is not served: convert it.")
        rows, columns = (1, MXFP4_GROUP) if mxfp4 else self._block or (1, shape[-1])
        if mxfp4 or self._block or grid not in ((), (1,), (1, 1)):  # else one scale serves the whole tensor
            wanted = (*shape[:-2], -(-shape[-2] // rows), -(-shape[-1] // columns))
            _require_shape(key, grid if len(grid) > 1 or self._block else (*grid, 1), wanted)

    def _require_equal(self, head: str, embedding: str) -> None:
        """An update may spell out a head that this shard holds as one tensor with the embeddings."""
        checkpoint = self.checkpoint
        alike = checkpoint.locate(head)[2:] == checkpoint.locate(embedding)[2:]
        pairs = zip(checkpoint.slices(head), checkpoint.slices(embedding))
        if not alike or not all(torch.equal(one, other) for (_, one), (_, other) in pairs):
            raise SetupError(f"The tensor {head} differs from {embedding}, to which it is tied: remove it.")

    @property
    def _block(self) -> tuple[int, int] | None:
        return self.quantization.block if self.quantization else None

    def _work(self) -> list[tuple[Piece, Tensor | QuantizedWeight]]:
        """In the order that reads each file once, front to back."""
        destinations = self._destinations()
        work = [(piece, destinations[name]) for name, pieces in self.pieces.items() for piece in pieces]
        return sorted(work, key=lambda item: self.checkpoint.locate(item[0].key)[:2])

    def fill(self) -> None:
        work = self._work()
        told = time.monotonic()
        for done, (piece, destination) in enumerate(work):
            self._fill(piece, destination)
            if time.monotonic() - told > 2:
                told = time.monotonic()
                log.info("Loading layers %s: %d%%", self.model.span, 100 * done // len(work))

    def _fill(self, piece: Piece, destination: Tensor | QuantizedWeight) -> None:
        if not isinstance(destination, QuantizedWeight):
            for rows, data, _ in self._slices(piece, destination):
                _part(destination, piece.target)[rows].copy_(data)
            return
        codes = _part(destination.codes, piece.target)
        steps = _part(destination.scales, piece.target)
        for rows, data, scales in self._slices(piece, destination):
            if scales is None:
                convert(destination.format, data, codes[rows], steps[rows])
            else:
                codes[rows].copy_(data.view(codes[rows].shape))
                steps[rows].copy_(scales)

    def _slices(
        self, piece: Piece, destination: Tensor | QuantizedWeight
    ) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
        """Rows that are finite: their values, or their codes and scales where they stay compressed."""
        format = destination.format if isinstance(destination, QuantizedWeight) else None
        held_as = torch.float32 if isinstance(destination, QuantizedWeight) else destination.dtype
        scales = self._row_scales(piece, format or "fp8") if piece.scale else None
        for rows, data in self.checkpoint.slices(piece.key):
            if scales is not None and not format:
                columns = data.shape[-1]
                group = self._block[1] if self._block else columns
                data = data.float() * scales[rows].repeat_interleave(group, -1)[..., :columns]
            if format != "mxfp4":  # all of its codes are numbers
                require_finite(piece.key, data, held_as)
            yield rows, data, scales[rows] if format and scales is not None else None

    def _row_scales(self, piece: Piece, format: str) -> Tensor:
        """[..., rows, groups]. Blocks come from the config: a grid cannot tell how large its ragged last one is."""
        assert piece.scale is not None
        scales = self.checkpoint.read(piece.scale)
        shape = self.checkpoint.locate(piece.key).shape
        require_finite(piece.scale, scales)
        if format == "mxfp4":
            return scales.view(torch.uint8)
        scales = torch.exp2(scales.view(torch.uint8).float() - 127) if scales.dtype in EXPONENTS else scales.float()
        if self._block:
            return scales.repeat_interleave(self._block[0], -2)[..., : shape[-2], :]
        return (scales if scales.ndim > 1 else scales.view(-1, 1)).expand(*shape[:-1], 1)


def _part(tensor: Tensor, target: hf.Target) -> Tensor:
    return tensor if target.expert is None else tensor[target.expert].chunk(target.parts)[target.part]


def _piece_shape(shape: tuple[int, ...], target: hf.Target) -> tuple[int, ...]:
    return tuple(shape) if target.expert is None else (shape[1] // target.parts, *shape[2:])


def _require_shape(key: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if found != wanted:
        raise SetupError(
            f"The tensor {key} has shape {list(found)}, but config.json implies {list(wanted)}: make them agree."
        )


def _require_once(name: str, experts: int, pieces: list[Piece]) -> None:
    if not pieces:
        raise SetupError(f"The checkpoint has no tensor for {name}: restore it, or correct config.json.")
    whole = any(piece.target.expert is None for piece in pieces)
    filled: dict[object, str] = {}
    for key, _, target in pieces:
        slot = None if whole else (target.expert, target.part)
        if slot in filled:
            raise SetupError(f"Both {filled[slot]} and {key} would fill {name}: remove one from the checkpoint.")
        if (target.expert or 0) >= experts:
            raise SetupError(f"The tensor {key} is beyond the model's {experts} experts: correct config.json.")
        filled[slot] = key
    for expert in range(0 if whole else experts):
        if any((expert, part) not in filled for part in range(pieces[0].target.parts)):
            raise SetupError(f"The checkpoint lacks a tensor for expert {expert} of {name}: restore it.")
