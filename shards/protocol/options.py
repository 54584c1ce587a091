"""The settings that one shard needs, resolved."""

from dataclasses import dataclass, field
from typing import Literal

from shards.protocol.messages import Span

GPU_MEMORY_UTILIZATION = 0.9
INT8_CACHE = "int8_per_token_head"
ExpertsSetting = Literal["cpu"] | int  # a GPU shard keeps the routed experts of all or so many layers in host memory


@dataclass(frozen=True)
class ShardOptions:
    model: str
    layers: Span | None = None  # None: the whole model
    spans: tuple[Span, ...] = ()  # that routes may ask of a GPU shard, likeliest first; empty: its whole range
    name: str = "shard"
    revision: str | None = None
    dtype: str = "auto"
    quantization: str | None = None
    kv_cache_dtype: str = "auto"  # or INT8_CACHE
    load_strategy: str = "read"
    backend: str = "auto"
    draft_head: bool = False  # a range with the last layer also loads the checkpoint's multi-token-prediction head
    device: str = "cpu"
    experts: ExpertsSetting = 0
    gpu_share: float = 1.0
    gpu_memory_utilization: float = GPU_MEMORY_UTILIZATION  # of its share of the free memory
    standby: bool = False
    cpu_fallback: bool = False  # `device: auto`: a GPU that will not do raises GpuUnfit
    cache_gib: float | None = None
    max_model_len: int | None = None
    max_num_seqs: int = 256
    max_step_tokens: int = 512
    threads: int | None = None  # None: all the cores, shared with other such shards on the node
    cpu_affinity: tuple[int, ...] = ()
    hang_timeout_s: float = 10.0
    prefix_store: str | None = field(default=None, repr=False)  # a URL may hold a password
    prefix_store_gib: float = 16.0
    host_cache_gib: float | None = None  # None: the default for its device

    @property
    def uses_cores(self) -> bool:
        """Whether the CPU's kernels compute for it."""
        return self.device == "cpu" or bool(self.experts)
