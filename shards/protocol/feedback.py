"""Asynchronous scheduling, as a shard sees it: a step that was sent before its tokens were sampled.

Such a step follows another, its leader. The leader's last hop gives its samples to the follower's first hop, in place
of a previous hop's output, and each hop passes them on.
"""

from collections.abc import Callable

from shards.protocol.messages import NOT_FINITE, Chunk, Output, Step


def feedback_of(output: Output) -> Output:
    """From a last hop's output, the input of the step that follows."""
    ids = [tokens[-1].id if tokens else NOT_FINITE for tokens in output.sampled]
    # A request with no finite token has failed. Its next chunk is ignored, but must not index out of bounds.
    fed = [0 if token_id == NOT_FINITE else token_id for token_id in ids]
    return Output(None, hops=[], sampled=[], prompt_logprobs=[], ready_at=output.ready_at, fed=fed)


def run_filled(run: Callable[[Step, Output | None], Output], step: Step, previous: Output | None) -> Output:
    """Runs one hop of any step, with its missing tokens filled in. So `run` sees an ordinary step."""
    if previous is None or previous.fed is None:
        return run(step, previous)
    fed = previous.fed
    chunks = [_filled(chunk, fed) for chunk in step.chunks]
    output = run(step._replace(chunks=chunks), previous if previous.hops else None)
    return output._replace(fed=fed)


def _filled(chunk: Chunk, fed: list[int]) -> Chunk:
    return chunk if chunk.source < 0 else chunk._replace(tokens=[fed[chunk.source]])
