"""Finds tensors in safetensors files and reads them slice by slice, so that no second copy is ever held."""

import errno
import logging
import math
import mmap
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from huggingface_hub import HfApi, constants
from safetensors import SafetensorError, safe_open

from shards.checkpoint.index import INDEX, SINGLE, read_index, saved_files, summarize_files, weight_files
from shards.checkpoint.read_ahead import Piece, ReadAhead, buffer_for
from shards.checkpoint.source import Source
from shards.checkpoint.threads import io_threads
from shards.protocol.errors import SetupError
from shards.protocol.messages import cdiv

log = logging.getLogger("lapstrake")
SLICE_BYTES = 16 << 20
PAGE = max(4096, mmap.ALLOCATIONGRANULARITY)  # mappings and direct reads start at multiples of this
DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
}
SUB_BYTE_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}  # given as bytes, and in rows only where those are whole bytes

Shape = tuple[int, ...]


class StoredTensor(NamedTuple):
    path: Path
    offset: int  # in bytes, from the start of the file
    dtype: torch.dtype
    shape: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_header(path: Path, name: str) -> dict[str, StoredTensor]:
    """safetensors tells no offsets. It does verify that the tensors lie back to back and end with the file."""
    try:
        with path.open("rb") as plain:  # safetensors would report any failure to open as a missing file
            end = plain.seek(0, os.SEEK_END)
        file = safe_open(path, framework="pt", backend="pread")
    except OSError as error:
        cause = error.strerror or error
        raise SetupError(f"The file {name!r} could not be read ({cause}): check its permissions.") from None
    except SafetensorError as error:
        raise SetupError(
            f"The file {name!r} is not whole safetensors, so it is cut short, damaged or of another format ({error}): "
            "download or copy it again."
        ) from None
    tensors = {}
    for key in reversed(file.offset_keys()):
        entry = file.get_slice(key)
        shape = tuple(entry.get_shape())
        if entry.get_dtype() in SUB_BYTE_BITS:
            dtype = torch.uint8
            bits = SUB_BYTE_BITS[entry.get_dtype()]
            rows = shape[:-1] if shape and shape[-1] * bits % 8 == 0 else ()
            shape = (*rows, math.prod(shape[len(rows) :]) * bits // 8)
        else:
            dtype = DTYPES[entry.get_dtype()]
        end -= math.prod(shape) * dtype.itemsize
        tensors[key] = StoredTensor(path, end, dtype, shape)
    return dict(sorted(tensors.items()))


class Checkpoint:
    """The index says what belongs: other files beside it are never opened, unless it is stale."""

    def __init__(self, source: Source, strategy: str = "read", skip_files: tuple[str, ...] = ()) -> None:
        self.source = source
        self.strategy = strategy
        self._headers: dict[str, dict[str, StoredTensor]] = {}
        self.transposed: set[str] = set()  # the tensors to give with their last two axes swapped
        self._ahead: ReadAhead | None = None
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
            found = weight_files(source)
            if found:
                cure = f"restore the index of {summarize_files(found)}"
            raise SetupError(f"{source.model!r} has neither {SINGLE} nor {INDEX}: {cure}.")
        files: dict[str, str] = {}
        for name in names or [SINGLE]:
            for key in self._header(name):
                if files.setdefault(key, name) != name:
                    raise SetupError(f"Both {files[key]!r} and {name!r} hold {key}: save the checkpoint again.")
        return files

    def _header(self, name: str) -> dict[str, StoredTensor]:
        if name not in self._headers:
            if self._indexed and not self.source.find(name):
                self._refuse_other_files(name)
            self._headers[name] = read_header(self.source.path(name), name)
        return self._headers[name]

    def _refuse_other_files(self, missing: str) -> None:
        others = sorted(set(weight_files(self.source)) - set(self.files.values()))
        if others:
            raise SetupError(
                f"The file {missing!r} is missing from {self.source.model!r}, whose index does not name "
                f"{summarize_files(others)}: if the index is stale, replace it and remove the old files; "
                "else restore the file."
            )

    def unlisted_key(self) -> str | None:
        """A tensor that the index lacks, though one of its files on this machine holds it."""
        names = filter(self.source.local, sorted(set(self.files.values())))
        return next((key for name in names for key in self._header(name) if key not in self.files), None)

    def download(self, keys: Iterable[str], label: str) -> None:
        """Fetches the files of these tensors, several at once."""
        self.source.prefetch({self.files[key] for key in keys}, label)

    @contextmanager
    def reading_ahead(self, keys: Iterable[str], label: str) -> Iterator[None]:
        """Inside this block, other threads read the `slices` of these tensors, which should be taken in this order."""
        pieces = [piece for key in dict.fromkeys(keys) for _, piece in self._pieces(key)]
        with io_threads() as pool:
            self._ahead = ReadAhead(pieces, self._read_bytes, pool, label)
            try:
                yield
            finally:
                self._ahead = None

    def is_local(self, key: str) -> bool:
        """Whether `locate` needs no download."""
        return self.files[key] in self._headers or self.source.local(self.files[key]) is not None

    def locate(self, key: str) -> StoredTensor:
        """Downloads the tensor's file if need be."""
        name = self.files[key]
        if key not in self._header(name):
            raise SetupError(
                f"The index puts {key} in {name!r}, which does not hold it: restore the file, or replace a stale index."
            )
        stored = self._header(name)[key]
        return stored._replace(shape=_swapped(stored.shape)) if key in self.transposed else stored

    def require_shape(self, key: str, expected: Shape) -> None:
        found = self.locate(key).shape
        if found != expected:
            raise SetupError(
                f"The tensor {key} has shape {list(found)}, but config.json implies {list(expected)}: make them agree."
            )

    def read(self, key: str) -> torch.Tensor:
        stored = self.locate(key)
        return self._shaped(key, self._take(Piece(key, 0, stored.nbytes)).view(stored.dtype), stored.shape)

    def slices(self, key: str) -> Iterator[tuple[slice, torch.Tensor]]:
        """The tensor in slices of its first axis."""
        stored = self.locate(key)
        for rows, piece in self._pieces(key):
            shape = (rows.stop - rows.start, *stored.shape[1:])
            yield rows, self._shaped(key, self._take(piece).view(stored.dtype), shape)

    def _pieces(self, key: str) -> Iterator[tuple[slice, Piece]]:
        stored = self.locate(key)
        num_rows, *row_shape = stored.shape or (1,)
        row_bytes = math.prod(row_shape) * stored.dtype.itemsize
        stride = max(1, SLICE_BYTES // max(1, row_bytes))
        for first in range(0, num_rows, stride):
            count = min(stride, num_rows - first)
            yield slice(first, first + count), Piece(key, first * row_bytes, count * row_bytes)

    def _take(self, piece: Piece) -> torch.Tensor:
        return self._ahead.take(piece) if self._ahead else self._read_bytes(piece, buffer_for(piece))

    def _shaped(self, key: str, values: torch.Tensor, shape: Shape) -> torch.Tensor:
        return values.view(_swapped(shape)).mT if key in self.transposed else values.view(shape)

    def _read_bytes(self, piece: Piece, out: torch.Tensor) -> torch.Tensor:
        """Fills `out`, uint8 [size], and returns it. Any thread may call it."""
        stored = self.locate(piece.key)
        strategy = self.strategy
        if piece.size == 0:
            return out
        try:
            RANGE_READERS[strategy](stored.path, stored.offset + piece.start, out.numpy().data)
            return out
        except (OSError, ValueError) as error:
            refused = isinstance(error, OSError) and error.errno in (errno.EINVAL, errno.ENOTSUP)
            if strategy != "direct" or not refused:
                raise SetupError(f"The file {stored.path.name!r} could not be read ({error}): restore it.") from None
        if self.strategy == "direct":
            self.strategy = "read"
            log.warning("The filesystem of %s refuses direct I/O, so plain reads are used", stored.path)
        return self._read_bytes(piece, out)


def _swapped(shape: Shape) -> Shape:
    return (*shape[:-2], shape[-1], shape[-2])


def _read_plain(path: Path, offset: int, out: memoryview) -> None:
    """By hand: safetensors 0.8 reads the whole tensor again for each slice, which took 50 times as long on 512 MiB."""
    with path.open("rb") as file:
        file.seek(offset)
        if file.readinto(out) != len(out):
            raise ValueError("it is cut short")


def _read_mapped(path: Path, offset: int, out: memoryview) -> None:
    """Copies out of a mapping of this range alone: weights must not change when their file is overwritten.

    By hand: safetensors 0.8 maps the whole file as writable, which fails for a file larger than the machine's memory.
    Its mapping also stays resident: reading 512 MiB added 523 MiB to the peak, against 24 MiB here.
    """
    skip = offset % PAGE
    with path.open("rb") as file:
        view = mmap.mmap(file.fileno(), skip + len(out), access=mmap.ACCESS_READ, offset=offset - skip)
    _copy(view, skip, out)


def _read_direct(path: Path, offset: int, out: memoryview) -> None:
    """O_DIRECT bypasses the page cache. safetensors has no such reader."""
    if not hasattr(os, "O_DIRECT"):
        raise OSError(errno.ENOTSUP, "no direct I/O")
    skip = offset % PAGE
    buffer = mmap.mmap(-1, cdiv(skip + len(out), PAGE) * PAGE)  # page-aligned, as direct I/O requires
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    try:
        if os.preadv(descriptor, [buffer], offset - skip) < skip + len(out):
            raise ValueError("it is cut short")
    finally:
        os.close(descriptor)
    _copy(buffer, skip, out)


def _copy(source: mmap.mmap, skip: int, out: memoryview) -> None:
    """By numpy, which releases the GIL, and unlike torch starts no team of threads for each reader."""
    np.copyto(np.asarray(out), np.frombuffer(source, np.uint8, count=len(out), offset=skip))


RANGE_READERS = {"read": _read_plain, "mmap": _read_mapped, "direct": _read_direct}  # by `load_strategy`
