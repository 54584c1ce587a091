"""Requests to toy shards, and what they must come to."""

import numpy as np

from router.scheduling.request import Finish, Request
from shards.protocol.messages import Sampling, Span
from tests import toy


def request(prompt, count, stop_ids=(), **fields):
    return Request(list(prompt), Sampling(stop_ids=frozenset(stop_ids)), count, **fields)


def join(driver, first, last, wrap=lambda shard: shard, hardware=None, **options):
    shard = toy.ToyShard(Span(first, last), **options)
    return driver.join(shard.info, wrap(shard), **({"hardware": hardware} if hardware else {}))


def assert_right(each):
    tokens, rows = toy.answer(each.tokens[: each.prompt_len], len(each.output_tokens))
    assert each.tokens[each.prompt_len :] == tokens
    if each.output_tokens:
        np.testing.assert_array_equal(each.routed_experts.read(0, len(rows)), rows)


def assert_complete(*requests):
    for each in requests:
        assert each.finish == Finish("length") and len(each.output_tokens) == each.max_tokens
        assert_right(each)
