"""Every use of transformers' private or unstable parts. tests/test_hf.py notices when they change."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.integrations.moe import _default_apply_gate

from shards.protocol.errors import SetupError

Module = Any  # one of transformers' modules, whose attributes differ by family
Attend = Callable[[Module, Tensor, Tensor, Tensor], Tensor]  # takes the attention module, q, k and v


def _attend(
    module: Module, q: Tensor, k: Tensor, v: Tensor, mask: None, *, attend: Attend, **_: object
) -> tuple[Tensor, None]:
    """The step's own attention arrives as a layer's keyword argument, so that no state is global."""
    return attend(module, q, k, v), None


AttentionInterface.register("lapstrake", _attend)


def empty_model(text_config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """The text-only model, with no memory behind its parameters."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            text_config, dtype=dtype, attn_implementation="lapstrake", experts_implementation="eager"
        )
    model.model.rotary_emb = type(model.model.rotary_emb)(text_config)  # its buffers are not in a checkpoint
    return model.eval().requires_grad_(False)


def kept_in_float32(model: PreTrainedModel, dtype: torch.dtype) -> list[str]:
    """The `state_dict` keys that `from_pretrained` would load in float32, when it is asked for `dtype`."""
    patterns = [glob.replace("*", ".*") for glob in model._get_dtype_plan(dtype)]
    return [key for key in model.state_dict() if any(re.search(pattern, key) for pattern in patterns)]


class Target(NamedTuple):
    """Where an on-disk tensor goes: a whole `state_dict` entry, or one part of one expert in it."""

    key: str
    expert: int | None = None
    part: int = 0  # gate rows come before up rows
    parts: int = 1


# The conversions that are served, as (operation, axis): experts stacked, and perhaps gate joined with up.
STACK = [("MergeModulelist", 0)]
STACK_AND_CONCATENATE = [*STACK, ("Concatenate", 1)]


def key_mapper(model: PreTrainedModel) -> Callable[[str], Target]:
    """Maps on-disk keys by the rules that `from_pretrained` would apply."""
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]

    def target(key: str) -> Target:
        name, pattern = rename_source_key(key, renamings, converters)
        if pattern is None:
            return Target(name)
        converter = next(rule for rule in converters if pattern in rule.source_patterns)
        operations = [(type(op).__name__, getattr(op, "dim", None)) for op in converter.operations]
        expert = re.search(r"experts\.(\d+)\.", key)
        if not expert or operations not in (STACK, STACK_AND_CONCATENATE):
            raise SetupError(f"The tensor {key} needs a conversion that is not served: use another checkpoint.")
        patterns = converter.source_patterns
        return Target(name, expert=int(expert[1]), part=patterns.index(pattern), parts=len(patterns))

    return target


def activate(experts: Module, gate_up: Tensor) -> Tensor:
    """The family's gated activation: [..., 2 * inner] -> [..., inner]."""
    return experts._apply_gate(gate_up)


def has_plain_gate(experts: Module) -> bool:
    """Whether that activation is act_fn(gate) * up, with the gate in the first half."""
    return type(experts)._apply_gate is _default_apply_gate


class LatentStore:
    """Stands in for transformers' cache in an MLA layer, which hands over the latent before expanding it."""

    def __init__(self, exchange: Callable[[Tensor], Tensor]) -> None:
        self.exchange = exchange  # stores the step's [1, 1, tokens, width], and returns every request's history

    def update(self, latent: Tensor, rope: Tensor, layer: int, **_: object) -> tuple[Tensor, ...]:
        return self.exchange(torch.cat([latent, rope], -1)).split([latent.shape[-1], rope.shape[-1]], -1)


class RecurrentStore:
    """Stands in for transformers' cache in a GatedDeltaNet layer, over one request's slot."""

    def __init__(self, conv: Tensor, state: Tensor) -> None:
        self.conv = conv  # [kernel - 1, channels]
        self.state = state  # [heads, key width, value width]

    def get_conv_state(self, layer: int, **_: object) -> None:
        return None  # sends the module to update_conv_state for one token too

    def update_conv_state(self, inputs: Tensor, layer: int, **_: object) -> Tensor:
        joined = torch.cat([self.conv.T[None].to(inputs.dtype), inputs], -1)
        self.conv.copy_(joined[0, :, -len(self.conv) :].T)
        return joined

    def get_recurrent_state(self, layer: int, **_: object) -> Tensor:
        return self.state[None]

    def update_recurrent_state(self, state: Tensor, layer: int, **_: object) -> None:
        self.state.copy_(state[0])

    def get_recurrent_states_to_keep(self, layer: int) -> int:
        return 0
