"""Every use of transformers' private or unstable parts. tests/test_hf.py notices when they change."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AttentionInterface,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.integrations.moe import _default_apply_gate

from shards.protocol.errors import SetupError

Module = Any  # one of transformers' modules, whose attributes differ by family
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"  # the attribute through which a checkpointed layer runs
Attend = Callable[[Module, Tensor, Tensor, Tensor], Tensor]  # takes the attention module, q, k and v


def _attend(
    module: Module, q: Tensor, k: Tensor, v: Tensor, mask: None = None, *, attend: Attend, **_: object
) -> tuple[Tensor, None]:
    """The step's own attention arrives as a layer's keyword argument, so that no state is global."""
    return attend(module, q, k, v), None


AttentionInterface.register("lapstrake", _attend)


class _TextOnly(nn.Module):
    """A text model and its head, for the families that transformers has only inside their multimodal wrapper."""

    def __init__(self, body: PreTrainedModel) -> None:
        super().__init__()
        self.model = body
        self.lm_head = nn.Linear(body.config.hidden_size, body.config.vocab_size, bias=False, dtype=body.dtype)


def _pretrained(model: Module) -> PreTrainedModel:
    return model.model if isinstance(model, _TextOnly) else model


def empty_model(text_config: PreTrainedConfig, dtype: torch.dtype) -> Module:
    """The text-only model. Only the buffers that no checkpoint holds have memory behind them."""
    options = {"dtype": dtype, "attn_implementation": "lapstrake", "experts_implementation": "eager"}
    with torch.device("meta"):
        if type(text_config) in MODEL_FOR_CAUSAL_LM_MAPPING:
            model = AutoModelForCausalLM.from_config(text_config, **options)
        else:
            body = getattr(transformers, type(text_config).__name__.replace("Config", "Model"))
            model = _TextOnly(body._from_config(text_config, **options))
    for module in model.modules():
        compute_buffers(model, module, list(module._non_persistent_buffers_set))
    return model.eval().requires_grad_(False)


def compute_buffers(model: Module, module: Module, names: list[str]) -> None:
    """Gives these buffers the values that follow from the config, as `from_pretrained` does."""
    for name in names:
        setattr(module, name, torch.zeros_like(getattr(module, name), device="cpu"))
    if names:
        _pretrained(model)._init_weights(module)


def kept_in_float32(model: Module, dtype: torch.dtype) -> list[str]:
    """The `state_dict` keys that `from_pretrained` would load in float32, when it is asked for `dtype`."""
    patterns = [glob.replace("*", ".*") for glob in _pretrained(model)._get_dtype_plan(dtype)]
    return [key for key in model.state_dict() if any(re.search(pattern, key) for pattern in patterns)]


class Target(NamedTuple):
    """Where an on-disk tensor goes: a whole `state_dict` entry, some of its rows, or some rows of one expert."""

    key: str
    expert: int | None = None
    part: int = 0  # gate rows come before up rows
    parts: int = 1  # of equal size; 0 for the shards of a table, whose sizes and number only the files tell
    axis: int = 0  # along which the parts lie: 1 where each holds all experts
    transposable: bool = False  # some checkpoints hold it with its last two axes swapped


# The conversions that are served, as (operation, axis).
STACK = [("MergeModulelist", 0)]
STACK_AND_CONCATENATE = [*STACK, ("Concatenate", 1)]
CONCATENATE = [("Concatenate", 0)]
CONCATENATE_STACKS = [("Concatenate", 1)]
TRANSPOSE = [("Transpose", None)]
WRAPPER_PREFIX = re.compile(r"(?<=^model\.)language_model\.|^(language_model|thinker)\.(?=model\.|lm_head\.)")
ONE_EXPERT = re.compile(r"(.*?)(?:\.moe)?\.experts\.(\d+)\.(gate|up|down)_proj\.weight")


def key_mapper(model: Module, wrapper: str | None = None) -> Callable[[str], Target]:
    """Maps on-disk keys by the rules that `from_pretrained` would apply, with those of the family's `wrapper`."""
    rules = (wrapper and get_checkpoint_conversion_mapping(wrapper)) or []
    rules += get_model_conversion_mapping(_pretrained(model))
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    known = set(model.state_dict())
    stacks = {
        name
        for name, module in model.named_modules()
        if getattr(module, "has_gate", False) and not module.is_transposed
    }

    def in_text_model(key: str) -> str:
        name = WRAPPER_PREFIX.sub("", key)
        return f"model.{name}" if f"model.{name}" in known or name.startswith("layers.") else name

    def one_expert(name: str) -> Target:
        """Quantisation tools store experts one by one, also where transformers has no rule for that."""
        match = ONE_EXPERT.fullmatch(name)
        stack = f"{match[1]}.experts" if match else None
        if not match or stack not in stacks:
            return Target(name)
        if match[3] == "down":
            return Target(f"{stack}.down_proj", int(match[2]))
        return Target(f"{stack}.gate_up_proj", int(match[2]), part=int(match[3] == "up"), parts=2)

    def target(key: str) -> Target:
        renamed, pattern = rename_source_key(key, renamings, converters)
        name = in_text_model(renamed)
        if name not in known and in_text_model(key) in known:  # a rule for another tensor matches it too
            return Target(in_text_model(key))
        if pattern is None or not name.startswith("model.layers."):
            return one_expert(name)
        converter = next(rule for rule in converters if pattern in rule.source_patterns)
        operations = [(type(op).__name__, getattr(op, "dim", None)) for op in converter.operations]
        part = converter.source_patterns.index(pattern)
        parts = len(converter.source_patterns)
        expert = re.search(r"experts\.(\d+)\.", key)
        if expert and operations in (STACK, STACK_AND_CONCATENATE):
            return Target(name, int(expert[1]), part, parts)
        if operations == CONCATENATE:
            shard = re.search(r"\.shard_(\d+)\.", key)
            return Target(name, part=int(shard[1]), parts=0) if shard else Target(name, part=part, parts=parts)
        if operations == CONCATENATE_STACKS:
            return Target(name, part=part, parts=parts, axis=1)
        if operations == TRANSPOSE and converter.operations[0].check_dims:
            return Target(name, transposable=True)
        raise SetupError(f"The tensor {key} needs a conversion that is not served: use another checkpoint.")

    return target


def activate(experts: Module, gate_up: Tensor) -> Tensor:
    """The family's activation: [..., 2 * inner] -> [..., inner], or [..., inner] where it has no gate."""
    return experts._apply_gate(gate_up) if experts.has_gate else experts.act_fn(gate_up)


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
    """Stands in for transformers' cache in a recurrent mixer, over one request's slot."""

    def __init__(self, conv: Tensor, state: Tensor) -> None:
        self.conv = conv  # [kernel - 1, channels]
        self.state = state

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


class NgramStore(RecurrentStore):
    """The same for Qwen4's n-gram embedding, whose state 1 is a convolution's and whose state 2 is token ids."""

    def __init__(self, conv: Tensor, tokens: Tensor, position: int) -> None:
        self.conv = conv
        self.tokens = tokens  # [1, n - 1]
        self.position = position

    def get_conv_state(self, layer: int, **_: object) -> Tensor | None:  # type: ignore[override]
        return self.tokens if self.position else None  # it is asked only for the ids, and pads the first itself

    def update_conv_state(self, inputs: Tensor, layer: int, **options: object) -> Tensor:
        if options["state_idx"] == 1:
            return super().update_conv_state(inputs, layer)
        return self.tokens.copy_(torch.cat([self.tokens, inputs], -1)[:, -self.tokens.shape[1] :])


class PooledStore:
    """Stands in for transformers' cache in an indexer or a compressor. The callbacks take the name of the part."""

    def __init__(
        self, tail: Callable[[str], Tensor | None], exchange: Callable[[str, Tensor, Tensor | None], Tensor]
    ) -> None:
        self.tail = tail  # the inputs of the unfinished group
        self.exchange = exchange  # stores new entries and the next tail, and returns the entries to score

    def get_compression_tail(self, layer: int, name: str | None = None) -> Tensor | None:
        return self.tail("compressed" if name == "compressor" else "index")

    def update_compressed_states(
        self, entries: Tensor, *_: object, name: str | None = None, tail: Tensor | None = None, **__: object
    ) -> Tensor:
        return self.exchange("compressed" if name == "compressor" else "index", entries, tail)
