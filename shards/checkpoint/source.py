"""A checkpoint's files, from a folder or the Hugging Face hub, fetched as they are needed."""

import json
import os
from collections.abc import Iterable
from concurrent.futures import as_completed
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from shards.checkpoint.hub import DownloadError, OnBytes, download, size
from shards.checkpoint.progress import Progress
from shards.checkpoint.threads import io_threads
from shards.protocol.errors import SetupError
from shards.protocol.paths import lies_inside


class Source:
    def __init__(self, model: str, revision: str | None = None, hub: bool = True) -> None:
        self.model = model
        self.revision = revision
        self.folder = Path(model).expanduser()
        self._absent: set[str] = set()  # the hub is asked for each only once
        self.on_hub = hub and not self.folder.is_dir()
        if not self.on_hub:
            if not (self.folder / "config.json").is_file():
                raise SetupError(f"The folder {model!r} has no config.json: set `model` to a checkpoint's folder.")
            return
        config = self._download("config.json")
        if config is None:
            at = f" at revision {revision!r}" if revision else ""
            cure = "unset HF_HUB_OFFLINE" if constants.HF_HUB_OFFLINE else "set HF_TOKEN if it is private"
            raise DownloadError(
                f"The model {model!r} is neither a folder nor readable on the hub{at}: correct `model`, or {cure}."
            )
        self.folder = config.parent
        self.revision = self.folder.name  # the commit, so that all files belong together

    def local(self, name: str) -> Path | None:
        """The file, if it is on this machine already."""
        if not lies_inside(self.folder, name):
            raise SetupError(f"The file {name!r} lies outside the checkpoint's folder: move it into {self.folder}.")
        path = self.folder / name
        return path if os.path.isfile(path) else None

    def find(self, name: str) -> Path | None:
        """The file, downloaded if need be. None means that the checkpoint has no such file."""
        path = self.local(name)
        if path:
            return path
        if self.on_hub:
            return self._download(name)
        if os.path.islink(self.folder / name):
            raise SetupError(
                f"The file {name!r} is missing from {self.model!r}: its link leads nowhere, so restore it."
            )
        return None

    def path(self, name: str) -> Path:
        path = self.find(name)
        if path is None:
            cure = "restore it"
            if self.on_hub:
                cure = "unset HF_HUB_OFFLINE" if constants.HF_HUB_OFFLINE else "check `revision`"
            raise SetupError(f"The file {name!r} is missing from {self.model!r}: {cure}.")
        return path

    def prefetch(self, names: Iterable[str], label: str) -> None:
        """Downloads several files at once. One that the hub lacks is left for `find` and `path` to report."""
        missing = sorted({name for name in names if self.on_hub and not self.local(name)} - self._absent)
        if not missing or constants.HF_HUB_OFFLINE:
            return
        with io_threads() as pool:
            sizes = dict(zip(missing, pool.map(lambda name: size(self.model, name, self.revision), missing)))
            progress = Progress(label, total=sum(sizes.values()))
            downloads = {pool.submit(self._download, name, partial(progress.set, name)): name for name in missing}
            for done in as_completed(downloads):
                if done.result():  # perhaps by another shard, which shares the cache
                    progress.set(downloads[done], sizes[downloads[done]])

    def json(self, name: str) -> dict[str, Any]:
        """The file's object; empty where there is no such file. Whole numbers are ints, also if written as `8.0`."""
        path = self.find(name)
        if path is None:
            return {}
        try:
            # From bytes, json detects a BOM and UTF-16.
            content = json.loads(path.read_bytes(), parse_float=_number, object_hook=_special_float)
        except OSError as error:
            raise SetupError(f"The file {name!r} cannot be read ({error.strerror}): check its permissions.") from None
        except (ValueError, RecursionError) as error:
            raise SetupError(f"The file {name!r} of {self.model!r} is not valid JSON ({error}): repair it.") from None
        if not isinstance(content, dict):
            raise SetupError(f"The file {name!r} of {self.model!r} must hold a JSON object: repair it.")
        return content

    def _download(self, name: str, on_bytes: OnBytes | None = None) -> Path | None:
        if name in self._absent:
            return None
        path = download(self.model, name, self.revision, on_bytes)
        if path is None:
            self._absent.add(name)
        return path


def _special_float(fields: dict[str, Any]) -> object:
    """transformers saves infinity and NaN as objects."""
    is_float = len(fields) == 1 and fields.get("__float__") in ("Infinity", "-Infinity", "NaN")
    return float(fields["__float__"]) if is_float else fields


def _number(text: str) -> int | float:
    value = float(text)
    return int(value) if value.is_integer() and abs(value) <= 2**53 else value
