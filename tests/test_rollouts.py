"""What RL trainers call: /generate, the client, the controls and weight updates."""

import asyncio
import base64
import copy
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import ray
import torch

import lapstrake
from lapstrake.client import AsyncConversation, Conversation, RoutingError, ServerError, collate
from tests import oracle, workers
from tests.cases import sample
from tests.checkpoints import build, write_checkpoint
from tests.serving import kill_router_replica, rows_of, until, workers_of
from tests.trainer import Trainer, halves

PROMPT = oracle.prompt(37)
FAMILY = "deepseek_v3"  # its first layer is dense


@pytest.fixture(scope="module")
def folder(checkpoint):
    return checkpoint(FAMILY)


@pytest.fixture(scope="module")
def exchange(tmp_path_factory):
    return tmp_path_factory.mktemp("exchange")


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    return tmp_path_factory.mktemp("archive")


@pytest.fixture(scope="module")
def service(site, folder, exchange, archive, tmp_path_factory):
    yield site.start(
        "rl",
        folder,
        ["0-4", "2-7"],
        workers.Fragile,
        open_controls=True,
        speculation=False,
        logprobs_mode="processed_logprobs",
        weight_folders=[str(exchange)],
        weights_archive=str(archive),
        prefix_store=str(tmp_path_factory.mktemp("store")),
    )
    site.stop("rl", wait=False)


@pytest.fixture
def server(service, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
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


def test_named_ids_are_scored_as_miles_reads_them(server, folder):
    named = [[7, 200, 3], [9]]
    fields = body([PROMPT, PROMPT], 2, {"logprob_start_len": 0, "token_ids_logprob": named})
    truth = oracle.greedy(folder, PROMPT, 2).logprobs
    for ids, answer in zip(named, server.call("/generate", fields)):
        first, *rows = (
            answer["meta_info"]["input_token_ids_logprobs"] + answer["meta_info"]["output_token_ids_logprobs"]
        )
        assert first is None and all([entry[1] for entry in row] == ids for row in rows)
        np.testing.assert_allclose([[entry[0] for entry in row] for row in rows], truth[:, ids], atol=1e-4)
    refusal = server.call("/generate", body(extra={"token_ids_logprob": [999]}), 400)
    assert refusal["error"]["param"] == "token_ids_logprob"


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


@pytest.mark.parametrize(("client", "side"), [(Conversation, "right"), (AsyncConversation, "left")])
def test_groups_make_a_batch_whose_logprobs_the_trainer_repeats(server, folder, client, side):
    def done(result):
        return asyncio.run(result) if client is AsyncConversation else result

    start = client(server.url)
    group = done(start.sample(PROMPT[:9], n=3, max_new_tokens=4, sampling_seed=0, ignore_eos=True))
    done(group[1].generate([5, 6], max_new_tokens=2, sampling_seed=0, ignore_eos=True))
    assert start.tokens == [] and len({tuple(each.turns[0].tokens) for each in group}) == 3
    batch = collate(group, padding_side=side)
    assert batch.loss_mask[1].tolist() == [False] * 9 + [True] * 4 + [False] * 2 + [True] * 2
    assert batch.loss_mask.sum(1).tolist() == [4, 6, 4] and batch.attention_mask.sum(1).tolist() == [13, 17, 13]
    model, tokens, mask = oracle.load(str(folder)), torch.tensor(batch.tokens), torch.tensor(batch.attention_mask)
    with torch.no_grad(), lapstrake.replay(model, batch.routed_experts):
        logits = model(tokens, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    logprobs = logits[:, :-1].log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0].numpy()
    np.testing.assert_allclose(logprobs * batch.loss_mask[:, 1:], batch.logprobs[:, 1:], atol=1e-4)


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


HELD = 4  # tokens that a request has when it is held


@contextmanager
def under_way(server, folder):
    """The request "r", with the step for its next token held. Yields its answer, and `pause(mode)`."""

    def pause(mode):
        """Returns how many tokens the request then has."""
        paused = pool.submit(server.call, "/pause_generation", {"mode": mode})
        until(lambda: server.status()["paused"])
        move_hold(1 << 20)  # a pause waits for the step in flight, and for its follower if it has one
        paused.result()
        made = int(server.metric("generation_tokens_total") - before)
        assert made in (HELD + 1, HELD + 2)
        return made

    before = server.metric("generation_tokens_total")
    with ThreadPoolExecutor() as pool, workers.held_at(folder, len(PROMPT) + HELD - 1) as move_hold:
        answer = pool.submit(server.call, "/generate", body(count=8, extra={"rid": "r"}))
        until(lambda: server.metric("generation_tokens_total") == before + HELD)
        try:
            yield answer, pause
        except BaseException:
            server.call("/continue_generation", {})  # or the pool would wait for its request for ever
            raise


@pytest.mark.parametrize("fields", [{"rid": "r"}, {"abort_all": True}, None])
def test_an_abort_returns_what_was_made_with_its_rows(server, folder, fields):
    with under_way(server, folder) as (answer, pause):
        server.call("/abort_request", {"rid": "other"})
        assert server.call("/v1/loads?include=core")["loads"][0]["num_running_reqs"] == 1
        made = HELD if fields else pause("abort")
        if fields:
            server.call("/abort_request", fields)
        assert answer.result()["meta_info"]["finish_reason"]["type"] == "abort"
    assert len(answer.result()["output_ids"]) == made
    assert_from(folder, answer.result())
    assert server.call("/v1/loads")["loads"][0]["num_reqs"] == 0


@pytest.mark.parametrize(("mode", "admitted"), [("retract", 0), ("in_place", 1)])
def test_a_pause_holds_requests(server, folder, mode, admitted):
    before = server.metric("generation_tokens_total")
    with ThreadPoolExecutor() as pool, under_way(server, folder) as (answer, pause):
        made = pause(mode)
        late = pool.submit(server.call, "/generate", body())
        until(lambda: server.metric("num_requests_waiting") == 2 - admitted)
        server.call("/flush_cache")
        assert server.metric("generation_tokens_total") == before + made
        assert server.shards()["layers-0-4"]["running"] == admitted
        server.call("/continue_generation", {})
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
def test_an_update_reaches_all_shards_and_outdates_the_cache(server, folder, exchange, mode):
    (path, twin), before = trained(exchange, mode), server.call("/get_weight_version")["weight_version"]
    with under_way(server, folder) as (answer, pause):
        made = pause(mode)
        assert update(server, path, mode)["num_paused_requests"] == 1
        shutil.rmtree(path)
        server.call("/continue_generation", {})
    tokens = answer.result()["output_ids"]
    assert answer.result()["meta_info"]["weight_versions"] == [
        {"version": before, "start": 0, "end": made},
        {"version": mode, "start": made, "end": 8},
    ]
    prompt = PROMPT + tokens
    after = server.call("/generate", body(prompt))
    assert (after["meta_info"]["cached_tokens"], after["meta_info"]["weight_version"]) == (0, mode)
    assert_from(twin, after, prompt)


@pytest.fixture
def slime(server):
    """Its group stays, as a trainer's does, and with it the receiving process."""
    return Trainer(server, "slime-pp_0")


def test_slimes_broadcast_is_committed_when_generation_goes_on(server, folder, exchange, slime):
    path, twin = trained(exchange, "slime's")
    before = server.call("/get_weight_version")["weight_version"]
    with under_way(server, folder) as (answer, pause):
        pause("retract")
        for bucket in halves(path):
            slime.send(bucket, weight_version="s1", flush_cache=False)
        assert server.call("/get_weight_version")["weight_version"] == before
        server.call("/continue_generation", {})
    assert [each["version"] for each in answer.result()["meta_info"]["weight_versions"]] == [before, "s1"]
    assert_from(twin, server.call("/generate", body()))

    server.call("/pause_generation", {})
    slime.send(halves(folder)[0], weight_version="s2", flush_cache=False)
    assert "has no tensor for" in server.call("/continue_generation", {}, 400)["error"]["message"]
    answer = server.call("/generate", body(extra={"cache_salt": "incomplete"}))
    assert answer["meta_info"]["weight_version"] == "s1"
    assert_from(twin, answer)


def test_a_trainer_that_dies_in_a_broadcast_is_followed_by_trl(server, folder, exchange):
    """TRL sends packed `named_parameters()`: fused experts, and no router's bias."""
    path, twin = trained(exchange, "before TRL")
    update(server, path, "before")
    with Trainer(server, "doomed") as doomed:
        server.call("/begin_weight_update", {"selector": "all"})
        assert "The broadcast failed" in doomed.die_in(halves(folder)[0])["message"]
    assert_from(twin, server.call("/generate", body()))

    model = copy.deepcopy(oracle.load(str(twin)))
    for parameter in model.parameters():
        parameter.data *= 1.25
    model.save_pretrained(exchange / "trl")
    trl = Trainer(server, "vllm")  # it never leaves, which also spares later tests a start of the receiving process
    server.call("/start_weight_update", {})
    trl.send_packed(dict(model.named_parameters()), pack_bytes=100_000)
    server.call("/finish_weight_update", {})
    assert server.call("/reset_prefix_cache", {})
    assert_from(exchange / "trl", server.call("/generate", body()))


@pytest.mark.parametrize("way", sample(["disk", "broadcast"], ["broadcast"]))
def test_restarted_shards_and_routers_keep_the_version_and_the_stored_prefixes(server, exchange, archive, way):
    path, twin = trained(exchange, f"lasting {way}")
    if way == "disk":
        update(server, path, "7")
    else:
        with lapstrake.WeightSender(server.url) as sender:
            sender.send(oracle.load(str(twin)).state_dict(), version=7)
    shutil.rmtree(path)
    until(lambda: [each.name[:8] for each in archive.iterdir()] == ["weights-"])
    server.call("/update_weight_version", {"new_version": "8"})
    assert server.call("/generate", body(extra={"cache_salt": "stored"}))["meta_info"]["cached_tokens"] == 0
    server.wait_until_idle()
    ray.get([worker.flush_store.remote() for worker in workers_of("rl")])
    router, worker = server.status()["router"], server.shards()["layers-0-4"]["pid"]
    os.kill(worker, signal.SIGKILL)
    kill_router_replica("rl")
    until(lambda: (status := server.status()) and status["router"] != router)
    server.wait_for(2)
    answer = server.call("/generate", body(extra={"cache_salt": "stored"}))
    assert answer["meta_info"]["cached_tokens"] == server.metric("prefix_store_hits_total") == 32
    assert answer["meta_info"]["weight_version"] == server.call("/model_info")["weight_version"] == "8"
    assert_from(twin, answer)


def test_the_manuals_example_runs(server, folder, exchange, capsys):
    update(server, shutil.copytree(folder, exchange / "first"), "0")
    manual = (Path(__file__).parent.parent / "docs" / "rollouts.md").read_text()
    names = {"url": server.url, "name": folder}
    exec(manual.split("```python\n")[1].split("```")[0], names)
    assert float(capsys.readouterr().out) < 1e-4
    names["model"].save_pretrained(exchange / "step-1")
    answer = server.call("/generate", body())
    assert answer["meta_info"]["weight_version"] == "1"
    assert_from(exchange / "step-1", answer)


def test_the_values_that_trl_checks_hold(server):
    config = server.call("/server_info?config_format=json")["vllm_config"]
    assert config["weight_transfer_config"] and config["model_config"]["logprobs_mode"] == "processed_logprobs"
    assert server.call("/get_world_size") == {"world_size": 1}
    fields = {"prompt": [PROMPT], "max_tokens": 1, "logprobs": 0, "temperature": 0.01, "top_k": 0, "seed": 0}
    processed, raw = (
        server.call("/v1/completions", fields | mode)["choices"][0]["logprobs"]["token_logprobs"][0]
        for mode in ({}, {"logprobs_mode": "raw_logprobs"})
    )
    assert processed > raw + 0.1


def test_the_values_that_slime_checks_when_it_attaches(server):
    info = server.call("/get_server_info")
    assert (info["tp_size"], info["pp_size"], info["dtype"]) == (1, 1, "float32")
    assert info["enable_return_routed_experts"] is True and info["enable_memory_saver"] is False
    assert server.call("/health_generate")
    assert server.call("/list_workers")["urls"] == [server.url]
    server.call("/workers", {"url": server.url, "worker_type": "regular"})
    assert [each["url"] for each in server.call("/workers")["workers"]] == [server.url]
