from functools import cache

import pytest
from hypothesis import settings

from tests.checkpoints import build, write_checkpoint

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """checkpoint(family) is that family's tiny checkpoint. Tests share it, so copy it before changing it."""
    root = tmp_path_factory.mktemp("checkpoints")
    return cache(lambda family: write_checkpoint(root / family, *build(family)))
