"""transformers' `generate` behind just enough HTTP to be timed. Requests that arrive together form one batch."""

import asyncio
import json
import sys

import torch
from aiohttp import web
from transformers import AutoModelForCausalLM, AutoTokenizer

GATHER_SECONDS = 0.05


def main(name: str, port: int) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    tokenizer = AutoTokenizer.from_pretrained(name)
    batch: list[tuple[list[int], asyncio.Future]] = []

    def generate(max_tokens: int) -> None:
        ids = torch.tensor([prompt for prompt, _ in batch])
        output_ids = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens, eos_token_id=None
        )
        usage = {"prompt_tokens": ids.shape[1], "completion_tokens": output_ids.shape[1] - ids.shape[1]}
        while batch:
            _, done = batch.pop()
            done.set_result(usage)

    async def complete(request: web.Request) -> web.Response:
        body = await request.json()
        loop = asyncio.get_running_loop()
        if not batch:
            loop.call_later(GATHER_SECONDS, generate, body["max_tokens"])
        prompt = body["prompt"]
        done = loop.create_future()
        batch.append((tokenizer.encode(prompt) if isinstance(prompt, str) else prompt, done))
        return web.Response(text=f"data: {json.dumps({'usage': await done})}\n\n")

    async def models(request: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": name}]})

    app = web.Application()
    app.add_routes([web.post("/v1/completions", complete), web.get("/v1/models", models)])
    web.run_app(app, host="127.0.0.1", port=port)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
