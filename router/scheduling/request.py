"""One sequence being generated. Its front end owns it and the router schedules a copy, so it outlives either."""

import hashlib
from array import array
from dataclasses import InitVar, dataclass, field
from typing import NamedTuple

import numpy as np

from router.errors import RequestError
from router.scheduling.ngram_drafter import NgramDrafter
from router.scheduling.routed_experts import RoutedExperts
from router.scheduling.shard_state import ShardState
from shards.protocol.messages import BLOCK, Sampling, Token

DIGEST_BYTES = 16


class Finish(NamedTuple):
    reason: str  # "stop", "length", "abort" or "error"
    matched: int | str | None = None  # the stop token or string
    error: RequestError | None = None


@dataclass(eq=False)
class CallShare:
    """What the requests of one HTTP request have in common. Calls share slots and prefill steps fairly."""

    size: int = 1
    turn: int = 0  # its place among the calls that have prompts to compute


@dataclass(eq=False, slots=True)
class Request:
    tokens: list[int]  # the prompt, then what was sampled
    sampling: Sampling
    max_tokens: int
    id: str = ""
    salt: str = ""
    prompt_logprobs_from: int | None = None  # the first prompt token whose logprob is wanted; at least 1
    returns_experts: bool = False  # only then does its front end get them
    drafter: NgramDrafter | None = None
    constrained: bool = False  # by a grammar: it is scheduled only while it has `allowed`
    allowed: np.ndarray | None = None  # bit mask over the vocabulary, for its next token
    twin: InitVar["Request | None"] = None  # has the same prompt and salt, and has hashed them already
    digests: InitVar[list[bytes] | None] = None  # another process's `prompt_digests`

    prompt_len: int = field(init=False)
    _digests: list[bytes] = field(init=False)
    output_tokens: list[Token] = field(default_factory=list)
    prompt_logprobs: list[Token] = field(default_factory=list)
    routed_experts: RoutedExperts = field(default_factory=RoutedExperts)
    versions: list[tuple[str, int]] = field(default_factory=list)  # each weight version, and its first output token
    finish: Finish | None = None
    cached_tokens: int | None = None  # None until it first runs
    restarts: int = 0  # times it lost its place, to preemption or to a lost shard or router
    loaded_at: int | None = None  # `Weights.loaded_at` when it first ran
    arrived_at: float = 0.0

    # The scheduler's notes.
    call: CallShare = field(default_factory=CallShare)
    order: int = 0  # its place in the queue; the latest is preempted first
    wanted_positions: int = 0  # once it has outgrown a route, the cache to look for on the next
    max_computed: int = 0  # the most positions that were ever computed
    strikes: int = 0  # failed steps since `max_computed` last grew
    setbacks: int = 0  # other failures since then
    failed_on: set[ShardState] = field(default_factory=set)  # shards to avoid: it has failed there since then, alone
    regrouped: bool = False  # it has followed a hand-over that moved, which it does only once
    skip_prefix_cache: bool = False  # it spans a weight update, so its cache is of no use to others
    token_at: float = 0.0
    stranded_at: float | None = None  # since when no route could hold it
    interrupted_at: float | None = None  # when its shard was lost, until its next token

    def __post_init__(self, twin: "Request | None", digests: list[bytes] | None) -> None:
        self.prompt_len = len(self.tokens)
        self._digests = twin.prompt_digests if twin else list(digests or ())
        if not self._digests:
            self._digests = [_hash(self.salt.encode(errors="surrogatepass"))]
            self.digest(self.prompt_len // BLOCK - 1)

    @property
    def prompt_digests(self) -> list[bytes]:
        """Of the salt, and then of each full block."""
        return self._digests[: self.prompt_len // BLOCK + 1]

    def has_prompt_of(self, other: "Request") -> bool:
        """And its salt."""
        num_blocks = self.prompt_len // BLOCK
        tail = slice(num_blocks * BLOCK, self.prompt_len)
        if self.prompt_len != other.prompt_len or self.tokens[tail] != other.tokens[tail]:
            return False
        return self._digests[num_blocks] == other._digests[num_blocks]

    def digest(self, block: int) -> bytes:
        """Names the salt and all tokens up to the end of a block."""
        while len(self._digests) <= block + 1:
            first = (len(self._digests) - 1) * BLOCK
            data = self._digests[-1] + array("i", self.tokens[first : first + BLOCK]).tobytes()
            self._digests.append(_hash(data))
        return self._digests[block + 1]

    @property
    def awaits_mask(self) -> bool:
        return self.constrained and self.allowed is None

    @property
    def most_positions(self) -> int:
        """The cache it can come to need. The last token sampled is never computed."""
        return self.prompt_len + max(0, self.max_tokens - 1)

    @property
    def next_prompt_logprob(self) -> int | None:
        """The next prompt token that needs a logprob."""
        if (
            self.prompt_logprobs_from is None
            or self.prompt_logprobs_from + len(self.prompt_logprobs) >= self.prompt_len
        ):
            return None
        return self.prompt_logprobs_from + len(self.prompt_logprobs)

    @property
    def reusable_blocks(self) -> int:
        """A position whose logits are needed must be computed, cached or not."""
        return 0 if self.skip_prefix_cache else ((self.next_prompt_logprob or len(self.tokens)) - 1) // BLOCK

    def append(self, token: Token, version: str) -> Finish | None:
        if self.max_tokens == 0:
            return Finish("length")
        if not self.versions or self.versions[-1][0] != version:
            self.versions.append((version, len(self.output_tokens)))
        self.tokens.append(token.id)
        self.output_tokens.append(token)
        self.allowed = None
        if token.id in self.sampling.stop_ids:
            return Finish("stop", token.id)
        return Finish("length") if len(self.output_tokens) >= self.max_tokens else None

    def truncate(self, num_output_tokens: int) -> None:
        del self.output_tokens[num_output_tokens:]
        del self.tokens[self.prompt_len + num_output_tokens :]
        self.versions = [(name, start) for name, start in self.versions if start < num_output_tokens]


def _hash(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=DIGEST_BYTES).digest()
