"""Makes a layer of transformers treat one row of tokens as several requests, each with its own cache."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from shards.backends.batch import Batch
from shards.backends.eager.attention import attend_expanded, attend_paged, attend_stored, exchange_latent
from shards.backends.eager.pieces import Piece, by_pieces
from shards.backends.eager.sparse import SparseAttention
from shards.model import hf
from shards.model.cache import LayerCache, PagedCache, RecurrentCache, SlotCache
from shards.model.hf import Module
from shards.model.layer_range import LayerRange
from shards.model.parts import compressor_of, has_keys_as_values, indexer_of, is_latent, mixer_of, ngram_of
from shards.model.range_cache import Cache

Arguments = dict[str, object]


@contextmanager
def replaced(module: Module, method: str, function: Callable[..., object]) -> Iterator[None]:
    setattr(module, method, function)  # an instance attribute, which hides the class's method
    try:
        yield
    finally:
        delattr(module, method)


def _wrap(patches: ExitStack, module: Module, wrapper: Callable[..., object], *args: object) -> None:
    """`wrapper` gets the module's own `forward`, then `args`, then the call's arguments."""
    patches.enter_context(replaced(module, "forward", partial(wrapper, module.forward, *args)))


@contextmanager
def packed(model: LayerRange, cache: Cache, index: int, batch: Batch) -> Iterator[Arguments]:
    """Yields the keyword arguments with which to call the layer, or its mixer."""
    config = model.config
    layer = model.layers[index]
    mixer: Module = mixer_of(layer)
    parts = cache.parts[index]
    own = cache.layers[config.kv_source(index)]
    arguments: Arguments = {"attention_mask": None}
    if hasattr(mixer, "is_kv_shared_layer"):  # shared keys are read from the cache, so the layers exchange none
        no_keys = torch.empty((1, 1, len(batch.positions), 0), device=model.device)
        arguments["shared_kv_states"] = defaultdict(lambda: (no_keys, no_keys))
    with ExitStack() as patches:
        if ngram := ngram_of(layer):
            _wrap(patches, ngram, ngram_by_request, parts, batch)
        if isinstance(own, RecurrentCache):
            _wrap(patches, mixer, _recur_by_request, own, batch)
        elif isinstance(own, PagedCache):
            if has_keys_as_values(mixer):
                arguments |= _compressed(patches, mixer, SparseAttention(own, parts, batch), config.window(index))
            elif indexer_of(mixer) or config.reuses_indices(index):
                arguments |= _indexed(patches, mixer, SparseAttention(own, parts, batch))
            elif is_latent(mixer):
                arguments["cache"] = hf.LatentStore(partial(exchange_latent, own, batch))
                arguments["attend"] = partial(attend_expanded, batch)
            else:
                arguments["attend"] = partial(attend_paged if parts else attend_stored, own, batch)
        yield arguments


def _indexed(patches: ExitStack, mixer: Module, sparse: SparseAttention) -> Arguments:
    arguments: Arguments = {"attend": sparse.attend_grouped}
    indexer = indexer_of(mixer)
    if indexer is None:
        arguments["prev_topk_indices"] = sparse.nothing
    elif hasattr(indexer, "topk_blocks"):
        _wrap(patches, indexer, sparse.choose_blocks, indexer.block_size)
        arguments["attention_mask"] = sparse.nothing.new_zeros((1, 1))  # the module reads it, to no effect
    else:
        _wrap(patches, indexer, sparse.choose_tokens)
    if is_latent(mixer):
        patches.enter_context(replaced(mixer, "expand_kv", _unexpanded))
        arguments["attend"] = sparse.attend_latent
    return arguments


def _unexpanded(latent: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
    return torch.cat([latent, rope], -1), latent


def _compressed(patches: ExitStack, mixer: Module, sparse: SparseAttention, window: int) -> Arguments:
    if compressor := compressor_of(mixer):
        _wrap(patches, compressor, sparse.compress)
    if indexer := indexer_of(mixer):
        _wrap(patches, indexer, sparse.choose_compressed)
    masks = {"sliding_attention": sparse.nothing[None].float(), "compression": None}
    return {"attention_mask": masks, "attend": partial(sparse.attend_compressed, window)}


def _recur_by_request(
    forward: Callable[..., Tensor], cache: RecurrentCache, batch: Batch, /, hidden_states: Tensor, **_: object
) -> Tensor:
    def run(piece: Piece, inputs: Arguments) -> Tensor:
        return forward(inputs["hidden"], cache=hf.RecurrentStore(cache.conv[piece.slot], cache.state[piece.slot]))

    return torch.cat(by_pieces(run, {"hidden": hidden_states}, batch, (cache.conv, cache.state)), 1)


def ngram_by_request(
    forward: Callable[..., Tensor],
    parts: dict[str, LayerCache],
    batch: Batch,
    hidden: Tensor,
    /,
    *_: object,
    **__: object,
) -> Tensor:
    conv = parts["ngram_conv"]
    earlier = parts["ngram_tokens"]
    assert isinstance(conv, SlotCache) and isinstance(earlier, SlotCache)
    tokens = torch.from_numpy(batch.tokens).to(hidden.device)[None]

    def run(piece: Piece, inputs: Arguments) -> Tensor:
        store = hf.NgramStore(conv.values[piece.slot], earlier.values[piece.slot], piece.first)
        return forward(inputs["hidden"], inputs["tokens"], store)

    return torch.cat(by_pieces(run, {"hidden": hidden, "tokens": tokens}, batch, (conv.values, earlier.values)), 1)
