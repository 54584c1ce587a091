"""A store of one file for each entry. Any number of processes and machines may share the folder, with no lock."""

import os
import re
from contextlib import suppress
from pathlib import Path

SWEEP_EVERY = 0.05  # of the capacity, in bytes that this process has written
SWEEP_TO = 0.9
LEAST_FILE_BYTES = 4096  # what a file takes on disk
ENTRY_NAME = re.compile(r"[0-9a-f]{40}")


class FolderStorage:
    """Evicts the least recently used, by the files' modification times."""

    def __init__(self, folder: str, capacity: int) -> None:
        self.name = folder
        self._root = Path(folder).expanduser() / "prefixes"
        self._capacity = capacity
        self._bytes_until_sweep = 0.0

    def get(self, keys: list[str]) -> list[bytes | None]:
        return [self._read(self._path(key)) for key in keys]

    def has(self, keys: list[str]) -> list[bool]:
        return [os.path.exists(self._path(key)) for key in keys]

    def put(self, items: dict[str, bytes]) -> None:
        """Files are written in place: a reader that meets half of one sees a wrong checksum."""
        for key, data in items.items():
            if self._bytes_until_sweep <= 0:
                self._sweep()
            self._bytes_until_sweep -= max(len(data), LEAST_FILE_BYTES)
            path = self._path(key)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "wb") as file:
                file.write(data)

    def _path(self, key: str) -> str:
        return f"{self._root}/{key[:2]}/{key}"

    def _read(self, path: str) -> bytes | None:
        try:
            with open(path, "rb", buffering=0) as file:
                data = file.readall()
        except FileNotFoundError:
            return None
        with suppress(OSError):  # the store may be read-only
            os.utime(path)
        return data

    def _sweep(self) -> None:
        """Deletes only files that are named as entries are."""
        self._bytes_until_sweep = SWEEP_EVERY * self._capacity
        files = []
        for path in self._root.glob("??/*"):
            if ENTRY_NAME.fullmatch(path.name):
                with suppress(FileNotFoundError):  # another process sweeps too
                    status = path.stat()
                    files.append((status.st_mtime_ns, max(status.st_size, LEAST_FILE_BYTES), str(path)))
        excess = sum(size for _, size, _ in files) - SWEEP_TO * self._capacity
        for _, size, name in sorted(files):
            if excess <= 0:
                break
            excess -= size
            with suppress(FileNotFoundError):
                os.unlink(name)
