"""Finding and reading a checkpoint's files."""

import errno
import json
import os
import shutil
import threading

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from shards.checkpoint import tensors
from shards.checkpoint.index import INDEX, SINGLE
from shards.checkpoint.source import Source
from shards.checkpoint.tensors import Checkpoint
from shards.protocol.errors import SetupError
from tests import hops
from tests.checkpoints import build
from tests.test_families import PROMPTS

FAMILY = "mixtral"
FILES = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
STRATEGIES = ["read", "mmap", "direct"]


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint(FAMILY), tmp_path / "model")


@pytest.fixture
def assert_serves(checkpoint):
    def check(folder, family=FAMILY, **options):
        hops.assert_like_transformers(checkpoint(family), [(hops.load(folder, **options), (0, 7))], PROMPTS[:1], 2)

    return check


def edit_index(folder, change):
    files = json.loads((folder / INDEX).read_text())["weight_map"]
    (folder / INDEX).write_text(json.dumps({"weight_map": change(files)}))


def record_reads(monkeypatch):
    """Returns a list that gains the path, offset and size of each read of a tensor."""
    reads = []
    read_bytes = Checkpoint._read_bytes

    def record(self, piece, out):
        stored = self.locate(piece.key)
        reads.append((stored.path, stored.offset + piece.start, piece.size))
        return read_bytes(self, piece, out)

    monkeypatch.setattr(Checkpoint, "_read_bytes", record)
    return reads


def rename_in_index(folder, names):
    edit_index(folder, lambda files: {key: names.get(name, name) for key, name in files.items()})


@pytest.mark.parametrize(
    "names", [["a/1.safetensors", "a/2.safetensors", "b/c/1.safetensors"], [f"./{FILES[0]}", f"a\\{FILES[0]}"]]
)
def test_files_may_lie_in_subfolders_and_each_byte_is_read_once(folder, assert_serves, monkeypatch, names):
    for old, new in zip(FILES, names):
        path = folder / new.replace("\\", "/")
        path.parent.mkdir(parents=True, exist_ok=True)
        (folder / old).rename(path)
    rename_in_index(folder, dict(zip(FILES, names)))
    reads = record_reads(monkeypatch)
    assert_serves(folder)
    assert reads == sorted(set(reads))
    assert sum(size for *_, size in reads) == sum(tensor.nbytes for tensor in build(FAMILY)[1].values())


@pytest.mark.parametrize("stale_index", [False, True])
def test_one_file_needs_no_index(folder, assert_serves, stale_index):
    save_file(build(FAMILY)[1], folder / SINGLE)
    for name in FILES if stale_index else [*FILES, INDEX]:
        (folder / name).unlink()
    assert_serves(folder)


def split_anew(folder):
    """Saves the weights again in two files, and leaves the old index."""
    items = list(build(FAMILY)[1].items())
    names = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    for name in FILES:
        (folder / name).unlink()
    for first, name in enumerate(names):
        save_file(dict(items[first::2]), folder / name)
    return names


def test_files_that_were_split_anew_are_read_with_a_stale_index_or_none(folder, assert_serves, caplog):
    names = split_anew(folder)
    assert_serves(folder)
    assert f"is stale, since its files are gone: {names[0]!r} with 1 more is read" in caplog.text
    (folder / INDEX).unlink()
    assert_serves(folder)


def test_a_stale_index_is_blamed_where_the_meaning_is_unclear(folder, tmp_path):
    names = split_anew(folder)
    (folder / names[1]).unlink()
    with pytest.raises(SetupError, match=f"index does not name {names[0]!r}: if the index is stale"):
        hops.load(folder)
    shutil.copy(folder / names[0], folder / names[1])
    with pytest.raises(SetupError, match=f"Both {names[0]!r} and {names[1]!r} hold"):
        hops.load(folder)
    (folder / names[1]).unlink()
    (folder / names[0]).rename(tmp_path / "out")
    for name in names:
        (folder / name).symlink_to(tmp_path / "out")
    with pytest.raises(SetupError, match="outside the checkpoint's folder"):
        hops.load(folder)


def test_an_index_that_lacks_a_tensor_of_its_files_is_blamed(folder):
    edit_index(folder, lambda files: {key: name for key, name in files.items() if key != "lm_head.weight"})
    with pytest.raises(SetupError, match=r"index is stale, since its files also hold lm_head\.weight"):
        hops.load(folder)


def test_stray_files_and_the_checkpoints_own_code_are_left_alone(folder, assert_serves, caplog):
    save_file({key: torch.zeros_like(value) for key, value in build(FAMILY)[1].items()}, folder / SINGLE)
    for name in ("model-00001-of-00002.safetensors", "adapter_model.safetensors", "pytorch_model.bin"):
        (folder / name).write_bytes(b"not weights")
    (folder / "custom.py").write_text("raise SystemExit('the code of the checkpoint ran')")
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    (folder / "config.json").write_text(json.dumps(config))
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert_serves(folder)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    assert "is not read, since the index names other files" in caplog.text


def test_a_family_skips_files_by_its_own_patterns(folder, assert_serves):
    edit_index(folder, lambda files: files | {"model.layers.0.attention.wq.weight": "consolidated.safetensors"})
    assert_serves(folder)
    rename_in_index(folder, {"consolidated.safetensors": "other.safetensors"})
    with pytest.raises(SetupError, match=r"attention\.wq\.weight has no place"):
        hops.load(folder)


@pytest.mark.parametrize(
    ("family", "unused"), [("qwen3_5_moe", ("model.visual.", "mtp.")), ("glm4_moe", "model.layers.8.")]
)
def test_vision_and_prediction_tensors_are_never_read(checkpoint, tmp_path, assert_serves, family, unused):
    folder = shutil.copytree(checkpoint(family), tmp_path / "model")
    edit_index(folder, lambda files: {key: "absent" if key.startswith(unused) else at for key, at in files.items()})
    assert "absent" in (folder / INDEX).read_text()
    assert_serves(folder, family)


def test_a_folder_need_hold_only_the_shards_own_files(checkpoint, folder, tmp_path):
    other = shutil.copytree(folder, tmp_path / "other")
    (folder / FILES[2]).unlink()
    (other / FILES[0]).unlink()
    route = [(hops.load(folder, (0, 3)), (0, 3)), (hops.load(other, (4, 7)), (4, 7))]
    hops.assert_like_transformers(checkpoint(FAMILY), route, PROMPTS[:1], 2)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "cut short.*file not fully covered"),
        (lambda path: path.write_bytes(path.read_bytes()[:100]), "cut short.*invalid header length"),
        (lambda path: path.write_bytes(b""), "cut short.*header too small"),
        (
            lambda path: path.write_bytes(path.read_bytes().replace(b'"BF16"', b'"F32" ', 1)),
            "damaged.*invalid shape, data type, or offset",
        ),
        (lambda path: save_file(dict(list(load_file(path).items())[1:]), path), "does not hold it"),
        (lambda path: (path.unlink(), path.symlink_to(path)), "is missing"),
    ],
)
def test_a_damaged_file_is_named(folder, damage, message):
    damage(folder / FILES[1])
    with pytest.raises(SetupError, match=f"{FILES[1]}.*{message}"):
        hops.load(folder)


@pytest.mark.parametrize("text", ["{", "[]", "{}", '{"weight_map": {"a": 1}}'])
def test_a_damaged_index_is_named(folder, text):
    (folder / INDEX).write_text(text)
    with pytest.raises(SetupError, match=f"{INDEX}.*repair it"):
        hops.load(folder)


@pytest.mark.parametrize("name", ["../out", "a/../../out", "..\\out", "{outside}", "link", "linked/out"])
def test_a_path_may_not_leave_the_folder(folder, tmp_path, name):
    outside = (folder / FILES[1]).rename(tmp_path / "out")
    (folder / "link").symlink_to(outside)
    (folder / "linked").symlink_to(tmp_path)
    rename_in_index(folder, {FILES[1]: name.format(outside=outside)})
    with pytest.raises(SetupError, match="outside the checkpoint's folder"):
        hops.load(folder)


def test_the_hub_caches_links_work_even_through_a_link_to_the_folder(folder, tmp_path, assert_serves):
    snapshot = tmp_path / "models--a--b" / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    for path in folder.rename(snapshot.parent.parent / "blobs").iterdir():
        (snapshot / path.name).symlink_to(f"../../blobs/{path.name}")
    (tmp_path / "current").symlink_to(snapshot)
    assert_serves(tmp_path / "current")


def test_pickles_are_refused(folder):
    torch.save(build(FAMILY)[1], folder / "pytorch_model.bin")
    rename_in_index(folder, dict.fromkeys(FILES, "pytorch_model.bin"))
    with pytest.raises(SetupError, match=r"pytorch_model\.bin.* not whole safetensors"):
        hops.load(folder)
    for name in (INDEX, *FILES):
        (folder / name).unlink()
    with pytest.raises(SetupError, match="pickles are not read"):
        hops.load(folder)


def open_folder(folder, strategy):
    (folder / "config.json").write_text("{}")
    return Checkpoint(Source(str(folder)), strategy)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_dtype_is_read_as_safetensors_wrote_it(tmp_path, monkeypatch, strategy):
    monkeypatch.setattr(tensors, "SLICE_BYTES", 5000)
    names = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64 complex64"
    names += " float8_e4m3fn float8_e5m2 float8_e8m0fnu float8_e4m3fnuz float8_e5m2fnuz"
    noise = torch.randint(0, 256, (37, 264), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    written = {
        name: (noise % 2 if name == "bool" else noise.clone()).view(getattr(torch, name)) for name in names.split()
    }
    save_file(written | {"scalar": torch.tensor(2.5), "empty": torch.ones(0, 3)}, tmp_path / SINGLE)
    found = open_folder(tmp_path, strategy)
    for name, tensor in written.items():
        parts = [part for _, part in found.slices(name)]
        assert len(parts) > 1 and {part.dtype for part in (*parts, found.read(name))} == {tensor.dtype}
        assert torch.equal(found.read(name).view(torch.uint8), tensor.view(torch.uint8))
        assert torch.equal(torch.cat([part.view(torch.uint8) for part in parts]), tensor.view(torch.uint8))
    assert found.read("scalar").item() == 2.5 and found.read("empty").shape == (0, 3)


@pytest.mark.parametrize(("dtype", "size"), [("F4", 4), ("F6_E2M3", 6), ("F6_E3M2", 6)])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_tensor_is_found_before_one_with_a_dtype_below_a_byte(tmp_path, strategy, dtype, size):
    entries = {
        "served": {"dtype": "U8", "shape": [3], "data_offsets": [0, 3]},
        "other": {"dtype": dtype, "shape": [2, 4], "data_offsets": [3, 3 + size]},
    }
    header = json.dumps(entries).encode()
    (tmp_path / SINGLE).write_bytes(len(header).to_bytes(8, "little") + header + bytes(range(3 + size)))
    assert open_folder(tmp_path, strategy).read("served").tolist() == [0, 1, 2]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_file_may_be_larger_than_the_machines_memory(tmp_path, strategy):
    hole = 2 * psutil.virtual_memory().total  # the file is sparse
    entries = {
        "unused": {"dtype": "U8", "shape": [hole], "data_offsets": [0, hole]},
        "served": {"dtype": "U8", "shape": [3], "data_offsets": [hole, hole + 3]},
    }
    header = json.dumps(entries).encode()
    with (tmp_path / SINGLE).open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.seek(hole, os.SEEK_CUR)
        file.write(bytes([7, 8, 9]))
    assert open_folder(tmp_path, strategy).read("served").tolist() == [7, 8, 9]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("name", ["granitemoe", "deepseek_v3-fp8", "gpt_oss-mxfp4"])
def test_every_strategy_gives_the_same_model_slice_by_slice(checkpoint, assert_serves, monkeypatch, strategy, name):
    monkeypatch.setattr(tensors, "SLICE_BYTES", 2000)
    assert_serves(checkpoint(name), f"{name}-plain" if "-" in name else name, load_strategy=strategy)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_file_that_shrinks_while_it_is_read_is_named(tmp_path, strategy):
    save_file({"x": torch.ones(5000)}, tmp_path / SINGLE)
    found = open_folder(tmp_path, strategy)
    os.truncate(tmp_path / SINGLE, 9000)
    with pytest.raises(SetupError, match=f"{SINGLE}' could not be read"):
        found.read("x")


def test_direct_reads_fall_back_where_the_filesystem_refuses_them(checkpoint, assert_serves, monkeypatch, caplog):
    plain = os.open

    def refuse(path, flags, *args, **kwargs):
        if flags & getattr(os, "O_DIRECT", 0):
            raise OSError(errno.EINVAL, "Invalid argument")
        return plain(path, flags, *args, **kwargs)

    monkeypatch.setattr(os, "open", refuse)
    assert_serves(checkpoint(FAMILY), load_strategy="direct")
    assert caplog.text.count("refuses direct I/O") == 1


def test_tensors_are_read_on_several_threads_and_not_far_ahead(tmp_path, monkeypatch):
    written = {f"t{number:03}": torch.full((10,), number) for number in range(64)}
    save_file(written, tmp_path / SINGLE)
    found = open_folder(tmp_path, "read")
    read, together, offsets = tensors.RANGE_READERS["read"], threading.Barrier(4, timeout=60), []

    def watched(path, offset, out):
        offsets.append(offset)
        if offset <= found.locate("t003").offset:
            together.wait()
        return read(path, offset, out)

    monkeypatch.setitem(tensors.RANGE_READERS, "read", watched)
    monkeypatch.setattr("shards.checkpoint.read_ahead.LEAST_BYTES", 0)
    with found.reading_ahead(written, "Loading"):
        for number in (0, 1, 2, 3, 20, 10, 63):  # what is skipped, or taken late, is right too
            assert torch.equal(found.read(f"t{number:03}"), written[f"t{number:03}"])
            assert number > 3 or len(offsets) <= number + 5
