"""What the router knows about the model."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ModelInfo:
    name: str  # as clients call it
    source: str  # hub id or folder
    model_type: str
    dtype: str
    num_layers: int
    num_experts: int  # 0 for a dense model
    top_k: int
    vocab_size: int
    max_model_len: int
    eos_ids: frozenset[int]
    defaults: dict[str, Any]  # sampling fields from generation_config.json, under their API names
    allow_control_tokens: bool = False  # whether text from users and tools may spell a control token
    logprobs_mode: str = "raw_logprobs"  # of chat and completions, where a request does not say
    tool_stream: bool = False  # of chat, likewise. Off, since programs may rely on whole calls there.
