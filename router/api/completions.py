"""POST /v1/completions."""

import codecs
from typing import Any

from router.api.generation import Choice
from router.api.input_processor import InputProcessor
from router.api.long_json import array
from router.api.openai import Json, OpenAIResponder, text_at
from router.api.schemas import CompletionRequest
from shards.protocol.messages import Token

DEFAULT_MAX_TOKENS = 16


class _Offsets:
    """Where each token starts in a choice's text, counted in characters."""

    def __init__(self) -> None:
        self.length = 0
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def next(self, data: bytes) -> int:
        start = self.length
        self.length += len(self.decoder.decode(data))
        return start


class CompletionResponder(OpenAIResponder):
    prefix = "cmpl"
    kind = "text_completion"
    chunk_kind = "text_completion"
    body: CompletionRequest

    def __init__(self, processor: InputProcessor, body: CompletionRequest) -> None:
        super().__init__(processor, body)
        self.offsets: dict[int, _Offsets] = {}  # by choice, once its stream has begun
        single = isinstance(body.prompt, str) or (body.prompt and isinstance(body.prompt[0], int))
        given: list[Any] = [body.prompt] if single else list(body.prompt)
        prompts = processor.encode(given, [body] * len(given), body.add_special_tokens, "prompt")
        for prompt, tokens, grammar in zip(given, prompts, processor.grammars_for(body.json_schema, prompts)):
            echo = ""
            if body.echo:
                echo = prompt if isinstance(prompt, str) else processor.vocabulary.decode(prompt)
            params = self.params(
                processor,
                tokens,
                "prompt",
                grammar=grammar,
                logprobs=body.logprobs,
                default_max_tokens=DEFAULT_MAX_TOKENS,
                prompt_logprobs_from=1 if body.echo and body.logprobs is not None else None,
                echo=echo,
                returns_prompt=body.return_token_ids or body.return_prompt_token_ids,
            )
            self.per_prompt.append(params)
        body.drop("prompt", "response_format")

    def whole(self, index: int, choice: Choice) -> Json:
        return self._piece(index, choice, choice.text, choice.request.output_tokens)

    def piece(self, index: int, choice: Choice, at: int, last: bool) -> Json:
        return self._piece(index, choice, text_at(choice, at, last), choice.request.output_tokens[at : at + 1])

    def _piece(self, index: int, choice: Choice, text: str, tokens: list[Token]) -> Json:
        body = self.body
        piece: Json = {"text": text, "logprobs": None}
        if body.return_token_ids:
            piece["token_ids"] = [token.id for token in tokens]
        if index not in self.offsets:
            self.offsets[index] = _Offsets()
            params = self.per_prompt[index // body.n]
            if params.returns_prompt:
                piece["prompt_token_ids"] = array(params.tokens)
            if body.echo:
                piece["text"] = params.echo + text
                tokens = [Token(params.tokens[0]), *choice.request.prompt_logprobs, *tokens]
        if body.logprobs is not None:
            piece["logprobs"] = self._logprobs(index, choice, tokens, body.logprobs)
        return piece

    def _logprobs(self, index: int, choice: Choice, tokens: list[Token], alternatives: int) -> Json:
        vocabulary = self.service.vocabulary

        def offset(token: Token) -> int:
            shown = b"" if token.id in choice.detokenizer.skipped else vocabulary.bytes_of(token.id)
            return self.offsets[index].next(shown)

        return {
            "tokens": array(tokens, lambda token: vocabulary.text_of(token.id)),
            "token_logprobs": array(tokens, lambda token: token.logprob),
            "top_logprobs": array(tokens, self._alternatives, 1 + alternatives),
            "text_offset": array(tokens, offset),
        }

    def _alternatives(self, token: Token) -> dict[str, float] | None:
        """The chosen token is always among them. Where two tokens read alike, the likelier stands."""
        if token.logprob is None:
            return None
        found: dict[str, float] = {}
        for other, logprob in (*token.top, (token.id, token.logprob)):
            found.setdefault(self.service.vocabulary.text_of(other), logprob)
        return found
