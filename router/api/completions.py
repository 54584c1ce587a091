"""POST /v1/completions."""

import codecs
from typing import Any

from router.api.fields import CompletionBody
from router.api.openai import Answer, Json, text_at
from router.api.service import Choice, Order, Service
from shards.messages import Token

DEFAULT_MAX_TOKENS = 16


class _Offsets:
    """Where each token starts in a choice's text, counted in characters."""

    def __init__(self) -> None:
        self.length, self.decoder = 0, codecs.getincrementaldecoder("utf-8")("replace")

    def next(self, data: bytes) -> int:
        start = self.length
        self.length += len(self.decoder.decode(data))
        return start


class Completion(Answer):
    prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"
    body: CompletionBody

    def __init__(self, service: Service, body: CompletionBody) -> None:
        super().__init__(service, body)
        single = isinstance(body.prompt, str) or (body.prompt and isinstance(body.prompt[0], int))
        self.prompts: list[Any] = [body.prompt] if single else list(body.prompt)
        self.offsets: dict[int, _Offsets] = {}  # by choice, once its stream has begun

    def orders(self) -> list[Order]:
        body, service = self.body, self.service
        return [
            self.order(
                tokens, "prompt", default_max_tokens=DEFAULT_MAX_TOKENS, logprobs=body.logprobs,
                score_from=1 if body.echo and body.logprobs is not None else None,
                constraint=service.constraint(tokens, body.json_schema),
            )
            for tokens in service.encode(self.prompts, len(self.prompts) * body.n, body.add_special_tokens, "prompt")
        ]  # fmt: skip

    def whole(self, index: int, choice: Choice) -> Json:
        return self._piece(index, choice, choice.text, choice.request.made)

    def pieces(self, index: int, choice: Choice, at: int, last: bool) -> list[Json]:
        return [self._piece(index, choice, text_at(choice, at, last), choice.request.made[at : at + 1])]

    def _piece(self, index: int, choice: Choice, text: str, tokens: list[Token]) -> Json:
        body, request, vocabulary = self.body, choice.request, self.service.vocabulary
        piece: Json = {"text": text, "logprobs": None}
        if body.return_token_ids:
            piece["token_ids"] = [token.id for token in tokens]
        if index not in self.offsets:
            self.offsets[index], prompt = _Offsets(), request.tokens[: request.prompt_len]
            if body.return_token_ids or body.return_prompt_token_ids:
                piece["prompt_token_ids"] = prompt
            if body.echo:
                given = self.prompts[index // body.n]
                piece["text"] = (given if isinstance(given, str) else vocabulary.decode(prompt)) + text
                tokens = [Token(prompt[0]), *request.scored, *tokens]
        if body.logprobs is not None:
            shown = (
                b"" if token.id in choice.transcript.skipped else vocabulary.bytes_of(token.id) for token in tokens
            )
            piece["logprobs"] = {
                "tokens": [vocabulary.text_of(token.id) for token in tokens],
                "token_logprobs": [token.logprob for token in tokens],
                "top_logprobs": [self._alternatives(token) for token in tokens],
                "text_offset": [self.offsets[index].next(data) for data in shown],
            }
        return piece

    def _alternatives(self, token: Token) -> dict[str, float] | None:
        """The chosen token is always among them. Where two tokens read alike, the likelier stands."""
        if token.logprob is None:
            return None
        found: dict[str, float] = {}
        for other, logprob in (*token.top, (token.id, token.logprob)):
            found.setdefault(self.service.vocabulary.text_of(other), logprob)
        return found
