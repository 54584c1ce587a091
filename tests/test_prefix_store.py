"""The prefix store under the real engine and real shards, against transformers. No Ray."""

import asyncio
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from router.scheduling import store_planner
from router.scheduling.request import Request
from shards.protocol.options import ShardOptions
from shards.runtime.prefixes import PrefixTransfers
from shards.store.client import StoreClient, open_client
from shards.store.folder import FolderStorage
from tests import hops, oracle
from tests.cases import KINDS, MODELS, sample
from tests.local_cluster import MODEL, LocalCluster, LocalWorker, submit, until
from tests.test_engine import all_ready, simulated
from tests.test_generation import Hinted, assert_true, greedy

PROMPT = oracle.prompt(70)
load = cache(hops.load)


class StoringWorker(LocalWorker):
    """A new incarnation of a real shard: its cache holds nothing of use."""

    def __init__(self, shard, name, store, seconds=0.0):
        super().__init__(shard, name)
        self.shard = shard.runner.step
        self.info = replace(shard.info, name=name, hardware=name, has_store=True)
        runner = shard.runner
        head_cache = runner.drafter and runner.drafter.predictor.cache
        for each in filter(None, (runner.cache, head_cache)):
            for layer, layout in each.layouts.items():
                for part_name, part in layout.parts.items():
                    for tensor in part.tensors(each.parts[layer][part_name]):
                        tensor.fill_(3)
        client = StoreClient(FolderStorage(str(store), 1 << 30), timeout=600)
        self.prefixes = PrefixTransfers(runner.cache, client, runner.top_k, runner.expert_dtype)
        if head_cache:
            self.prefixes.add_draft_head(shard.model.config.num_layers, head_cache, "digest")
        self.seconds, self.loads, self.computed = seconds, 0, 0

    async def step(self, message, previous):
        self.computed += sum(len(chunk.tokens) if chunk.source < 0 else 1 for chunk in message.chunks)
        return await super().step(message, previous)

    async def save_blocks(self, jobs):
        await self._reach()
        for job in jobs:
            self.prefixes.save(job)
        self.prefixes.client.flush()

    async def load_blocks(self, scope, run):
        self.loads += 1
        await asyncio.sleep(self.seconds)
        await self._reach()
        return self.prefixes.load_blocks(scope, run, lambda work: work())

    async def load_snapshot(self, scope, snapshot):
        await self._reach()
        return self.prefixes.load_snapshot(scope, snapshot, lambda work: work())


class Service:
    def __init__(self, folder, store, ranges=((0, 4), (2, 7)), seconds=0.0, **options):
        options = {"max_step_tokens": 24} | options
        self.workers = [StoringWorker(load(folder, each, **options), str(each), store, seconds) for each in ranges]

    async def __aenter__(self):
        self.engine = LocalCluster(self.workers).engine(replace(MODEL, max_model_len=256))
        await all_ready(self.engine, len(self.workers))
        return self

    async def __aexit__(self, *error):
        self.engine.close()

    def submit(self, *requests):
        submit(self.engine, requests)
        return requests

    async def run(self, *requests):
        self.submit(*requests)
        await self.idle()
        return requests[0]

    async def idle(self):
        """All is saved once no shard holds anything."""

        def is_idle():
            assert not self.engine.failure
            shards = self.engine.status.shards()
            return not (self.engine.status.num_waiting or any(each["running"] or each["cache_used"] for each in shards))

        await until(is_idle)


async def cached_after_restart(folder, store, prompt=PROMPT, **options):
    async with Service(folder, store, **options) as service:
        request = await service.run(greedy(prompt, 4))
    assert_true(folder, request)
    assert service.workers[0].computed == len(prompt) + 3 - request.cached_tokens
    return request.cached_tokens


def entries(store):
    return sorted(path for path in store.rglob("*") if path.is_file())


@pytest.mark.parametrize("family", sample(MODELS, [*KINDS, "llama", "deepseek_v4", "nemotron_h"]))
@simulated
async def test_another_service_with_other_cuts_and_kernels_reuses_a_prefix(checkpoint, tmp_path, family):
    folder = checkpoint(family)
    assert await cached_after_restart(folder, tmp_path) == 0
    other = {"ranges": ((0, 2), (3, 7)), "backend": "transformers", "max_step_tokens": 64}
    assert await cached_after_restart(folder, tmp_path, **other) == 64
    longer = PROMPT + oracle.prompt(30, 1)
    assert await cached_after_restart(folder, tmp_path, longer, **other) == 64
    assert await cached_after_restart(folder, tmp_path, longer) == 96


@pytest.mark.parametrize("family", sample(["qwen3_5_moe", "gpt_oss", "qwen4_moe", "deepseek_v4"], ["qwen3_5_moe"]))
@simulated
async def test_a_stored_snapshot_holds_none_of_the_drafts_of_its_step(checkpoint, tmp_path, monkeypatch, family):
    monkeypatch.setattr(store_planner, "SNAPSHOT_BLOCKS", 1)
    folder = checkpoint(family)
    whole = PROMPT[:20] + oracle.greedy(folder, PROMPT[:20], 20).tokens
    async with Service(folder, tmp_path) as service:
        request = greedy(PROMPT[:20], 20)
        request.drafter = Hinted(request.tokens, whole)
        await service.run(request)
    assert service.workers[0].computed > len(whole)  # some drafts were rejected
    assert await cached_after_restart(folder, tmp_path, whole) == 32


@pytest.mark.parametrize("family", sample(KINDS, ["qwen3_moe", "qwen3_5_moe"]))
@simulated
async def test_recovery_recomputes_only_what_the_store_lacks(checkpoint, tmp_path, family):
    folder = checkpoint(family)
    async with Service(folder, tmp_path, ranges=((0, 4), (2, 7))) as service:
        (request,) = service.submit(greedy(PROMPT, 40))
        await until(lambda: len(request.output_tokens) == 30)
        await service.engine.pause("in_place")
        await asyncio.sleep(1)
        service.workers[0].dead = True
        spare = StoringWorker(load(folder, (0, 2), max_step_tokens=24), "spare", tmp_path)
        service.workers.append(spare)
        await until(lambda: request.restarts)
        await service.engine.resume()
        await service.idle()
    restored = 64 if spare.info.states else 96  # the snapshot at the prompt's end, or the last full block
    assert spare.computed == 70 + 39 - restored
    assert request.cached_tokens == 0
    assert_true(folder, request)


@pytest.mark.parametrize("family", sample(["qwen3_moe", "qwen3_5_moe"], ["qwen3_5_moe"]))
@simulated
async def test_a_damaged_entry_costs_only_recomputation(checkpoint, tmp_path, family):
    folder, sound, store = checkpoint(family), tmp_path / "sound", tmp_path / "store"
    await cached_after_restart(folder, sound)
    damages = [
        lambda path, other: path.unlink(),
        lambda path, other: path.write_bytes(path.read_bytes()[:-1]),
        lambda path, other: path.write_bytes(path.read_bytes()[:-1] + bytes([path.read_bytes()[-1] ^ 64])),
        lambda path, other: shutil.copy(other, path),
    ]
    by_size = sorted(entries(sound), key=lambda path: (path.stat().st_size, path.name))
    for at, damage in zip((0, 7, -2, -4), damages):
        shutil.copytree(sound, store, dirs_exist_ok=True)
        damage(store / by_size[at].relative_to(sound), other=by_size[at + 1])
        assert await cached_after_restart(folder, store) < 64
    assert await cached_after_restart(folder, store) == 64, "the recomputation has mended it"


@simulated
async def test_other_weights_versions_precisions_and_salts_share_nothing(checkpoint, tmp_path):
    folder = checkpoint("qwen3_moe")
    await cached_after_restart(folder, tmp_path)
    async with Service(folder, tmp_path) as service:
        assert (await service.run(greedy(PROMPT, 1, salt="tenant"))).cached_tokens == 0
        await service.engine.rename_weights("2")
        assert (await service.run(greedy(PROMPT, 1))).cached_tokens == 0
    for change in ({"digests": {7: "fine-tuned"}}, {"model_identity": {"precision": "bfloat16/None"}}):
        service = Service(folder, tmp_path, ranges=((0, 7),))
        service.workers[0].info = replace(service.workers[0].info, **change)
        async with service:
            assert (await service.run(greedy(PROMPT, 1))).cached_tokens == 0
    assert await cached_after_restart(folder, tmp_path, ranges=((0, 7),)) == 64


@simulated
async def test_entries_of_another_routing_are_never_mixed_in(checkpoint, tmp_path):
    """Near-ties route differently on other hardware. Here the second run is forced to, from its third block on."""
    folder, first, second = checkpoint("qwen3_moe"), tmp_path / "first", tmp_path / "second"
    rows = oracle.greedy(folder, PROMPT, 1).experts.astype(np.uint8)
    rows[32:] = (rows[32:] + 1) % 8

    def rerouted():
        request = greedy(PROMPT, 1)
        request.routed_experts.write(0, rows)
        return request

    await cached_after_restart(folder, first)
    async with Service(folder, second) as service:
        await service.run(rerouted())
    async with Service(folder, shutil.copytree(first, tmp_path / "copy")) as service:
        assert (await service.run(rerouted())).cached_tokens in (0, 32)  # 0 if it lists them in another order
    for path in entries(second)[::2]:
        shutil.copy(path, first / path.relative_to(second))
    assert await cached_after_restart(folder, first) == 32


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@simulated
async def test_a_group_loads_its_prompt_once_and_may_leave_during_the_load(checkpoint, tmp_path, family):
    folder = checkpoint(family)
    await cached_after_restart(folder, tmp_path)
    async with Service(folder, tmp_path, seconds=0.001) as service:
        service.submit(greedy(PROMPT, 2, id="gone"))
        service.engine.table.abort("gone")
        await service.idle()
        group = [greedy(PROMPT, 2) for _ in range(3)]
        await service.run(*group)
    assert service.workers[0].loads == 2 and [each.cached_tokens for each in group] == [64] * 3
    assert_true(folder, *group)


@simulated
async def test_a_shard_may_die_during_a_load(checkpoint, tmp_path):
    folder = checkpoint("qwen3_moe")
    await cached_after_restart(folder, tmp_path)
    async with Service(folder, tmp_path, seconds=1) as service:
        (request,) = service.submit(greedy(PROMPT, 2))
        await until(lambda: service.workers[0].loads)
        service.workers[0].dead = True
        service.workers.append(StoringWorker(load(folder, (0, 2), max_step_tokens=24), "spare", tmp_path))
        await service.idle()
    assert service.workers[-1].computed == 7
    assert_true(folder, request)


@simulated
async def test_a_store_that_is_slower_than_computing_is_left_alone_for_a_while(checkpoint, tmp_path):
    folder = checkpoint("qwen3_moe")
    await cached_after_restart(folder, tmp_path)
    async with Service(folder, tmp_path, seconds=100) as service:
        found = []
        for pause in (0, 0, 1200):
            await asyncio.sleep(pause)
            await service.engine.flush_cache()
            found.append((await service.run(greedy(PROMPT, 1))).cached_tokens)
    assert found == [64, 0, 64]


@simulated
async def test_a_prefix_that_stays_hot_in_memory_is_stored_again(checkpoint, tmp_path):
    folder = checkpoint("qwen3_moe")
    async with Service(folder, tmp_path) as service:
        await service.run(greedy(PROMPT, 1))
        shutil.rmtree(tmp_path)
        await service.run(greedy(PROMPT, 1))
        assert not tmp_path.exists()
        await asyncio.sleep(2.1 * store_planner.REFRESH_SECONDS)
        await service.run(greedy(PROMPT, 1))
    assert await cached_after_restart(folder, tmp_path) == 64


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe"])
@simulated
async def test_host_memory_brings_back_what_the_cache_has_lost(checkpoint, tmp_path, family):
    folder = checkpoint(family)
    service = Service(folder, tmp_path)
    for worker in service.workers:
        worker.prefixes.client = open_client(ShardOptions("m", host_cache_gib=0.01))
    async with service:
        await service.run(greedy(PROMPT, 1))
        await service.engine.flush_cache()
        request = await service.run(greedy(PROMPT, 4))
    assert request.cached_tokens == 64 and not entries(tmp_path)
    assert_true(folder, request)


@simulated
async def test_prompt_logprobs_are_computed_whatever_is_stored(checkpoint, tmp_path):
    folder = checkpoint("qwen3_moe")
    await cached_after_restart(folder, tmp_path)
    async with Service(folder, tmp_path) as service:
        request = await service.run(Request(list(PROMPT), hops.GREEDY, 1, prompt_logprobs_from=40))
    logprobs, _ = oracle.forward(oracle.load(str(folder)), PROMPT)
    assert request.cached_tokens == 32
    found = [token.logprob for token in request.prompt_logprobs]
    np.testing.assert_allclose(found, logprobs[np.arange(39, 69), PROMPT[40:]], atol=1e-4)
