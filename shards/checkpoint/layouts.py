"""Reads a quantised weight as each tool lays it out, and repacks it without loss."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from shards.checkpoint.encodings import E8M0, Encoding, Packed, as_floats, pack, unpack
from shards.checkpoint.finite import EXPONENTS, require_finite
from shards.checkpoint.quantized_keys import QuantizedKeys
from shards.checkpoint.schemes import Scheme
from shards.checkpoint.tensors import Checkpoint, Shape
from shards.protocol.errors import SetupError
from shards.protocol.messages import cdiv

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
Slices = Iterator[tuple[slice, Packed]]


class StoredWeight(ABC):
    """The tensors that stand for a weight of `shape`, which is [..., rows, columns]."""

    def __init__(self, checkpoint: Checkpoint, keys: QuantizedKeys, scheme: Scheme, shape: Shape) -> None:
        self.checkpoint = checkpoint
        self.keys = keys
        self.scheme = scheme
        self.shape = shape
        self.columns = shape[-1]
        self.group = scheme.group or self.columns
        self.num_groups = cdiv(self.columns, self.group)

    @property
    @abstractmethod
    def encoding(self) -> Encoding:
        """It needs no file."""

    @abstractmethod
    def check(self) -> None:
        """Refuses tensors whose dtypes or shapes do not fit. It reads only headers."""

    @abstractmethod
    def read(self) -> Slices:
        """Slices of the first axis. Refuses NaN and infinity."""

    def _require_codes(self, key: str, dtypes: tuple[torch.dtype, ...], *shapes: Shape) -> None:
        dtype = self.checkpoint.locate(key).dtype
        if dtype not in dtypes:
            raise SetupError(
                f"The tensor {key} is {dtype}, but {self.scheme.label} is stored as {dtypes[0]}: "
                "restore the checkpoint and its config.json."
            )
        self._require_shape(key, *shapes)

    def _require_scales(self, key: str, dtypes: tuple[torch.dtype, ...], *shapes: Shape) -> None:
        dtype = self.checkpoint.locate(key).dtype
        if dtype not in dtypes:
            raise SetupError(f"The tensor {key} holds {dtype} scales of a kind that is not served: convert it.")
        self._require_shape(key, *shapes)

    def _require_shape(self, key: str, *shapes: Shape) -> None:
        if self.checkpoint.locate(key).shape not in shapes:
            self.checkpoint.require_shape(key, shapes[0])

    def _require_key(self, key: str | None, what: str) -> str:
        if key is None:
            raise SetupError(
                f"The tensor {self.keys.codes} lacks the {what} of {self.scheme}: "
                "restore the checkpoint and its config.json."
            )
        return key

    def _per_tensor_shapes(self) -> list[Shape]:
        """Of one number for each matrix of a stack, or for all."""
        experts = self.shape[:-2]
        return [experts, (*experts, 1, 1), (), (1,), (1, 1)]

    def _grid_shapes(self) -> list[Shape]:
        """Of scales that lie as the weights do. The block comes from the config: no grid tells a ragged last one."""
        *experts, rows, _ = self.shape
        grid = (*experts, cdiv(rows, self.scheme.block_rows), self.num_groups)
        if self.scheme.group:
            return [grid]
        return [grid, *([] if experts else [(rows,)]), *self._per_tensor_shapes()]

    def _by_row(self, grid: Tensor, width: int) -> Tensor:
        """Any of the shapes above, as [..., rows, width]."""
        if grid.ndim < 2:
            grid = grid.view(-1, *[1] * (len(self.shape) - 1))
        if self.scheme.block_rows > 1:
            grid = grid.repeat_interleave(self.scheme.block_rows, -2)[..., : self.shape[-2], :]
        return grid.expand(*self.shape[:-1], width)

    def _read_scales(self, key: str) -> Tensor:
        scales = self.checkpoint.read(key)
        require_finite(key, scales)
        return scales


class Fp8(StoredWeight):
    """FP8 and MXFP8: a byte for each weight. Scales may be floats or exponents; MXFP8's stay exponents."""

    @property
    def encoding(self) -> Encoding:
        return Encoding("e4m3", E8M0 if self.scheme.kind == "mxfp8" else torch.float32, self.group)

    def check(self) -> None:
        self._require_codes(self.keys.codes, (torch.float8_e4m3fn,), self.shape)
        dtypes = EXPONENTS if self.scheme.kind == "mxfp8" else (*FLOATS, torch.float64, *EXPONENTS)
        shapes = self._grid_shapes()
        if self.scheme.block_rows > 1 and len(self.shape) == 2:
            shapes += self._modelopt_grid_shapes(*shapes[0])
        self._require_scales(self.keys.scales, dtypes, *shapes)

    @staticmethod
    def _modelopt_grid_shapes(rows: int, columns: int) -> list[Shape]:
        """ModelOpt leaves an axis for the inside of a block, and stores the scale of an only block as a scalar."""
        return [(rows, 1, columns, 1), *([()] if rows == columns == 1 else [])]

    def read(self) -> Slices:
        stored = self._read_scales(self.keys.scales)
        if self.scheme.block_rows > 1:
            stored = stored.reshape(self._grid_shapes()[0])
        scales = self._by_row(stored.view(E8M0) if self.scheme.kind == "mxfp8" else as_floats(stored), self.num_groups)
        for rows, codes in self.checkpoint.slices(self.keys.codes):
            require_finite(self.keys.codes, codes)
            yield rows, Packed(codes, scales[rows])


class Fp4(StoredWeight):
    """MXFP4 and NVFP4: two e2m1 codes a byte, which have neither NaN nor infinity. gpt-oss gives groups an axis."""

    @property
    def encoding(self) -> Encoding:
        if self.scheme.kind == "nvfp4":
            return Encoding("e2m1", torch.float8_e4m3fn, self.group, row_scales=True)
        return Encoding("e2m1", E8M0, self.group)

    def check(self) -> None:
        keys = self.keys
        row = (self.num_groups, self.group // 2) if keys.codes.endswith("_blocks") else (cdiv(self.columns, 2),)
        self._require_codes(keys.codes, (torch.uint8, torch.int8), (*self.shape[:-1], *row))
        if self.scheme.kind == "mxfp4":
            self._require_scales(keys.scales, EXPONENTS, *self._grid_shapes())
            return
        self._require_scales(keys.scales, (torch.float8_e4m3fn,), *self._grid_shapes())
        self._require_scales(self._require_key(keys.tensor_scale, "second scale"), FLOATS, *self._per_tensor_shapes())

    def read(self) -> Slices:
        scales = self._read_scales(self.keys.scales).view(self.encoding.scales)
        row_scales = self._read_row_scales() if self.encoding.row_scales else None
        for rows, codes in self.checkpoint.slices(self.keys.codes):
            packed = Packed(codes.view(torch.uint8).flatten(len(self.shape) - 1), scales[rows])
            yield rows, packed if row_scales is None else packed._replace(row_scales=row_scales[rows])

    def _read_row_scales(self) -> Tensor:
        """ModelOpt stores the factor, and compressed-tensors its reciprocal."""
        key = self._require_key(self.keys.tensor_scale, "second scale")
        stored = self._read_scales(key).float()
        factors = stored.reciprocal() if key.endswith("_global_scale") else stored
        require_finite(key, factors)
        return self._by_row(factors, width=1)


class Integers(StoredWeight):
    """What the layouts of integers share: scales in their own dtype, zero points, and `g_idx`."""

    @property
    def bits(self) -> int:
        return self.scheme.bits

    @cached_property
    def encoding(self) -> Encoding:
        """Until the scales' file is on this machine they count as float16, which has the size of the usual ones."""
        is_local = self.checkpoint.is_local(self.keys.scales)
        dtype = self.checkpoint.locate(self.keys.scales).dtype if is_local else torch.float16
        return Encoding(
            codes=f"uint{self.bits}",
            scales=dtype if dtype in FLOATS else torch.float32,
            group=self.group,
            zero_points=not self.scheme.symmetric,
            reordered=self.scheme.reordered and self.keys.groups is not None and self.num_groups > 1,
        )

    def check(self) -> None:
        if not self.scheme.symmetric:
            self._require_key(self.keys.zero_points, "zero points")
        if self.keys.groups:
            self._require_codes(self.keys.groups, (torch.int32, torch.int64), (self.columns,))

    @abstractmethod
    def _codes(self) -> Iterator[tuple[slice, Tensor]]:
        """Slices of `Packed.codes`."""

    @abstractmethod
    def _scales(self) -> Tensor:
        """[..., rows, groups]"""

    @abstractmethod
    def _zero_points(self, key: str) -> Tensor:
        """uint8 [..., rows, groups]"""

    def read(self) -> Slices:
        scales = self._scales()
        zero_points = self._zero_points(self.keys.zero_points) if self.keys.zero_points else None
        if self.scheme.symmetric and zero_points is not None:
            self._require_midpoints(zero_points)
            zero_points = None
        order = self._order(self.keys.groups) if self.keys.groups else None
        for rows, codes in self._codes():
            if order is not None:
                codes = pack(unpack(codes, self.bits).index_select(-1, order), self.bits)
            yield rows, Packed(codes, scales[rows], None if zero_points is None else zero_points[rows], order=order)

    def _require_midpoints(self, zero_points: Tensor) -> None:
        if (zero_points != self.encoding.midpoint).any():
            fields = "`sym` or `checkpoint_format`" if self.scheme.kind == "gptq" else "`symmetric`"
            raise SetupError(
                f"The tensor {self.keys.zero_points} holds zero points that symmetric weights cannot have: "
                f"correct {fields} in the quantisation's config."
            )

    def _order(self, key: str) -> Tensor | None:
        """Sorts the columns by their group. None where the encoding has them in order."""
        groups = self.checkpoint.read(key).long()
        in_order = torch.arange(self.columns) // self.group
        if (groups == -1).all():  # compressed-tensors' mark for no order
            groups = in_order
        sorted_groups, order = groups.sort(stable=True)
        if not torch.equal(sorted_groups, in_order):
            raise SetupError(f"The tensor {key} does not give each group {self.group} columns: restore it.")
        if self.encoding.reordered:
            return order
        if not torch.equal(groups, in_order):
            field = "`desc_act` to true" if self.scheme.kind == "gptq" else '`actorder` to "group"'
            raise SetupError(f"The tensor {key} reorders the columns: set {field} in the quantisation's config.")
        return None


class CompressedIntegers(Integers):
    """compressed-tensors' signed codes: in int32 words along a row with the midpoint added, or else one in a byte."""

    @property
    def _is_packed(self) -> bool:
        return self.keys.codes.endswith("_packed")

    @property
    def bits(self) -> int:
        return self.scheme.bits if self._is_packed else 8

    def check(self) -> None:
        super().check()
        keys = self.keys
        *experts, rows, columns = self.shape
        if self._is_packed:
            self._require_codes(keys.codes, (torch.int32,), (*experts, rows, cdiv(columns * self.bits, 32)))
        else:
            self._require_codes(keys.codes, (torch.int8,), self.shape)
        self._require_scales(keys.scales, FLOATS, *self._grid_shapes())
        if keys.zero_points and self.checkpoint.locate(keys.zero_points).dtype == torch.int32:
            self._require_shape(keys.zero_points, (*experts, cdiv(rows * self.bits, 32), self.num_groups))
        elif keys.zero_points:
            self._require_codes(keys.zero_points, (torch.int8,), *self._grid_shapes())

    def _codes(self) -> Iterator[tuple[slice, Tensor]]:
        row_bytes = cdiv(self.columns * self.bits, 8)
        for rows, codes in self.checkpoint.slices(self.keys.codes):
            yield rows, codes.view(torch.uint8)[..., :row_bytes] if self._is_packed else self._unsigned(codes)

    def _scales(self) -> Tensor:
        return self._by_row(self._read_scales(self.keys.scales), self.num_groups)

    def _zero_points(self, key: str) -> Tensor:
        """In words they are packed along a column."""
        stored = self.checkpoint.read(key)
        if stored.dtype == torch.int8:
            return self._by_row(self._unsigned(stored), self.num_groups)
        return unpack(_bytes(stored.mT), self.bits)[..., : self.shape[-2]].mT

    def _unsigned(self, signed: Tensor) -> Tensor:
        return signed.view(torch.uint8) + self.encoding.midpoint


class Gptq(Integers):
    """Everything is transposed. Codes are packed along the columns, and zero points along the rows."""

    def _codes_shape(self) -> Shape:
        return cdiv(self.columns * self.bits, 32), self.shape[0]

    def check(self) -> None:
        super().check()
        keys = self.keys
        if len(self.shape) != 2:
            raise SetupError(f"The tensor {keys.codes} holds all experts, which is not served: store them one by one.")
        rows = self.shape[0]
        self._require_codes(keys.codes, (torch.int32,), self._codes_shape())
        self._require_scales(keys.scales, FLOATS, (self.num_groups, rows))
        if keys.zero_points:
            self._require_codes(keys.zero_points, (torch.int32,), (self.num_groups, cdiv(rows * self.bits, 32)))

    def _words(self) -> Tensor:
        """Slices are what the checkpoint reads ahead."""
        return torch.cat([words for _, words in self.checkpoint.slices(self.keys.codes)])

    def _codes(self) -> Iterator[tuple[slice, Tensor]]:
        yield slice(None), _bytes(self._words().T)[:, : cdiv(self.columns * self.bits, 8)]

    def _scales(self) -> Tensor:
        return self._read_scales(self.keys.scales).T

    def _zero_points(self, key: str) -> Tensor:
        """The first format's offset is taken from whole words, so a zero point of 0 borrows from the next."""
        ones = 0x11111111 if self.bits == 4 else 0x01010101
        words = self.checkpoint.read(key) + ones * self.scheme.zero_offset
        return unpack(_bytes(words), self.bits)[:, : self.shape[0]].T


class Awq(Gptq):
    """As GPTQ, but codes too are packed along the rows. A word holds the rows 0, 2, 4, 6, 1, 3, 5 and 7."""

    def _codes_shape(self) -> Shape:
        return self.columns, cdiv(self.shape[0], 8)

    def _codes(self) -> Iterator[tuple[slice, Tensor]]:
        yield slice(None), pack(self._unpacked(self._words()), bits=4)

    def _zero_points(self, key: str) -> Tensor:
        return self._unpacked(self.checkpoint.read(key))

    def _unpacked(self, words: Tensor) -> Tensor:
        nibbles = unpack(_bytes(words), bits=4)
        return nibbles.unflatten(1, (-1, 2, 4)).mT.flatten(1)[:, : self.shape[0]].T


def _bytes(words: Tensor) -> Tensor:
    """The copy gives even an axis of length 1 the stride that a view needs."""
    return words.clone(memory_format=torch.contiguous_format).view(torch.uint8)


LAYOUTS: dict[str, type[StoredWeight]] = {  # by `Scheme.kind`
    "fp8": Fp8,
    "mxfp8": Fp8,
    "mxfp4": Fp4,
    "nvfp4": Fp4,
    "int": CompressedIntegers,
    "gptq": Gptq,
    "awq": Awq,
}
