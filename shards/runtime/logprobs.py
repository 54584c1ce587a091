"""The logprobs of chosen tokens. Each function only queues work, and returns what reads its result."""

import math
from collections.abc import Callable, Sequence
from itertools import islice

from torch import Tensor

from shards.backends.pinned import Downloads, to_device
from shards.protocol.messages import NOT_FINITE, Sampling, Token
from shards.runtime.logit_processors import SparseRows, flatten_rows

ReadTokens = Callable[[], list[Token]]  # to call once the downloads have been waited for


def queue_scores(
    logits: Tensor, ids: Tensor, alternatives: list[int], named: Sequence[tuple[int, ...]], downloads: Downloads
) -> ReadTokens:
    """The logprob of ids[i] under logits[i], with that row's number of best alternatives, and its `named` tokens."""
    logprobs = logits.log_softmax(-1).clamp_(min=-9999.0)  # JSON has no infinity
    top = logprobs.topk(min(max(alternatives), logits.shape[1]))
    columns = [downloads.add(each) for each in (ids, logprobs.gather(1, ids[:, None])[:, 0], top.indices, top.values)]
    named_rows: SparseRows = {row: (row_ids, 0) for row, row_ids in enumerate(named) if row_ids}
    named_logprobs = downloads.add(logprobs.view(-1)[flatten_rows(logprobs, named_rows)[0]]) if named_rows else None

    def read() -> list[Token]:
        values = iter(() if named_logprobs is None else named_logprobs.tolist())
        rows = zip(*(column.tolist() for column in columns))
        tokens = []
        for (token_id, logprob, top_ids, top_logprobs), count, named_ids in zip(rows, alternatives, named):
            best = tuple(zip(top_ids[:count], top_logprobs))
            token = Token(token_id, logprob, best, named=tuple(islice(values, len(named_ids))))
            tokens.append(Token(NOT_FINITE) if math.isnan(logprob) else token)
        return tokens

    return read


def queue_prompt_scores(logits: Tensor, targets: list[int], sampling: Sampling, downloads: Downloads) -> ReadTokens:
    """`queue_scores`, for positions of one request's prompt."""
    ids = to_device(targets, logits)
    named = [sampling.logprob_ids] * len(targets)
    if sampling.prompt_logprobs is None:
        return queue_scores(logits, ids, [sampling.logprobs or 0] * len(targets), named, downloads)
    read_scores = queue_scores(logits, ids, [sampling.prompt_logprobs] * len(targets), named, downloads)
    ranks = downloads.add(1 + (logits > logits.gather(1, ids[:, None])).sum(1))
    return lambda: [token._replace(rank=rank) for token, rank in zip(read_scores(), ranks.tolist())]
