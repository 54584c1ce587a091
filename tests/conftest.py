import os
from functools import cache

# Before torch and numpy load. On tiny models more threads gain nothing, and idle ones spin against the servers.
os.environ.update({"GOMP_SPINCOUNT": "1000", "OMP_NUM_THREADS": "1"} | dict(os.environ))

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


@pytest.fixture(scope="session")
def site():
    """One Ray cluster for all end-to-end tests. It notices a dead node within seconds."""
    from tests import serving  # here, so that the GPU tests need no Ray

    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "health_check_failure_threshold": 4}
    with serving.site(_system_config=quick) as site:
        yield site


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """The cluster starts as late as it can, since even an idle one takes CPU time from the other tests."""
    for item in items:
        if "site" in item.fixturenames:
            item.add_marker("cluster")
    items.sort(key=lambda item: "site" in item.fixturenames)
