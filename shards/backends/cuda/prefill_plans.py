"""Chooses, on the host, the requests of a step that take the kernels for prompts, and plans those launches."""

from typing import NamedTuple

import numpy as np

from shards.backends.batch import Batch
from shards.backends.cuda.split_kv import AttentionGeometry, cdiv_each, expand, expanded_requests
from shards.protocol.messages import BLOCK

Array = np.ndarray
MIN_CHUNKED_TOKENS = 64  # fewer are not worth the chunked delta rule's further launches


class ChunkPlan(NamedTuple):
    """The chunked delta rule. Rows are those of the step's `Replay`."""

    prompts: Array  # [m, 4]: first row, end row, state slot, first chunk
    chunks: Array  # [n, 2]: first row, end row
    other_states: Array  # [S]: the state slots of the requests that go token by token, and -1 for the prompts


def plan_chunks(batch: Batch, chunk_rows: int) -> ChunkPlan | None:
    if len(batch.positions) == len(batch.states):  # the usual step, of decodes alone
        return None
    starts = batch.replay.starts
    is_prompt = (np.diff(batch.starts) >= MIN_CHUNKED_TOKENS) & (batch.replay.num_drafts == 0)
    if not is_prompt.any():
        return None
    firsts, ends = starts[:-1][is_prompt], starts[1:][is_prompt]
    counts = cdiv_each(ends - firsts, chunk_rows)
    prompt, rank = expand(counts)
    first_rows = firsts[prompt] + rank * chunk_rows
    return ChunkPlan(
        prompts=np.array([firsts, ends, batch.states[is_prompt], counts.cumsum() - counts]).T,
        chunks=np.array([first_rows, np.minimum(first_rows + chunk_rows, ends[prompt])]).T,
        other_states=np.where(is_prompt, -1, batch.states),
    )


class ExpansionPlan(NamedTuple):
    """Expanded MLA. Keys are numbered along `pages`, which holds one request's context after another."""

    pages: Array
    tiles: Array  # [n, 3]: first token, end token, the request's first key


def plan_expansion(batch: Batch, geometry: AttentionGeometry) -> ExpansionPlan | None:
    requests = expanded_requests(batch, geometry)
    if requests is None:
        return None
    firsts, ends = batch.starts[:-1][requests], batch.starts[1:][requests]
    num_pages = cdiv_each(batch.positions[ends - 1] + 1, BLOCK)
    owner, page = expand(num_pages)
    pages = batch.blocks[requests][owner, page]
    first_keys = (num_pages.cumsum() - num_pages) * BLOCK

    size = geometry.expanded_tokens
    owner, rank = expand(cdiv_each(ends - firsts, size))
    first_tokens = firsts[owner] + rank * size
    end_tokens = np.minimum(first_tokens + size, ends[owner])
    tiles = np.array([first_tokens, end_tokens, first_keys[owner]]).T
    return ExpansionPlan(pages, tiles[::-1])  # a prompt's last tiles have the most keys, so they start first
