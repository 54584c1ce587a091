"""What RL trainers call: /generate, the client, the controls and weight updates."""

import asyncio
import base64
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import ray
import torch

from lapstrake.client import AsyncConversation, Conversation, RoutingError, ServerError
from tests import oracle, workers
from tests.cases import sample
from tests.checkpoints import build, write_checkpoint
from tests.serving import kill_router_replica, rows_of, until, workers_of

PROMPT = oracle.prompt(37)
FAMILY = "deepseek_v3"  # its first layer is dense


@pytest.fixture(scope="module")
def folder(checkpoint):
    return checkpoint(FAMILY)


@pytest.fixture(scope="module")
def exchange(tmp_path_factory):
    return tmp_path_factory.mktemp("exchange")


@pytest.fixture(scope="module")
def service(site, folder, exchange, tmp_path_factory):
    yield site.start(
        "rl",
        folder,
        ["0-4", "2-7"],
        workers.Fragile,
        open_controls=True,
        speculation=False,
        weight_folders=[str(exchange)],
        weights_archive=str(tmp_path_factory.mktemp("archive")),
        prefix_store=str(tmp_path_factory.mktemp("store")),
    )
    site.stop("rl")


@pytest.fixture
def server(service):
    yield service
    service.call("/continue_generation", {})
    service.wait_until_idle()


def body(prompt=PROMPT, count=6, extra=(), **params):
    params = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True, "stop": None} | params
    return {"input_ids": prompt, "sampling_params": params, "return_logprob": True, "return_routed_experts": True,
            **dict(extra)}  # fmt: skip


def assert_from(folder, answer, prompt=PROMPT):
    meta = answer["meta_info"]
    logprobs, tokens, _ = zip(*meta["output_token_logprobs"])
    oracle.assert_matches(oracle.greedy(folder, prompt, len(tokens)), tokens, logprobs, rows_of(meta))
    assert answer["output_ids"] == list(tokens) and meta["completion_tokens"] == len(tokens)


def test_generate_answers_as_slime_reads_it(server, folder):
    prompts = [PROMPT, oracle.prompt(5)]
    answers = server.call("/generate", body(prompts, extra={"rid": ["a", "b"], "return_indexer_topk": False}))
    for prompt, answer, rid in zip(prompts, answers, "ab"):
        assert_from(folder, answer, prompt)
        meta = answer["meta_info"]
        assert (meta["id"], meta["finish_reason"]) == (rid, {"type": "length", "length": 6})
        assert not rows_of(meta)[:, 0].any() and rows_of(meta)[:, 1:].any((0, 2)).all()
    warm = server.call("/generate", body())
    assert warm["meta_info"]["cached_tokens"] == 32
    assert_from(folder, warm)
    text = server.call("/generate", {"text": "ab", "sampling_params": {"temperature": 0, "max_new_tokens": 3}})
    tokens = server.call("/tokenize", {"prompt": "ab"})["tokens"]
    assert text["output_ids"] == oracle.greedy(folder, tokens, 3).tokens
    assert server.call("/detokenize", {"tokens": tokens + text["output_ids"]})["prompt"] == "ab" + text["text"]


def test_logprobs_are_scaled_and_normalised_over_the_kept_ids(server, folder):
    params = dict(temperature=0.7, top_p=0.6, sampling_seed=1, custom_params={"return_top_p_token_ids": True})
    answer = server.call("/generate", body(extra={"logprob_start_len": 30, "top_logprobs_num": 2}, **params))
    meta, tokens = answer["meta_info"], answer["output_ids"]
    raw, _ = oracle.forward(oracle.load(str(folder)), PROMPT + tokens[:-1])
    scaled = (torch.tensor(raw[36:]) / 0.7).log_softmax(-1).numpy()
    first, *inputs = meta["input_token_logprobs"]
    assert first == [None, PROMPT[30], None] and [entry[1] for entry in inputs] == PROMPT[31:]
    np.testing.assert_allclose([entry[0] for entry in inputs], raw[range(30, 36), PROMPT[31:]], atol=1e-4)
    assert [top[0][1] for top in meta["output_top_logprobs"]] == scaled.argmax(-1).tolist()
    ids, offsets = (np.frombuffer(base64.b64decode(meta[f"top_p_token_{n}"]), "<i4") for n in ("ids", "offsets"))
    assert len(offsets) == 7 and offsets[-1] == len(ids)
    for row, kept, (logprob, token, _) in zip(scaled, np.split(ids, offsets[1:-1]), meta["output_token_logprobs"]):
        order = np.argsort(-row)
        assert set(kept) == set(order[: np.searchsorted(np.exp(row[order]).cumsum(), 0.6) + 1])
        assert logprob == pytest.approx(row[token] - np.log(np.exp(row[kept]).sum()), abs=1e-4)


def test_a_stream_is_cumulative(server, folder):
    events = list(server.events("/generate", body(count=20)))
    assert len(events) > 1 and all("routed_experts" not in event["meta_info"] for event in events[:-1])
    for event in events:
        count = event["meta_info"]["completion_tokens"]
        assert events[-1]["text"].startswith(event["text"])
        assert event["meta_info"]["output_token_logprobs"] == events[-1]["meta_info"]["output_token_logprobs"][:count]
    assert_from(folder, events[-1])


def test_chat_answers_as_miles_reads_it(server, folder):
    fields = {"messages": [{"role": "user", "content": "ignored"}], "input_ids": PROMPT, "logprobs": True,
              "return_meta_info": True, "return_prompt_token_ids": True, "no_stop_trim": False, "temperature": 0,
              "return_routed_experts": True, "routed_experts_start_len": 20, "max_tokens": 6}  # fmt: skip
    answer = server.call("/v1/chat/completions", fields)
    (choice,) = answer["choices"]
    logprobs, tokens, _ = zip(*choice["meta_info"]["output_token_logprobs"])
    oracle.assert_matches(oracle.greedy(folder, PROMPT, 6), tokens, logprobs, rows_of(choice["meta_info"]), 20)
    assert choice["prompt_token_ids"] == PROMPT and "sglext" not in answer


def replay(model, tokens, rows):
    """transformers' logprobs with the experts forced, as a trainer would."""

    def force(router, inputs, output, layer):
        ids = torch.from_numpy(rows[:, layer]).long()
        weights = output[0].sigmoid().gather(1, ids)
        return output[0], weights / weights.sum(-1, keepdim=True) * router.routed_scaling_factor, ids

    layers = list(enumerate(model.model.layers))[1:]
    hooks = [each.mlp.gate.register_forward_hook(lambda *args, at=at: force(*args, at)) for at, each in layers]
    logprobs, _ = oracle.forward(model, tokens[:-1])
    for hook in hooks:
        hook.remove()
    return logprobs[np.arange(len(logprobs)), tokens[1:]]


@pytest.mark.parametrize("kill", sample([False, True], [False]))
def test_twenty_turns_merge_into_the_full_echo_and_replay(server, folder, kill):
    conversation, logprobs = Conversation(server.url), {}
    for turn in range(20):
        if kill and turn == 10:
            os.kill(server.shards()["layers-2-7"]["pid"], signal.SIGKILL)
        made = conversation.generate(oracle.prompt(turn % 7 + (turn == 0), turn), max_new_tokens=4, sampling_seed=turn)
        logprobs |= dict(enumerate(made.logprobs, len(conversation.tokens) - len(made.tokens) - 1))
    assert made.cached_tokens > len(conversation.tokens) - 40
    echo = server.call("/generate", body(conversation.tokens, 0, {"cache_salt": f"cold {kill}"}))
    rows, model = conversation.routed_experts, oracle.load(str(folder))
    np.testing.assert_array_equal(rows, rows_of(echo["meta_info"]))
    np.testing.assert_allclose(
        replay(model, conversation.tokens, rows)[list(logprobs)], [*logprobs.values()], atol=1e-4
    )
    assert abs(replay(model, conversation.tokens, (rows + 1) % 8)[list(logprobs)] - [*logprobs.values()]).max() > 0.1


def test_the_async_client_and_errors(server, folder):
    async def talk():
        conversation = AsyncConversation(server.url)
        await conversation.generate(PROMPT, max_new_tokens=3, temperature=0)
        with pytest.raises(ServerError, match="input_ids"):
            await conversation.generate([999])
        await conversation.generate(max_new_tokens=3, temperature=0)
        return conversation

    conversation = asyncio.run(talk())
    oracle.assert_matches(oracle.greedy(folder, PROMPT, 6), conversation.tokens[37:], None, conversation.routed_experts)


@pytest.mark.parametrize(("shift", "fault"), [(1, "gap"), (-1, "overlap")])
def test_the_client_raises_on_a_gap_or_an_overlap(server, shift, fault):
    conversation = Conversation(server.url)
    conversation.generate(PROMPT, max_new_tokens=2)
    honest, tokens = conversation._body, list(conversation.tokens)
    conversation._body = lambda *args: honest(*args) | {"routed_experts_start_len": len(tokens) - 1 + shift}
    with pytest.raises(RoutingError, match=fault):
        conversation.generate([1], max_new_tokens=2)
    assert conversation.tokens == tokens and len(conversation.routed_experts) == len(tokens) - 1


def test_the_client_loads_neither_torch_nor_ray():
    code = "import sys, lapstrake.client; print(sorted({'torch', 'ray'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def wait_for_tokens(server):
    before = server.metric("generation_tokens_total")
    until(lambda: server.metric("generation_tokens_total") > before + 2)


def under_way(server, pool):
    """The request "r". It would fill the context, so the test must abort it."""
    answer = pool.submit(server.call, "/generate", body(count=4000, extra={"rid": "r"}))
    wait_for_tokens(server)
    return answer


def resume_and_abort(server):
    server.call("/continue_generation", {})
    wait_for_tokens(server)
    server.call("/abort_request", {"rid": "r"})


@pytest.mark.parametrize(
    ("path", "fields"),
    [("/abort_request", {"rid": "r"}), ("/abort_request", {"abort_all": True}), ("/pause_generation", {})],
)
def test_an_abort_returns_what_was_made_with_its_rows(server, folder, path, fields):
    with ThreadPoolExecutor() as pool:
        answer = under_way(server, pool)
        server.call("/abort_request", {"rid": "other"})
        assert server.call("/v1/loads?include=core")["loads"][0]["num_running_reqs"] == 1
        server.call(path, fields)
        assert answer.result()["meta_info"]["finish_reason"]["type"] == "abort"
    assert_from(folder, answer.result())
    assert server.call("/v1/loads")["loads"][0]["num_reqs"] == 0


@pytest.mark.parametrize(("mode", "admitted"), [("retract", 0), ("in_place", 1)])
def test_a_pause_holds_requests(server, folder, mode, admitted):
    with ThreadPoolExecutor() as pool:
        answer = under_way(server, pool)
        server.call("/pause_generation", {"mode": mode})
        made, late = server.metric("generation_tokens_total"), pool.submit(server.call, "/generate", body())
        until(lambda: server.metric("num_requests_waiting") == 2 - admitted)
        server.call("/flush_cache")
        assert server.metric("generation_tokens_total") == made and server.shards()["layers-0-4"]["running"] == admitted
        resume_and_abort(server)
        for each in (answer, late):
            assert_from(folder, each.result())


def trained(exchange, name, **changes):
    """A checkpoint for the server to take, and a twin for the oracle that stays when the first is deleted."""
    config, tensors = build(FAMILY, **changes)
    generator = torch.Generator().manual_seed(len(name))
    tensors = {key: each * (1 + torch.rand(each.shape, generator=generator) / 2).to(each.dtype)
               for key, each in tensors.items()}  # fmt: skip
    return [write_checkpoint(exchange / each, config, tensors) for each in (name, f"{name}-twin")]


def update(server, path, version, status=200):
    return server.call("/update_weights_from_disk", {"model_path": str(path), "weight_version": version}, status)


def test_a_bad_update_leaves_the_old_weights(server, folder, exchange):
    cut, _ = trained(exchange, "cut")
    os.truncate(cut / "model-00003-of-00003.safetensors", 20000)  # only the last shard reads it
    (exchange / "link").symlink_to(folder)
    cases = [
        (cut, "1", "model-00003"),
        (trained(exchange, "wide", moe_intermediate_size=32)[0], "1", "another model"),
        (exchange / "absent", "1", "absent"),
        (folder, "1", "weight_folders"),
        (exchange / "link", "1", "weight_folders"),
        (trained(exchange, "fine")[0], "breaks", "restored"),
    ]
    for path, version, cause in cases:
        result = update(server, path, version, 400)
        assert not result["success"] and cause in result["message"]
        answer = server.call("/generate", body(extra={"cache_salt": str(path)}))
        assert answer["meta_info"]["weight_version"] == "default"
        assert_from(folder, answer)


@pytest.mark.parametrize("mode", ["in_place", "retract"])
def test_an_update_reaches_all_shards_and_outdates_the_cache(server, exchange, mode):
    (path, twin), before = trained(exchange, mode), server.call("/get_weight_version")["weight_version"]
    with ThreadPoolExecutor() as pool:
        answer = under_way(server, pool)
        server.call("/pause_generation", {"mode": mode})
        assert update(server, path, mode)["num_paused_requests"] == 1
        shutil.rmtree(path)
        resume_and_abort(server)
    tokens = answer.result()["output_ids"]
    old, new = answer.result()["meta_info"]["weight_versions"]
    assert (old["version"], old["start"], new["version"], new["end"]) == (before, 0, mode, len(tokens))
    assert 0 < old["end"] == new["start"]
    prompt = PROMPT + tokens
    after = server.call("/generate", body(prompt))
    assert (after["meta_info"]["cached_tokens"], after["meta_info"]["weight_version"]) == (0, mode)
    assert_from(twin, after, prompt)


def test_restarted_shards_and_routers_keep_the_version_and_the_stored_prefixes(server, exchange):
    path, twin = trained(exchange, "lasting")
    update(server, path, "7")
    shutil.rmtree(path)
    server.call("/update_weight_version", {"new_version": "8"})
    assert server.call("/generate", body(extra={"cache_salt": "stored"}))["meta_info"]["cached_tokens"] == 0
    server.wait_until_idle()
    ray.get([worker.flush_store.remote() for worker in workers_of("rl")])
    os.kill(server.shards()["layers-0-4"]["pid"], signal.SIGKILL)
    kill_router_replica("rl")
    until(lambda: len(server.shards()) == 2 and server.metric("prompt_tokens_total") == 0)
    answer = server.call("/generate", body(extra={"cache_salt": "stored"}))
    assert answer["meta_info"]["cached_tokens"] == server.metric("prefix_store_hits_total") == 32
    assert answer["meta_info"]["weight_version"] == server.call("/model_info")["weight_version"] == "8"
    assert_from(twin, answer)


def test_the_manuals_example_runs(server, folder, exchange, tmp_path):
    manual = (Path(__file__).parent.parent / "docs" / "rollouts.md").read_text()
    (tmp_path / "example.py").write_text(manual.split("```python\n")[1].split("```")[0])
    output = subprocess.check_output([sys.executable, tmp_path / "example.py", server.url, folder, exchange], text=True)
    assert output.splitlines()[1].startswith("1 -")
    assert_from(exchange / "step-1", server.call("/generate", body()))


def test_the_values_that_slime_checks_when_it_attaches(server):
    info = server.call("/get_server_info")
    assert (info["tp_size"], info["pp_size"], info["dtype"]) == (1, 1, "float32")
    assert info["enable_return_routed_experts"] is True and info["enable_memory_saver"] is False
    assert server.call("/health_generate")
