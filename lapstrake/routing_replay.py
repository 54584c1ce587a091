"""Rollout routing replay: a trainer's transformers model takes the experts that the rollout took."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shards.checkpoint.families import FAMILIES, Family, family_name, model_type_of
from shards.model.hf import CHECKPOINT_FUNCTION, Module
from shards.model.parts import experts_of, feed_forward_of, router_logits, router_of, routing_of

Array = np.ndarray | Tensor
FREE = -1  # in place of an expert: the router chooses


@contextmanager
def replay(model: Module, experts: Array | Sequence[Array], attention_mask: Array | None = None) -> Iterator[None]:
    """Inside the block, each forward pass of `model` uses `experts`, and so does its backward pass, even later.

    `experts` is one of:
    - [batch, length, layers, top_k], as `collate` makes it, with -1 wherever the router may choose;
    - a list with each sequence's [rows, layers, top_k], or one such array. The rows belong to the first positions that
      `attention_mask` keeps. The last token may lack its row, as it does in a rollout.

    Only the choice is forced. The experts' weights come from the router's own logits, so gradients reach the router.
    """
    ids = _padded(experts, attention_mask)
    config = model.config
    num_layers = config.get_text_config().num_hidden_layers
    if ids.shape[2] != num_layers:
        raise ValueError(f"`experts` has {ids.shape[2]} layers, but the model has {num_layers}.")
    layers = _expert_layers(model, num_layers)
    family = FAMILIES[family_name(model_type_of(config.to_dict()))]
    with ExitStack() as stack:
        for index, layer in layers.items():
            stack.enter_context(_ForcedLayer(layer, family, ids[:, :, index]).patched())
        yield


class _ForcedLayer:
    def __init__(self, layer: Module, family: Family, ids: Tensor) -> None:
        """ids: [batch, length, top_k]."""
        self._layer = layer
        self._block: Module = feed_forward_of(layer)
        self._router: Module = router_of(self._block)
        self._family = family
        self._ids = ids

    @contextmanager
    def patched(self) -> Iterator[None]:
        """Gradient checkpointing runs the layer again in the backward pass, which may come after the block."""
        with ExitStack() as stack:
            stack.enter_context(self._forced())
            if present := getattr(self._layer, CHECKPOINT_FUNCTION, None):
                checkpoint = _unpatched(present)

                def checkpoint_forced(run: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
                    return checkpoint(self._forced()(run), *inputs, **options)

                stack.enter_context(_replaced(self._layer, CHECKPOINT_FUNCTION, checkpoint_forced))
            yield

    @contextmanager
    def _forced(self) -> Iterator[None]:
        own_forward = _unpatched(self._router.forward)

        def forward(*inputs: Any, **options: Any) -> tuple[Tensor, Tensor, Tensor]:
            return self._force(*own_forward(*inputs, **options))

        with _replaced(self._router, "forward", forward):
            yield

    def _force(self, logits: Tensor, weights: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """logits: [tokens, experts]. weights, chosen: [tokens, top_k]."""
        batch, length, top_k = self._ids.shape
        if (batch * length, top_k) != tuple(chosen.shape):
            raise ValueError(
                f"`experts` is for {batch} x {length} tokens with {top_k} experts each, but the model routes "
                f"{len(chosen)} tokens to {chosen.shape[-1]} each: pad both alike, or give `attention_mask`."
            )
        if self._ids.max() >= logits.shape[-1]:
            raise ValueError(f"`experts` names an expert beyond the model's {logits.shape[-1]}.")
        forced = self._ids.flatten(0, 1).to(chosen.device, chosen.dtype)
        is_forced = (forced != FREE).all(-1, keepdim=True)
        chosen = torch.where(is_forced, forced, chosen)
        forced_weights = routing_of(self._block, self._family).weights(router_logits(self._router, logits), chosen)
        return logits, torch.where(is_forced, forced_weights.to(weights.dtype), weights), chosen


@contextmanager
def _replaced(module: nn.Module, name: str, function: Any) -> Iterator[None]:
    """An inner replacement takes the place of an outer one, through `_unpatched`."""
    previous = vars(module).get(name)
    function.unpatched = _unpatched(getattr(module, name))
    setattr(module, name, function)
    try:
        yield
    finally:
        if previous is None:
            delattr(module, name)
        else:
            setattr(module, name, previous)


def _unpatched(function: Callable[..., Any]) -> Callable[..., Any]:
    return getattr(function, "unpatched", function)


def _expert_layers(model: Module, num_layers: int) -> dict[int, Module]:
    """By number, under any wrapper. The text model comes before any other that has experts, such as a talker."""
    layers: dict[int, Module] = {}
    for name, module in model.named_modules():
        number = re.search(r"\blayers\.(\d+)$", name)
        if number and int(number[1]) < num_layers:
            block = feed_forward_of(module)
            if router_of(block) is not None and experts_of(block) is not None:
                layers.setdefault(int(number[1]), module)
    if not layers:
        raise ValueError("The model has no routed experts in transformers' own form, so there is nothing to replay.")
    return layers


def _padded(experts: Array | Sequence[Array], attention_mask: Array | None) -> Tensor:
    """[batch, length, layers, top_k]"""
    if isinstance(experts, np.ndarray | Tensor):
        if experts.ndim == 4:
            return _checked(experts, num_axes=4)
        experts = [experts]
    if not experts:
        raise ValueError("`experts` is empty: roll out with `return_routed_experts`.")
    sequences = [_checked(each, num_axes=3) for each in experts]
    if attention_mask is None:
        lengths = torch.tensor([len(rows) + 1 for rows in sequences])
        attention_mask = torch.arange(int(lengths.max())) < lengths[:, None]
    mask = torch.as_tensor(attention_mask).cpu().bool()
    if mask.ndim != 2 or len(mask) != len(sequences):
        raise ValueError(f"`attention_mask` must be [{len(sequences)}, length], but is {list(mask.shape)}.")
    ids = torch.full((*mask.shape, *sequences[0].shape[1:]), FREE, dtype=torch.int32)
    for index, rows in enumerate(sequences):
        (positions,) = mask[index].nonzero(as_tuple=True)
        if len(positions) - len(rows) not in (0, 1):
            raise ValueError(f"Sequence {index} has {len(positions)} tokens, but {len(rows)} rows of experts.")
        ids[index, positions[: len(rows)]] = rows.cpu()
    return ids


def _checked(experts: Array, num_axes: int) -> Tensor:
    ids = experts if isinstance(experts, Tensor) else torch.from_numpy(np.array(experts))
    if ids.ndim != num_axes or ids.is_floating_point():
        raise ValueError(f"`experts` must hold integers in {num_axes} axes, but is {ids.dtype} {list(ids.shape)}.")
    ids = ids.to(torch.int32)
    if (ids < FREE).any():
        raise ValueError(f"`experts` holds {int(ids.min())}: pad it with {FREE}.")
    return ids
