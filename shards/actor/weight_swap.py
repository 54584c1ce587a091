"""A worker's side of a weight update: where the new weights are, and whether they need loading."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from shards.actor.transfer.staging import Staging
from shards.protocol.errors import SetupError
from shards.protocol.messages import Weights

if TYPE_CHECKING:
    from shards.runtime.shard import Shard

MIXED = Weights(serial=-1, loaded_at=-1)  # what a shard holds during a load, and after a load that failed


class WeightSwap:
    def __init__(self, model: str, staging: Staging) -> None:
        """Make it before the first load, so that a file that changes during that load counts as changed."""
        self._model = model
        self._staging = staging
        self._loaded_files = _file_stats(model)

    def check(self, shard: "Shard", weights: Weights) -> None:
        shard.check_weights(_locate(weights, self._staging))

    def hold(self, shard: "Shard", weights: Weights, if_changed: bool) -> None:
        """Loads the tensors, unless only the version's name or digests are new.

        With `if_changed`, it also loads them if their files have changed since the last load.
        """
        has_new_tensors = weights.loaded_at != shard.info.weights.loaded_at
        if has_new_tensors or if_changed:
            located = _locate(weights, self._staging)
            files = _file_stats(located.folder or self._model)
            if has_new_tensors or files != self._loaded_files:
                shard.check_weights(located)
                shard.info = replace(shard.info, weights=MIXED)
                shard.load_weights(located)
                self._loaded_files = files
        shard.info = replace(shard.info, weights=weights)


def _file_stats(folder: str) -> list[tuple[str, int, int]]:
    """The name, size and time of each file of weights. Empty for a model on the hub, whose commit cannot change."""
    files = (path for path in Path(folder).glob("*.safetensors") if path.exists())
    return sorted((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files)


def _locate(weights: Weights, staging: Staging) -> Weights:
    """Prefers the archive, which cannot have been overwritten, but which this machine may not see."""
    if weights.archive and os.path.isdir(weights.archive):
        return weights._replace(folder=weights.archive)
    if weights.staged:
        if folder := staging.sealed(weights.staged):
            return weights._replace(folder=str(folder))
        raise SetupError(
            f"Weight version {weights.version!r} was broadcast, and no archive of it is on this shard's machine yet: "
            "wait for the copy or the next update, or set `weights_archive` to a folder that all machines see."
        )
    if weights.folder and not os.path.isdir(weights.folder):
        raise SetupError(
            f"The folder {weights.folder!r} of weight version {weights.version!r} is not on this shard's machine: "
            "share it, or set `weights_archive` to a folder that all machines see."
        )
    return weights
