"""Machines that join, are evicted, or cannot get their weights at first, each in a network namespace."""

import pytest

from checks.machines import run_isolated
from checks.programs import ROOT

# tests/test_found_devices.py has the ranges, and checks/test_live_changes.py a drain.
pytestmark = pytest.mark.exhaustive


def test_one_command_adds_a_machine(checkpoint):
    run_isolated("checks.joining", checkpoint("mixtral"), PYTHONPATH=str(ROOT))


def test_a_failed_first_start_is_not_final_and_an_evicted_pod_hands_over():
    run_isolated("checks.pod_life", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="1")
