"""Broadcast updates without Ray: the router's part on toy workers, then the staging folders, then the requests."""

import asyncio
import ctypes
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from router.api.http import validate
from router.api.transfer_schemas import BucketRequest, InitEngineRequest, InitGroupRequest
from router.cluster.archive import replace_links, take_copy
from router.cluster.workers import CallFailed
from router.errors import RequestError
from shards.actor.transfer import bare_nccl, receiving, staging
from shards.actor.transfer.receiver import Receiver
from shards.actor.transfer.share import add_unsent_buffers, fetch_share
from shards.actor.transfer.staging import Staging
from shards.actor.weight_swap import WeightSwap
from shards.protocol.errors import SetupError
from shards.protocol.messages import Span, Weights
from shards.protocol.trainers import Bucket, Group, TensorSpec
from tests import hops, oracle
from tests.cases import MODELS, sample
from tests.checkpoints import shortened, write_checkpoint
from tests.local_cluster import LocalService, LocalWorker, until
from tests.test_engine import RANGES, simulated
from tests.toy import ToyShard
from tests.trainer import describe, gloo_group, halves, master_store

GROUP = Group("g", "127.0.0.1", 1, 1, 2, "gloo")


def bucket(name):
    return Bucket("g", [TensorSpec(name, "float32", (1,))])


class StagingWorker(LocalWorker):
    """An update is whole once the tensors "a" and "b" have arrived. `arrived` stands for all nodes' folders."""

    def __init__(self, name, arrived):
        super().__init__(ToyShard(Span(*RANGES[name])), name)
        self.arrived = arrived
        self.calls = set()
        self.on_receive = lambda: None
        self.may_archive = asyncio.Event()
        self.archived = []

    async def _nothing(self, *arguments):
        await self._reach()

    join_group = leave_group = fetch_staged = seal_staged = _nothing

    async def receive_bucket(self, call_id, update, bucket):
        if call_id not in self.calls:
            self.calls.add(call_id)
            self.arrived.setdefault(update, []).append(bucket.tensors[0].name)
            self.on_receive()
        await self._reach()

    async def check_weights(self, weights):
        if weights.staged and sorted(self.arrived[weights.staged]) != ["a", "b"]:
            raise CallFailed("A tensor is missing.")

    async def archive_staged(self, weights):
        await self.may_archive.wait()
        self.archived.append(weights.staged)

    async def tidy_staged(self, weights, before):
        for update in list(self.arrived):
            if update != weights.staged and int(update.partition("-")[0]) < before:
                del self.arrived[update]


class TestRouter:
    async def start(self):
        self.arrived = {}
        self.workers = [StagingWorker(name, self.arrived) for name in ("head", "tail")]
        self.service = LocalService(self.workers)
        self.front = self.service.front_end()
        await self.front.join_group(GROUP)
        return self.front

    async def send(self, names, version="1", may_commit=False):
        for name in names:
            await self.front.receive_bucket(bucket(name), version, may_commit=may_commit)

    async def served(self):
        """The version, and whether generation is paused."""
        state = await self.front.refresh_state()
        assert {each.info.weights.version for each in self.workers if not each.dead} == {state.weights.version}
        return state.weights.version, state.pause.is_held

    def kill_router_once(self, worker, hook):
        def kill(*arguments):
            setattr(worker, hook, lambda *arguments: None)
            self.service.replace_router()

        setattr(worker, hook, kill)

    @pytest.mark.parametrize("moment", ["between buckets", "in a bucket", "in the commit"])
    @simulated
    async def test_an_update_outlives_the_router(self, moment):
        front = await self.start()
        await front.pause("retract")
        await self.send("a")
        if moment == "between buckets":
            self.service.replace_router()
        else:
            self.kill_router_once(self.workers[0], "on_receive" if moment == "in a bucket" else "on_load")
        await self.send("b")
        assert await self.served() == ("default", True)
        await front.resume()
        assert await self.served() == ("1", False)

    @simulated
    async def test_miles_names_the_version_inside_its_brackets(self):
        front = await self.start()
        await front.begin_update()
        await self.send("ab", version=None, may_commit=True)
        await front.rename_weights("7")
        assert await self.served() == ("default", False)
        await front.commit_update()
        assert await self.served() == ("7", False)

    @pytest.mark.parametrize("start_over", ["pause", "begin", "join", "version"])
    @simulated
    async def test_what_a_dead_trainer_left_never_completes_the_next_ones_update(self, start_over):
        front = await self.start()
        await front.pause("abort")
        await self.send("a", version="0" if start_over == "version" else "1")
        calls = {"pause": lambda: front.pause("abort"), "begin": front.begin_update}
        await (calls | {"join": lambda: front.join_group(GROUP)}).get(start_over, front.flush_cache)()
        await self.send("b")
        with pytest.raises(RequestError, match=r"old weights still serve\. A tensor is missing"):
            await front.resume()
        assert await self.served() == ("default", False)
        await until(lambda: not self.arrived)

    @simulated
    async def test_outside_a_pause_and_brackets_a_bucket_that_flushes_is_the_last(self):
        await self.start()
        with pytest.raises(RequestError, match="missing"):
            await self.send("a", may_commit=True)
        await self.send("a")
        await self.send("b", may_commit=True)
        assert await self.served() == ("1", False)

    @simulated
    async def test_the_commit_waits_for_a_shard_that_restarts_but_not_for_the_archive(self):
        front = await self.start()
        await front.pause("abort")
        await self.send("ab")
        self.workers[1].dead = True
        await asyncio.sleep(5)
        resumed = asyncio.ensure_future(front.resume())
        await asyncio.sleep(30)
        self.workers.append(StagingWorker("tail", self.arrived))
        await resumed
        assert await self.served() == ("1", False) and not self.workers[0].archived
        self.workers[0].may_archive.set()
        await until(lambda: self.workers[0].archived == list(self.arrived))

    @simulated
    async def test_nccl_needs_a_shard_on_a_gpu(self):
        front = await self.start()
        with pytest.raises(RequestError, match="No shard runs on a GPU"):
            await front.join_group(GROUP._replace(backend="nccl"))


class Replayed:
    """A group whose broadcasts are these tensors."""

    device = torch.device("cpu")

    def __init__(self, tensors):
        self.tensors = iter(tensors)

    def broadcast(self, data):
        sent = next(self.tensors).contiguous().view(-1).view(torch.uint8)
        data[: len(sent)] = sent


def arrive(node, update, tensors, monkeypatch, sent=None):
    monkeypatch.setattr(receiving, "_connect", lambda group: Replayed(sent or tensors.values()))
    groups = receiving.Groups()
    groups.join(GROUP)
    announced = validate(describe(tensors) | {"group_name": "g"}, BucketRequest).bucket()
    groups.receive(announced, node.open(update, is_whole=True))


def commit(shards, nodes, weights):
    """`nodes[0]` has received it."""
    for shard, node in zip(shards, nodes):
        fetch_share(shard.model, node, weights.staged, nodes[0])
        add_unsent_buffers(shard.model, node, weights.staged, nodes[0])
    for shard, node in zip(shards, nodes):
        node.seal(weights.staged, shard.model.config.source.folder)
        WeightSwap(shard.options.model, node).hold(shard, weights, if_changed=False)


def test_each_node_takes_its_own_layers_and_the_archive_has_all(tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "CHUNK_BYTES", 10_000)
    config, tensors = shortened("deepseek_v3")
    old = write_checkpoint(tmp_path / "old", config, tensors)
    sent = {key: each * 1.25 for key, each in tensors.items() if not key.endswith("correction_bias")}
    new = write_checkpoint(tmp_path / "new", config, tensors | sent)
    shards = [hops.load(old, (layer, layer), backend="transformers") for layer in (0, 1)]
    nodes = [Staging(tmp_path / name) for name in ("first node", "second node")]
    weights = Weights(serial=1, loaded_at=1, staged="1-a", archive=str(tmp_path / "archive" / "weights-1-a"))
    arrive(nodes[0], "1-a", {"lm_head.weight": tensors["lm_head.weight"]}, monkeypatch)  # it is sent again
    arrive(nodes[0], "1-a", sent, monkeypatch)
    commit(shards, nodes, weights)
    route = [(shard, shard.info.layers) for shard in shards]
    hops.assert_like_transformers(new, route, [oracle.prompt(5)], count=2)
    assert not any("layers.0." in key for key in nodes[1].weight_map("1-a"))

    restarted = hops.load(old, (1, 1), backend="transformers")
    on_a_new_node = WeightSwap(str(old), Staging(tmp_path / "third node"))
    nodes[1].archive(weights)
    with pytest.raises(SetupError, match="no archive of it"):
        on_a_new_node.hold(restarted, weights, if_changed=False)
    nodes[0].archive(weights)
    on_a_new_node.hold(restarted, weights, if_changed=False)
    assert restarted.info.digests == shards[1].info.digests

    nodes[0].open("2-b")
    nodes[0].tidy(weights, before=2)
    assert not nodes[0].files("1-a") and os.listdir(weights.archive)
    nodes[0].tidy(Weights(), before=2)
    assert os.listdir(nodes[0].root) == ["2-b"] and not os.listdir(tmp_path / "archive")


@pytest.mark.parametrize("names", ["on disk", "in memory"])
@pytest.mark.parametrize("name", sample(MODELS, []))
def test_every_family_takes_its_tensors_under_either_name(checkpoint, tmp_path, monkeypatch, name, names):
    folder = checkpoint(name)
    shard = hops.load(folder, backend="transformers")
    digests = shard.info.digests
    for parameter in shard.model.module.parameters():
        parameter.data.zero_()
    node = Staging(tmp_path)
    for tensors in halves(folder) if names == "on disk" else [dict(oracle.load(str(folder)).named_parameters())]:
        arrive(node, "1-a", {key: each.detach() for key, each in tensors.items()}, monkeypatch)
    commit([shard], [node], Weights(serial=1, loaded_at=1, staged="1-a"))
    assert shard.info.digests == digests


def test_a_broadcast_that_is_shorter_than_announced_is_not_finite(tmp_path, monkeypatch):
    arrive(Staging(tmp_path), "1-a", {"x": torch.ones(4)}, monkeypatch, sent=[torch.ones(4).bfloat16()])
    assert halves(tmp_path / "1-a")[0]["x"][2:].isnan().all()


def test_a_flattened_bucket_is_one_broadcast_of_mixed_dtypes(tmp_path, monkeypatch):
    tensors = {"odd": torch.arange(3).bfloat16(), "wide": torch.arange(4.0).view(2, 2), "scalar": torch.tensor(7)}
    flat = torch.cat([each.flatten().view(torch.uint8) for each in tensors.values()])
    monkeypatch.setattr(receiving, "_connect", lambda group: Replayed([flat]))
    groups = receiving.Groups()
    groups.join(GROUP)
    fields = describe(tensors) | {"group_name": "g", "load_format": "flattened_bucket"}
    groups.receive(validate(fields, BucketRequest).bucket(), tmp_path)
    torch.testing.assert_close(halves(tmp_path)[0], tensors)


@pytest.mark.exhaustive
def test_a_new_trainer_displaces_one_that_hangs_and_a_repeated_call_takes_one_broadcast(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    receiver = Receiver()

    def join(call_id):
        store = master_store()
        joined = pool.submit(receiver.join, call_id, GROUP._replace(port=store.port))
        group = gloo_group(store, "g")
        joined.result()
        return group

    with ThreadPoolExecutor() as pool:
        hung = join("first")
        both = Bucket("g", [*bucket("a").tensors, *bucket("b").tensors])
        waiting = pool.submit(receiver.receive, "cut short", both, tmp_path)
        hung.broadcast(torch.ones(1), 0).wait()
        fresh = join("second")
        assert "The broadcast failed" in str(waiting.exception())
        calls = [pool.submit(receiver.receive, "twice", bucket("c"), tmp_path) for _ in range(2)]
        fresh.broadcast(torch.ones(1), 0).wait()
        assert [each.exception() for each in calls] == [None, None]
    receiver.leave("g")
    assert halves(tmp_path)[0] == {"c": 1}


def test_a_linked_archive_outlasts_the_trainers_deleting_and_then_its_writing(tmp_path):
    folder = tmp_path / "step"
    folder.mkdir()
    files = [folder / name for name in ("deleted.safetensors", "written.safetensors")]
    for file in files:
        file.write_text("first")
    archive = tmp_path / take_copy(folder, tmp_path / "archive", link=True)
    assert all((archive / file.name).samefile(file) for file in files)
    files[0].unlink()
    replace_links(str(archive))
    files[1].write_text("second")
    assert [path.read_text() for path in archive.iterdir()] == ["first", "first"]


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_an_nccl_id_is_read_without_unpickling(tmp_path):
    store = dist.HashStore()
    store.set("broadcast_from/0/0", pickle.dumps(UniqueId.from_buffer_copy(bytes(range(128)))))
    assert bare_nccl.read_unique_id(store) == bytes(range(128))
    store.set("broadcast_from/0/0", pickle.dumps(Trap(str(tmp_path / "sprung"))))
    with pytest.raises(ValueError, match="no NCCL id"):
        bare_nccl.read_unique_id(store)
    assert not os.listdir(tmp_path)


JOIN = {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 1, "world_size": 2}
ONE = {"names": ["x"], "dtypes": ["bfloat16"], "shapes": [[2, 3]]}


@pytest.mark.parametrize(
    ("schema", "fields", "cause"),
    [
        (InitGroupRequest, JOIN | {"world_size": 1}, "below `world_size`"),
        (InitGroupRequest, JOIN | {"backend": "mpi"}, "`backend`"),
        (InitEngineRequest, {"init_info": JOIN | {"master_port": None}}, "`master_port`"),
        (InitEngineRequest, {"init_info": JOIN | {"nccl_unique_id_b64": "AAAA"}}, "128 bytes"),
        (BucketRequest, ONE | {"shapes": []}, "of one length"),
        (BucketRequest, ONE | {"dtypes": ["load"]}, "dtype of 'x'"),
        (BucketRequest, ONE | {"shapes": [[1 << 20, 1 << 20]]}, "larger than 64 GiB"),
        (BucketRequest, ONE | {"selector": "draft"}, "`selector`"),
    ],
)
def test_a_wrong_announcement_is_refused(schema, fields, cause):
    with pytest.raises(RequestError, match=cause):
        body = validate(fields, schema)
        body = getattr(body, "init_info", body)
        body.bucket() if schema is BucketRequest else body.group()
