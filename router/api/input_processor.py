"""Input processing: tokenises prompts, and resolves their sampling parameters and grammars.

This runs in a thread or a helper process, and knows nothing of the engine.
"""

from array import array
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import numpy as np

from router.api.answer_format import AnswerFormat
from router.api.conversation import Conversation
from router.api.schemas import MAX_BIASES, MAX_CALL_BAD_WORDS, MAX_CHOICES, SamplingFields
from router.errors import RequestError, context_exceeded
from router.json_types import Json
from router.model_info import ModelInfo
from router.text.replies.formats import ReplyFormat
from router.text.replies.grammar import Grammar, Grammars
from router.text.vocabulary import Vocabulary
from shards.protocol.messages import Sampling

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Prompt = str | list[int]  # text or token ids

DEFAULTED_FIELDS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")  # a checkpoint may set these
PROMPT_TAIL = 64  # tokens that tell a reply parser or a grammar where the prompt left off
MAX_CALL_TOKENS = 1 << 24  # of prompts times `n`, since each choice has its own copy
MAX_COUNTED_TOKENS = 1 << 21  # of a text that is only counted, or cut afterwards: it may exceed the context


@dataclass
class GenerationParams:
    """What is asked for one prompt, in the same words for every route."""

    tokens: "array[int]"  # packed, so that it is cheap to send between processes
    param: str  # the field that the prompt came from, for error messages
    fields: SamplingFields  # as the client sent them; the front end reads `n`, the stop strings and the like here
    sampling: Sampling  # resolved, for the last shard's sampler
    max_tokens: int
    id: str
    salt: str = ""  # separates prefix caches
    prompt_logprobs_from: int | None = None
    keep_stop: bool = False  # the matched stop string stays in the text
    starts_text: bool = False  # the output begins a text, and does not continue the prompt's
    markers: frozenset[int] = frozenset()  # special tokens that the reply parser must see
    grammar: Grammar | None = None
    echo: str = ""  # precedes each choice's text
    returns_prompt: bool = False  # each choice repeats the prompt's ids
    row_bytes: int = 0  # the wire size of one position's routed experts
    rows_from: int = 0  # the first position whose routed experts are returned


def as_batch(prompts: Prompt | list[str] | list[list[int]]) -> tuple[list[Prompt], bool]:
    """A field holds one prompt or a list of them. Returns the list, and whether it came as one."""
    if isinstance(prompts, str) or (prompts and isinstance(prompts[0], int)):
        return [cast(Prompt, prompts)], False
    return cast(list[Prompt], prompts), True


class InputProcessor:
    """Holds the model's tokenizer, reply format and grammar compiler. Pickling rebuilds them from the tokenizer."""

    def __init__(self, model: ModelInfo, tokenizer: "PreTrainedTokenizerBase") -> None:
        self.model = model
        self.vocabulary = Vocabulary(tokenizer, model.vocab_size, model.allow_control_tokens)
        self.replies = ReplyFormat.of(tokenizer, model.model_type)
        self.grammars = Grammars(tokenizer, model.vocab_size, sorted(model.eos_ids), self.replies)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return InputProcessor, (self.model, self.vocabulary.tokenizer)

    def warm_up(self) -> None:
        """Builds the lazy parts now. At first use they would hold the GIL, or be rebuilt by every helper process."""
        self.grammars.load()
        text = f"a{self.vocabulary.tokenizer.eos_token}"  # text that spells a control token has an encoder of its own
        with suppress(RequestError):
            Conversation([{"role": "user", "content": text}]).encode(self.vocabulary)

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.model.name):
            raise RequestError(f"`model` names no model that is served here: use {self.model.name!r}.", "model", 404)

    def encode_prompts(
        self,
        prompts: Sequence[Prompt],
        fields: Sequence[SamplingFields],
        *,
        add_special_tokens: bool,
        param: str,
        kept: slice | None = None,
    ) -> list["array[int]"]:
        """Tokenises and checks the prompts of one HTTP request. `fields` has an entry for each. `kept` cuts each."""
        if not 0 < sum(each.n for each in fields) <= MAX_CHOICES:
            raise RequestError(f"`{param}` must hold at least one prompt, and with `n` at most {MAX_CHOICES}.", param)
        if sum(each.n * len(each.logit_bias) for each in fields) > MAX_BIASES:
            raise RequestError(f"`logit_bias` has more than {MAX_BIASES} entries in all choices.", "logit_bias")
        if sum(each.n * len(each.bad_words) for each in fields) > MAX_CALL_BAD_WORDS:
            raise RequestError(f"`bad_words` has more than {MAX_CALL_BAD_WORDS} entries in all choices.", "bad_words")
        encoded = []
        total = 0
        for prompt, prompt_fields in zip(prompts, fields):
            if isinstance(prompt, str):
                prompt = self.vocabulary.encode(prompt, add_special_tokens, param, self.token_limit(kept))
            if kept:
                prompt = prompt[kept]
            self._check_length(len(prompt), param)
            total += prompt_fields.n * len(prompt)
            if total > MAX_CALL_TOKENS:
                raise RequestError(f"`{param}` times `n` is more than {MAX_CALL_TOKENS} tokens: split the call.", param)
            encoded.append(array("i", self.vocabulary.check(prompt, param)))
        return encoded

    def token_limit(self, kept: slice | None) -> int:
        """The most tokens of a prompt, before it is cut to `kept`."""
        return MAX_COUNTED_TOKENS if kept else self.model.max_model_len

    def _check_length(self, length: int, param: str) -> None:
        if not length:
            raise RequestError(f"`{param}` is empty.", param)
        if length > self.model.max_model_len:
            raise context_exceeded(f"`{param}` has {length} tokens", self.model.max_model_len, param)

    def prompt_tail(self, tokens: Sequence[int]) -> str:
        return self.vocabulary.decode(list(tokens[-PROMPT_TAIL:]))

    def grammars_for(self, answer: AnswerFormat | None, prompts: Sequence[Sequence[int]]) -> list[Grammar | None]:
        """A grammar for each prompt. Prompts that leave the reply at the same stage (thinking, say) share one."""
        if answer is None:
            return [None] * len(prompts)
        tails = [self.prompt_tail(tokens) for tokens in prompts]
        stages = [self.replies.stage(tail) for tail in tails]
        tail_by_stage = dict(zip(stages, tails))
        grammar_by_stage = {
            stage: self.grammars.write(
                **answer._asdict(), tools=None, tool_choice="none", parallel=False, prompt_tail=tail
            )
            for stage, tail in tail_by_stage.items()
        }
        return [grammar_by_stage[stage] for stage in stages]

    def resolve_max_tokens(
        self,
        *,
        prompt_len: int,
        requested: int | None,
        default: int | None,
        min_tokens: int,
        prompt_param: str,
        limit_param: str,
    ) -> int:
        """With neither `requested` nor `default`, as many as fit. The two `_param`s name fields in error messages."""
        context = self.model.max_model_len
        room = context - prompt_len
        least_output = 0 if requested == 0 else 1
        if room < least_output:
            detail = f"`{prompt_param}` has {prompt_len} tokens, which leaves none for an answer"
            raise context_exceeded(detail, context, prompt_param)
        max_tokens = requested
        if max_tokens is None:
            max_tokens = min(max(default or context, min_tokens), room)
        if max_tokens > room:
            detail = f"{prompt_len} prompt tokens and `{limit_param}` of {max_tokens} exceed it"
            raise context_exceeded(detail, context, limit_param)
        if min_tokens > max_tokens:
            raise RequestError(f"`min_tokens` is more than the {max_tokens} tokens allowed.", "min_tokens")
        return max_tokens

    def sampling_params(
        self,
        fields: SamplingFields,
        *,
        defaults: Json,
        seed: int,
        constrained: bool,
        min_tokens: int,
        logprobs: int | None,
        scale_logprobs: bool,
        report_kept: bool = False,
    ) -> Sampling:
        """`defaults` fill the fields that the client left out. `constrained` says that a grammar applies."""
        resolved: Json = {}
        for name in DEFAULTED_FIELDS:
            value = getattr(fields, name)
            if value is None:
                value = defaults.get(name)
            if value is not None:
                resolved[name] = value
        if not all(key.isascii() and key.isdecimal() and len(key) < 10 for key in fields.logit_bias):
            raise RequestError("The keys of `logit_bias` must be token ids.", "logit_bias")
        bias = {int(key): float(value) for key, value in fields.logit_bias.items()}
        self.vocabulary.check(list(bias), "logit_bias")
        if constrained and fields.ignore_eos:
            raise RequestError("`ignore_eos` cannot go with a format that must end.", "ignore_eos")
        if constrained and fields.allowed_token_ids:
            raise RequestError("`allowed_token_ids` cannot go with an enforced format.", "allowed_token_ids")
        stop_ids = frozenset(self.vocabulary.check(fields.stop_token_ids, "stop_token_ids"))
        return Sampling(
            seed=seed,
            logit_bias=bias,
            frequency_penalty=fields.frequency_penalty,
            presence_penalty=fields.presence_penalty,
            min_tokens=min_tokens,
            stop_ids=stop_ids if fields.ignore_eos else stop_ids | self.model.eos_ids,
            logprobs=logprobs,
            scale_logprobs=scale_logprobs,
            report_kept=report_kept,
            allowed_ids=self._mask_of(fields.allowed_token_ids) if fields.allowed_token_ids else b"",
            bad_words=self._spellings(fields.bad_words),
            **resolved,
        )

    def _mask_of(self, allowed_token_ids: list[int]) -> bytes:
        bits = np.zeros(self.vocabulary.size, bool)
        bits[self.vocabulary.check(allowed_token_ids, "allowed_token_ids")] = True
        return np.packbits(bits, bitorder="little").tobytes()

    def _spellings(self, bad_words: list[str]) -> tuple[tuple[int, ...], ...]:
        """Each word's tokens, at the start of a text and after a space."""
        bare = [word.lstrip(" ") for word in bad_words]
        texts = [prefix + word for word in bare for prefix in ("", " ")]
        spellings = (tuple(self.vocabulary.encode(text, False, "bad_words")) for text in texts)
        return tuple(dict.fromkeys(each for each in spellings if each and max(each) < self.vocabulary.size))
