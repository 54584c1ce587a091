"""Fixtures and the choice of tests, for tests/ and checks/."""

import gc
import os
import subprocess
from functools import cache

# Before torch and numpy load. On tiny models more threads gain nothing, and idle ones spin against the servers.
os.environ.update({"GOMP_SPINCOUNT": "1000", "OMP_NUM_THREADS": "1"} | dict(os.environ))

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """checkpoint(name) is the tiny checkpoint of a family, or of one of `quantised.NAMES`.

    Tests share it, so copy it before changing it.
    """
    from tests import quantised  # here, so that a run without models needs no torch
    from tests.checkpoints import build, write_checkpoint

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
    quick["worker_maximum_startup_concurrency"] = 4  # with no CPUs to count, a node starts one process at a time
    with serving.site(_system_config=quick) as site:
        yield site


def pytest_configure(config):
    """Makes garbage collections rare, in this process and in all that it starts."""
    from tests.startup import sitecustomize

    folders = os.environ.get("PYTHONPATH"), os.path.dirname(sitecustomize.__file__)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests marked `exhaustive` or `kernels`")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects, and before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "site" in item.fixturenames:
            item.add_marker("cluster")
        # With `--dist loadgroup`, one process gets all that shares the cluster or a file's fixtures.
        item.add_marker(pytest.mark.xdist_group("cluster" if "site" in item.fixturenames else item.path.stem))
    # In parallel the longest group goes first. Otherwise the cluster starts last, since an idle one takes CPU time.
    in_parallel = hasattr(config, "workerinput")
    items.sort(key=lambda item: "site" in item.fixturenames, reverse=in_parallel)
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[item for item in items if not runs_by_default(item)])
        items[:] = filter(runs_by_default, items)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all of torch, transformers and Ray


def runs_by_default(item):
    if item.get_closest_marker("exhaustive"):
        return False
    if kernels := item.get_closest_marker("kernels"):
        return has_changes(item.config.rootpath.joinpath("shards", "backends", *kernels.args))
    return True


@cache
def has_changes(folder):
    """Whether git knows of a change in it that is not committed, or not yet on the upstream branch."""
    commands = (["status", "--porcelain"], ["log", "--oneline", "@{upstream}.."])
    results = [subprocess.run(["git", *command, "--", "."], cwd=folder, capture_output=True) for command in commands]
    return any(result.stdout for result in results)
