"""The schemas of the HTTP requests. A field is honoured, known to change nothing, or refused."""

from functools import cache
from typing import Annotated, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from router.errors import RequestError
from router.json_types import Json, JsonValue

MAX_N = 128  # choices per prompt
MAX_CHOICES = 1024  # per HTTP request
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_LOGPROBS = 128
MAX_BIASES = 1 << 18  # of `logit_bias`, in all choices of a request: each is applied at every step
MAX_BAD_WORDS = 128
MAX_CALL_BAD_WORDS = 1 << 14  # in all choices of a request
MAX_TOOLS = 1024
# These never change the output.
IGNORED_FIELDS = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prompt_cache_options",
    "cache_control",
    "client_metadata",
    "guided_decoding_backend",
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
# Of `TextRequest`. They are dropped once they have been used.
LARGE_FIELDS = ("json_schema", "guided_json", "guided_choice", "structured_outputs", "allowed_token_ids")

Item = TypeVar("Item")
# Validation stops at the first wrong entry. A plain list or dict would make an error object for each of millions.
List = Annotated[list[Item], Field(fail_fast=True)]
Dict = Annotated[dict[str, Item], Field(fail_fast=True)]
TokenIds = List[int]
Count = Annotated[int, Field(ge=0, le=1 << 31)]
NumLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Name = Annotated[str, Field(max_length=1024)]
TokenLimit = Annotated[int, Field(ge=-1, le=1 << 31)]  # -1: as many as fit
Stops = Annotated[List[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]], Field(max_length=MAX_STOPS)]
BadWord = Annotated[str, Field(min_length=1, max_length=128)]


def asks_nothing(key: str, value: JsonValue) -> bool:
    """Whether an unknown field can be ignored. Null, false and empty are blank; 0 is not: it may be a seed or limit."""
    if value is None or key in IGNORED_FIELDS or (key in NEUTRAL_VALUES and value == NEUTRAL_VALUES[key]):
        return True
    if key in NEVER_BLANK:
        return False
    if isinstance(value, dict):
        return all(asks_nothing(*entry) for entry in value.items())
    if isinstance(value, list):  # SGLang's batches have an entry for each prompt
        return all(asks_nothing(key, entry) for entry in value)
    return value is False or value == ""


def _whole(value: JsonValue) -> JsonValue:
    """Some languages write every number as a float. A list is looked at only if it starts with one."""
    if type(value) is list and value and type(value[0]) is float:
        return list(map(_whole, value))
    return int(value) if type(value) is float and value.is_integer() else value


@cache
def _field_names(schema: type[BaseModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in schema.model_fields.items())


class BaseSchema(BaseModel):
    """Strictly typed. An unknown field is refused, unless its value asks for nothing."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, protected_namespaces=())
    refused_fields: ClassVar[frozenset[str] | None] = None  # if set, no other unknown field is refused

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_fields(cls, fields: JsonValue) -> JsonValue:
        """Null always means "not set"."""
        if not isinstance(fields, dict):
            return fields
        fields = {key: _whole(value) for key, value in fields.items() if value is not None}
        unknown = fields.keys() - _field_names(cls)
        for key in unknown if cls.refused_fields is None else unknown & cls.refused_fields:
            if not asks_nothing(key, fields[key]):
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
    repeat_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None  # llama.cpp's name for it
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    logit_bias: Dict[Annotated[float, Field(ge=-100, le=100)]] = {}
    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    stop: Stops = []
    stop_token_ids: Annotated[TokenIds, Field(max_length=1024)] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    no_stop_trim: bool = False
    allowed_token_ids: TokenIds = []
    bad_words: Annotated[List[BadWord], Field(max_length=MAX_BAD_WORDS)] = []
    # SGLang's names for the answer's format
    json_schema: str | None = None
    regex: str = ""
    ebnf: str = ""

    @model_validator(mode="after")
    def _one_repetition_penalty(self) -> Self:
        if self.repeat_penalty is not None:
            if self.repetition_penalty not in (None, self.repeat_penalty):
                raise RequestError("`repeat_penalty` and `repetition_penalty` differ: send one.", "repeat_penalty")
            self.repetition_penalty = self.repeat_penalty
        return self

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


class StructuredOutputs(BaseSchema):
    """vLLM's names for the answer's format."""

    json_: str | Json | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str = ""
    choice: List[str] = []
    grammar: str = ""


class TextRequest(GeneratingRequest, SamplingFields):
    """What completions and the three APIs for conversations share."""

    model: Name | None = None
    min_tokens: Count = 0
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    cache_salt: Name = ""
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: str | Json | None = None
    guided_regex: str = ""
    guided_choice: List[str] = []
    guided_grammar: str = ""
    tool_stream: bool | None = None  # whether a stream sends a call before it is known to be whole


class OpenAIRequest(TextRequest, RolloutFields):
    """What chat and completions share."""

    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    truncate_prompt_tokens: TokenLimit | None = None
    truncation_side: Literal["left", "right"] = "left"
    prompt_logprobs: NumLogprobs | None = None
    return_tokens_as_token_ids: bool = False
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] | None = None  # None: the service's
    return_token_ids: bool = False
    return_prompt_token_ids: bool = False
    return_weight_versions: bool = False
    routed_experts_prompt_start: int | None = None
    rid: Name | None = None
    request_id: Name | None = None

    @property
    def response_schema(self) -> Json | None:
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


class CustomTool(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")
    name: Annotated[str, Field(min_length=1, max_length=256)]


class Tool(BaseModel):
    type: Literal["function", "custom"]
    function: Function | None = None
    custom: CustomTool | None = None

    @model_validator(mode="after")
    def _has_its_definition(self) -> Self:
        if getattr(self, self.type) is None:
            raise ValueError(f"A tool of this type needs `{self.type}`")
        return self


class Reasoning(BaseModel):
    """OpenAI's and OpenRouter's `reasoning`."""

    model_config = ConfigDict(strict=True)
    effort: Name | None = None
    enabled: bool | None = None
    exclude: bool | None = None


class Thinking(BaseModel):
    """Anthropic's and DeepSeek's `thinking`."""

    model_config = ConfigDict(strict=True)
    type: Name = "enabled"


class TemplateFields(BaseSchema):
    """What steers the chat template, besides messages and tools."""

    chat_template_kwargs: Json = {}
    documents: List[Json] = []
    verbosity: Name | None = None
    reasoning_effort: Name | None = None
    reasoning: Reasoning | bool | None = None
    thinking: Thinking | bool | None = None
    enable_thinking: bool | None = None


class ConversationFields(TemplateFields):
    """A conversation, as chat completions send it."""

    messages: List[Message] = []
    tools: Annotated[List[Tool], Field(max_length=MAX_TOOLS)] = []
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False


class ChatCompletionRequest(OpenAIRequest, ConversationFields):
    input_ids: TokenIds | None = None
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    include_reasoning: bool = True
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
