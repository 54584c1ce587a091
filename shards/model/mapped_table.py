"""An embedding table that stays in the checkpoint's files, since it is huge and a token reads a few rows of it."""

import mmap
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn

from shards.checkpoint.finite import require_finite
from shards.checkpoint.tensors import Checkpoint, StoredTensor
from shards.protocol.errors import SetupError


class _MappedFile:
    """The mapping outlives the file's name, but not a write to the file."""

    def __init__(self, path: Path, row_bytes: int) -> None:
        self.file = path.open("rb")
        self.version = self._version()
        self.memory = mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_READ)
        self.memory.madvise(mmap.MADV_RANDOM)
        self.row_bytes = row_bytes
        self.rows = sliding_window_view(np.frombuffer(self.memory, np.uint8), row_bytes)  # by byte offset

    def __del__(self) -> None:
        self.file.close()

    def _version(self) -> tuple[int, int]:
        stat = os.fstat(self.file.fileno())
        return stat.st_size, stat.st_mtime_ns

    def prefetch(self, offsets: np.ndarray) -> None:
        """Lets the disk read all rows at once, where page faults would wait for one after another."""
        if self._version() != self.version:
            raise OSError(f"{self.file.name} holds a mapped table, and was overwritten: load the weights again")
        for offset in offsets.tolist():
            skip = offset % mmap.PAGESIZE
            self.memory.madvise(mmap.MADV_WILLNEED, offset - skip, skip + self.row_bytes)


class MappedTable(nn.Module):
    """Replaces an `nn.Embedding`. It has no parameter, so it takes none of a shard's memory but page cache."""

    def __init__(self, embedding: nn.Embedding) -> None:
        super().__init__()
        self.weight = torch.empty_like(embedding.weight.data, device="meta")  # its shape and dtype alone

    def attach(self, shards: list[StoredTensor], scale: float) -> None:
        """`shards` hold the rows in order, all in one dtype."""
        paths = sorted({shard.path for shard in shards})
        self._stored_dtype = shards[0].dtype
        self._row_bytes = self.weight.shape[1] * self._stored_dtype.itemsize
        self._files = [_MappedFile(path, self._row_bytes) for path in paths]
        self._first_rows = np.cumsum([0, *(shard.shape[0] for shard in shards)])
        self._file_of = np.array([paths.index(shard.path) for shard in shards])
        self._offset_of = np.array([shard.offset for shard in shards])
        self._scale = scale

    def forward(self, ids: Tensor) -> Tensor:
        """[...] -> [..., width], on the CPU."""
        rows = ids.flatten().cpu().numpy()
        if rows.min() < 0 or rows.max() >= len(self.weight):
            raise IndexError(f"An n-gram's row lies outside its table of {len(self.weight)}")
        shard = np.searchsorted(self._first_rows, rows, side="right") - 1
        offsets = self._offset_of[shard] + (rows - self._first_rows[shard]) * self._row_bytes
        files = self._file_of[shard]
        wanted = {self._files[number]: files == number for number in np.unique(files)}
        for file, mask in wanted.items():
            file.prefetch(offsets[mask])
        data = np.empty((len(rows), self._row_bytes), np.uint8)
        for file, mask in wanted.items():
            data[mask] = file.rows[offsets[mask]]
        values = torch.from_numpy(data).view(self._stored_dtype).float() * self._scale
        return values.to(self.weight.dtype).view(*ids.shape, -1)


@dataclass
class TableSource:
    """The tensors of a checkpoint that make up a table. Their values are not read, and so not checked."""

    table: MappedTable
    checkpoint: Checkpoint
    keys: list[str]  # in the order of their rows
    scale_key: str | None  # of the one scale that an FP8 table has

    @property
    def nbytes(self) -> int:
        """On disk, from names alone: a table without a scale counts as bfloat16."""
        return self.table.weight.numel() * (1 if self.scale_key else 2)

    def validate(self) -> None:
        rows, width = self.table.weight.shape
        shards = [self.checkpoint.locate(key) for key in self.keys]
        served = (torch.float8_e4m3fn,) if self.scale_key else (torch.bfloat16, torch.float16, torch.float32)
        for key, shard in zip(self.keys, shards):
            self.checkpoint.require_shape(key, (*shard.shape[:1], width))
            if shard.dtype not in served or shard.dtype != shards[0].dtype:
                scale = "with" if self.scale_key else "without"
                raise SetupError(f"The tensor {key} is {shard.dtype} {scale} a scale, which is not served: convert it.")
        found = sum(shard.shape[0] for shard in shards)
        if found != rows:
            raise SetupError(
                f"The table that ends with {self.keys[-1]} has {found} rows, but config.json implies {rows}: "
                "make them agree."
            )
        self._scale()

    def attach(self) -> None:
        self.table.attach([self.checkpoint.locate(key) for key in self.keys], self._scale())

    def _scale(self) -> float:
        if self.scale_key is None:
            return 1.0
        if self.checkpoint.locate(self.scale_key).shape:
            self.checkpoint.require_shape(self.scale_key, (1,))
        scale = self.checkpoint.read(self.scale_key)
        require_finite(self.scale_key, scale)
        return float(scale)
