"""The folders in which a node collects broadcast weights, until they are a checkpoint that shards load like any other.

The workers of a service on one node share them, and they outlive a worker. Nothing here waits for the disk.
"""

import json
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from filelock import FileLock
from safetensors import safe_open

from shards.protocol.messages import Weights

INDEX = "model.safetensors.index.json"  # it is written last
WHOLE = "whole"  # marks the folder into which the update arrived
ARCHIVED_AT = "archived-at"  # holds the path of the update's archive
CHUNK_BYTES = 64 << 20  # of a file on its way to another node
ENDS = "ends"  # the part that belongs to no layer: the embeddings, the final norm, the head and `mtp.*`
BUFFERS = "buffers"


class Peer(Protocol):
    """The staging folders of the node on which the update arrives. `Staging` is one."""

    def files(self, update: str) -> list[str]: ...

    def read(self, update: str, name: str, offset: int) -> bytes: ...

    def write(self, update: str, name: str, chunks: list[bytes]) -> None: ...


def part_of(key: str) -> str:
    layer = re.search(r"\blayers\.(\d{1,6})\.", key)
    return str(int(layer[1])) if layer and not key.startswith("mtp.") else ENDS


def file_name(number: int, part: str) -> str:
    """Of two files with the same tensor, the one with the higher number counts."""
    return f"{number:07d}.{part}.safetensors"


def weight_files(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.glob("*.safetensors"))


@contextmanager
def published(path: Path) -> Iterator[Path]:
    """Yields a draft, which becomes `path` once it is whole."""
    draft = path.with_name(f".{uuid.uuid4().hex}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class Staging:
    def __init__(self, root: Path) -> None:
        self.root = root

    def open(self, update: str, is_whole: bool = False) -> Path:
        self.root.mkdir(mode=0o700, exist_ok=True)
        folder = self.root / update
        folder.mkdir(exist_ok=True)
        if is_whole:
            (folder / WHOLE).touch()
        return folder

    def files(self, update: str) -> list[str]:
        return weight_files(self.root / update)

    def read(self, update: str, name: str, offset: int) -> bytes:
        with (self.root / update / name).open("rb") as file:
            file.seek(offset)
            return file.read(CHUNK_BYTES)

    def write(self, update: str, name: str, chunks: Iterable[bytes]) -> None:
        with published(self.open(update) / name) as draft, draft.open("wb") as file:
            file.writelines(chunks)

    def fetch(self, update: str, source: Peer, is_wanted: Callable[[str], bool]) -> None:
        """Copies the wanted parts that this node lacks."""
        with FileLock(self.open(update) / "fetching"):
            for name in sorted(set(source.files(update)) - set(self.files(update))):
                if is_wanted(name.split(".")[1]):
                    self.write(update, name, _chunks(source, update, name))

    def weight_map(self, update: str) -> dict[str, str]:
        """The file of each tensor that this node has."""
        files: dict[str, str] = {}
        for name in self.files(update):
            with safe_open(self.root / update / name, framework="np", backend="pread") as file:
                files |= dict.fromkeys(file.keys(), name)
        return files

    def seal(self, update: str, model_folder: Path) -> None:
        """Makes it a checkpoint, with the served model's configs."""
        for path in model_folder.glob("*config.json"):
            self.write(update, path.name, [path.read_bytes()])
        self.write(update, INDEX, [json.dumps({"weight_map": self.weight_map(update)}).encode()])

    def sealed(self, update: str) -> Path | None:
        folder = self.root / update
        return folder if (folder / INDEX).exists() else None

    def archive(self, weights: Weights) -> None:
        """Only the node that has all of it does. The archive appears once it is whole."""
        folder = self.sealed(weights.staged)
        if not (weights.archive and folder and (folder / WHOLE).exists()):
            return
        target = Path(weights.archive)
        with FileLock(folder / "archiving"):
            if target.is_dir():
                return
            (folder / ARCHIVED_AT).write_text(weights.archive)
            draft = _draft_of(target)
            draft.mkdir(mode=0o700, parents=True, exist_ok=True)
            try:
                for path in [*folder.glob("*.safetensors"), *folder.glob("*.json")]:
                    shutil.copyfile(path, draft / path.name)
                draft.rename(target)
            finally:
                shutil.rmtree(draft, ignore_errors=True)

    def tidy(self, weights: Weights, before: int) -> None:
        """Frees the served update once it is archived, and removes the others that are numbered below `before`."""
        for folder in self.root.glob("*-*"):
            if folder.name != weights.staged:
                if int(folder.name.partition("-")[0]) < before:
                    _remove(folder)
            elif weights.archive and Path(weights.archive).is_dir():
                for name in (INDEX, *weight_files(folder)):
                    (folder / name).unlink(missing_ok=True)


def _chunks(source: Peer, update: str, name: str) -> Iterator[bytes]:
    offset = 0
    while True:
        chunk = source.read(update, name, offset)
        yield chunk
        if len(chunk) < CHUNK_BYTES:
            return
        offset += len(chunk)


def _draft_of(archive: Path) -> Path:
    return archive.with_name(f".{archive.name}")


def _remove(folder: Path) -> None:
    """With its archive, which may be on a disk that only this node sees."""
    try:
        archive = Path((folder / ARCHIVED_AT).read_text())
    except FileNotFoundError:
        doomed = [folder]
    else:
        doomed = [archive, _draft_of(archive), folder] if archive.name.endswith(folder.name) else [folder]
    for each in doomed:
        shutil.rmtree(each, ignore_errors=True)
