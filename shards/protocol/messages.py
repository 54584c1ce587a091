"""What the router and the shards say to each other. No torch and no Ray."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

BLOCK = 16  # tokens in one block of the paged cache
NAMESPACE = "lapstrake"  # Ray namespace of the workers, which are named "<service>/<incarnation>"


def cdiv(a: int, b: int) -> int:
    """Ceiling division."""
    return -(-a // b)


class Span(NamedTuple):
    """Global, 0-based layer numbers; both ends are included."""

    first: int
    last: int

    def __str__(self) -> str:
        return f"{self.first}-{self.last}"

    @property
    def layers(self) -> range:
        return range(self.first, self.last + 1)


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0: no limit
    min_p: float = 0.0
    seed: int = 0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    min_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()  # end the request, and cannot be sampled before min_tokens
    logprobs: int | None = None  # alternatives to report per token; None reports no logprobs at all
    scale_logprobs: bool = False  # report sampled tokens after penalties and temperature, as SGLang does
    report_kept: bool = False  # report the ids that survive top_k, top_p and min_p, and logprobs among them
    logprob_ids: tuple[int, ...] = ()  # tokens whose logprobs come with every other logprob, as `Token.named`
    prompt_logprobs: int | None = None  # alternatives per prompt token, which then has a `rank`; None: as `logprobs`
    allowed_ids: bytes = b""  # bit mask over the vocabulary, lowest bit first; empty allows all
    bad_words: tuple[tuple[int, ...], ...] = ()  # runs of tokens that the output may not complete

    @property
    def needs_history(self) -> bool:
        return bool(self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1 or self.bad_words)


class Token(NamedTuple):
    id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()
    kept: np.ndarray | None = None
    named: tuple[float, ...] = ()  # the logprob of each of `Sampling.logprob_ids`
    rank: int = 0  # 1 is the likeliest token; 0: not asked for


NOT_FINITE = -1  # a token's id where its logits held NaN or infinity


class SequenceInit(NamedTuple):
    """Starts a request's life in a sequence slot, and replaces whatever the slot held."""

    sampling: Sampling
    prompt_len: int
    history: list[int]  # the tokens before the first chunk, where penalties need them
    state: int  # slot for window and recurrent caches; -1 where the shard has neither
    restore: int  # slot of the snapshot to start from; -1 starts from nothing


class Chunk(NamedTuple):
    """One request's part of a step, as one shard sees it."""

    seq_slot: int
    position: int  # of tokens[0]
    tokens: list[int]
    blocks: list[int]  # added to the sequence slot's block table
    init: SequenceInit | None = None
    num_samples: int = 0  # trailing positions that sample a token; those after the first hold drafted tokens
    targets: tuple[int, list[int]] | None = None  # (first row, the token after each row from there) to score
    experts: np.ndarray | None = None  # [n, span, top_k], forced on the first n tokens
    allowed: np.ndarray | None = None  # bit mask over the vocabulary, from a grammar
    save: int = -1  # slot that takes a snapshot of the state after this chunk, its drafts left out
    source: int = -1  # in place of `tokens`: the chunk of the step before whose sample is its one token (feedback.py)
    num_drafts: int = 0  # how many tokens the last hop's head is to draft after the sampled ones
    next_token: int = -1  # the one after `tokens` where the chunk samples none, which that head reads


class Step(NamedTuple):
    id: int
    epoch: str  # the router incarnation that owns the shard's cache
    span: Span
    chunks: list[Chunk]
    live: tuple[int, ...] = ()  # the earlier steps that are still wanted: once this one has run, the rest are refused
    sent_at: float = 0.0  # wall clock

    def __reduce__(self) -> tuple[Callable[..., "Step"], tuple[object, ...]]:
        """Chunks travel as plain tuples, which pickle several times as fast as named ones."""
        return _unpickle_step, (tuple(self._replace(chunks=[])), list(map(tuple, self.chunks)))


def _unpickle_step(fields: tuple[object, ...], chunks: list[tuple[object, ...]]) -> Step:
    return Step._make(fields)._replace(chunks=list(map(Chunk._make, chunks)))


class HopReport(NamedTuple):
    span: Span  # the layers that really ran
    experts: np.ndarray | None  # [tokens, span, top_k]; None for a dense model
    layer_seconds: float
    head_seconds: float
    sent_bytes: int
    transfer_seconds: float = 0.0  # from the input being ready and the shard being free; by two machines' clocks


class Output(NamedTuple):
    """A hop's result, and the next hop's input. Only the last hop fills `sampled` and `prompt_logprobs`, per chunk."""

    hidden: np.ndarray | None  # [tokens, streams * hidden]; uint16 holds bfloat16
    hops: list[HopReport]
    sampled: list[list[Token]]
    prompt_logprobs: list[list[Token]]
    ready_at: float = 0.0  # wall clock
    carried: dict[str, np.ndarray] | None = None  # what later layers need besides `hidden`, each [tokens, ...]
    fed: list[int] | None = None  # what each chunk of the step before has sampled, for `Chunk.source`
    drafts: list[list[int]] | None = None  # per chunk, from a last hop that has a draft head
    draft_seconds: float = 0.0


class Weights(NamedTuple):
    """Which weights a shard holds. Every worker keeps this, so a restarted router learns it from them."""

    serial: int = 0  # counts changes, of the version's name too
    version: str = "default"
    folder: str | None = None  # None: the configured model
    archive: str | None = None  # our own copy of the folder
    loaded_at: int = 0  # the serial at which the tensors last changed; -1: they are a mix
    digests: tuple[tuple[int, str], ...] = ()  # of all layers, once an update is complete
    staged: str = ""  # in place of `folder`: the update that a trainer has broadcast


@dataclass(frozen=True)
class ShardInfo:
    """What a worker tells the router about itself."""

    name: str
    layers: Span
    device: str
    dtype: str
    backend: str
    weight_bytes: int
    cache_bytes: int
    blocks: int
    states: int  # 0 where no layer of the range has a window or a recurrent state
    seq_slots: int
    max_step_tokens: int
    max_model_len: int
    model_identity: dict[str, str]  # must be equal on all shards of a service
    digests: dict[int, str]  # of each layer's weights; the embeddings count as layer -1 and the head as -2
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    dense: tuple[int, ...] = ()  # its layers that have no experts
    host_expert_layers: tuple[int, ...] = ()  # on a GPU: its layers whose routed experts are in host memory
    host_weight_bytes: int = 0  # of those experts; `weight_bytes` includes them
    step_overhead: int = 0  # what any step of a prompt costs, for reading the weights, in tokens; 0: not known
    weights: Weights = field(default_factory=Weights)
    hardware: str = ""  # equal for workers that compete for the same cores or GPU
    address: str = ""  # of its local socket
    fallbacks: tuple[str, ...] = ()  # the blocks for which a tuned backend runs transformers' code, and why
    lost_kernels: bool = False  # it runs the `transformers` backend, though its settings ask for the kernels
    standby: bool = False  # it serves only what the other shards cannot
    has_draft_head: bool = False
    has_store: bool = False  # it has a prefix store
    attachment: int = 0  # counts the times that a router has taken over its cache
    joined: tuple[int, ...] = ()  # the model's layers at which no hop may start, since they read an earlier one's cache

    @property
    def uses_cores(self) -> bool:
        return self.device == "cpu" or bool(self.host_expert_layers)
