"""POST /v1/completions."""

import codecs
from dataclasses import replace

from router.api import long_json
from router.api.answer_format import answer_format
from router.api.call import Choice
from router.api.input_processor import InputProcessor, as_batch
from router.api.openai import OpenAIResponder, delta_text
from router.api.resumption import Ticket
from router.api.schemas import LARGE_FIELDS, CompletionRequest
from router.json_types import Json
from shards.protocol.messages import Token

DEFAULT_MAX_TOKENS = 16


class _TextOffsets:
    """Where each token starts in a choice's text, counted in characters."""

    def __init__(self) -> None:
        self.length = 0
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, data: bytes) -> int:
        """Takes the next token's bytes, and returns its offset."""
        start = self.length
        self.length += len(self.decoder.decode(data))
        return start


class CompletionResponder(OpenAIResponder):
    id_prefix = "cmpl"
    response_object = "text_completion"
    chunk_object = "text_completion"
    body: CompletionRequest

    def __init__(self, processor: InputProcessor, body: CompletionRequest, ticket: Ticket) -> None:
        super().__init__(processor, body, ticket)
        self.offsets: dict[int, _TextOffsets] = {}  # by choice, from its first delta on
        prompts, _ = as_batch(body.prompt)
        kept = self.kept_tokens(processor)
        encoded = processor.encode_prompts(
            prompts, [body] * len(prompts), add_special_tokens=body.add_special_tokens, param="prompt", kept=kept
        )
        grammars = processor.grammars_for(answer_format(body, body.response_schema), encoded)
        for prompt, tokens, grammar in zip(prompts, encoded, grammars):
            echo = ""
            if body.echo:
                echo = prompt if isinstance(prompt, str) and not kept else processor.vocabulary.decode(list(tokens))
            params = self.generation_params(
                processor,
                tokens,
                "prompt",
                grammar=grammar,
                logprobs=body.logprobs,
                default_max_tokens=DEFAULT_MAX_TOKENS,
            )
            params = replace(
                params,
                prompt_logprobs_from=1 if body.echo and body.logprobs is not None else params.prompt_logprobs_from,
                echo=echo,
                returns_prompt=body.return_token_ids or body.return_prompt_token_ids,
            )
            self.per_prompt.append(params)
        body.drop("prompt", "response_format", *LARGE_FIELDS)

    def full_choice(self, index: int, choice: Choice) -> Json:
        return self._delta_choice(index, choice, choice.text, choice.request.output_tokens) | self.prompt_logprobs(
            choice
        )

    def stream_choice(self, index: int, choice: Choice, position: int, last: bool) -> Json:
        text = delta_text(choice, position, last)
        tokens = choice.request.output_tokens[position : position + 1]
        return self._delta_choice(index, choice, text, tokens)

    def _delta_choice(self, index: int, choice: Choice, text: str, tokens: list[Token]) -> Json:
        """A choice's first delta also carries what was asked of its prompt."""
        body = self.body
        entry: Json = {"text": text, "logprobs": None}
        if body.return_token_ids:
            entry["token_ids"] = [token.id for token in tokens]
        if index not in self.offsets:
            self.offsets[index] = _TextOffsets()
            params = choice.params
            if params.returns_prompt:
                entry["prompt_token_ids"] = long_json.array(params.tokens)
            if body.echo:
                entry["text"] = params.echo + text
                tokens = [Token(params.tokens[0]), *choice.request.prompt_logprobs, *tokens]
        if body.logprobs is not None:
            entry["logprobs"] = self._logprobs(index, choice, tokens, body.logprobs)
        return entry

    def _logprobs(self, index: int, choice: Choice, tokens: list[Token], num_top_logprobs: int) -> Json:
        vocabulary = self.service.vocabulary

        def offset(token: Token) -> int:
            visible = b"" if token.id in choice.detokenizer.skipped else vocabulary.bytes_of(token.id)
            return self.offsets[index].advance(visible)

        return {
            "tokens": long_json.array(tokens, lambda token: self.token_text(token.id)),
            "token_logprobs": long_json.array(tokens, lambda token: token.logprob),
            "top_logprobs": long_json.array(tokens, self._top_logprobs, weight=1 + num_top_logprobs),
            "text_offset": long_json.array(tokens, offset),
        }

    def _top_logprobs(self, token: Token) -> dict[str, float] | None:
        """By text, and always with the sampled token. Of two tokens with the same text, the likelier is kept."""
        if token.logprob is None:
            return None
        by_text: dict[str, float] = {}
        for token_id, logprob in (*token.top, (token.id, token.logprob)):
            by_text.setdefault(self.token_text(token_id), logprob)
        return by_text
