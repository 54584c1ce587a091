"""The default model, as the default config serves it."""

import json
import os
import signal
from itertools import islice
from pathlib import Path

import anthropic
import pydantic
import pytest

from lapstrake.cli import main
from lapstrake.config_file import read_config
from lapstrake.model.info import read_model
from lapstrake.settings import Settings
from shards.checkpoint.source import Source
from shards.protocol.errors import SetupError
from tests import workers
from tests.cases import sample
from tests.hub_cache import shared_blob_copy

ARGS = read_config(Path(__file__).parent.parent / "serve_config.yaml")["applications"][0]["args"]
WEATHER = {
    "name": "get_weather",
    "description": "Gives the weather in a city now",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


@pytest.fixture(scope="module", autouse=True)
def downloaded():
    try:
        Source(ARGS["model"]).path("model.safetensors")
    except SetupError as error:
        pytest.skip(f"the hub cannot supply the model: {error}")


class TestServed:
    """From a hub cache with shared blobs, as a download from the real hub leaves it."""

    @pytest.fixture(scope="class")
    @classmethod
    def cache(cls, tmp_path_factory):
        return tmp_path_factory.mktemp("hub")

    @pytest.fixture(scope="class")
    @classmethod
    def start(cls, site, cache):
        read_model(Settings.read(ARGS))  # fetches the tokenizer's files
        weights = shared_blob_copy(ARGS["model"], cache) / "model.safetensors"
        assert weights.resolve().is_relative_to(cache / "blobs")
        node = site.add_node({"HF_HUB_CACHE": str(cache), "HOLD_FOLDER": str(cache)}, hub=3)
        on_node = {"resources": {"hub": 1}}
        shards = [shard | on_node | {"threads": None, "cache_gib": 0.25} for shard in ARGS["shards"]]
        yield lambda: site.start("granite", ARGS["model"], shards, workers.Holding, dtype=ARGS["dtype"], router=on_node)
        site.stop("granite", wait=False)
        site.cluster.remove_node(node)

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, start):
        return start()

    def ask(self, server, messages, method="create", **fields):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        call = getattr(server.openai.chat.completions, method)
        return call(model="granite", messages=messages, temperature=0, max_completion_tokens=80, **fields)

    def test_it_streams_a_sensible_answer(self, server):
        chunks = list(self.ask(server, "What is the capital of France?", stream=True))
        assert "Paris" in "".join(chunk.choices[0].delta.content for chunk in chunks)
        assert len(chunks) > 2 and chunks[-1].choices[0].finish_reason == "stop"
        assert [node["start_layer"] for node in server.call("/v1/route")["nodes"]] == [0, 15]
        for shard in server.shards().values():
            assert (shard["dtype"], shard["backend"]) == ("bfloat16", "cpu")

    @pytest.mark.parametrize("choice", sample(["auto", "required"], ["auto"]))
    def test_a_tool_loop(self, server, choice):
        messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
        tools = [{"type": "function", "function": WEATHER}]
        (first,) = self.ask(server, messages, tools=tools, tool_choice=choice).choices
        (call,) = first.message.tool_calls
        assert (first.finish_reason, call.function.name) == ("tool_calls", "get_weather")
        assert json.loads(call.function.arguments) == {"city": "Oslo"}
        chunks = self.ask(server, messages, tools=tools, tool_choice=choice, stream=True)
        (streamed,) = (each for chunk in chunks for each in chunk.choices[0].delta.tool_calls or ())
        assert streamed.function.arguments == call.function.arguments
        messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}]
        assert "17" in self.ask(server, messages, tools=tools).choices[0].message.content

    @pytest.mark.exhaustive  # tests/test_agent_apis.py has a scripted model
    def test_a_tool_loop_over_responses_and_messages(self, server):
        question = "What is the weather in Oslo?"
        fields = dict(model="granite", tools=[{"type": "function", **WEATHER}], temperature=0, max_output_tokens=80)
        with server.openai.responses.stream(input=question, **fields) as stream:
            first = stream.get_final_response()
        (call,) = first.output
        assert json.loads(call.arguments) == {"city": "Oslo"}
        result = {"type": "function_call_output", "call_id": call.call_id, "output": '{"celsius": 17}'}
        assert (
            "17" in server.openai.responses.create(input=[result], previous_response_id=first.id, **fields).output_text
        )

        client = anthropic.Anthropic(base_url=server.url, api_key="unused").messages
        tool = {"name": WEATHER["name"], "description": WEATHER["description"], "input_schema": WEATHER["parameters"]}
        fields = dict(model="granite", tools=[tool], max_tokens=80, extra_body={"temperature": 0})
        messages = [{"role": "user", "content": question}]
        with client.stream(messages=messages, **fields) as stream:
            (use,) = stream.get_final_message().content
        assert use.input == {"city": "Oslo"}
        result = {"type": "tool_result", "tool_use_id": use.id, "content": '{"celsius": 17}'}
        messages += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
        assert "17" in client.create(messages=messages, **fields).content[0].text

    @pytest.mark.exhaustive  # tests/test_api.py enforces a schema
    def test_parse(self, server):
        class Person(pydantic.BaseModel):
            name: str
            age: int

        answer = self.ask(server, "Extract the person as JSON: Ada is 36 years old.", "parse", response_format=Person)
        assert answer.choices[0].message.parsed == Person(name="Ada", age=36)

    @pytest.mark.exhaustive  # tests/test_generation.py speculates on tiny models
    def test_speculation_leaves_a_copy_as_it_is(self, server):
        """A batch of five is too full to draft in."""
        text = "The hull is built of planks that overlap, and each plank is riveted to the one below it. "
        text = text * 5 + "The hull is"
        body = {"prompt": text, "temperature": 0, "max_tokens": 30, "logprobs": 0}
        accepted = server.metric("spec_decode_num_accepted_tokens_total")
        plain = server.call("/v1/completions", body | {"prompt": [text] * 5})["choices"][0]
        (drafted,) = server.call("/v1/completions", body)["choices"]
        assert server.metric("spec_decode_num_accepted_tokens_total") > accepted + 10
        assert drafted == plain

    @pytest.mark.parametrize("mode", sample([[], ["--blocking", "--temperature", "0.8"]], [[]]))
    def test_bench_measures_a_server(self, server, capsys, mode):
        options = ["--rounds", "1", "--prompt-tokens", "40", "--output-tokens", "1", "20", "--concurrency", "2"]
        assert main(["bench", server.url, "--json", *options, *mode]) == 0
        results = json.loads(capsys.readouterr().out)
        assert 20 < results["prompt_tokens"] < 80 and results["cached_tokens"] == 0
        assert main(["bench", f"{server.url}/nowhere"]) == 1

    def test_a_chat_without_max_tokens_outlives_a_shard_which_starts_again_from_the_cache(self, server, cache):
        messages = [{"role": "user", "content": "Count from 1 to 10, with commas."}]
        prompt_tokens = len(server.call("/tokenize", {"messages": messages})["tokens"])

        def chat():
            return server.openai.chat.completions.create(model="granite", messages=messages, temperature=0, stream=True)

        calm = [chunk.choices[0].delta.content for chunk in chat()]
        assert (
            server.call("/get_server_info")["max_total_num_tokens"] < server.call("/v1/models/granite")["max_model_len"]
        )
        victim = server.shards()["layers-10-23"]["pid"]
        with workers.held_at(cache, prompt_tokens + 5):
            chunks = iter(chat())
            disturbed = list(islice(chunks, 3))
            os.kill(victim, signal.SIGKILL)
        disturbed += chunks
        assert [chunk.choices[0].delta.content for chunk in disturbed] == calm
        assert disturbed[-1].choices[0].finish_reason == "stop" and server.metric("recoveries_total") == 1
        assert [shard["backend"] for shard in server.shards().values()] == ["cpu", "cpu"]

    @pytest.mark.exhaustive  # the first start was from that cache too, as in tests/test_hub.py
    def test_the_whole_service_starts_again(self, site, server, start):
        site.stop("granite")
        assert "Paris" in self.ask(start(), "What is the capital of France?").choices[0].message.content
