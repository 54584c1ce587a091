"""The OpenAI routes, through real Ray Serve and the `openai` client, against transformers."""

import base64
import io
import json
import os
import shutil
import signal
from itertools import islice

import jsonschema
import numpy as np
import openai
import pytest
import torch
from transformers import AutoTokenizer

from tests import oracle, workers
from tests.cases import sample
from tests.serving import rows_of

PROMPT = oracle.prompt(21)
HELLO = [{"role": "user", "content": "Héllo"}]


@pytest.fixture(scope="module")
def folder(checkpoint):
    return checkpoint("qwen3_moe")


@pytest.fixture(scope="module")
def tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def service(site, folder):
    limits = {"max_num_seqs": 4, "max_num_batched_tokens": 16}
    # A hand-over that moved would leave a short prompt's cached prefix behind.
    yield site.start("moe", folder, ["0-4", "2-7"], workers.Holding, move_hand_overs=False, **limits)
    site.stop("moe", wait=False)


@pytest.fixture
def server(service):
    yield service
    service.wait_until_idle()


def complete(server, prompt=PROMPT, extra=None, **fields):
    fields = {"temperature": 0, "max_tokens": 8} | fields
    return server.openai.completions.create(model="moe", prompt=prompt, extra_body=extra, **fields)


def chat(server, extra=None, **fields):
    fields = {"temperature": 0, "max_completion_tokens": 8, "messages": HELLO} | fields
    return server.openai.chat.completions.create(model="moe", extra_body=extra, **fields)


def test_the_service_describes_itself(server):
    assert [model.id for model in server.openai.models.list()] == ["moe"]
    assert server.openai.models.retrieve("moe").max_model_len == 4096
    assert server.call("/v1/route") == {
        "model": "moe",
        "num_layers": 8,
        "nodes": [
            {"shard": "layers-0-4", "layers": [0, 4], "start_layer": 0, "end_layer": 4},
            {"shard": "layers-2-7", "layers": [2, 7], "start_layer": 5, "end_layer": 7},
        ],
    }
    shard = server.shards()["layers-2-7"]
    assert (shard["device"], shard["dtype"], shard["backend"]) == ("cpu", "float32", "cpu")
    assert shard["weight_bytes"] > 0 and shard["pid"] > 0 and server.call("/health")


def test_a_completion_is_transformers_answer(server, folder, tokenizer):
    truth = oracle.greedy(folder, PROMPT, 8)
    answer = complete(server, logprobs=2, extra={"return_token_ids": True, "return_routed_experts": True})
    (choice,) = answer.choices
    oracle.assert_matches(truth, choice.token_ids, choice.logprobs.token_logprobs, rows_of(answer.sglext))
    assert choice.text == tokenizer.decode(truth.tokens) and choice.finish_reason == "length"
    assert choice.prompt_token_ids == PROMPT and (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (21, 8)
    best = np.sort(truth.logprobs[20:])[:, :-3:-1]
    np.testing.assert_allclose([list(top.values()) for top in choice.logprobs.top_logprobs], best, atol=1e-4)


def test_chat_uses_the_template_and_takes_text_parts(server, folder, tokenizer):
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    truth = oracle.greedy(folder, prompt, 8)
    for messages in (HELLO, [{"role": "user", "content": [{"type": "text", "text": "Héllo"}]}]):
        answer = chat(server, {"return_token_ids": True}, messages=messages, logprobs=True, top_logprobs=3)
        (choice,) = answer.choices
        entries = choice.logprobs.content
        oracle.assert_matches(truth, choice.token_ids, [entry.logprob for entry in entries])
        assert answer.prompt_token_ids == prompt and all(len(entry.top_logprobs) == 3 for entry in entries)
        spelt = b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace")
        assert choice.message.content == tokenizer.decode(truth.tokens) == spelt
    assert answer.usage.prompt_tokens_details.cached_tokens == 16


@pytest.mark.parametrize("seed", sample(range(3), [0]))
def test_a_stream_says_the_same_token_by_token(server, seed):
    fields = dict(temperature=1.0, seed=seed, n=2, max_completion_tokens=30, logprobs=True, stop=["e", "zz"])
    whole = chat(server, **fields)
    *chunks, last = chat(server, **fields, stream=True, stream_options={"include_usage": True})
    assert last.choices == [] and last.usage.total_tokens == whole.usage.total_tokens
    assert len(chunks) == whole.usage.completion_tokens
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(piece.delta.content for piece in own) == choice.message.content
        assert [piece.finish_reason for piece in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        assert [piece.logprobs.content[0].token for piece in own] == [each.token for each in choice.logprobs.content]
    assert whole.choices[0].message.content != whole.choices[1].message.content


def test_batched_prompts_keep_their_order(server, folder, tokenizer):
    prompts = [oracle.prompt(length) for length in (40, 1, 17)]
    answer = complete(server, prompts, n=2)
    truths = [tokenizer.decode(oracle.greedy(folder, prompt, 8).tokens) for prompt in prompts for _ in range(2)]
    assert [choice.text for choice in answer.choices] == truths and answer.usage.prompt_tokens == 58
    texts = complete(server, ["ab", "c"]).choices
    assert texts[1].text == tokenizer.decode(oracle.greedy(folder, tokenizer.encode("c"), 8).tokens)


@pytest.mark.parametrize("count", [0, 1])
def test_echo_scores_the_prompt_even_when_it_is_cached(server, folder, tokenizer, count):
    text = "The quick brown fox jumps over the lazy dog"
    prompt = tokenizer.encode(text)
    truth = oracle.greedy(folder, prompt, 1)
    tokens = (prompt + truth.tokens[:count])[1:]
    for stream in (False, True):
        answer = complete(server, text, echo=True, logprobs=1, max_tokens=count, stream=stream)
        (choice,) = next(iter(answer)).choices if stream else answer.choices
        first, *logprobs = choice.logprobs.token_logprobs
        assert first is None and choice.text.startswith(text)
        assert choice.logprobs.text_offset == list(range(len(tokens) + 1))
        np.testing.assert_allclose(logprobs, truth.logprobs[np.arange(len(tokens)), tokens], atol=1e-4)


def test_prompt_logprobs_bad_words_and_allowed_ids(server, folder, tokenizer):
    truth = oracle.greedy(folder, PROMPT, 1).logprobs
    (choice,) = complete(server, logprobs=0, extra={"prompt_logprobs": 2, "return_tokens_as_token_ids": True}).choices
    assert choice.logprobs.tokens == [f"token_id:{token}" for token in oracle.greedy(folder, PROMPT, 8).tokens]
    first, *positions = choice.prompt_logprobs
    assert first is None and len(positions) == len(PROMPT) - 1
    for entries, token, row in zip(positions, PROMPT[1:], truth):
        order = np.argsort(-row).tolist()
        assert {int(id): entry["rank"] for id, entry in entries.items()} == {
            id: order.index(id) + 1 for id in (token, *order[:2])
        }
        assert entries[str(token)]["logprob"] == pytest.approx(row[token], abs=1e-4)
    only = {"allowed_token_ids": tokenizer.encode("ab"), "bad_words": ["aa", "bb"]}
    assert complete(server, extra=only).choices[0].text in ("abababab", "babababa")


def test_stops(server, tokenizer):
    letters = {str(token): 100 for token in tokenizer.encode("abc")}
    fields = dict(logit_bias=letters, temperature=1.5, seed=1, max_tokens=60)
    text = complete(server, **fields).choices[0].text
    stop = text[20:24]
    at = text.index(stop)
    answer = complete(server, **fields, stop=stop)
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == (text[:at], "stop")
    assert answer.usage.completion_tokens == at + 4
    assert "".join(chunk.choices[0].text for chunk in complete(server, **fields, stop=stop, stream=True)) == text[:at]
    kept = complete(server, **fields, stop=stop, extra={"include_stop_str_in_output": True})
    assert kept.choices[0].text == text[: at + 4]
    by_id = complete(server, **fields, extra={"stop_token_ids": tokenizer.encode(text[20])})
    assert by_id.choices[0].text == text[: text.index(text[20])]


def test_the_end_of_sequence(server):
    def count(**extra):
        return complete(server, logit_bias={"258": 100}, extra=extra).usage.completion_tokens

    assert [count(), count(min_tokens=3), count(ignore_eos=True)] == [1, 4, 8]


def test_sampling_fields_reach_the_sampler(server, folder, tokenizer):
    greedy = tokenizer.decode(oracle.greedy(folder, PROMPT, 8).tokens)
    assert complete(server, temperature=2, seed=0).choices[0].text != greedy
    for extra in ({"top_k": 1}, {"top_p": 0.001}, {"min_p": 1}):
        assert complete(server, temperature=2, seed=0, extra=extra).choices[0].text == greedy
    penalised = oracle.load(str(folder)).generate(
        torch.tensor([PROMPT]), max_new_tokens=30, do_sample=False, repetition_penalty=1.5
    )[0, 21:]
    answer = complete(server, max_tokens=30, extra={"repetition_penalty": 1.5, "return_token_ids": True})
    assert answer.choices[0].token_ids == penalised.tolist()
    for field in ("frequency_penalty", "presence_penalty"):
        tokens = complete(server, max_tokens=30, extra={field: -2, "return_token_ids": True}).choices[0].token_ids
        assert len(set(tokens)) < len(set(oracle.greedy(folder, PROMPT, 30).tokens))


@pytest.mark.parametrize(("offset", "start"), [(0, 0), (17, 17), (21, 21), (-1, 20)])
def test_routed_experts_in_both_forms(server, folder, offset, start):
    truth = oracle.greedy(folder, PROMPT, 8)
    extra = {"return_routed_experts": True, "routed_experts_start_len": offset, "routed_experts_prompt_start": start}
    whole = complete(server, extra=extra)
    *_, ending, closing = complete(server, extra=extra, stream=True)
    for sglext, choice in ((whole.sglext, whole.choices[0]), (closing.sglext, ending.choices[0])):
        compact = np.load(io.BytesIO(base64.b64decode(choice.routed_experts)))
        assert compact.dtype == np.uint8 and sglext["routed_experts_start_len"] == start
        for rows in (rows_of(sglext), compact):
            oracle.assert_matches(truth, truth.tokens, experts=rows, start=start)


def test_formats_are_enforced_on_a_random_model(server):
    schema = {"type": "object", "properties": {"a": {"enum": ["x", "y"]}, "b": {"type": "boolean"}},
              "required": ["a", "b"], "additionalProperties": False}  # fmt: skip
    format = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    for choice in chat(server, response_format=format, temperature=1, n=2, max_completion_tokens=300).choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), schema)


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "secret"}}]}]
BAD = [
    ({"temperature": -1}, "temperature"), ({"temperature": "secret"}, "temperature"), ({"top_p": 2}, "top_p"),
    ({"n": 129}, "n"), ({"max_tokens": -2}, "max_tokens"), ({"max_tokens": 4091}, "max_tokens"),
    ({"stop": ["a"] * 65}, "stop"), ({"stop": [1]}, "stop.0"), ({"stop_token_ids": [264]}, "stop_token_ids"),
    ({"logit_bias": {"secret": 1}}, "logit_bias"), ({"logit_bias": {"264": 1}}, "logit_bias"),
    ({"min_tokens": 9, "max_tokens": 8}, "min_tokens"), ({"seed": 2**64}, "seed"), ({"best_of": 2}, "best_of"),
    ({"mirostat": 1}, "mirostat"), ({"stream_options": {"include_usage": 3}}, "stream_options.include_usage"),
    ({"return_routed_experts": True, "routed_experts_start_len": 999}, "routed_experts_start_len"),
    ({"return_routed_experts": True, "routed_experts_start_len": -2}, "routed_experts_start_len"),
    ({"routed_experts_prompt_start": -1}, "routed_experts_prompt_start"),
    ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "no"}}}}, "response_format"),
]  # fmt: skip
BAD_COMPLETIONS = [
    ({"prompt": prompt}, "prompt") for prompt in ("", [], [264], [-1], None, "\ud800", "x" * 5000, ["a"] * 1025, 3)
] + [({"suffix": "secret"}, "suffix"), ({"prompt": [1, "secret"]}, "prompt.1")]
BAD_CHATS = [
    ({"messages": []}, "messages"), ({"messages": IMAGE}, "messages.0.content"),
    ({"messages": [{"role": "secret", "content": ""}]}, "messages.0.role"), ({"top_logprobs": 2}, "top_logprobs"),
    ({"messages": [{"role": "user"}]}, "messages.0.content"), ({"tool_choice": "required"}, "tool_choice"),
    ({"chat_template_kwargs": {"chat_template": "secret"}}, "chat_template_kwargs"),
    ({"audio": {"voice": "secret"}}, "audio"),
]  # fmt: skip


def test_a_wrong_request_is_told_its_field_and_harms_no_other(server, folder, tokenizer):
    bystander = complete(server, max_tokens=60, stream=True)
    for path, base, cases in (
        ("/v1/completions", {"prompt": "secret"}, BAD + BAD_COMPLETIONS),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "secret"}]}, BAD + BAD_CHATS),
    ):
        for fields, param in cases:
            error = server.call(path, base | fields | {"stream": True}, 400)["error"]
            assert (error["param"], error["type"]) == (param, "invalid_request_error"), fields
            assert "secret" not in error["message"]
    text = "".join(chunk.choices[0].text for chunk in bystander)
    assert text == tokenizer.decode(oracle.greedy(folder, PROMPT, 60).tokens)


def test_what_is_not_a_request_is_refused(server):
    nested = b'{"metadata":' + b"[" * 70 + b"]" * 70 + b"}"
    for body in (b"{", b"[]", b"\xff", b'{"prompt":"a","temperature":NaN}', nested, b"[" * 10**5):
        assert server.call("/v1/completions", body, 400)["error"]["message"]
    server.call("/v1/completions", b" " * (33 << 20), 413)
    server.call("/v1/completions", status=405)
    server.call("/abort_request", {"abort_all": True}, 403)
    with pytest.raises(openai.NotFoundError, match="not offered"):
        server.openai.embeddings.create(model="moe", input="a")
    with pytest.raises(openai.NotFoundError, match="model"):
        server.openai.completions.create(model="other", prompt="a")
    assert complete(server, user="u", extra={"best_of": 1, "stop": None, "lora_path": None}).choices


def assert_a_stream_outlives(server, folder, victim):
    """The stream is sampled with a penalty, under a schema. `victim()` is the shard to kill."""
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 5, "maxItems": 5}
    body = {"prompt": PROMPT, "max_tokens": 900, "temperature": 1.0, "seed": 11, "presence_penalty": 0.5}
    body |= {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    body |= {"logprobs": 0, "return_token_ids": True, "return_routed_experts": True}
    events = server.events("/v1/completions", body)
    with workers.held_at(folder, len(PROMPT) + 8):
        received = list(islice(events, 5))
        os.kill(victim()["pid"], signal.SIGKILL)
    *chunks, closing = [*received, *events]

    choices = [chunk["choices"][0] for chunk in chunks]
    tokens = [choice["token_ids"][0] for choice in choices]
    logprobs = [choice["logprobs"]["token_logprobs"][0] for choice in choices]
    text = "".join(choice["text"] for choice in choices)
    (calm,) = server.call("/v1/completions", body)["choices"]
    assert (tokens, text) == (calm["token_ids"], calm["text"])
    jsonschema.validate(json.loads(text), schema)
    truth = oracle.Truth(tokens, *oracle.forward(oracle.load(str(folder)), PROMPT + tokens[:-1]))
    oracle.assert_matches(truth, tokens, logprobs, rows_of(closing["sglext"]))
    assert server.metric("recoveries_total") == 1


@pytest.mark.exhaustive  # tests/test_outliving.py kills a shard under such a stream, and the router with it
def test_a_stream_outlives_a_shard_and_equals_transformers(server, folder):
    assert_a_stream_outlives(server, folder, lambda: server.shards()["layers-2-7"])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_stream_outlives_a_shard_on_a_gpu(site, folder):
    def busy_tail():
        return next(shard for name, shard in server.shards().items() if shard["running"] and name != "head")

    node = site.cluster.add_node(num_cpus=0, num_gpus=1, object_store_memory=100 << 20)
    ranges = {"head": "0-4", "tail": "3-7", "spare": "4-7"}
    shards = [{"layers": layers, "name": name, "device": "cuda"} for name, layers in ranges.items()]
    server = site.start("gpu", folder, shards, workers.Holding)
    assert [shard["backend"] for shard in server.shards().values()] == ["cuda"] * 3
    assert_a_stream_outlives(server, folder, busy_tail)
    site.stop("gpu")
    site.cluster.remove_node(node)


def test_a_dense_model_on_one_shard_behind_keys_with_its_own_defaults(site, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "dense")
    truth = oracle.greedy(checkpoint("llama"), PROMPT, 8).tokens
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [258, truth[5]], "top_k": 1}))
    node = site.add_node({"LAPSTRAKE_API_KEY": "user-key", "LAPSTRAKE_ADMIN_KEY": "admin-key"}, keyed=1)
    shard = {"layers": "0-7", "cache_gib": 2**-12}
    server = site.start("dense", folder, [shard], key="user-key", router={"resources": {"keyed": 1}},
                        backend="transformers")  # fmt: skip
    (choice,) = server.call("/v1/completions", {"prompt": PROMPT, "return_token_ids": True})["choices"]
    assert choice["token_ids"] == truth[: truth.index(truth[5]) + 1] and choice["finish_reason"] == "stop"
    assert len(server.call("/v1/route")["nodes"]) == 1
    for field in ("return_routed_experts", "routed_experts_prompt_start"):
        body = {"prompt": "a", field: field.startswith("return") or 0}
        assert "dense" in server.call("/v1/completions", body, 400)["error"]["message"]
    assert "cache" in server.call("/v1/completions", {"prompt": "a" * 200}, 400)["error"]["message"]
    for path in ("/v1/models", "/v1/shards", "/v1/status", "/metrics", "/health_generate", "/flush_cache", "/other"):
        for key in ("", "wrong", "é"):
            assert "-key" not in json.dumps(server.call(path, status=401, key=key))
    assert server.call("/health", key="") and server.call("/", key="")
    server.call("/flush_cache", status=401)
    server.call("/flush_cache", key="admin-key")
    site.stop("dense", wait=False)
    site.cluster.remove_node(node)
