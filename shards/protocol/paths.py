"""Which files belong to a checkpoint. The router and the shards must agree on that."""

import os
from pathlib import Path, PurePosixPath


def lies_inside(folder: Path, name: str) -> bool:
    """Whether the path `name` stays in the checkpoint's folder, or is one of the hub cache's links to a blob."""
    if ".." in PurePosixPath(name).parts or "\0" in name:
        return False
    root = folder.resolve()
    path = folder / name
    target = Path(os.path.realpath(path))
    if target.is_relative_to(root):
        return True
    link_is_inside = Path(os.path.realpath(path.parent)).is_relative_to(root)
    return link_is_inside and any(target.is_relative_to(store) for store in _blob_stores(root))


def _blob_stores(folder: Path) -> list[Path]:
    """Where the links of a cache's snapshot, or of a folder in one, may lead. Empty for any other folder.

    <cache>/<repository>/snapshots/<commit>/<name> links to <cache>/<repository>/blobs/<etag>.
    For a file that came by Xet, that links on to the shared store, <cache>/blobs/<xx>/<hash>.
    """
    repositories = [parent.parent for parent in folder.parents if parent.name == "snapshots"]
    return [owner / "blobs" for repository in repositories for owner in (repository, repository.parent)]
