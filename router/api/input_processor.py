"""Turns checked fields into parameters. It runs in a thread or a helper process, and knows nothing of the engine."""

import secrets
from array import array
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from router.api.conversation import encode_conversation
from router.api.schemas import MAX_BIASES, MAX_CHOICES, ConversationFields, Message, SamplingFields
from router.errors import RequestError, context_exceeded
from router.model_info import ModelInfo
from router.text.replies.formats import ReplyFormat
from router.text.replies.grammar import Grammar, Grammars
from router.text.vocabulary import Vocabulary
from shards.protocol.messages import Sampling

PROMPT_TAIL = 64  # tokens that tell a reply parser or a grammar where the prompt left off
MAX_CALL_TOKENS = 1 << 24  # of prompts times `n`, since each choice has its own copy


@dataclass
class GenerationParams:
    """What is asked for one prompt, in the same words for every route."""

    tokens: "array[int]"  # packed, so that it is cheap to send between processes
    param: str  # what the route calls its prompt
    fields: SamplingFields
    sampling: Sampling
    max_tokens: int
    id: str
    salt: str = ""
    prompt_logprobs_from: int | None = None
    keep_stop: bool = False
    starts_text: bool = False
    markers: frozenset[int] = frozenset()
    grammar: Grammar | None = None
    echo: str = ""  # stands before each choice's text
    returns_prompt: bool = False  # each choice repeats the prompt's ids
    row_bytes: int = 0  # what a position's routed experts take on the wire
    rows_from: int = 0


class InputProcessor:
    """All that reading a request needs of the model."""

    def __init__(self, model: ModelInfo, tokenizer: Any) -> None:
        self.model = model
        self.vocabulary = Vocabulary(tokenizer, model.vocab_size, model.allow_control_tokens)
        self.replies = ReplyFormat.of(tokenizer, model.model_type)
        self.grammars = Grammars(tokenizer, model.vocab_size, sorted(model.eos_ids), self.replies)

    def __reduce__(self) -> tuple[Any, ...]:
        return InputProcessor, (self.model, self.vocabulary.tokenizer)

    def warm_up(self) -> None:
        """Builds what is otherwise built at first use, which would hold the GIL, or be repeated by every helper."""
        self.grammars.load()
        text = f"a{self.vocabulary.tokenizer.eos_token}"  # text that spells a control token has an encoder of its own
        with suppress(RequestError):
            encode_conversation(ConversationFields(messages=[Message(role="user", content=text)]), self.vocabulary)

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.model.name):
            raise RequestError(f"`model` names no model that is served here: use {self.model.name!r}.", "model", 404)

    def encode(
        self, prompts: Sequence[Any], fields: Sequence[SamplingFields], add_special_tokens: bool, param: str
    ) -> list["array[int]"]:
        """Each prompt is text or token ids, and has its entry in `sampled`."""
        if not 0 < sum(each.n for each in fields) <= MAX_CHOICES:
            raise RequestError(f"`{param}` must hold at least one prompt, and with `n` at most {MAX_CHOICES}.", param)
        if sum(each.n * len(each.logit_bias) for each in fields) > MAX_BIASES:
            raise RequestError(f"`logit_bias` has more than {MAX_BIASES} entries in all choices.", "logit_bias")
        encoded = []
        total = 0
        for prompt, each in zip(prompts, fields):
            if isinstance(prompt, str):
                prompt = self.vocabulary.encode(prompt, add_special_tokens, param, self.model.max_model_len)
            self._check_length(len(prompt), param)
            total += each.n * len(prompt)
            if total > MAX_CALL_TOKENS:
                raise RequestError(f"`{param}` times `n` is more than {MAX_CALL_TOKENS} tokens: split the call.", param)
            encoded.append(array("i", self.vocabulary.check(prompt, param)))
        return encoded

    def _check_length(self, length: int, param: str) -> None:
        if not length:
            raise RequestError(f"`{param}` is empty.", param)
        if length > self.model.max_model_len:
            raise context_exceeded(f"`{param}` has {length} tokens", self.model.max_model_len, param)

    def tail(self, tokens: Sequence[int]) -> str:
        return self.vocabulary.decode(list(tokens[-PROMPT_TAIL:]))

    def grammars_for(self, schema: dict[str, Any] | None, prompts: Sequence[Sequence[int]]) -> list[Grammar | None]:
        """One for each prompt. Prompts that leave the reply at the same stage share theirs."""
        if schema is None:
            return [None] * len(prompts)
        tails = [self.tail(tokens) for tokens in prompts]
        stages = [self.replies.stage(tail) for tail in tails]
        written = {
            stage: self.grammars.write(schema=schema, tools=None, tool_choice="none", parallel=False, prompt_tail=tail)
            for stage, tail in dict(zip(stages, tails)).items()
        }
        return [written[stage] for stage in stages]

    def max_tokens(
        self, length: int, asked: int | None, *, default: int | None, min_tokens: int, field_names: tuple[str, str]
    ) -> int:
        """`field_names` are the route's names for its prompt and its limit. Without a `default`, as many as fit."""
        prompt, limit = field_names
        context = self.model.max_model_len
        if length + (asked != 0) > context:
            raise context_exceeded(f"`{prompt}` has {length} tokens, which leaves none for an answer", context, prompt)
        max_tokens = min(max(default or context, min_tokens), context - length) if asked is None else asked
        if length + max_tokens > context:
            raise context_exceeded(f"{length} prompt tokens and `{limit}` of {max_tokens} exceed it", context, limit)
        if min_tokens > max_tokens:
            raise RequestError(f"`min_tokens` is more than the {max_tokens} tokens allowed.", "min_tokens")
        return max_tokens

    def sampling(
        self,
        fields: SamplingFields,
        defaults: dict[str, Any],
        *,
        seed: int | None,
        constrained: bool,
        **sampling_fields: Any,
    ) -> Sampling:
        """`defaults` stand for the fields that the client left out. `sampling_fields` go to `Sampling` as they are."""
        chosen = {
            name: value
            for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
            if (value := getattr(fields, name)) is not None or (value := defaults.get(name)) is not None
        }
        if not all(key.isascii() and key.isdecimal() and len(key) < 10 for key in fields.logit_bias):
            raise RequestError("The keys of `logit_bias` must be token ids.", "logit_bias")
        bias = {int(key): float(value) for key, value in fields.logit_bias.items()}
        self.vocabulary.check(list(bias), "logit_bias")
        if constrained and fields.ignore_eos:
            raise RequestError("`ignore_eos` cannot go with a format that must end.", "ignore_eos")
        stop_ids = frozenset(self.vocabulary.check(fields.stop_token_ids, "stop_token_ids"))
        return Sampling(
            seed=secrets.randbits(64) if seed is None else seed,
            logit_bias=bias,
            frequency_penalty=fields.frequency_penalty,
            presence_penalty=fields.presence_penalty,
            stop_ids=stop_ids if fields.ignore_eos else stop_ids | self.model.eos_ids,
            **chosen,
            **sampling_fields,
        )
