"""Hub caches in the shared-blob layout, which huggingface_hub gives every file that came by Xet.

The library's own function builds the layout, so that a change to it shows in the tests.
"""

import hashlib
import os
import shutil
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store


def share_blobs(cache):
    """Moves every blob of the cache's models to the shared store."""
    for blob in sorted(Path(cache).glob("models--*/blobs/*")):
        if not blob.is_symlink():
            assert publish_blob_to_shared_store(
                blob_path=str(blob),
                xet_hash=hashlib.sha256(blob.name.encode()).hexdigest(),
                cache_dir=cache,
                expected_size=blob.stat().st_size,
            )


def shared_blob_copy(model, cache):
    """Copies a model from the present hub cache to the folder `cache`, and returns its snapshot there.

    Publishing a blob makes it read-only, and a hard link shares its mode with the original. So empty files are
    published, and then replaced by hard links, or by copies on another filesystem.
    """
    name = repo_folder_name(repo_id=model, repo_type="model")
    original = Path(constants.HF_HUB_CACHE) / name
    copy = Path(cache) / name
    shutil.copytree(original, copy, symlinks=True, ignore=shutil.ignore_patterns("blobs"))
    (copy / "blobs").mkdir()
    blobs = [blob for blob in (original / "blobs").iterdir() if blob.suffix != ".incomplete"]
    for blob in blobs:
        (copy / "blobs" / blob.name).touch()
    share_blobs(cache)
    for blob in blobs:
        shared = (copy / "blobs" / blob.name).resolve()
        shared.unlink()
        try:
            os.link(blob.resolve(), shared)
        except OSError:
            shutil.copyfile(blob, shared)
    return copy / "snapshots" / (copy / "refs" / "main").read_text()
