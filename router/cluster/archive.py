"""Copies of the checkpoints that trainers put on disk. They delete theirs, and a shard that restarts needs one."""

import logging
import os
import shutil
import tempfile
from pathlib import Path

from router.errors import RequestError
from shards.protocol.paths import lies_inside

log = logging.getLogger("lapstrake")


def take_copy(folder: Path, root: Path, link: bool) -> str:
    """With `link` it makes hard links where the filesystem allows, which take no time. `replace_links` must follow."""
    target = None
    try:
        root.mkdir(parents=True, exist_ok=True)
        target = Path(tempfile.mkdtemp(prefix="weights-", dir=root))
        for file in [*folder.glob("*.json"), *folder.rglob("*.safetensors")]:
            name = file.relative_to(folder)
            if lies_inside(folder, name.as_posix()):
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                if not (link and file.suffix == ".safetensors" and _link(file, target / name)):
                    shutil.copyfile(file, target / name)
        return str(target)
    except OSError as error:
        if target:
            shutil.rmtree(target, True)
        raise RequestError(f"The old weights still serve: `weights_archive` took no copy ({error}).") from None


def _link(file: Path, target: Path) -> bool:
    try:
        os.link(file.resolve(), target)
    except OSError:  # another filesystem, or one without links
        return False
    return True


def replace_links(archive: str) -> None:
    """A link survives the deletion of the trainer's file, but not a write to it."""
    try:
        for file in list(Path(archive).rglob("*.safetensors")):
            if file.stat().st_nlink > 1:
                draft = file.with_suffix(".draft")
                shutil.copy2(file, draft)  # with its time, by which shards tell whether it has changed
                draft.replace(file)
    except OSError as error:
        log.warning("`weights_archive` keeps links to the trainer's files, since it took no copy (%s)", error)
