"""What a worker sets for its whole process. So each test has a process of its own."""

import mmap
import platform
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from shards.runtime.hardware import HUGE_PAGE, MADV_COLLAPSE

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


COLLAPSES = """
import mmap, re
from shards.runtime.hardware import HUGE_PAGE, collapse_into_huge_pages

def mib(field):
    return int(re.search(rf"{field}: +(\\d+)", open("/proc/self/smaps_rollup").read())[1]) >> 10

sparse = mmap.mmap(-1, 256 << 20, mmap.MAP_PRIVATE)
sparse.madvise(mmap.MADV_RANDOM)  # so that it merges with no neighbour
sparse[::HUGE_PAGE] = bytes(128)
weights = [bytes([number]) * (1 << 20) for number in range(64)]
resident = mib("Rss")
collapse_into_huge_pages()
assert all(weight.count(number) == 1 << 20 for number, weight in enumerate(weights))
print(mib("AnonHugePages"), mib("Rss") - resident)
"""


def can_collapse():
    with mmap.mmap(-1, 2 * HUGE_PAGE, mmap.MAP_PRIVATE) as memory, suppress(OSError):
        memory.write(bytes(len(memory)))
        memory.madvise(MADV_COLLAPSE)
        return True
    return False


def test_small_weights_move_to_huge_pages_and_sparse_memory_does_not():
    if sys.platform != "linux" or not can_collapse():
        pytest.skip("the kernel gives no huge page on request")
    output = subprocess.check_output([sys.executable, "-c", COLLAPSES], cwd=Path(__file__).parent.parent)
    huge_mib, growth_mib = map(int, output.split())
    assert huge_mib >= 48 and growth_mib < 16
