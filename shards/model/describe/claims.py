"""The rule that a spec claims all of a module's tensors, and the specs of the small modules that every block has."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn

from shards.model.hf import Module
from shards.model.parts import child_of
from shards.model.spec import ConvSpec, LinearSpec, NormSpec, Undescribed
from shards.protocol.errors import NoKernel

Spec = TypeVar("Spec")


def claiming(module: Module, make: Callable[[], Spec], except_in: tuple[Module, ...] = ()) -> Spec | Undescribed:
    """The spec that `make` returns, if it claims all of the module's tensors. Those in `except_in` need none."""
    try:
        spec = make()
        claimed = {id(tensor) for tensor in _tensors_in((spec, except_in))}
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            if tensor.numel() and id(tensor) not in claimed:
                raise NoKernel(f"no kernel uses its {name}")
    except NoKernel as why:
        return Undescribed(type(module).__name__, str(why))
    return spec


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, nn.Module):
        yield from value.parameters()
        yield from value.buffers()
    elif isinstance(value, tuple):
        for item in value:
            yield from _tensors_in(item)
    elif dataclasses.is_dataclass(value):
        yield from _tensors_in(tuple(vars(value).values()))


def require(module: Module, *names: str) -> Module:
    child = child_of(module, *names)
    if child is None:
        raise NoKernel(f"it has no {names[0]}")
    return child


def require_silu(activation: str) -> None:
    if activation not in ("silu", "swish"):
        raise NoKernel(f"its activation is {activation}")


def linear(module: Module) -> LinearSpec:
    return LinearSpec(require(module, "weight"), getattr(module, "bias", None))


def linears(module: Module, *names: str) -> tuple[LinearSpec, ...]:
    return tuple(linear(require(module, name)) for name in names)


def norm(module: Module, centred: bool = False) -> NormSpec:
    if "RMSNorm" not in type(module).__name__:
        raise NoKernel(f"its norm is a {type(module).__name__}")
    weight = require(module, "weight")
    return NormSpec(
        weight=weight,
        eps=float(require(module, "eps", "variance_epsilon")),
        offset=1.0 if centred else 0.0,
        width=getattr(module, "group_size", None) or len(weight),
    )


def unweighted_norm(module: Module, width: int, device: torch.device) -> NormSpec:
    return NormSpec(torch.ones(width, device=device), float(module.variance_epsilon), offset=0.0, width=width)


def conv(module: nn.Conv1d, silu: bool = True) -> ConvSpec:
    return ConvSpec(module.weight, module.bias, module.dilation[0], silu)
