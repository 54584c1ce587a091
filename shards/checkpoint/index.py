"""Which files hold a checkpoint's tensors: those of the index, or else those that a later save left beside it."""

import logging
import posixpath
import re
from collections import defaultdict
from fnmatch import fnmatch

from shards.checkpoint import hub
from shards.checkpoint.source import Source
from shards.protocol.errors import SetupError

log = logging.getLogger("lapstrake")
INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
NUMBERED = re.compile(r"model-(\d+)-of-(\d+)\.safetensors")


def read_index(source: Source, skip_files: tuple[str, ...]) -> dict[str, str] | None:
    """Tensor key -> file name. None where there is no index, or a stale one: its files are gone, and others are there.

    Tools that save a model as one file, or split it anew, often leave or copy the old index.
    """
    if not source.local(INDEX) and (source.local(SINGLE) or not source.find(INDEX)):
        return None
    files = source.json(INDEX).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise SetupError(f"The file {INDEX!r} needs a `weight_map` from tensor names to files: repair it.")
    paths = {name: posixpath.normpath(name.replace("\\", "/")) for name in set(files.values())}
    kept = {name: path for name, path in paths.items() if not any(fnmatch(path, skip) for skip in skip_files)}
    names = sorted(kept.values())
    if not any(map(source.local, names)):
        others = saved_files(source) or _single_on_hub(source, names)
        if others:
            read = summarize_files(others)
            log.warning("%s of %s is stale, since its files are gone: %s is read", INDEX, source.model, read)
            return None
    if SINGLE not in names and source.local(SINGLE):
        log.warning("%s of %s is not read, since the index names other files", SINGLE, source.model)
    return {key: kept[name] for key, name in files.items() if name in kept}


def saved_files(source: Source) -> list[str]:
    """The weight files on this machine that make a whole checkpoint by their names alone. Empty if that is unclear."""
    if source.local(SINGLE):
        return [SINGLE]
    by_count = defaultdict(list)
    for name in weight_files(source):
        match = NUMBERED.fullmatch(name)
        if match:
            by_count[int(match[2])].append(name)
    saves = [names for count, names in by_count.items() if len(names) == count]
    return saves[0] if len(saves) == 1 else []


def weight_files(source: Source) -> list[str]:
    return sorted(path.name for path in source.folder.glob("model*.safetensors") if path.is_file())


def summarize_files(names: list[str]) -> str:
    return repr(names[0]) + (f" with {len(names) - 1} more" if len(names) > 1 else "")


def _single_on_hub(source: Source, indexed: list[str]) -> list[str]:
    """[SINGLE] if the hub has that file and lacks the index's, or else nothing."""
    stale = source.on_hub and indexed and hub.exists(source.model, indexed[0], source.revision) is False
    return [SINGLE] if stale and hub.exists(source.model, SINGLE, source.revision) else []
