"""The blocks whose state has a fixed size. Each takes the normed [T, hidden]."""

from functools import partial

import torch
from torch import Tensor

from shards.backends.cuda import chunked_delta, recurrence, state_space
from shards.backends.cuda.input_buffers import DeviceBatch, Needs
from shards.backends.cuda.norms import BlockOutput, rms_norm
from shards.backends.cuda.replay import StateInputs, trim
from shards.backends.cuda.weights import Linear, norm_of
from shards.backends.ngrams import ngram_rows
from shards.backends.tuned import Caches, slots_of
from shards.model.cache import RecurrentCache
from shards.model.spec import DeltaNetSpec, MambaSpec, NgramSpec, ShortConvSpec


class DeltaNet:
    def __init__(self, spec: DeltaNetSpec, cache: RecurrentCache, needs: Needs) -> None:
        self.spec = spec
        self.cache = cache
        self.project = Linear(*spec.projections)
        dtype = spec.projections[0].weight.dtype
        self.inputs = StateInputs(sum(spec.sizes), dtype, needs)
        self.chunk_rows = chunked_delta.chunk_rows(cache.state, dtype)
        needs.chunk_rows = max(needs.chunk_rows, self.chunk_rows)
        self.order = None if spec.order is None else torch.from_numpy(spec.order).to(cache.state.device)
        self.gates_up = [Linear(projection) for projection in spec.gates_up or ()]
        self.norm = norm_of(spec.norm)
        self.out = Linear(spec.out)

    def __call__(self, x: Tensor, batch: DeviceBatch, ids: Tensor) -> BlockOutput:
        spec = self.spec
        projected = self.project(x)
        if self.order is not None:
            projected = projected.index_select(1, self.order)
        _, z, _, _ = projected.split(list(spec.sizes), 1)
        qkv, _, b, a = self.inputs.extend(projected, batch).split(list(spec.sizes), 1)
        if self.gates_up:
            z = self.gates_up[0](z)
            a = self.gates_up[1](a)
        qkv = recurrence.convolve(qkv, spec.conv, self.cache.conv, batch)
        gates = recurrence.Gates(b, a, spec.a_log, spec.dt_bias, spec.lower_bound)
        plan = batch.chunk_plan(self.chunk_rows)
        mixed = recurrence.delta_rule(qkv, gates, self.cache.state, plan.other_states if plan else batch.states, batch)
        if plan:
            chunked_delta.advance_prompts(qkv, gates, self.cache.state, plan, mixed)
        return BlockOutput(self.out(rms_norm(trim(mixed, batch), self.norm, gate=z, silu_gate=spec.silu_gate)))


class Mamba:
    def __init__(self, spec: MambaSpec, cache: RecurrentCache, needs: Needs) -> None:
        self.spec = spec
        self.cache = cache
        self.project = Linear(spec.projection)
        self.sizes = [len(spec.norm.weight), len(spec.conv.weight), len(spec.a_log)]
        self.inputs = StateInputs(sum(self.sizes), spec.projection.weight.dtype, needs)
        self.norm = norm_of(spec.norm)
        self.out = Linear(spec.out)

    def __call__(self, x: Tensor, batch: DeviceBatch, ids: Tensor) -> BlockOutput:
        z, xbc, dt = self.inputs.extend(self.project(x), batch).split(self.sizes, 1)
        xbc = recurrence.convolve(xbc, self.spec.conv, self.cache.conv, batch)
        mixed = state_space.scan(xbc, z, dt, self.spec, self.cache.state, batch)
        return BlockOutput(self.out(rms_norm(trim(mixed, batch), self.norm)))


class ShortConv:
    def __init__(self, spec: ShortConvSpec, cache: RecurrentCache, needs: Needs) -> None:
        self.spec = spec
        self.cache = cache
        self.project = Linear(spec.projection)
        self.inputs = StateInputs(len(spec.conv.weight), spec.projection.weight.dtype, needs)
        self.out = Linear(spec.out)

    def __call__(self, x: Tensor, batch: DeviceBatch, ids: Tensor) -> BlockOutput:
        b, c, inputs = self.project(x).chunk(3, 1)
        convolved = recurrence.convolve(self.inputs.extend(b * inputs, batch), self.spec.conv, self.cache.conv, batch)
        return BlockOutput(self.out(trim(convolved, batch).mul_(c)))


class Ngram:
    """Takes the streams themselves. The host reads the table's rows before the step, so that a graph can hold it."""

    def __init__(self, spec: NgramSpec, caches: Caches, needs: Needs) -> None:
        self.spec = spec
        self.project = Linear(spec.key, spec.value)
        self.key_norm = norm_of(spec.key_norm)
        self.query_norm = norm_of(spec.query_norm)
        self.conv_norm = norm_of(spec.conv_norm)
        self.conv_states = slots_of(caches, "ngram_conv")
        self.inputs = StateInputs(self.conv_states.shape[2], torch.float32, needs)
        needs.lookups[spec.layer] = partial(ngram_rows, spec, slots_of(caches, "ngram_tokens"))

    def __call__(self, x: Tensor, batch: DeviceBatch, ids: Tensor) -> BlockOutput:
        rows = batch.sides[self.spec.layer][:, : self.project.in_features]
        key, value = self.project(rows).split(self.project.sizes, 1)
        hidden = value.shape[1]
        products = rms_norm(key, self.key_norm).float() * rms_norm(x, self.query_norm)
        scores = products.unflatten(1, (-1, hidden)).sum(2, keepdim=True) / hidden**0.5
        gated = ((scores.sign() * scores.abs().clamp(min=1e-6).sqrt()).sigmoid() * value[:, None]).flatten(1)
        inputs = self.inputs.extend(rms_norm(gated, self.conv_norm), batch)
        convolved = recurrence.convolve(inputs, self.spec.conv, self.conv_states, batch)
        return BlockOutput(trim(convolved, batch).add_(gated))
