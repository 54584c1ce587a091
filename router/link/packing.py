"""Keeps a request's copy on the other side of a link in step with it: whole at first, then by what it gains."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from router.link.messages import Details, PackedRequest, RequestUpdate
from router.scheduling.request import DIGEST_BYTES, Request
from shards.protocol.messages import BLOCK


@dataclass(eq=False, slots=True)
class Mirror:
    """A request, and how much of it the other side has."""

    key: int
    request: Request
    twin: "Mirror | None" = None  # the call's first request with the same prompt
    num_tokens: int = 0
    num_rows: int = 0
    num_prompt_logprobs: int = 0
    marks: tuple[int, int] | None = None  # its restarts and its number of versions, when details were last sent

    def update(self) -> RequestUpdate:
        """What the other side lacks, which then counts as sent."""
        request = self.request
        tokens = request.output_tokens[self.num_tokens :]
        self.num_tokens += len(tokens)
        details = None
        marks = (request.restarts, len(request.versions))
        if marks != self.marks or request.finish:
            self.marks = marks
            details = self._details()
        if not request.returns_experts or request.routed_experts.length == self.num_rows:
            return RequestUpdate(self.key, tokens, details)
        shared_blocks = 0 if self.num_rows else self._shared_blocks()
        first = self.num_rows + shared_blocks * BLOCK
        self.num_rows = request.routed_experts.length
        rows = request.routed_experts.read(first, self.num_rows) if first < self.num_rows else None
        return RequestUpdate(self.key, tokens, details, rows, shared_blocks)

    def skip(self) -> None:
        """The other side has all of it already."""
        self.num_tokens = len(self.request.output_tokens)
        self.num_rows = self.request.routed_experts.length
        self.num_prompt_logprobs = len(self.request.prompt_logprobs)

    def _details(self) -> Details:
        request = self.request
        prompt_logprobs = tuple(request.prompt_logprobs[self.num_prompt_logprobs :])
        self.num_prompt_logprobs += len(prompt_logprobs)
        return Details(
            cached_tokens=request.cached_tokens,
            restarts=request.restarts,
            loaded_at=request.loaded_at,
            versions=tuple(request.versions),
            finish=request.finish,
            prompt_logprobs=prompt_logprobs,
        )

    def _shared_blocks(self) -> int:
        """The choices of a rollout group share their prompt's rows through the prefix cache, and so do their copies."""
        if self.twin is None:
            return 0
        most = min(self.twin.num_rows, self.request.routed_experts.length, self.request.prompt_len) // BLOCK
        ours = self.request.routed_experts.blocks
        theirs = self.twin.request.routed_experts.blocks
        return next((index for index in range(most) if ours[index] is not theirs[index]), most)


def mirrors_of(requests: Mapping[int, Request]) -> list[Mirror]:
    """For the requests of one call, by key. Both sides find the same twins."""
    mirrors: list[Mirror] = []
    first = None
    for key, request in requests.items():
        if first and request.has_prompt_of(first.request):
            mirrors.append(Mirror(key, request, twin=first))
        else:
            first = Mirror(key, request)
            mirrors.append(first)
    return mirrors


def apply(update: RequestUpdate, request: Request, twin: Request | None) -> None:
    for token in update.tokens:
        request.tokens.append(token.id)
        request.output_tokens.append(token)
    recorded = request.routed_experts
    if update.shared_blocks:
        assert twin
        recorded.adopt(twin.routed_experts.blocks[: update.shared_blocks])
    if update.rows is not None:
        recorded.write(recorded.length, update.rows)
    if details := update.details:
        request.cached_tokens = details.cached_tokens
        request.restarts = details.restarts
        request.loaded_at = details.loaded_at
        request.versions = list(details.versions)
        request.prompt_logprobs += details.prompt_logprobs
        request.finish = details.finish


def pack(requests: Mapping[int, Request], now: float) -> list[PackedRequest]:
    packed = []
    for mirror in mirrors_of(requests):
        request = mirror.request
        if mirror.twin is None:
            prompt = array("i", request.tokens[: request.prompt_len])
            digests = b"".join(request.prompt_digests)
        packed.append(
            PackedRequest(
                prompt=prompt,
                digests=digests,
                sampling=request.sampling,
                max_tokens=request.max_tokens,
                id=request.id,
                salt=request.salt,
                prompt_logprobs_from=request.prompt_logprobs_from,
                returns_experts=request.returns_experts,
                constrained=request.constrained,
                allowed=request.allowed,
                age=now - request.arrived_at,
                progress=mirror.update(),
            )
        )
    return packed


class TokenLists:
    """Makes lists of token ids from one object for each id. A token then takes 8 bytes, not 40."""

    def __init__(self, vocab_size: int) -> None:
        self._ids = np.arange(vocab_size).astype(object)

    def of(self, tokens: "array[int]") -> list[int]:
        return self._ids[np.frombuffer(tokens, np.int32)].tolist()


def unpack(packed: list[PackedRequest], lists: TokenLists, now: float) -> dict[int, Request]:
    """The reverse of `pack`."""
    requests = {}
    twin = None
    for index, each in enumerate(packed):
        if not index or each.prompt is not packed[index - 1].prompt:
            twin = None
            prompt = lists.of(each.prompt)
            digests = [each.digests[at : at + DIGEST_BYTES] for at in range(0, len(each.digests), DIGEST_BYTES)]
        request = Request(
            list(prompt),
            each.sampling,
            each.max_tokens,
            id=each.id,
            salt=each.salt,
            prompt_logprobs_from=each.prompt_logprobs_from,
            returns_experts=each.returns_experts,
            constrained=each.constrained,
            allowed=each.allowed,
            digests=digests,
            arrived_at=now - each.age,
        )
        apply(each.progress, request, twin)
        requests[each.progress.key] = request
        twin = twin or request
    return requests
