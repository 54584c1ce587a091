"""The scheduler over real shards, against transformers: prefix cache, preemption, recovery and speculation."""

from dataclasses import replace

import numpy as np
import pytest

from router.scheduling.ngram_drafter import NgramDrafter
from router.scheduling.request import Request
from shards.protocol.messages import Sampling
from tests import hops, oracle, quantised
from tests.cases import DESIGNS, KINDS, MODELS, sample
from tests.driver import Driver


def greedy(prompt, count, **fields):
    return Request(list(prompt), hops.GREEDY, count, **fields)


def assert_true(folder, *requests):
    for request in requests:
        truth = oracle.greedy(folder, request.tokens[: request.prompt_len], request.max_tokens)
        experts = None if truth.experts is None else request.routed_experts.read(0, len(request.tokens) - 1)
        made = request.output_tokens
        oracle.assert_matches(truth, [each.id for each in made], [each.logprob for each in made], experts)


@pytest.fixture
def driver():
    driver = Driver(move_hand_overs=False)  # they would follow the real times of these shards
    yield driver
    driver.run()
    driver.assert_empty()


def split(driver, folder, backend="auto", **changes):
    shards = [hops.load(folder, layers, backend=backend, max_step_tokens=24) for layers in ((0, 4), (2, 7))]
    return [driver.join_shard(shard, **changes) for shard in shards]


@pytest.mark.parametrize(
    ("name", "backend"),
    sample(
        [(name, "auto") for name in (*MODELS, *quantised.NAMES)] + [(kind, "transformers") for kind in KINDS],
        always=[(name, "auto") for name in (*KINDS, "flex_olmo")] + [("qwen3_5_moe", "transformers")],
    ),
)
def test_a_warm_turn_equals_a_cold_one(checkpoint, driver, name, backend):
    split(driver, checkpoint(name), backend)
    (first,) = driver.run([greedy(oracle.prompt(45), 6)])
    (second,) = driver.run([greedy(first.tokens + oracle.prompt(7), 3)])
    (again,) = driver.run([greedy(oracle.prompt(45), 6)])
    assert [each.cached_tokens for each in (first, second, again)] == [0, 48, 32]
    assert_true(checkpoint(name + quantised.PLAIN if name in quantised.NAMES else name), first, second, again)


def test_a_hybrid_snapshots_where_prompts_part(checkpoint, driver):
    split(driver, checkpoint("qwen3_5_moe"))
    requests = [driver.run([greedy(oracle.prompt(35) + oracle.prompt(30, seed), 2)])[0] for seed in range(3)]
    assert [each.cached_tokens for each in requests] == [0, 0, 32]
    assert_true(checkpoint("qwen3_5_moe"), *requests)


@pytest.mark.parametrize("family", sample([*KINDS, *DESIGNS], KINDS))
def test_preemption_changes_nothing(checkpoint, driver, family):
    split(driver, checkpoint(family), blocks=6)
    requests = driver.run([greedy(oracle.prompt(14, seed), 40) for seed in range(3)])
    assert driver.count("num_preemptions")
    assert_true(checkpoint(family), *requests)


@pytest.mark.parametrize("family", sample(MODELS, [*KINDS, "phimoe", "qwen4_moe"]))
def test_a_moved_request_goes_on_as_it_would_have(checkpoint, driver, family):
    """With penalties, a seed and prompt logprobs, and onto a route with another hand-over."""
    folder = checkpoint(family)
    prompt = oracle.prompt(70)
    sampling = Sampling(seed=7, frequency_penalty=0.5, repetition_penalty=1.3, logprobs=0)
    split(driver, folder)
    (calm,) = driver.run([Request(list(prompt), sampling, 12, salt="calm")])
    moved = Request(list(prompt), sampling, 12, prompt_logprobs_from=1)
    driver.run([moved], until=lambda: moved.prompt_logprobs)
    for layers, until in (((0, 2), lambda: len(moved.output_tokens) > 5), ((3, 7), lambda: False)):
        driver.kill(next(shard for shard in driver.admission.shards if (shard.layers.first == 0) == (layers[0] == 0)))
        driver.join_shard(hops.load(folder, layers))
        driver.run(until=until)
    assert moved.restarts == 2 and moved.tokens == calm.tokens
    logprobs, experts = oracle.forward(oracle.load(str(folder)), moved.tokens[:-1])
    found = [token.logprob for token in moved.prompt_logprobs + moved.output_tokens]
    np.testing.assert_allclose(found, logprobs[np.arange(len(logprobs)), moved.tokens[1:]], atol=1e-4)
    if experts is not None:
        np.testing.assert_array_equal(np.sort(moved.routed_experts.read(0, len(experts))), experts)


@pytest.mark.parametrize("family", sample([*KINDS, *DESIGNS], ["qwen4_moe"]))
def test_steps_sent_ahead_change_nothing(checkpoint, driver, family):
    """Penalties on the last hop read the tokens that were filled in. The step past a stop must spoil no cache."""
    folder = checkpoint(family)
    split(driver, folder)
    sampling = Sampling(seed=7, frequency_penalty=0.5, repetition_penalty=1.3, logprobs=0)
    (calm,) = driver.run([Request(oracle.prompt(27), sampling, 12, salt="calm")])
    driver.scheduler.async_scheduling = True
    stopping = replace(sampling, stop_ids=frozenset([calm.tokens[32]]))  # sampled from the last position of a block
    sampled, plain = driver.run([Request(oracle.prompt(27), stopping, 12), greedy(oracle.prompt(9, seed=1), 12)])
    assert sampled.tokens == calm.tokens[:33] and driver.count("async_steps") >= 11
    (warm,) = driver.run([greedy(calm.tokens, 2)])
    assert warm.cached_tokens == 32
    assert_true(folder, plain, warm)


class Hinted(NgramDrafter):
    """Drafts a known answer, with every seventh token wrong."""

    def __init__(self, tokens, whole):
        super().__init__(tokens)
        self.whole = [token ^ (at % 7 == 0) for at, token in enumerate(whole)]

    def propose(self, most):
        return self.whole[len(self.tokens) :][: min(most, 5)]


@pytest.mark.parametrize("family", sample([*KINDS, *DESIGNS, "glm_moe_dsa"], KINDS))
@pytest.mark.parametrize("sampling", [hops.GREEDY, Sampling(seed=3, top_p=0.9, presence_penalty=1, logprobs=0)])
def test_speculation_changes_nothing(checkpoint, driver, family, sampling):
    split(driver, checkpoint(family))
    (plain,) = driver.run([Request(oracle.prompt(20), sampling, 40, salt="plain")])
    fast = Request(oracle.prompt(20), sampling, 40)
    steps = len(driver.sent)
    fast.drafter = Hinted(fast.tokens, plain.tokens)
    driver.run([fast])
    assert len(driver.sent) - steps < steps / 2
    assert 0 < driver.count("spec_decode_num_accepted_tokens") < driver.count("spec_decode_num_draft_tokens")
    assert fast.tokens == plain.tokens and fast.routed_experts.length == 59
    (warm,) = driver.run([greedy(fast.tokens, 2)])
    assert warm.cached_tokens == 48
    assert_true(checkpoint(family), warm, *([fast] if sampling is hops.GREEDY else []))


@pytest.mark.parametrize("family", sample(["qwen3_5_moe", "qwen4_moe", "deepseek_v4"], ["qwen3_5_moe"]))
def test_a_hybrid_that_drafts_is_recovered_in_the_middle_of_a_block(checkpoint, driver, family):
    """The first shard lives on with its snapshot, and with drafts whose fate it never learns."""
    folder = checkpoint(family)
    _, last = split(driver, folder)
    request = greedy(oracle.prompt(20), 30)
    request.drafter = Hinted(request.tokens, request.tokens + oracle.greedy(folder, request.tokens, 30).tokens)
    driver.run([request], until=lambda: len(request.tokens) > 36)
    accepted = driver.count("spec_decode_num_accepted_tokens")
    driver.kill(last)
    driver.join_shard(hops.load(folder, (5, 7)))
    driver.run()
    assert request.restarts == 1 and 0 < accepted < driver.count("spec_decode_num_accepted_tokens")
    assert_true(folder, request)


def test_prompt_lookup_follows_a_copy_and_backs_off():
    source = list(range(100, 160))
    tokens = [*source, 7, *source[:4]]
    drafter = NgramDrafter(tokens)
    assert drafter.propose(9) == []
    tokens += source[4:6]
    assert drafter.propose(9) == source[6:12] and drafter.propose(2) == source[6:8]
    drafter.learn(6, 0)
    assert drafter.propose(9) == []
    tokens += source[6:20]
    assert drafter.propose(9) == source[20:29]
