"""What a worker sets for its whole process. So each test has a process of its own."""

import platform
import subprocess
import sys
from pathlib import Path

import pytest

LAYERS = """
import resource, threading
from shards.runtime.hardware import keep_freed_memory

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    activations = [bytearray(b"x") * (16 << 20) for _ in range(6)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

def steps():
    for _ in range(2):
        print([faults() for _ in range(3)][-1])
        keep_freed_memory()

threading.Thread(target=steps).start()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes glibc's malloc")
def test_a_layer_reuses_the_pages_of_the_one_before():
    output = subprocess.check_output([sys.executable, "-c", LAYERS], cwd=Path(__file__).parent.parent)
    by_default, kept = map(int, output.split())
    assert kept < by_default / 10
