"""A checkpoint's files, from a folder or the Hugging Face hub, fetched one by one as they are needed."""

import json
import logging
import os
import time
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from shards.errors import SetupError

log = logging.getLogger("lapstrake")
RETRY_SECONDS = (1, 4, 15)  # Serve gives up on a deployment after three failed starts, so retry here


class Source:
    def __init__(self, model: str, revision: str | None = None, hub: bool = True) -> None:
        self.model, self.revision = model, revision
        self.folder = Path(model).expanduser()
        self.on_hub = hub and not self.folder.is_dir()
        if not self.on_hub:
            if not (self.folder / "config.json").is_file():
                raise SetupError(f"The folder {model!r} has no config.json: set `model` to a checkpoint's folder.")
            return
        config = self._download("config.json")
        if config is None:
            at = f" at revision {revision!r}" if revision else ""
            raise SetupError(
                f"The model {model!r} is neither a folder nor readable on the hub{at}: "
                "correct `model`, or set HF_TOKEN if it is gated."
            )
        self.folder = config.parent
        self.revision = self.folder.name  # the commit, so that all files belong together

    def local(self, name: str) -> Path | None:
        """The file, if it is on this machine already."""
        path, root = self.folder / name, self.folder.resolve()
        roots = [root]
        if root.parent.name == "snapshots":  # the hub cache links each file to a blob
            roots.append(root.parent.parent / "blobs")
        climbs = ".." in PurePosixPath(name).parts or "\0" in name
        if climbs or not any(Path(os.path.realpath(path)).is_relative_to(allowed) for allowed in roots):
            raise SetupError(f"The file {name!r} lies outside the checkpoint's folder: move it into {self.folder}.")
        return path if os.path.isfile(path) else None

    def find(self, name: str) -> Path | None:
        return self.local(name) or (self._download(name) if self.on_hub else None)

    def path(self, name: str) -> Path:
        if (path := self.find(name)) is None:
            cure = "restore it"
            if self.on_hub:
                cure = "unset HF_HUB_OFFLINE" if constants.HF_HUB_OFFLINE else "check `revision`, and HF_TOKEN if gated"
            raise SetupError(f"The file {name!r} is missing from {self.model!r}: {cure}.")
        return path

    def json(self, name: str) -> dict[str, Any]:
        """The file's object; empty where there is no such file."""
        if (path := self.find(name)) is None:
            return {}
        try:
            content = json.loads(path.read_bytes())  # from bytes, json detects a BOM and UTF-16
        except OSError as error:
            raise SetupError(f"The file {name!r} cannot be read ({error.strerror}): check its permissions.") from None
        except (ValueError, RecursionError) as error:
            raise SetupError(f"The file {name!r} of {self.model!r} is not valid JSON ({error}): repair it.") from None
        if not isinstance(content, dict):
            raise SetupError(f"The file {name!r} of {self.model!r} must hold a JSON object: repair it.")
        return content

    def _download(self, name: str) -> Path | None:
        """None where the hub says no. An outage is an error, lest an optional file be taken for absent."""
        for pause in (*RETRY_SECONDS, None):
            try:
                known = try_to_load_from_cache(self.model, name, revision=self.revision)
                if known is not None and not isinstance(known, str):  # cached as "does not exist"
                    return None
                if name.endswith(".safetensors"):
                    log.info("Downloading %s of %s", name, self.model)
                return Path(hf_hub_download(self.model, name, revision=self.revision))
            except HFValidationError:
                return None
            except Exception as error:
                if constants.HF_HUB_OFFLINE or _refused(error):
                    return None
                if pause is None:
                    raise SetupError(
                        f"Could not download {name!r} of {self.model!r} ({type(error).__name__}): "
                        "check the network and the free disk space, or set `model` to a folder."
                    ) from error
                time.sleep(pause)
        return None


def _refused(error: BaseException | None) -> bool:
    while error is not None:
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
            return True
        error = error.__cause__
    return False
