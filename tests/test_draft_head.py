"""`speculation: mtp` over real shards. Verification hides a wrong head, so its logits are compared too."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from itertools import cycle
from typing import NamedTuple

import numpy as np
import pytest
from safetensors.torch import save_file

from lapstrake.commands.check import check
from lapstrake.planning.footprint import Footprint, Load
from router.scheduling.draft_count import DraftCount
from router.scheduling.ngram_drafter import NgramDrafter
from router.scheduling.request import Request
from shards.actor.transfer.staging import Staging
from shards.protocol.errors import SetupError
from shards.protocol.messages import Sampling, Span, Weights
from shards.runtime import drafting
from tests import checkpoints, draft_heads, hops, oracle, packers, quantised, workers
from tests.cases import sample
from tests.checkpoints import write_checkpoint
from tests.driver import Driver
from tests.serving import rows_of, until
from tests.test_engine import simulated
from tests.test_loading import trained
from tests.test_prefix_store import Service
from tests.test_weight_transfers import arrive, commit

# A random head guesses no random model's token, unless there are only two to choose from.
TWO_TOKENS = Sampling(temperature=3, seed=5, logit_bias={7: 100, 9: 100}, logprobs=0)
COUNTS = [3, 2, 4, 1, 3, *[0] * 16, 2]  # the pause crosses the end of a block
MAIN = ["deepseek_v3", "glm4_moe", "qwen3_5_moe"]
OTHERS = ["qwen3_next", "qwen3_5", "deepseek_v32", "glm4_moe_lite", "glm_moe_dsa", "kimi_k2", "kimi_k25", "glm4v_moe"]
OWN_FORMS = ["qwen4_moe", "qwen4", "qwen4_exp", "mellum", "deepseek_v4", "glm5_next"]


class NoLookup(NgramDrafter):
    def propose(self, most):
        return []

    def is_promising(self):
        return False


class Round(NamedTuple):
    position: int  # of the first draft
    drafts: list
    logits: list


@pytest.fixture(scope="module")
def folder_of(checkpoint, tmp_path_factory):
    @cache
    def folder(name):
        if name in OWN_FORMS:
            return write_checkpoint(tmp_path_factory.mktemp(name), *draft_heads.build(name))
        return checkpoint(name)

    return folder


@pytest.fixture
def driver(monkeypatch):
    counts = cycle(COUNTS)
    monkeypatch.setattr(DraftCount, "choose", lambda self, requests: next(counts))
    driver = Driver(move_hand_overs=False, async_scheduling=True)  # steps that ask for no drafts go ahead
    yield driver
    driver.run()
    driver.assert_empty()


@pytest.fixture
def rounds(monkeypatch):
    """By the seed of each request: all that the head has drafted for it."""
    found = {}
    draft = drafting.Drafter._draft
    sample = drafting.sample

    def record_round(self, segments):
        for segment in segments:
            found.setdefault(segment.sequence.init.sampling.seed, []).append(Round(segment.end + 1, [], []))
        return draft(self, segments)

    def record_logits(logits, requests):
        rows = logits.cpu().numpy().copy()
        tokens = sample(logits, requests)
        for row, request, token in zip(rows, requests, tokens):
            found[request.sampling.seed][-1].drafts.append(token.id)
            found[request.sampling.seed][-1].logits.append(row)
        return tokens

    monkeypatch.setattr(drafting.Drafter, "_draft", record_round)
    monkeypatch.setattr(drafting, "sample", record_logits)
    return found


def load(folder, layers=None, **options):
    shard = hops.load(folder, layers, **dict(draft_head=True, max_step_tokens=24) | options)
    assert not shard.info.lost_kernels
    assert not shard.info.fallbacks or shard.model.config.name == "mellum"  # its layers are transformers' own
    return shard


def join(driver, folder, *ranges, backend="auto", **changes):
    return [driver.join_shard(load(folder, layers, backend=backend), **changes) for layers in ranges]


def request_of(prompt, count, seed=5, drafts=True, sampling=TWO_TOKENS, **fields):
    request = Request(list(prompt), replace(sampling, seed=seed), count, **fields)
    request.drafter = NoLookup(request.tokens) if drafts else None
    return request


def assert_like_mtp_model(folder, request, rounds, atol=2e-4):
    """Of its first rounds, and of the last, which rest on all that the head has cached."""
    own = rounds[request.sampling.seed]
    states = draft_heads.model_states(folder, request.tokens)
    for position, drafts, logits in own[:2] + own[2:][-2:]:
        expected = draft_heads.draft_logits(folder, states, request.tokens[:position], drafts)
        np.testing.assert_allclose(logits, expected, atol=atol, rtol=0, err_msg=f"at position {position}")


def assert_unchanged(folder, request, plain):
    assert request.tokens == plain.tokens
    logprobs, experts = oracle.forward(oracle.load(str(folder)), request.tokens[:-1])
    expected = logprobs[np.arange(len(logprobs)), request.tokens[1:]][request.prompt_len - 1 :]
    np.testing.assert_allclose([token.logprob for token in request.output_tokens], expected, atol=1e-4)
    if experts is not None:
        np.testing.assert_array_equal(np.sort(request.routed_experts.read(0, len(experts))), experts)


def assert_some_accepted(driver):
    assert 0 < driver.count("spec_decode_num_accepted_tokens") < driver.count("spec_decode_num_draft_tokens")


@pytest.mark.parametrize(
    ("name", "backend"),
    sample(
        [(name, "auto") for name in (*MAIN, *OTHERS, *OWN_FORMS, "deepseek_v3-fp8", "glm4_moe-fp8-channel")]
        + [(name, "transformers") for name in (*MAIN, *OWN_FORMS)],
        always=[("qwen3_5_moe", "auto")],  # the tests below have the other two
    ),
)
def test_drafts_are_those_of_transformers_and_change_nothing(folder_of, driver, rounds, name, backend):
    join(driver, folder_of(name), (0, 4), (2, 7), backend=backend, hardware="one")  # so both requests share steps
    prompts = [oracle.prompt(37), oracle.prompt(10)]
    fast = driver.run([request_of(prompt, 30, seed) for seed, prompt in enumerate(prompts)])
    plain = driver.run(
        [request_of(prompt, 30, seed, drafts=False, salt="plain") for seed, prompt in enumerate(prompts)]
    )
    assert_some_accepted(driver)
    truth = folder_of(name + quantised.PLAIN if name in quantised.NAMES else name)
    for request, twin in zip(fast, plain):
        assert_like_mtp_model(truth, request, rounds)
        assert_unchanged(truth, request, twin)


SLOTTED = ["mellum", "qwen4_moe"]  # heads with a window, and with a state that every token overwrites


@pytest.mark.parametrize("family", sample(["glm4_moe", "qwen3_5_moe", *SLOTTED], ["qwen3_5_moe"]))
def test_a_prefix_hit_brings_the_cache_of_the_head(folder_of, driver, rounds, monkeypatch, family):
    """From a request that drafted nothing."""
    monkeypatch.setattr(DraftCount, "choose", lambda self, requests: 2)
    join(driver, folder_of(family), None)
    (first,) = driver.run([request_of(oracle.prompt(21), 30, drafts=False)])
    (second,) = driver.run([request_of(first.tokens + oracle.prompt(3), 9, seed=6)])
    assert second.cached_tokens == 48
    assert_like_mtp_model(folder_of(family), second, rounds)


@pytest.mark.parametrize("family", sample(["deepseek_v3", "qwen3_5_moe", *SLOTTED], ["deepseek_v3"]))
def test_drafts_go_on_after_preemption_and_on_another_shard(folder_of, driver, rounds, family):
    folder = folder_of(family)
    sampling = replace(TWO_TOKENS, frequency_penalty=1.5, repetition_penalty=1.02, top_p=0.95)
    _, last = join(driver, folder, (0, 4), (2, 7), blocks=6)
    plain, fast = (
        [request_of(oracle.prompt(14, seed), 40, seed, drafts, sampling, salt=str(drafts)) for seed in range(2)]
        for drafts in (False, True)
    )
    driver.run(plain)
    preemptions = driver.count("num_preemptions")
    driver.run(fast, until=lambda: driver.count("spec_decode_num_draft_tokens") > 12)
    driver.kill(last)
    join(driver, folder, (5, 7), blocks=6)
    driver.run()
    assert driver.count("num_preemptions") > preemptions and driver.count("recoveries") == 2
    assert_some_accepted(driver)
    for request, twin in zip(fast, plain):
        assert_like_mtp_model(folder, request, rounds)
        assert_unchanged(folder, request, twin)


def test_a_draft_is_sampled_as_the_token_will_be(checkpoint, driver):
    """With the logits of both drowned out, only the penalties and the random numbers choose."""
    join(driver, checkpoint("glm4_moe"), None)
    bias = {token: 1e7 * (token % 3) for token in range(256)}
    sampling = Sampling(temperature=1e6, logit_bias=bias, presence_penalty=1e7, bad_words=((2, 5),))
    (request,) = driver.run([request_of(oracle.prompt(5), 24, sampling=sampling)])
    assert len(set(request.tokens[5:])) == 24
    assert driver.count("spec_decode_num_accepted_tokens") == driver.count("spec_decode_num_draft_tokens") > 10


@pytest.mark.parametrize("family", sample(["deepseek_v3", "qwen3_5_moe", "qwen3_5"], ["deepseek_v3"]))
def test_an_update_replaces_the_head_if_it_has_one(tmp_path, monkeypatch, driver, rounds, family):
    config, old = draft_heads.build(family)
    sent = {key: tensor for key, tensor in trained(old).items() if not key.endswith("correction_bias")}
    later = draft_heads.without_head(trained(old | sent))
    folder = write_checkpoint(tmp_path / "old", config, old)
    shards = [load(folder, layers) for layers in ((0, 4), (5, 7))]
    for shard in shards:
        driver.join_shard(shard)

    def assert_serves(name, tensors):
        truth = write_checkpoint(tmp_path / name, config, tensors)
        (request,) = driver.run([request_of(oracle.prompt(9), 6, seed=len(rounds), salt=name)])
        assert_like_mtp_model(truth, request, rounds)

    nodes = [Staging(tmp_path / name) for name in ("first node", "second node")]
    arrive(nodes[0], "1-a", sent, monkeypatch)
    commit(shards, nodes, Weights(serial=1, loaded_at=1, staged="1-a"))
    assert_serves("broadcast", old | sent)
    for shard in shards:
        shard.load_weights(Weights(folder=str(write_checkpoint(tmp_path / "headless", config, later))))
    assert_serves("from disk", old | sent | later)

    torn = {key: tensor for key, tensor in old.items() if "enorm" not in key and "norm_embedding" not in key}
    with pytest.raises(SetupError, match=r"In the head .* no tensor for model\.join\.enorm"):
        shards[1].check_weights(Weights(folder=str(write_checkpoint(tmp_path / "torn", config, torn))))


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", ["modelopt mixed", "awq", "int8"])
def test_a_quantised_model_drafts(tmp_path, monkeypatch, driver, rounds, case):
    """The head's layer is quantised too, and its projection is not."""
    monkeypatch.setattr(packers, "UNQUANTISED", re.compile(r"embed|visual|gate$|in_proj_[ab]$|mtp\.fc"))
    monkeypatch.setattr(packers, "shortened", checkpoints.build)
    _, _, packer, scheme, *_ = packers.CASES["awq" if case == "int8" else case]
    packed, plain = packers.write(tmp_path, "qwen3_5_moe", packer, scheme)
    shard = load(plain, quantization="int8") if case == "int8" else load(packed)
    assert shard.model.draft_head.weight_bytes < 0.6 * load(plain).model.draft_head.weight_bytes
    driver.join_shard(shard)
    (request,) = driver.run([request_of(oracle.prompt(9), 6)])
    assert_like_mtp_model(plain, request, rounds, atol=0.3 if case == "int8" else 2e-4)


def test_a_head_that_is_not_finite_only_drafts_nothing(checkpoint, driver):
    shard = load(checkpoint("glm4_moe"))
    shard.model.draft_head.join["eh_proj"].weight.data.fill_(float("inf"))
    driver.join_shard(shard)
    (request,) = driver.run([request_of(oracle.prompt(9), 6, sampling=hops.GREEDY)])
    assert request.tokens[9:] == oracle.greedy(checkpoint("glm4_moe"), oracle.prompt(9), 6).tokens
    assert driver.count("spec_decode_num_draft_tokens") == 0


def test_a_checkpoint_without_a_head_is_refused(checkpoint, tmp_path):
    config, tensors = draft_heads.build("glm4_moe")
    with pytest.raises(SetupError, match=r"has no multi-token-prediction head.*`speculation: true`"):
        load(write_checkpoint(tmp_path, config, draft_heads.without_head(tensors)))
    with pytest.raises(SetupError, match="`speculation: mtp` is not served for qwen3_moe, but only for deepseek_v3"):
        load(checkpoint("qwen3_moe"))


@pytest.mark.exhaustive
def test_a_head_may_be_in_a_file_of_its_own(tmp_path):
    """As GLM-4.7 has it. Without `speculation: mtp`, that file is never opened."""
    config, tensors = draft_heads.build("glm4_moe")
    body = draft_heads.without_head(tensors)
    head = {key: tensor for key, tensor in tensors.items() if key not in body}
    index = write_checkpoint(tmp_path, config, body) / "model.safetensors.index.json"
    files = json.loads(index.read_text())["weight_map"] | dict.fromkeys(head, "mtp.safetensors")
    index.write_text(json.dumps({"weight_map": files}))
    save_file(head, tmp_path / "mtp.safetensors")
    assert load(tmp_path).info.has_draft_head


@pytest.mark.parametrize("family", sample(["glm4_moe", "qwen3_5_moe", *SLOTTED], ["glm4_moe"]))
@simulated
async def test_the_prefix_store_keeps_the_cache_of_the_head(folder_of, tmp_path, monkeypatch, rounds, family):
    monkeypatch.setattr(DraftCount, "choose", lambda self, requests: 2)
    folder = folder_of(family)

    async def served(seed, draft_head):
        async with Service(folder, tmp_path, ranges=((0, 7),), draft_head=draft_head) as service:
            return await service.run(request_of(oracle.prompt(70), 6, seed, drafts=draft_head))

    assert (await served(0, draft_head=False)).cached_tokens == 0
    assert (await served(1, draft_head=True)).cached_tokens == 0  # the store lacks the head's part
    request = await served(2, draft_head=True)
    assert request.cached_tokens == 64
    assert_like_mtp_model(folder, request, rounds)
    assert (await served(3, draft_head=False)).cached_tokens == 64


def test_plan_and_check_count_the_head(checkpoint):
    folder = checkpoint("glm4_moe")
    shard = load(folder, (5, 7))
    footprint = Footprint.measure(shard.model.config, shard.options, Load(1, 256, 256, 256, 4, 24))
    cache = footprint.cache(Span(5, 7), 1 << 30)
    assert (footprint.weights(Span(5, 7)), cache.nbytes) == (shard.info.weight_bytes, shard.info.cache_bytes)
    tensors = draft_heads.build("glm4_moe")[1]
    extra = [tensor for key, tensor in tensors.items() if ".layers.8." in key or "embed_tokens" in key]
    assert footprint.draft_head == 4 * sum(tensor.numel() for tensor in extra)

    args = {"model": str(folder), "speculation": "mtp", "shards": [{"layers": "0-4"}, {"layers": "5-7"}]}
    lines = check({"applications": [{"name": "a", "import_path": "lapstrake:build", "args": args}]}, local=False)
    assert ["with the draft head" in line for line in lines if "of weights" in line] == [False, True]


@pytest.mark.exhaustive
def test_a_service_drafts_through_the_death_of_its_last_shard(site, tmp_path, driver):
    folder = write_checkpoint(tmp_path, *draft_heads.build("qwen3_5_moe"))
    join(driver, folder, None)
    (plain,) = driver.run([request_of(oracle.prompt(20), 60, drafts=False)])
    logprobs, experts = oracle.forward(oracle.load(str(folder)), plain.tokens[:-1])
    server = site.start("mtp", folder, ["0-4", "2-7"], workers.Holding, speculation="mtp")
    body = {"prompt": oracle.prompt(20), "max_tokens": 60, "logprobs": 0, "return_token_ids": True}
    body |= {"return_routed_experts": True, "temperature": 3, "seed": 5, "logit_bias": TWO_TOKENS.logit_bias}
    with ThreadPoolExecutor() as pool:
        with workers.held_at(folder, 40):
            call = pool.submit(server.call, "/v1/completions", body)
            until(lambda: server.metric("generation_tokens_total") > 20)
            accepted = server.metric("spec_decode_num_accepted_tokens_total")
            (last,) = (shard for shard in server.shards().values() if shard["has_draft_head"])
            os.kill(last["pid"], signal.SIGKILL)
        answer = call.result()
    (choice,) = answer["choices"]
    assert server.metric("recoveries_total")
    assert 0 < accepted < server.metric("spec_decode_num_accepted_tokens_total")
    site.stop("mtp")
    assert choice["token_ids"] == plain.tokens[20:]
    expected = logprobs[np.arange(19, 79), plain.tokens[20:]]
    np.testing.assert_allclose(choice["logprobs"]["token_logprobs"], expected, atol=1e-4)
    np.testing.assert_array_equal(np.sort(rows_of(answer["sglext"])), experts)
