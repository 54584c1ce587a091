"""Finds tensors in safetensors files and reads them slice by slice, so that no second copy is ever held."""

import errno
import json
import logging
import math
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import HfApi, constants

from shards.checkpoint.index import INDEX, SINGLE, read_index, saved_files, spell, weight_files
from shards.checkpoint.source import Source
from shards.protocol.errors import SetupError

log = logging.getLogger("lapstrake")
SLICE_BYTES = 16 << 20
ALIGN = max(4096, mmap.ALLOCATIONGRANULARITY)
DTYPES = {
    "BOOL": torch.bool, "U8": torch.uint8, "I8": torch.int8, "U16": torch.uint16, "I16": torch.int16,
    "U32": torch.uint32, "I32": torch.int32, "U64": torch.uint64, "I64": torch.int64,
    "F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64, "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
}  # fmt: skip
SUB_BYTE_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}  # read as packed bytes

Shape = tuple[int, ...]


class Stored(NamedTuple):
    """Where a tensor lies."""

    path: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]


def read_header(path: Path, name: str) -> dict[str, Stored]:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if 8 + length > size or length > 100 << 20:
                raise ValueError("its header runs past its end")
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        tensors = {}
        for key, entry in header.items():
            (begin, end) = entry["data_offsets"]
            shape = tuple(entry["shape"])
            if not all(type(number) is int and number >= 0 for number in (begin, end, *shape)):
                raise ValueError(f"the shape or place of {key} is not in whole numbers")
            if bits := SUB_BYTE_BITS.get(entry["dtype"]):
                dtype = torch.uint8
                shape = (math.prod(shape) * bits // 8,)
            else:
                dtype = DTYPES[entry["dtype"]]
            if end - begin != math.prod(shape) * dtype.itemsize:
                raise ValueError(f"the size of {key} does not fit its shape")
            if 8 + length + end > size:
                raise ValueError(f"it is cut short inside {key}")
            tensors[key] = Stored(path, 8 + length + begin, dtype, shape)
    except OSError as error:
        raise SetupError(f"The file {name!r} could not be read ({error.strerror}): check its permissions.") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise SetupError(f"The file {name!r} is not whole safetensors ({error}): download or copy it again.") from None
    return tensors


class Checkpoint:
    """The index says what belongs: other files beside it are never opened, unless it is stale."""

    def __init__(self, source: Source, strategy: str = "read", skip_files: tuple[str, ...] = ()) -> None:
        self.source = source
        self.strategy = strategy
        self._headers: dict[str, dict[str, Stored]] = {}
        indexed = read_index(source, skip_files)
        self._indexed = indexed is not None
        self.files = self._list_by_headers() if indexed is None else indexed  # tensor key -> file name

    def _list_by_headers(self) -> dict[str, str]:
        source = self.source
        names = saved_files(source)
        if not names and source.on_hub and not constants.HF_HUB_OFFLINE:
            try:  # a range request; a mirror that lacks them gets asked for the whole file below
                remote = HfApi().parse_safetensors_file_metadata(source.model, SINGLE, revision=source.revision)
                return dict.fromkeys(remote.tensors, SINGLE)
            except Exception as error:
                log.debug("No remote header for %s: %r", source.model, error)
        if not names and source.find(SINGLE) is None:
            cure = "save it as safetensors (pickles are not read)"
            if found := weight_files(source):
                cure = f"restore the index of {spell(found)}"
            raise SetupError(f"{source.model!r} has neither {SINGLE} nor {INDEX}: {cure}.")
        files: dict[str, str] = {}
        for name in names or [SINGLE]:
            for key in self._header(name):
                if files.setdefault(key, name) != name:
                    raise SetupError(f"Both {files[key]!r} and {name!r} hold {key}: save the checkpoint again.")
        return files

    def _header(self, name: str) -> dict[str, Stored]:
        if name not in self._headers:
            if self._indexed and not self.source.find(name):
                self._refuse_other_files(name)
            self._headers[name] = read_header(self.source.path(name), name)
        return self._headers[name]

    def _refuse_other_files(self, missing: str) -> None:
        if others := sorted(set(weight_files(self.source)) - set(self.files.values())):
            raise SetupError(
                f"The file {missing!r} is missing from {self.source.model!r}, whose index does not name "
                f"{spell(others)}: if the index is stale, replace it and remove the old files; else restore the file."
            )

    def unlisted_key(self) -> str | None:
        """A tensor that the index lacks, though one of its files on this machine holds it."""
        names = filter(self.source.local, sorted(set(self.files.values())))
        return next((key for name in names for key in self._header(name) if key not in self.files), None)

    def locate(self, key: str) -> Stored:
        """Downloads the tensor's file if need be."""
        name = self.files[key]
        if key not in self._header(name):
            raise SetupError(
                f"The index puts {key} in {name!r}, which does not hold it: restore the file, or replace a stale index."
            )
        return self._header(name)[key]

    def require_shape(self, key: str, expected: Shape) -> None:
        found = self.locate(key).shape
        if found != expected:
            raise SetupError(
                f"The tensor {key} has shape {list(found)}, but config.json implies {list(expected)}: make them agree."
            )

    def read(self, key: str) -> torch.Tensor:
        stored = self.locate(key)
        return self._read(stored, 0, math.prod(stored.shape)).view(stored.shape)

    def slices(self, key: str) -> Iterator[tuple[slice, torch.Tensor]]:
        """The tensor in pieces along its first axis."""
        stored = self.locate(key)
        rows, *rest = stored.shape
        width = math.prod(rest)
        stride = max(1, SLICE_BYTES // max(1, width * stored.dtype.itemsize))
        for row in range(0, rows, stride):
            count = min(stride, rows - row)
            yield slice(row, row + count), self._read(stored, row * width, count * width).view(count, *rest)

    def _read(self, stored: Stored, first: int, count: int) -> torch.Tensor:
        if count == 0:
            return torch.empty(0, dtype=stored.dtype)
        offset = stored.offset + first * stored.dtype.itemsize
        size = count * stored.dtype.itemsize
        try:
            data = {"read": _read_plain, "mmap": _read_mapped, "direct": _read_direct}[self.strategy](
                stored.path, offset, size
            )
        except (OSError, ValueError) as error:
            if self.strategy == "direct" and getattr(error, "errno", None) in (errno.EINVAL, errno.ENOTSUP):
                log.warning("The filesystem of %s refuses direct I/O, so plain reads are used", stored.path)
                self.strategy = "read"
                return self._read(stored, first, count)
            raise SetupError(f"The file {stored.path.name!r} could not be read ({error}): restore it.") from None
        return data.view(stored.dtype)


def _read_plain(path: Path, offset: int, size: int) -> torch.Tensor:
    data = torch.empty(size, dtype=torch.uint8)
    with path.open("rb") as file:
        file.seek(offset)
        if file.readinto(data.numpy().data) != size:
            raise ValueError("it is cut short")
    return data


def _read_mapped(path: Path, offset: int, size: int) -> torch.Tensor:
    """Copies out of the mapping: weights must not change when their file is overwritten."""
    skip = offset % ALIGN
    with path.open("rb") as file:
        view = mmap.mmap(file.fileno(), skip + size, access=mmap.ACCESS_COPY, offset=offset - skip)
    return torch.frombuffer(view, dtype=torch.uint8)[skip:].clone()


def _read_direct(path: Path, offset: int, size: int) -> torch.Tensor:
    if not hasattr(os, "O_DIRECT"):
        raise OSError(errno.ENOTSUP, "no direct I/O")
    skip = offset % ALIGN
    buffer = mmap.mmap(-1, -(-(skip + size) // ALIGN) * ALIGN)  # page-aligned, as direct I/O demands
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    try:
        if os.preadv(descriptor, [buffer], offset - skip) < skip + size:
            raise ValueError("it is cut short")
    finally:
        os.close(descriptor)
    return torch.frombuffer(buffer, dtype=torch.uint8)[skip : skip + size].clone()
