"""What the kernels that multiply tiles of queries and keys share: their sizes, and a step of the online softmax."""

import triton
import triton.language as tl

MIN_BLOCK = 16  # the least that tl.dot takes in each dimension
TILE_BYTES = 32 << 10  # of a tile of queries, and of a tile of keys with its values


def block_for(width: int) -> int:
    return max(MIN_BLOCK, triton.next_power_of_2(width))


def keys_per_tile(bytes_per_key: int, itemsize: int) -> int:
    return MIN_BLOCK if itemsize == 4 else min(64, max(MIN_BLOCK, TILE_BYTES // bytes_per_key))


@triton.jit
def softmax_step(
    scores: tl.tensor, v: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, acc: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds a tile of keys to each row's maximum, denominator and numerator. scores: [rows, keys]; v: [keys, width]."""
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    rescale = tl.exp(row_max - new_max)
    p = tl.exp(scores - new_max[:, None])
    row_sum = row_sum * rescale + tl.sum(p, 1)
    acc = tl.dot(p.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")
    return new_max, row_sum, acc
