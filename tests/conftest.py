from functools import cache

import pytest
from hypothesis import settings

from tests import quantised
from tests.checkpoints import build, write_checkpoint

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """checkpoint(name) is the tiny checkpoint of a family, or of one of `quantised.NAMES`.

    Tests share it, so copy it before changing it.
    """
    root = tmp_path_factory.mktemp("checkpoints")

    @cache
    def folder(name):
        if name.removesuffix(quantised.PLAIN) in quantised.NAMES:
            return write_checkpoint(root / name, *quantised.build(name))
        return write_checkpoint(root / name, *build(name))

    return folder
