"""Generation from a script, with no server to manage. It loads neither torch nor Ray into the script."""

import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

from tqdm import tqdm

from lapstrake.client import Conversation, post_json
from lapstrake.own_server import OwnServer
from lapstrake.settings import Settings

Json = dict[str, Any]
Prompt = str | Sequence[int]
MAX_OPEN_CALLS = 256


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]
    finish_reason: str
    logprobs: list[float] | None  # of each token, where `logprobs` asks for them
    message: Json | None  # from `chat`: in OpenAI's form, with any reasoning and tool calls


@dataclass(frozen=True)
class Output:
    """For one prompt."""

    prompt_token_ids: list[int]
    outputs: list[Completion]  # `n` of them
    response: Json  # all that the route returned

    @property
    def text(self) -> str:
        return self.outputs[0].text


class LLM:
    """Starts a service on this machine, which ends with `close`, a `with` block or the program."""

    def __init__(self, model: str | os.PathLike[str], *, layers: Sequence[str] = (), **settings: Any) -> None:
        """`layers` are the shards' ranges, as in ["0-14", "10-23"]. Other keywords are the settings of a config."""
        if layers:
            if "shards" in settings:
                raise ValueError("Give either `layers` or `shards`.")
            settings["shards"] = [{"layers": each} for each in ([layers] if isinstance(layers, str) else layers)]
        args = json.loads(json.dumps({"model": model, **settings}, default=os.fspath))  # tuples and paths too
        Settings.read(args)  # a wrong one is named at once
        self._server = OwnServer(args)
        self.url = self._server.url
        self.api_key = self._server.key  # it is the admin key too

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._server.close()

    def generate(self, prompts: Prompt | Sequence[Prompt], *, progress: bool = True, **fields: Any) -> list[Output]:
        """One output for each prompt, in order. The keywords are fields of /v1/completions."""
        is_one = isinstance(prompts, str) or (len(prompts) > 0 and isinstance(prompts[0], Integral))
        batch: Sequence[Any] = [prompts] if is_one else prompts
        bodies = [{"prompt": each if isinstance(each, str) else list(map(int, each))} for each in batch]
        return self._run("/v1/completions", bodies, fields, _text_output, progress)

    def chat(
        self, conversations: Sequence[Json] | Sequence[Sequence[Json]], *, progress: bool = True, **fields: Any
    ) -> list[Output]:
        """The same for one list of messages, or several. The keywords are fields of /v1/chat/completions."""
        is_one = len(conversations) > 0 and isinstance(conversations[0], dict)
        batch: Sequence[Any] = [conversations] if is_one else conversations
        return self._run("/v1/chat/completions", [{"messages": each} for each in batch], fields, _chat_output, progress)

    def conversation(self, *, routed_experts: bool = True) -> Conversation:
        """For rollouts."""
        return Conversation(self.url, api_key=self.api_key, routed_experts=routed_experts)

    def _run(
        self, path: str, bodies: list[Json], fields: Json, read: Callable[[Json], Output], progress: bool
    ) -> list[Output]:
        if fields.get("stream"):
            raise ValueError("`LLM` returns whole answers: for a stream, give its `url` and `api_key` to a client.")

        def call(body: Json) -> Output:
            return read(post_json(self.url + path, fields | body | {"return_token_ids": True}, self.api_key))

        # Each call may be `n` requests, and the queue takes 1,024.
        pool = ThreadPoolExecutor(max(1, MAX_OPEN_CALLS // max(1, fields.get("n") or 1)))
        try:
            return list(tqdm(pool.map(call, bodies), total=len(bodies), disable=None if progress else True))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def _text_output(response: Json) -> Output:
    completions = [
        Completion(
            text=choice["text"],
            token_ids=choice["token_ids"],
            finish_reason=choice["finish_reason"],
            logprobs=choice["logprobs"]["token_logprobs"] if choice["logprobs"] else None,
            message=None,
        )
        for choice in response["choices"]
    ]
    return Output(response["choices"][0]["prompt_token_ids"], completions, response)


def _chat_output(response: Json) -> Output:
    completions = [
        Completion(
            text=choice["message"]["content"] or "",
            token_ids=choice["token_ids"],
            finish_reason=choice["finish_reason"],
            logprobs=[each["logprob"] for each in choice["logprobs"]["content"]] if choice["logprobs"] else None,
            message=choice["message"],
        )
        for choice in response["choices"]
    ]
    return Output(response["prompt_token_ids"], completions, response)
