"""Requests get around a broken link between two healthy shards, and take it again once it is mended."""

import pytest

from checks.machines import run_isolated


@pytest.mark.exhaustive  # tests/test_engine.py cuts a link between toy workers
def test_a_link_is_cut_and_mended(checkpoint):
    # Without this variable Ray would use only loopback.
    run_isolated("checks.broken_link", checkpoint("mixtral"), RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="1")
