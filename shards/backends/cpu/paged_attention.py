"""Paged attention with an online softmax: grouped queries, sliding windows and sinks. MLA is one wide KV head.

A page of keys is stored transposed, [width, BLOCK], so that one vector holds a column of 16 keys and the scores need
no horizontal sums. MLA's latents are its values too, so they stay [BLOCK, width] and are transposed as they are read.

A row is one query head of one token, numbered token * group + head among the heads that share a KV head. Its keys are
cut into segments at fixed positions. Each segment has a softmax of its own, and those are merged in order. So a small
batch can spread its segments over the threads (split-KV), and still gets the bits that any other batch gets.
"""

from typing import NamedTuple

import numpy as np
from numba import prange

from shards.backends.cpu.codegen.activation_layouts import aligned
from shards.backends.cpu.codegen.attention_tiles import (
    GROUP,
    KEY_TILE,
    PANEL_GROUPS,
    TILE_PAGES,
    Product,
    Softmax,
    address,
    microkernel_address,
    run,
)
from shards.backends.cpu.codegen.emitter import FORMATS
from shards.backends.cpu.codegen.prefetch import LINE
from shards.backends.cpu.jit import cdiv, kernel
from shards.backends.cpu.work_stealing import claim, share_out
from shards.protocol.messages import BLOCK

Array = np.ndarray
f32 = np.float32
QUERY_TILE = 96  # rows that share one pass over the keys
SEGMENT = 1024  # keys
TASKS_PER_THREAD = 8  # with fewer, each segment becomes a task
MAX_SPLIT_ROWS = 1024  # in such a batch, since all its segments' results are kept
STATE_PADDING = LINE // 4  # a row's state is its numerator, and then a line with its denominator and its shift
NO_SHIFT = f32(-1e30)
NO_WINDOW = 1 << 40
LOG2_E = 1.4426950408889634  # scores are powers of 2
# The columns of a task: a tile of one request's rows for one KV head, and a range of its keys.
REQUEST, KV_HEAD, FIRST_ROW, NUM_ROWS, FIRST_KEY, END_KEY = range(6)


class KvPages(NamedTuple):
    """A layer's cache and its microkernels, by their addresses. Its holder keeps the arrays alive."""

    keys: int
    values: int
    scales: int
    kv_heads: int
    width: int
    value_width: int  # the leading columns of a value that count
    itemsize: int
    window: int
    score_kernel: int
    softmax_kernel: int
    value_kernel: int


def kv_pages(keys: Array, values: Array, scales: Array | None = None, window: int = 0) -> KvPages:
    """keys, values: [pages, kv_heads, BLOCK, width], the keys in transposed pages. An int8 cache has `scales`."""
    format = FORMATS[str(keys.dtype)]
    _, kv_heads, _, width = keys.shape
    return KvPages(
        keys=keys.ctypes.data,
        values=values.ctypes.data,
        scales=0 if scales is None else scales.ctypes.data,
        kv_heads=kv_heads,
        width=width,
        value_width=width,
        itemsize=keys.itemsize,
        window=window or NO_WINDOW,
        score_kernel=microkernel_address("product", format),
        softmax_kernel=microkernel_address("softmax", "int8" if format == "int8" else "float32"),
        value_kernel=microkernel_address("product", format),
    )


def latent_pages(latents: Array, rank: int) -> KvPages:
    """latents: [pages, 1, BLOCK, rank + rope]"""
    transposing = microkernel_address("transposing_product", FORMATS[str(latents.dtype)])
    return kv_pages(latents, latents)._replace(value_width=rank, score_kernel=transposing)


class Step(NamedTuple):
    q: Array  # [T, heads, width]
    scale: np.float32
    sinks: Array  # [heads], or empty
    tables: Array  # [S, pages]
    positions: Array  # [T]
    out: Array  # [T, heads, value_width]


class Scratch(NamedTuple):
    """One thread's. Pages are numbered page * kv_heads + head."""

    queries: Array  # [rows, width], scaled
    ends: Array  # [rows]: row r attends to the positions before ends[r]
    scores: Array  # [rows, KEY_TILE]
    panel: Array
    total: Array  # the rows' state over the segments so far
    part: Array  # and over the present one
    pages: Array  # a tile of padding, a segment's pages, and a tile of those that are likely to be read next
    key_rows: Array  # these three are lists, as `Product` takes them
    value_rows: Array
    value_groups: Array


@kernel()
def _aligned(rows: int, columns: int) -> Array:
    """float32, not initialised. No vector of it straddles two cache lines."""
    return aligned(4 * rows * columns).view(f32).reshape(rows, columns)


@kernel()
def _plan(cache: KvPages, group: int, starts: Array, positions: Array, threads: int) -> tuple[Array, bool]:
    """The tasks, and whether they are split by segment. A tile's segments follow each other."""
    num_tiles = 0
    for request in range(len(starts) - 1):
        num_tiles += cdiv((starts[request + 1] - starts[request]) * group, QUERY_TILE) * cache.kv_heads
    num_segments = 1
    if num_tiles < TASKS_PER_THREAD * threads and len(positions) * group * cache.kv_heads <= MAX_SPLIT_ROWS:
        for position in positions:
            num_segments = max(num_segments, position // SEGMENT + 1)
    split = num_segments > 1
    tasks = np.empty((num_tiles * num_segments, END_KEY + 1), np.int64)
    count = 0
    for request in range(len(starts) - 1):
        end_row = starts[request + 1] * group
        for kv_head in range(cache.kv_heads):
            for first_row in range(starts[request] * group, end_row, QUERY_TILE):
                rows = min(QUERY_TILE, end_row - first_row)
                key = max(0, positions[first_row // group] + 1 - cache.window) // BLOCK * BLOCK
                end_key = positions[(first_row + rows - 1) // group] + 1
                while key < end_key:
                    end = min((key // SEGMENT + 1) * SEGMENT, end_key) if split else end_key
                    for column, value in enumerate((request, kv_head, first_row, rows, key, end)):
                        tasks[count, column] = value
                    count += 1
                    key = end
    return tasks[:count], split


@kernel(borrows=True)
def _list_pages(pages: Array, tasks: Array, task: int, key: int, end: int, tables: Array, kv_heads: int) -> None:
    """Lists the pages of the keys from `key` to `end`, and goes on through the rest of the task and the next tasks."""
    for i in range(TILE_PAGES, 2 * TILE_PAGES + cdiv(end - key, BLOCK)):
        pages[i] = tables[tasks[task, REQUEST], key // BLOCK] * kv_heads + tasks[task, KV_HEAD]
        if key + BLOCK < tasks[task, END_KEY]:
            key += BLOCK
        elif task + 1 < len(tasks):
            task += 1
            key = tasks[task, FIRST_KEY]


@kernel(borrows=True)
def _attend_segment(cache: KvPages, s: Scratch, first: int, end: int, state: Array) -> None:
    """Overwrites `state` with the softmax of its rows over the keys from `first`, which starts a page, to `end`."""
    rows, state_width = state.shape
    state.fill(0)
    for row in range(rows):
        state[row, cache.value_width + 1] = NO_SHIFT
    listed_pages = s.pages
    value_rows = s.value_rows
    row_bytes = cache.width * cache.itemsize
    page_bytes = BLOCK * row_bytes
    for start in range(first // KEY_TILE * KEY_TILE, end, KEY_TILE):
        low = max(start, first)
        num_keys = min(start + KEY_TILE, end) - low
        num_pages = cdiv(num_keys, BLOCK)
        listed = TILE_PAGES + (low - first) // BLOCK
        for page in range(num_pages):
            offset = listed_pages[listed + page] * page_bytes
            for i in range(BLOCK):
                value_rows[np.uint64(page * BLOCK + i)] = offset + i * row_bytes
        pages = address(s.pages) + 8 * listed
        next_pages = pages + 8 * num_pages
        scores = address(s.scores) + 4 * (low - start)
        queries_by_keys = Product(
            p=address(s.queries),
            p_stride=4 * cache.width,
            height=rows,
            depth=cache.width,
            cache=cache.keys,
            row_offsets=address(s.key_rows),
            groups=pages,
            num_groups=num_pages,
            group_stride=page_bytes,
            out=scores,
            out_stride=4 * KEY_TILE,
            accumulate=0,
            ahead_cache=cache.values,
            ahead=pages,
            num_ahead=num_pages,
            page_bytes=page_bytes,
            panel=address(s.panel),
        )
        softmax = Softmax(
            scores=address(s.scores),
            height=rows,
            ends=address(s.ends),
            window=cache.window,
            start=start,
            state=address(state),
            state_stride=4 * state_width,
            value_width=cache.value_width,
            scales=cache.scales,
            pages=pages - 8 * ((low - start) // BLOCK),
            ahead=next_pages,
        )
        weights_by_values = Product(
            p=scores,
            p_stride=4 * KEY_TILE,
            height=rows,
            depth=num_keys,
            cache=cache.values,
            row_offsets=address(s.value_rows),
            groups=address(s.value_groups),
            num_groups=len(s.value_groups),
            group_stride=GROUP * cache.itemsize,
            out=address(state),
            out_stride=4 * state_width,
            accumulate=1,
            ahead_cache=cache.keys,
            ahead=next_pages,
            num_ahead=TILE_PAGES,
            page_bytes=page_bytes,
            panel=address(s.panel),
        )
        run(cache.score_kernel, queries_by_keys)
        run(cache.softmax_kernel, softmax)
        run(cache.value_kernel, weights_by_values)


@kernel(borrows=True)
def _merge(total: Array, part: Array) -> None:
    """Adds a later segment's state. Both factors are powers of 2, so no way of compiling this changes a bit."""
    shift = total.shape[1] - STATE_PADDING + 1
    for row in range(len(total)):
        larger = max(total[row, shift], part[row, shift])
        own = np.exp2(total[row, shift] - larger)
        other = np.exp2(part[row, shift] - larger)
        for i in range(shift):
            total[row, i] = total[row, i] * own + part[row, i] * other
        total[row, shift] = larger


@kernel(borrows=True)
def _gather_queries(step: Step, group: int, task: Array, queries: Array, ends: Array) -> None:
    q, scale, _, _, positions, _ = step
    token, member = divmod(task[FIRST_ROW], group)
    for row in range(task[NUM_ROWS]):
        ends[row] = positions[token] + 1
        head = np.uint64(task[KV_HEAD] * group + member)
        for i in range(queries.shape[1]):
            queries[row, i] = q[np.uint64(token), head, i] * scale
        token, member = (token + 1, 0) if member + 1 == group else (token, member + 1)


@kernel(borrows=True)
def _finish(step: Step, group: int, task: Array, state: Array) -> None:
    """Divides by the denominators. A sink is one more score, which has no value."""
    _, _, sinks, _, _, out = step
    value_width = out.shape[2]
    token, member = divmod(task[FIRST_ROW], group)
    for row in range(len(state)):
        head = np.uint64(task[KV_HEAD] * group + member)
        denominator = state[row, value_width]
        if len(sinks):
            denominator += np.exp2(sinks[head] - state[row, value_width + 1])
        for i in range(value_width):
            out[np.uint64(token), head, i] = state[row, i] / denominator
        token, member = (token + 1, 0) if member + 1 == group else (token, member + 1)


@kernel()
def _scratch(cache: KvPages, most_rows: int) -> Scratch:
    width = cache.width
    state_width = cache.value_width + STATE_PADDING
    return Scratch(
        queries=_aligned(most_rows, width),
        ends=np.empty(most_rows, np.int64),
        scores=_aligned(most_rows, np.int64(KEY_TILE)),
        panel=_aligned(max(width, KEY_TILE), np.int64(PANEL_GROUPS * GROUP)),
        total=_aligned(most_rows, state_width),
        part=_aligned(most_rows, state_width),
        pages=np.zeros(2 * TILE_PAGES + SEGMENT // BLOCK, np.int64),
        key_rows=np.arange(0, width * BLOCK * cache.itemsize, BLOCK * cache.itemsize),
        value_rows=np.empty(KEY_TILE, np.int64),
        value_groups=np.arange(cache.value_width // GROUP),
    )


@kernel(borrows=True)
def _run_thread(
    cache: KvPages, step: Step, s: Scratch, tasks: Array, partials: Array, shares: Array, thread: int
) -> None:
    group = step.out.shape[1] // cache.kv_heads
    while True:
        index, _ = claim(shares, thread)
        if index < 0:
            return
        task = tasks[index]
        rows = task[NUM_ROWS]
        _gather_queries(step, group, task, s.queries, s.ends)
        total = partials[index, :rows] if len(partials) else s.total[:rows]
        key = task[FIRST_KEY]
        while key < task[END_KEY]:
            end = min((key // SEGMENT + 1) * SEGMENT, task[END_KEY])
            is_first = key == task[FIRST_KEY]
            _list_pages(s.pages, tasks, index, key, end, step.tables, cache.kv_heads)
            _attend_segment(cache, s, key, end, total if is_first else s.part[:rows])
            if not is_first:
                _merge(total, s.part)
            key = end
        if not len(partials):
            _finish(step, group, task, total)


@kernel(borrows=True)
def _merge_splits(step: Step, group: int, tasks: Array, partials: Array) -> None:
    first = 0
    while first < len(tasks):
        task = tasks[first]
        total = partials[first, : task[NUM_ROWS]]
        first += 1
        while first < len(tasks) and (tasks[first, KV_HEAD], tasks[first, FIRST_ROW]) == (
            task[KV_HEAD],
            task[FIRST_ROW],
        ):
            _merge(total, partials[first])
            first += 1
        _finish(step, group, task, total)


@kernel(parallel=True)
def attend(
    q: Array,  # [T, heads * width]
    cache: KvPages,  # the tokens' own keys and values are stored already
    tables: Array,  # [S, pages]
    starts: Array,  # [S + 1]
    positions: Array,  # [T]
    scale: float,
    sinks: Array,  # [heads], or empty
    threads: int,
) -> Array:
    """Returns [T, heads * value_width]."""
    heads = q.shape[1] // cache.width
    group = heads // cache.kv_heads
    tasks, split = _plan(cache, group, starts, positions, threads)
    most_rows = min(QUERY_TILE, len(q) * group)
    state_width = cache.value_width + STATE_PADDING
    num_partials = len(tasks) if split else 0
    partials = _aligned(num_partials * most_rows, state_width).reshape(num_partials, most_rows, state_width)
    out = np.empty((len(q), heads, cache.value_width), f32)
    by_head = q.reshape(len(q), heads, cache.width)
    factor = f32(scale * LOG2_E)
    binary_sinks = np.empty(len(sinks), f32)
    for head in range(len(sinks)):
        binary_sinks[head] = sinks[head] * LOG2_E
    shares = share_out(len(tasks), threads)
    for thread in prange(threads):
        step = Step(by_head, factor, binary_sinks, tables, positions, out)
        _run_thread(cache, step, _scratch(cache, most_rows), tasks, partials, shares, np.int64(thread))
    if split:
        _merge_splits(Step(by_head, factor, binary_sinks, tables, positions, out), group, tasks, partials)
    return out.reshape(len(q), heads * cache.value_width)
