"""The schemas of the HTTP requests. A field is honoured, known to change nothing, or refused."""

from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from router.errors import RequestError
from router.json_types import Json, JsonValue

MAX_N = 128  # choices per prompt
MAX_CHOICES = 1024  # per HTTP request
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_LOGPROBS = 128
MAX_BIASES = 1 << 18  # of `logit_bias`, in all choices of a request: each is applied at every step
# These never change the output.
IGNORED_FIELDS = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prediction",
    "priority",
    "session_id",
    "include_obfuscation",
    "log_metrics",
    "stream_reasoning",
    "routing_key",
    "spaces_between_special_tokens",
}
# Features that are not offered, each with the value that turns it off.
NEUTRAL_VALUES: Json = {
    "best_of": 1,
    "use_beam_search": 0,
    "length_penalty": 1,
    "typical_p": 1,
    "mirostat": 0,
    "modalities": ["text"],
    "verbosity": "medium",
    "separate_reasoning": True,
}
# Other servers' fields, or ours in the wrong place, where a blank value still asks for something:
# `do_sample: false` is greedy decoding, and `guided_json: {}` is any JSON.
NEVER_BLANK = {
    "add_bos_token",
    "add_special_tokens",
    "detokenize",
    "do_sample",
    "enable_thinking",
    "guided_json",
    "include_reasoning",
    "reasoning",
    "separate_reasoning",
    "skip_special_tokens",
    "think",
    "thinking",
}

Item = TypeVar("Item")
# Validation stops at the first wrong entry. A plain list or dict would make an error object for each of millions.
List = Annotated[list[Item], Field(fail_fast=True)]
Dict = Annotated[dict[str, Item], Field(fail_fast=True)]
TokenIds = List[int]
Count = Annotated[int, Field(ge=0, le=1 << 31)]
NumLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Name = Annotated[str, Field(max_length=1024)]


def _asks_nothing(key: str, value: JsonValue) -> bool:
    """Whether an unknown field can be ignored. Null, false and empty are blank; 0 is not: it may be a seed or limit."""
    if value is None or key in IGNORED_FIELDS or (key in NEUTRAL_VALUES and value == NEUTRAL_VALUES[key]):
        return True
    if key in NEVER_BLANK:
        return False
    if isinstance(value, dict):
        return all(_asks_nothing(*entry) for entry in value.items())
    if isinstance(value, list):  # SGLang's batches have an entry for each prompt
        return all(_asks_nothing(key, entry) for entry in value)
    return value is False or value == ""


class BaseSchema(BaseModel):
    """Strictly typed. An unknown field is refused, unless its value asks for nothing."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_fields(cls, fields: JsonValue) -> JsonValue:
        """Null always means "not set"."""
        if not isinstance(fields, dict):
            return fields
        fields = {key: value for key, value in fields.items() if value is not None}
        for key in fields.keys() - cls.model_fields.keys():
            if not _asks_nothing(key, fields[key]):
                raise RequestError(f"`{key[:64]}` is not offered by this server: leave it out.", key[:64])
        return fields

    def drop(self, *names: str) -> None:
        """Removes fields that have been used, so that they are not kept or sent on."""
        for name in names:
            delattr(self, name)


class SamplingFields(BaseSchema):
    """The sampling parameters that all routes name alike. None takes the route's default."""

    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, le=1 << 31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    logit_bias: Dict[Annotated[float, Field(ge=-100, le=100)]] = {}
    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    stop: Annotated[List[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]], Field(max_length=MAX_STOPS)] = []
    stop_token_ids: Annotated[TokenIds, Field(max_length=1024)] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    no_stop_trim: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _stop_as_list(cls, stop: JsonValue) -> JsonValue:
        return [stop] if isinstance(stop, str) else stop


class RolloutFields(BaseSchema):
    """What an RL trainer may add on any generating route."""

    return_routed_experts: bool = False
    routed_experts_start_len: int = 0
    cache_salt: Name = ""


class GeneratingRequest(BaseSchema):
    """What every generating route takes."""

    stream: bool = False
    resumable: bool = False


class StreamOptions(BaseSchema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(BaseModel):
    schema_: Json = Field(alias="schema")


class ResponseFormat(BaseSchema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class OpenAIRequest(GeneratingRequest, SamplingFields, RolloutFields):
    """What chat and completions share."""

    model: Name | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Count = 0
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    stream_options: StreamOptions = StreamOptions()
    include_stop_str_in_output: bool = False
    response_format: ResponseFormat | None = None
    return_token_ids: bool = False
    return_prompt_token_ids: bool = False
    return_weight_versions: bool = False
    routed_experts_prompt_start: int | None = None
    rid: Name | None = None
    request_id: Name | None = None

    @property
    def json_schema(self) -> Json | None:
        format = self.response_format
        if format is None or format.type == "text":
            return None
        if format.type == "json_object":
            return {"type": "object"}
        if format.json_schema is None:
            raise RequestError("`response_format` needs a `json_schema` with a `schema`.", "response_format")
        return format.json_schema.schema_


class CompletionRequest(OpenAIRequest):
    prompt: str | TokenIds | List[str] | List[TokenIds]
    echo: bool = False
    logprobs: NumLogprobs | None = None
    add_special_tokens: bool = True


class Message(BaseModel):
    """Further keys go to the chat template."""

    model_config = ConfigDict(strict=True, extra="allow")
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | List[Json] | None = None
    tool_calls: List[Json] | None = None


class Function(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")
    name: Annotated[str, Field(min_length=1, max_length=256)]
    parameters: Json | None = None


class NamedTool(BaseModel):
    type: Literal["function"]
    function: Function


class ConversationFields(BaseSchema):
    """The chat template's inputs."""

    messages: List[Message] = []
    tools: Annotated[List[NamedTool], Field(max_length=1024)] = []
    chat_template_kwargs: Json = {}
    reasoning_effort: Name | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False


class ChatCompletionRequest(OpenAIRequest, ConversationFields):
    input_ids: TokenIds | None = None
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    return_meta_info: bool = False
    add_special_tokens: Literal[False] = False  # the template writes them
    echo: bool = False


class CustomParams(BaseSchema):
    return_top_p_token_ids: bool = False


class SamplingParams(SamplingFields):
    """SGLang's `sampling_params`."""

    max_new_tokens: Count | None = None
    min_new_tokens: Count = 0
    sampling_seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    json_schema: str | None = None
    custom_params: CustomParams = CustomParams()
    stream_interval: Annotated[int, Field(ge=1)] = 1  # the fewest new tokens in a chunk, but for the first and the last


class GenerateRequest(GeneratingRequest, RolloutFields):
    text: str | List[str] | None = None
    input_ids: TokenIds | List[TokenIds] | None = None
    sampling_params: SamplingParams | Annotated[List[SamplingParams], Field(max_length=MAX_CHOICES)] = SamplingParams()
    return_logprob: bool = False
    logprob_start_len: Annotated[int, Field(ge=-1)] = -1
    top_logprobs_num: NumLogprobs = 0
    token_ids_logprob: TokenIds | List[TokenIds] = []
    return_text_in_logprobs: bool = False
    rid: Name | List[Name] | None = None
    extra_key: Name = ""
    model: Name | None = None


class TokenizeRequest(ConversationFields):
    model: Name | None = None
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeRequest(BaseSchema):
    model: Name | None = None
    tokens: TokenIds
    skip_special_tokens: bool = False
