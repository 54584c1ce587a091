"""The `args` of a Serve config. Each is also a flag, whose help is its description. docs/settings.md says more."""

import dataclasses
import difflib
import hashlib
import re
from decimal import Decimal
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from router.json_types import Json, JsonValue
from router.limits import Limits
from router.scheduling.routes import format_spans, held_by_fewer
from shards.protocol.errors import SetupError
from shards.protocol.messages import Span
from shards.protocol.options import GPU_MEMORY_UTILIZATION, INT8_CACHE, ExpertsSetting, ShardOptions

# Between the ends: a hyphen, any dash that a word processor makes of it, a colon, or two dots.
RANGE = re.compile(r"\s*([0-9]{1,6})\s*(?:(?:[-\u2010-\u2015\u2212:]|\.\.)\s*([0-9]{1,6})\s*)?")
ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?")
TOKENS = re.compile(r"\s*([0-9]{1,9}(?:\.[0-9]{1,9})?)([kKmM])\s*")
TOKEN_UNITS = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}  # as vLLM reads them
STORE_SCHEMES = {"redis": "redis", "rediss": "rediss", "valkey": "redis", "valkeys": "rediss"}
DTYPE_ALIASES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "f16": "float16",
    "half": "float16",
    "fp32": "float32",
    "f32": "float32",
    "float": "float32",
}


def parse_span(value: JsonValue) -> Span:
    text = "-".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    match = RANGE.fullmatch(text)
    if not match or int(match[1]) > int(match[2] or match[1]):
        raise ValueError(f"{value!r} is not a range: write the first and the last layer, as in 0-14")
    return Span(int(match[1]), int(match[2] or match[1]))


def _lowercase(value: JsonValue) -> JsonValue:
    return value.strip().lower() if isinstance(value, str) else value


def parse_dtype(value: JsonValue) -> JsonValue:
    """Takes the names that torch, vLLM and model cards use."""
    if not isinstance(value, str):
        return value
    name = _lowercase(value).removeprefix("torch.")
    return DTYPE_ALIASES.get(name, name)


def parse_quantization(value: JsonValue) -> JsonValue:
    return None if _lowercase(value) == "none" else _lowercase(value)


def parse_kv_cache_dtype(value: JsonValue) -> JsonValue:
    name = _lowercase(value)
    if isinstance(name, str) and name.startswith("fp8"):
        raise ValueError(f"the 8-bit cache holds integers here, so write {INT8_CACHE}")
    return INT8_CACHE if name == "int8" else name


def parse_tokens(value: JsonValue) -> JsonValue:
    """32k is 32,000, and 32K is 32,768."""
    match = TOKENS.fullmatch(value) if isinstance(value, str) else None
    return int(Decimal(match[1]) * TOKEN_UNITS[match[2]]) if match else value


def _parse_device(value: JsonValue) -> JsonValue:
    return "cuda" if _lowercase(value) == "gpu" else _lowercase(value)


def _parse_experts(value: JsonValue) -> JsonValue:
    name = _lowercase(value)
    if name in ("gpu", "cuda"):
        return 0
    if name == "cpu":
        return name
    if not re.fullmatch("[0-9]{1,6}", str(name)):
        raise ValueError("write cpu, gpu, or the number of layers whose experts stay in host memory")
    return int(str(name))


def _parse_speculation(value: JsonValue) -> JsonValue:
    if _lowercase(value) == "mtp":
        return "mtp"
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise ValueError("write true for prompt lookup, mtp for the checkpoint's own head too, or false") from None


def _check_store(location: str) -> str:
    """Its messages never quote the value, which may hold a password."""
    location = location.strip()
    scheme, is_url, rest = location.partition("://")
    if not is_url:
        if not location.startswith(("/", "~")):
            raise ValueError("give a folder by its absolute path, or a server as redis://HOST:PORT")
        return location
    if scheme.lower() not in STORE_SCHEMES:
        raise ValueError("a URL must start with redis://, or rediss:// for TLS")
    try:
        parts = urlsplit(location)
        has_address = bool(parts.hostname) and parts.port != 0
    except ValueError:
        has_address = False
    if not has_address:
        raise ValueError("the URL needs a host, and a number if it has a port, as in redis://HOST:6379")
    return f"{STORE_SCHEMES[scheme.lower()]}://{rest}"


def _check_origin(origin: str) -> str:
    """Spells it as a browser does, since CORS compares the text."""
    origin = origin.strip().lower().removesuffix("/")
    if origin != "*" and not ORIGIN.fullmatch(origin):
        raise ValueError(f"{origin!r} is no origin: write one as https://chat.example.com, without a path, or as *")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)


def _check_otlp_endpoint(endpoint: str) -> str:
    parts = urlsplit(endpoint.strip())
    if parts.scheme not in ("http", "https", "grpc", "grpcs") or not parts.hostname or parts.port == 0:
        raise ValueError("write it as http://HOST:4318, or as grpc://HOST:4317")
    return parts.geturl()


Positive = Annotated[int, Field(ge=1)]
Amount = Annotated[float, Field(gt=0)]
Seconds = Annotated[float, Field(ge=0)]
Text = Annotated[str, Field(min_length=1)]
Tokens = Annotated[int, BeforeValidator(parse_tokens)]
Dtype = Annotated[Literal["auto", "bfloat16", "float16", "float32"], BeforeValidator(parse_dtype)]
Quantization = Annotated[Literal["int8", "int4"] | None, BeforeValidator(parse_quantization)]
KvCacheDtype = Annotated[Literal["auto", "int8_per_token_head"], BeforeValidator(parse_kv_cache_dtype)]
Backend = Annotated[Literal["auto", "transformers"], BeforeValidator(_lowercase)]
Speculation = Annotated[bool | Literal["mtp"], BeforeValidator(_parse_speculation)]
LoadStrategy = Annotated[Literal["read", "mmap", "direct"], BeforeValidator(_lowercase)]
Experts = Annotated[ExpertsSetting, BeforeValidator(_parse_experts)]
Store = Annotated[Text, AfterValidator(_check_store)]
Origin = Annotated[str, AfterValidator(_check_origin)]
OtlpEndpoint = Annotated[str, AfterValidator(_check_otlp_endpoint)]


class Section(BaseModel):
    """A mapping in the config. An unknown key is an error."""

    model_config = ConfigDict(protected_namespaces=(), allow_inf_nan=False, coerce_numbers_to_str=True, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, fields: JsonValue) -> JsonValue:
        for key in fields if isinstance(fields, dict) else ():
            if key not in cls.model_fields:
                near = difflib.get_close_matches(str(key), cls.model_fields, 1)
                advice = f"did you mean `{near[0]}`?" if near else f"use one of {', '.join(cls.model_fields)}."
                raise SetupError(f"The setting `{key}` is unknown: {advice}")
        return fields

    @classmethod
    def read(cls, args: JsonValue) -> Self:
        """Validates, and turns pydantic's errors into one sentence."""
        try:
            return cls.model_validate(args)
        except ValidationError as error:
            # An error from one of our own validators says more than pydantic's about a union's other members.
            first = max(error.errors(), key=lambda each: each["type"] == "value_error")
            cause = first.get("ctx", {}).get("error")
            if isinstance(cause, SetupError):
                raise cause from None
            # The path also holds the types of union members, such as `constrained-int`.
            path = ".".join(str(part) for part in first["loc"] if "[" not in str(part) and "-" not in str(part))
            if first["type"] == "missing":
                raise SetupError(f"The setting `{path}` is missing: add it.") from None
            complaint = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            raise SetupError(f"The setting `{path or 'args'}` is wrong: {complaint}.") from None


def _yaml_hint(spans: list[Span]) -> str:
    """Under `serve run` and KubeRay the YAML is read before we see it, and 10:23 or 010 arrives as another number."""
    number = max((span.first for span in spans if span.first == span.last), default=0)
    first, last = divmod(number, 60)
    if 0 < first <= last:
        return f"; if you wrote {first}:{last}, which YAML reads as {number}, write {first}-{last}"
    if number >= 8:
        return f"; if you wrote 0{number:o}, which YAML reads as {number}, drop the leading zero"
    return ""


class Placement(Section):
    """Passed to Ray."""

    num_cpus: float = Field(default=0, ge=0, description="cores to reserve")
    memory: Amount | None = Field(default=None, description="bytes to reserve")
    resources: dict[str, Amount] | None = Field(default=None, description="Ray's custom resources to reserve")
    label_selector: dict[str, str] | None = Field(default=None, description="the labels of the nodes to run on")

    def actor_options(self) -> Json:
        options = {name: getattr(self, name) for name in Placement.model_fields}
        return {name: value for name, value in options.items() if value is not None}


class ReplicatedPlacement(Placement):
    """Of the router or the front ends."""

    replicas: Positive = Field(default=1, description="how many run")
    max_replicas_per_node: Positive | None = Field(default=None, description="how many may share a node")


class Autoscaling(Section):
    min: Positive = 1
    max: Positive
    target_requests: Amount = 32
    upscale_delay_s: Seconds = 30
    downscale_delay_s: Seconds = 600

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max:
            raise ValueError("`min` is above `max`")
        return self


class ShardSettings(Placement):
    layers: Annotated[Span, BeforeValidator(parse_span)]
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,62}$")] | None = None
    replicas: Positive | Autoscaling = 1
    device: Annotated[Literal["auto", "cpu", "cuda"], BeforeValidator(_parse_device)] = "auto"
    experts: Experts | None = None  # None: the application's
    standby: bool = False
    cache_gib: Amount | None = None
    host_cache_gib: Annotated[float, Field(ge=0)] | None = None
    threads: Positive | None = None
    cpu_affinity: tuple[Annotated[int, Field(ge=0)], ...] = ()
    num_gpus: Annotated[float, Field(gt=0, le=1)] | None = None
    accelerator_type: str | None = None
    max_replicas_per_node: Positive | None = None

    @property
    def least_replicas(self) -> int:
        return self.replicas if isinstance(self.replicas, int) else self.replicas.min

    @model_validator(mode="after")
    def _one_device(self) -> Self:
        if self.device == "cpu" and self.num_gpus:
            raise ValueError("`device: cpu` rules out `num_gpus`")
        if self.device == "cpu" and self.experts:
            raise ValueError("`experts` is for a GPU shard, and `device: cpu` has them in host memory anyway")
        return self


def api_name(shards: list[ShardSettings]) -> str:
    """Of the front ends' deployment. A shard could have this name first."""
    name = "api"
    while any(shard.name == name for shard in shards):
        name += "_"
    return name


class ModelSettings(Section):
    """What the shards need."""

    model: Text
    revision: Text | None = Field(default=None, description="a hub model's branch, tag or commit")
    dtype: Dtype = Field(default="auto", description="of weights and cache; auto follows the checkpoint")
    quantization: Quantization = Field(default=None, description="converts the weights while they load")
    kv_cache_dtype: KvCacheDtype = Field(default="auto", description="int8 nearly halves the cache; auto follows dtype")
    backend: Backend = Field(default="auto", description="the tuned kernels, or transformers' own layers")
    experts: Experts = Field(
        default=0, description="cpu keeps a GPU shard's routed experts in host memory, and N those of N layers"
    )
    load_strategy: LoadStrategy = Field(default="read", description="how the weights' files are read")
    max_model_len: Tokens | None = Field(default=None, ge=2, description="tokens of a prompt and its answer, as in 32K")
    max_num_seqs: Positive = Field(default=256, description="requests that a shard runs at once")
    max_num_batched_tokens: Tokens = Field(default=512, ge=1, description="the most tokens in a step")
    gpu_memory_utilization: Amount = Field(
        default=GPU_MEMORY_UTILIZATION, le=1, description="the share of a GPU's free memory that shards take"
    )
    speculation: Speculation = Field(default=True, description="drafts by prompt lookup; mtp adds the model's own head")
    hang_timeout_s: float = Field(default=10, ge=0.5, description="a shard that is silent for this long is lost")
    prefix_store: Store | None = Field(default=None, repr=False, description="a folder or Redis URL for prefixes")
    prefix_store_gib: Amount = Field(default=16, description="the most that the prefix store holds")
    shards: list[ShardSettings] = []

    @field_validator("shards", mode="before")
    @classmethod
    def _null_is_empty(cls, shards: JsonValue) -> JsonValue:
        return [] if shards is None else shards

    @property
    def settings_digest(self) -> str:
        cache = () if self.kv_cache_dtype == "auto" else (self.kv_cache_dtype,)  # the default keeps earlier digests
        facts = (self.model, self.revision, self.dtype, self.quantization, *cache)
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    def named_shards(self, num_layers: int) -> list[ShardSettings]:
        """With the defaults filled in, and the ranges checked against the model."""
        named: dict[str, ShardSettings] = {}
        given = [shard.name for shard in self.shards]
        for shard in self.shards or [ShardSettings(layers=Span(0, num_layers - 1))]:
            if shard.layers.last >= num_layers:
                advice = f"end it at {num_layers - 1}{_yaml_hint([shard.layers])}"
                raise SetupError(f"The range {shard.layers} ends past the last layer: {advice}.")
            if shard.name and (given.count(shard.name) > 1 or shard.name == "router"):
                raise SetupError(f"The name {shard.name!r} is taken: give each shard a name of its own.")
            name = shard.name or f"layers-{shard.layers}"
            copy = 1
            while not shard.name and (name in named or name in given):
                copy += 1
                name = f"layers-{shard.layers}-{copy}"
            named[name] = shard.model_copy(update={"name": name})
        return list(named.values())

    def options(self, shard: ShardSettings, device: str = "cpu", gpu_share: float = 1.0) -> ShardOptions:
        return ShardOptions(
            model=self.model,
            layers=shard.layers,
            name=str(shard.name),
            revision=self.revision,
            dtype=self.dtype,
            quantization=self.quantization,
            kv_cache_dtype=self.kv_cache_dtype,
            load_strategy=self.load_strategy,
            backend=self.backend,
            draft_head=self.speculation == "mtp",
            device=device,
            experts=self.experts if shard.experts is None else shard.experts,
            gpu_share=gpu_share,
            gpu_memory_utilization=self.gpu_memory_utilization,
            standby=shard.standby,
            cache_gib=shard.cache_gib,
            max_model_len=self.max_model_len,
            max_num_seqs=self.max_num_seqs,
            max_step_tokens=self.max_num_batched_tokens,
            threads=shard.threads or int(shard.num_cpus) or None,
            cpu_affinity=shard.cpu_affinity,
            hang_timeout_s=self.hang_timeout_s,
            prefix_store=self.prefix_store,
            prefix_store_gib=self.prefix_store_gib,
            host_cache_gib=shard.host_cache_gib,
            cpu_fallback=shard.device == "auto",
        )


class Settings(ModelSettings):
    """The `args` of `lapstrake:build`."""

    served_model_name: Text | None = Field(default=None, description="the name that clients use")
    trust_remote_code: bool = Field(default=False, description="lets the tokenizer run the checkpoint's code")
    chat_template: Text | None = Field(default=None, description="a template's text, or its file")
    allow_control_tokens: bool = Field(default=False, description="lets users' text spell control tokens")
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = Field(
        default="raw_logprobs", description="whether logprobs come before or after temperature and penalties"
    )
    enable_prefix_caching: bool = Field(default=True, description="reuses the cache of prompts that begin alike")
    async_scheduling: bool | Literal["auto"] = Field(
        default="auto", description="sends the next decode step before this one's tokens are back"
    )
    stream_interval_s: Annotated[Seconds, Field(le=1)] | None = Field(
        default=None, description="the least time between a stream's writes; default: 0.1 beside CPU shards, else 0"
    )
    move_hand_overs: bool = Field(default=True, description="moves layers to the faster shard where ranges overlap")
    local_links: bool = Field(default=True, description="sends small steps within a node over Unix sockets")
    max_queued_requests: int = Field(default=1024, ge=0, description="further requests get a 429")
    recovery_timeout_s: Seconds = Field(default=120, description="how long a request waits for missing layers")
    resume_timeout_s: Seconds = Field(default=60, description="how long a resumable stream waits for its client")
    max_expert_series: Positive = Field(default=8192, description="beyond it, neighbouring experts share a metric")
    max_answer_mib: Positive = Field(default=384, description="memory for one call's logprobs and routed experts")
    open_controls: bool = Field(default=False, description="lets the controls be called without the admin key")
    keys_file: Text | None = Field(default=None, description="a file of named keys, with their limits")
    allowed_origins: list[Origin] = Field(default=[], description="the web pages that may call the API")
    tool_stream: bool = Field(default=False, description="chat streams the arguments of tool calls as they are made")
    log_requests: bool = Field(default=True, description="logs a line for each request, without its text")
    request_log_file: Text | None = Field(default=None, description="a file for those lines")
    otlp_traces_endpoint: OtlpEndpoint | None = Field(default=None, description="where traces are sent")
    weight_folders: list[Text] = Field(default=[], description="where weight updates may come from")
    weights_archive: Text | None = Field(
        default="~/.cache/lapstrake/weights", description="where the current weight update is copied to"
    )
    router: ReplicatedPlacement = ReplicatedPlacement()
    api: ReplicatedPlacement = ReplicatedPlacement()

    @property
    def limits(self) -> Limits:
        return Limits(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Limits)})

    @property
    def model_digest(self) -> str:
        """While configs roll, a front end takes its streams only to a router on which they can go on."""
        return f"{self.settings_digest}/{self.max_model_len}"

    def named_shards(self, num_layers: int) -> list[ShardSettings]:
        shards = super().named_shards(num_layers)
        ranges = [shard.layers for shard in shards]
        gaps = held_by_fewer(1, ranges, num_layers)
        if gaps:
            advice = f"widen a range or add a shard{_yaml_hint(ranges)}"
            raise SetupError(f"No shard holds layers {format_spans(gaps)} of 0-{num_layers - 1}: {advice}.")
        return shards


class JoinSettings(ModelSettings):
    """The `args` of `lapstrake:build_shard`."""

    service: Text = "lapstrake"  # the application to join
    shards: Annotated[list[ShardSettings], Field(min_length=1, max_length=1)]
