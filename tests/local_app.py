"""A front end's HTTP application in this process: the real router and helpers, over a shard that computes nothing."""

import asyncio
import json

import httpx2
import numpy as np
from transformers import AutoTokenizer

from router.api.access import Access
from router.api.app import make_app
from router.api.controls import Controls
from router.api.generation import Service
from router.api.info import Info
from router.api.recorder import Recorder
from router.limits import Overrides
from router.link.directory import Keys
from router.model_info import ModelInfo
from shards.protocol.messages import HopReport, Output, ShardInfo, Span, Token
from tests.checkpoints import TEMPLATE, VOCAB, write_tokenizer
from tests.local_cluster import LocalService, LocalWorker, until

LAYERS, TOP_K, CONTEXT, EOS = 8, 2, 1 << 17, 258
KEPT = 200  # ids for each token, where they are asked for


def rows_at(positions):
    """The routed experts that the shard reports."""
    return ((np.asarray(positions)[:, None] + np.arange(LAYERS * TOP_K)) % 7).reshape(-1, LAYERS, TOP_K)


class BlankShard:
    """Draws the lowest id that is allowed. Its logprobs, kept ids and experts follow from the position alone."""

    info = ShardInfo("blank", Span(0, 7), "cpu", "float32", "toy", 0, 0, 1 << 15, 0, 256, 4096, CONTEXT, {}, {})

    def __init__(self):
        self.samplings = {}  # by sequence slot

    def __call__(self, step, previous):
        positions, sampled, prompt_logprobs = [], [], []
        for chunk in step.chunks:
            if chunk.init:
                self.samplings[chunk.seq_slot] = chunk.init.sampling
            sampling = self.samplings[chunk.seq_slot]
            positions += range(chunk.position, chunk.position + len(chunk.tokens))
            choice = 64 if chunk.allowed is None else self._lowest(chunk.allowed)
            sampled.append([self._token(choice, sampling)] * chunk.num_samples)
            prompt_logprobs.append([self._token(each, sampling) for each in chunk.targets[1]] if chunk.targets else [])
        return Output(
            None, [HopReport(step.span, rows_at(positions).astype(np.uint8), 0.001, 0.0, 0)], sampled, prompt_logprobs
        )

    def _lowest(self, mask):
        return int(np.unpackbits(mask.view(np.uint8), bitorder="little").argmax())

    def _token(self, id, sampling):
        top = tuple((other, -1.0 - other) for other in range(sampling.logprobs or 0))
        return Token(id, -0.5, top, np.arange(KEPT, dtype=np.int32) if sampling.report_kept else None)


class LocalApp:
    def __init__(self, folder, defaults, shard=None, keys=("", ""), keys_file=None, template=TEMPLATE):
        write_tokenizer(folder)
        self.tokenizer = AutoTokenizer.from_pretrained(folder, chat_template=template)
        self.model = ModelInfo(
            "m", "m", "qwen3", "float32", LAYERS, 8, TOP_K, VOCAB, CONTEXT, frozenset([EOS]), defaults
        )
        self.access = Access(lambda: Keys(*keys), open_controls=True, keys_file=keys_file)
        self.recorders = []  # one for each front end
        self.added = []  # the latest call's requests
        self.services = []  # one for each front end
        self.runner = asyncio.Runner()
        self.runner.run(self._start(shard or BlankShard()))
        self.client = httpx2.AsyncClient(transport=httpx2.ASGITransport(self.app), base_url="http://router:8000")

    async def _start(self, shard):
        self.cluster = LocalService([LocalWorker(shard, "blank", step_seconds=0)], self.model)
        self.app = await self.add_front_end()
        (self.service,) = self.services
        self.engine = self.service.engine

    async def add_front_end(self):
        """Returns its ASGI application."""

        def add(streams, *args):
            self.added = [stream.request for stream in streams]
            return type(engine).add(engine, streams, *args)

        engine = self.cluster.front_end()
        engine.add = add
        engine.key_names = self.access.names
        service = Service(self.model, self.tokenizer, engine)
        self.services.append(service)
        recorder = Recorder(engine, self.access)
        self.recorders.append(recorder)
        await until(lambda: engine.state.capacity)
        return make_app(service, Info(service), Controls(engine), self.access, recorder)

    def limit(self, **values):
        """As `user_config` does. Each call replaces the last."""
        self.cluster.router.configure("router", Overrides(values))
        self.runner.run(self.engine.refresh_state())

    def post(self, path, body):
        """A coroutine. A dict is sent as JSON, and anything else as it is."""
        return self.client.post(path, content=json.dumps(body) if isinstance(body, dict) else body)

    def call(self, path, body, status=200):
        response = self.runner.run(self.post(path, body))
        assert response.status_code == status, response.text[:500]
        return response.json()

    def refusal(self, path, body, status=400):
        return self.call(path, body, status)["error"]

    def events(self, path, body):
        *events, done, _ = self.runner.run(self.post(path, body | {"stream": True})).text.split("\n\n")
        assert done == "data: [DONE]"
        return [json.loads(event.removeprefix("data: ")) for event in events]

    def close(self):
        self.runner.close()
        for service in self.services:
            service.preparer.fork_server.close()
