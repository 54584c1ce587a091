"""Does at a GPU shard's start what would otherwise stall its first requests."""

import logging
import time

import torch

from shards.backends import pinned
from shards.backends.cuda.backend import CudaBackend
from shards.backends.cuda.recording import Limits, record_graphs
from shards.model.layer_range import LayerRange
from shards.protocol.messages import Sampling, Span
from shards.protocol.options import ShardOptions
from shards.runtime.history import History
from shards.runtime.logit_processors import SampleRequest
from shards.runtime.sampling import sample

log = logging.getLogger("lapstrake")
MAX_RESERVED_COPY_BYTES = 32 << 20  # a larger copy takes so long that locking its pages, once, adds little
SAMPLINGS = (
    Sampling(temperature=0, logprobs=1),
    Sampling(temperature=0.5, top_p=0.5, min_p=0.1, repetition_penalty=1.1, frequency_penalty=0.1),
    Sampling(top_k=2),
)


@torch.inference_mode()
def warm_up(backend: CudaBackend, options: ShardOptions, context: int) -> None:
    """`context` is the longest that a request can have. A failure leaves the shard slower at first, but working."""
    model = backend.model
    width = model.streams * model.config.text.hidden_size
    began = time.monotonic()
    log.info("%s: recording CUDA graphs", options.name)
    try:
        pinned.reserve(min(4 * width * options.max_step_tokens, MAX_RESERVED_COPY_BYTES), model.device)
        limits = Limits(options.max_step_tokens, options.max_num_seqs, context)
        num_graphs = record_graphs(backend, _legal_spans(model, options), limits)
        if model.module.lm_head is not None:
            _sample_each_way(backend, width)
    except Exception:
        log.exception("%s: recording failed, so graphs are recorded when their steps first occur", options.name)
    else:
        log.info("%s: recorded %d CUDA graphs in %.1f s", options.name, num_graphs, time.monotonic() - began)
    pinned.Downloads(model.device).wait()  # raises if that left the GPU unusable


def _legal_spans(model: LayerRange, options: ShardOptions) -> list[Span]:
    joined = model.config.cuts.joined
    held = model.span.layers
    legal = [span for span in options.spans if span.first not in joined and span.last + 1 not in joined]
    return [span for span in legal if span.first in held and span.last in held] or [model.span]


def _sample_each_way(backend: CudaBackend, width: int) -> None:
    """CUDA loads each of torch's kernels when it is first launched."""
    model = backend.model
    for samplings in (*([each] for each in SAMPLINGS), SAMPLINGS):
        hidden = torch.ones((len(samplings), width), dtype=model.dtype, device=model.device)
        requests = [SampleRequest(each, position=2, prompt_len=1, history=History([0, 1], 1)) for each in samplings]
        sample(backend.logits(hidden), requests)
