"""Drives shards by hand, with no router, so that a shard's fault shows as a shard's."""

from copy import copy
from dataclasses import dataclass, field

import numpy as np

from shards.protocol.messages import BLOCK, Chunk, Sampling, SequenceInit, Span, Step
from shards.protocol.options import ShardOptions
from shards.runtime.runner import Runner
from shards.runtime.shard import Shard
from tests import oracle

GREEDY = Sampling(temperature=0, logprobs=0)
BLOCKS_PER_SEQUENCE = 16


def load(folder, layers=None, **options):
    defaults = dict(dtype="float32", max_model_len=BLOCKS_PER_SEQUENCE * BLOCK, max_num_seqs=4, max_step_tokens=128)
    defaults["threads"] = 2  # for our kernels; torch has one
    shard = Shard(ShardOptions(str(folder), layers and Span(*layers), **defaults | options))
    if options.get("backend") != "transformers":
        assert shard.info.backend != "transformers", "the tuned kernels failed their check"
    return shard


def at_every_cut(shard):
    """A route with a hand-over at each legal cut. Its hops share the weights and the cache, but remember apart."""
    route = []
    for group in shard.model.config.cuts.groups:
        hop = copy(shard)
        hop.runner = Runner(shard.model, shard.runner.cache, shard.runner.backend)
        route.append((hop, tuple(group)))
    return route


@dataclass
class Run:
    """One request's progress."""

    tokens: list
    prompt_len: int
    computed: int = 0
    logprobs: list = field(default_factory=list)
    rows: list = field(default_factory=list)

    @property
    def output_tokens(self):
        return self.tokens[self.prompt_len :]

    @property
    def experts(self):
        return np.concatenate(self.rows) if self.rows else None


def generate(hops, prompts, count, chunk=128, sampling=GREEDY, forced=None):
    """hops: [(shard, (first, last))]. All prompts share each step. `forced` holds experts for the first one."""
    runs = [Run(list(prompt), len(prompt)) for prompt in prompts]
    while True:
        live = {seq_slot: run for seq_slot, run in enumerate(runs) if len(run.output_tokens) < count}
        if not live:
            return runs
        output = None
        for shard, (first, last) in hops:
            experts = {} if forced is None else {0: forced[:, first : last + 1]}
            chunks = [_chunk(shard, slot, run, chunk, sampling, experts.get(slot)) for slot, run in live.items()]
            output = shard.runner.step(Step(0, "", Span(first, last), chunks), output)
        row = 0
        for run, sent, sampled in zip(live.values(), chunks, output.sampled):
            if output.hops[0].experts is not None:
                run.rows.append(np.concatenate([hop.experts[row : row + len(sent.tokens)] for hop in output.hops], 1))
            row += len(sent.tokens)
            run.computed += len(sent.tokens)
            run.tokens += [token.id for token in sampled]
            run.logprobs += [token.logprob for token in sampled]


def _chunk(shard, seq_slot, run, size, sampling, forced):
    """The next `size` tokens of a run. Its blocks are reversed, so that ignoring the block table shows."""
    end = min(run.computed + size, len(run.tokens))
    init = None
    blocks = []
    if run.computed == 0:
        state = seq_slot if shard.info.states else -1
        init = SequenceInit(sampling, run.prompt_len, history=[], state=state, restore=-1)
        blocks = list(range(seq_slot * BLOCKS_PER_SEQUENCE, (seq_slot + 1) * BLOCKS_PER_SEQUENCE))[::-1]
    return Chunk(
        seq_slot=seq_slot,
        position=run.computed,
        tokens=run.tokens[run.computed : end],
        blocks=blocks,
        init=init,
        num_samples=int(end == len(run.tokens)),
        targets=None,
        experts=None if forced is None else forced[run.computed : end],
    )


def distributions(shard, prompt):
    """Logprobs [T, vocabulary] after each token of a prompt, from a shard with the whole model."""
    sampling = Sampling(temperature=0, logprobs=shard.model.config.text.vocab_size)
    chunk = _chunk(shard, 0, Run(prompt, len(prompt)), len(prompt), sampling, None)._replace(targets=(0, prompt))
    (tokens,) = shard.runner.step(Step(0, "", shard.info.layers, [chunk])).prompt_logprobs
    return np.array([[logprob for _, logprob in sorted(token.top)] for token in tokens])


def assert_like_transformers(folder, hops, prompts, count=6, chunk=128):
    for prompt, run in zip(prompts, generate(hops, prompts, count, chunk)):
        truth = oracle.greedy(folder, prompt, count)
        assert (run.experts is None) == (truth.experts is None)
        oracle.assert_matches(truth, run.output_tokens, run.logprobs, run.experts)
