"""SGLang's `meta_info`."""

import numpy as np

from router.api.long_json import Long, array, in_base64
from router.frontend.client import EngineClient
from router.json_types import Json, JsonValue
from router.scheduling.request import Request
from router.text.vocabulary import Vocabulary
from shards.protocol.messages import Token


def weight_versions(request: Request) -> list[Json]:
    """The weight version of each run of output tokens; `end` is exclusive."""
    ends = [start for _, start in request.versions[1:]] + [len(request.output_tokens)]
    return [{"version": name, "start": start, "end": end} for (name, start), end in zip(request.versions, ends)]


def finish_reason(request: Request) -> Json | None:
    if request.finish is None or request.finish.error:
        return None
    details: Json = {
        "stop": {"matched": request.finish.matched},
        "length": {"length": len(request.output_tokens)},
        "abort": {"message": "Aborted", "status_code": None, "err_type": None},
    }
    return {"type": request.finish.reason, **details[request.finish.reason]}


def meta_info(request: Request, engine: EngineClient) -> Json:
    return {
        "id": request.id,
        "finish_reason": finish_reason(request),
        "prompt_tokens": request.prompt_len,
        "completion_tokens": len(request.output_tokens),
        "cached_tokens": request.cached_tokens or 0,
        "weight_version": request.versions[-1][0] if request.versions else engine.state.weights.version,
        "weight_versions": weight_versions(request),
        "num_retractions": request.restarts,
        "e2e_latency": engine.clock() - request.arrived_at,
    }


def logprobs(request: Request, input_from: int | None, vocabulary: Vocabulary | None) -> Json:
    """Entries are [logprob, token id, text]. The first input entry has no logprob, as in SGLang.

    `input_from` is the first prompt position to report. Without a `vocabulary`, each text is null.
    """

    def entry(token: int, logprob: float | None) -> list[JsonValue]:
        return [logprob, token, vocabulary.text_of(token) if vocabulary else None]

    def top(token: Token) -> list[JsonValue] | None:
        return [entry(*pair) for pair in token.top] or None

    def named(token: Token) -> list[JsonValue] | None:
        return [entry(*pair) for pair in zip(request.sampling.logprob_ids, token.named)] or None

    sides = {"input": [], "output": request.output_tokens}
    if input_from is not None and input_from < request.prompt_len:
        sides["input"] = [Token(request.tokens[input_from]), *request.prompt_logprobs]
    fields: Json = {"output_token_logprobs_length": len(request.output_tokens)}
    for side, tokens in sides.items():
        fields[f"{side}_token_logprobs"] = array(tokens, lambda token: entry(token.id, token.logprob))
        if request.sampling.logprobs:
            fields[f"{side}_top_logprobs"] = array(tokens, top, weight=request.sampling.logprobs)
        if request.sampling.logprob_ids:
            fields[f"{side}_token_ids_logprobs"] = array(tokens, named, weight=len(request.sampling.logprob_ids))
    return fields


def kept_tokens(request: Request) -> dict[str, Long]:
    """The ids that survived top_p at each step, as slime reads them: joined, with offsets."""
    kept = [token.kept for token in request.output_tokens if token.kept is not None]
    return {
        "top_p_token_ids": in_base64(ids.astype("<i4").tobytes() for ids in kept),
        "top_p_token_offsets": in_base64([np.cumsum([0, *map(len, kept)], dtype="<i4").tobytes()]),
    }
