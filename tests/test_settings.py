"""`lapstrake check` tells each fault in one sentence that says what to change."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from lapstrake.cli import main
from lapstrake.config_file import applications, read_config
from lapstrake.settings import Settings, ShardSettings
from shards.protocol.errors import SetupError

ROOT = Path(__file__).parent.parent


def write(path, args, **app):
    app = {"name": "lapstrake", "import_path": "lapstrake:build", "args": args} | app
    path.write_text(yaml.safe_dump({"applications": [app]}))
    return str(path)


def refusal(capsys, path):
    assert main(["check", path]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    return line


def ranges(*spans, **fields):
    return {"shards": [{"layers": span, **fields} for span in spans]}


@pytest.mark.parametrize(
    ("args", "told"),
    [
        (ranges("0-2", "5-7"), "No shard holds layers 3-4"),
        (ranges("0-8"), "end it at 7"),
        (ranges("5-2"), "as in 0-14"),
        (ranges("0-7", "0-7", name="a"), "name of its own"),
        (ranges("0-7", cache_gib=1e6), "smaller `cache_gib`"),
        (ranges("0-7", replicas=0), "shards.0.replicas"),
        (ranges("0-7", replicas={"min": 3, "max": 2}), "`min` is above `max`"),
        (ranges("0-7", replica=2), "did you mean `replicas`"),
        ({"shards": [{}]}, "`shards.0.layers` is missing"),
        ({"dtpye": "auto"}, "did you mean `dtype`"),
        ({"dtype": "fp8"}, "'float16'"),
        ({"max_model_len": 5000}, "lower it"),
        ({"model": "/no/such/folder"}, "correct `model`"),
        ({"quantization": "awq"}, "'int8' or 'int4'"),
    ],
)
def test_a_wrong_setting(checkpoint, tmp_path, capsys, args, told):
    assert told in refusal(capsys, write(tmp_path / "c.yaml", {"model": str(checkpoint("mixtral"))} | args))


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("", "`applications`"),
        ("a: [", "not valid YAML"),
        ("applications: []\napplications: []", "stands twice"),
        ("applications: [{import_path: 'lapstrake:bild'}]", "lapstrake:build"),
        ("applications: [{import_path: 'lapstrake:build', model: x}]", "under `args`"),
        ("applications: [{import_path: 'lapstrake:build'}]", "`model` is missing"),
        ("applications: [{import_path: 'lapstrake:build_shard'}]", "route_prefix: null"),
    ],
)
def test_a_wrong_file(tmp_path, capsys, text, told):
    (tmp_path / "c.yaml").write_text(text)
    assert told in refusal(capsys, str(tmp_path / "c.yaml"))


@pytest.mark.parametrize(
    ("file", "fields", "told"),
    [
        ("config.json", {"model_type": "bert"}, "family 'bert'"),
        ("generation_config.json", {"eos_token_id": 999}, "eos_token_id"),
        ("generation_config.json", {"temperature": "hot"}, "temperature"),
    ],
)
def test_a_wrong_model(checkpoint, tmp_path, capsys, file, fields, told):
    folder = shutil.copytree(checkpoint("mixtral"), tmp_path / "model")
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | fields))
    assert told in refusal(capsys, write(tmp_path / "c.yaml", {"model": str(folder)}))


def test_a_tokenizers_own_code_does_not_run_unless_it_is_trusted(checkpoint, tmp_path, monkeypatch):
    folder, mark = shutil.copytree(checkpoint("mixtral"), tmp_path / "model"), tmp_path / "ran"
    code = f"from transformers import PreTrainedTokenizerFast\nopen({str(mark)!r}, 'w').close()\n"
    (folder / "own.py").write_text(code + "class Own(PreTrainedTokenizerFast): pass\n")
    fields = json.loads((folder / "tokenizer_config.json").read_text())
    fields |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(fields))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    for trusted in (False, True):
        main(["check", write(tmp_path / "c.yaml", {"model": str(folder), "trust_remote_code": trusted})])
        assert mark.exists() == trusted


def read_args(tmp_path, args):
    path = tmp_path / "c.yaml"
    path.write_text(f"applications:\n- import_path: lapstrake:build\n  args: {{model: m, {args}}}", encoding="utf-8")
    # `lapstrake serve` writes the config out again for `serve run`, which must read the same.
    ((_, settings),) = applications(yaml.safe_load(yaml.safe_dump(read_config(path))))
    return settings


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        *((f"10{between}23", (10, 23)) for between in ("-", ":", "–", "—", "−", "‑", " – ", "..")),
        ("0:14", (0, 14)),
        ("010", (10, 10)),
        ("010-023", (10, 23)),
        ("[010, 023]", (10, 23)),
    ],
)
def test_a_range_is_read_as_it_was_meant(tmp_path, written, meant):
    assert read_args(tmp_path, f"shards: [{{layers: {written}}}]").shards[0].layers == meant


@pytest.mark.parametrize(
    ("name", "written", "meant"),
    [
        *(("dtype", written, "bfloat16") for written in ("bf16", "BF16", "torch.bfloat16")),
        *(("dtype", written, "float16") for written in ("half", "fp16", "Float16")),
        *(("dtype", written, "float32") for written in ("float", "fp32")),
        ("quantization", "INT8", "int8"),
        ("quantization", "none", None),
        ("max_num_seqs", "064", 64),
        ("max_num_seqs", "64.0", 64),
        ("hang_timeout_s", "2.50", 2.5),
        *(("revision", written, written) for written in ("0123456", "1.10", "2025-01-31")),
    ],
)
def test_a_value_is_read_as_it_was_meant(tmp_path, name, written, meant):
    assert getattr(read_args(tmp_path, f"{name}: {written}"), name) == meant


def test_the_args_of_another_application_are_read_as_serve_reads_them(tmp_path):
    (tmp_path / "c.yaml").write_text("applications: [{import_path: 'other:app', args: {mode: 0644}}]")
    assert read_config(tmp_path / "c.yaml") == yaml.safe_load((tmp_path / "c.yaml").read_text())


@pytest.mark.parametrize(
    ("shards", "told"),
    [
        ("[{layers: 0-14}, {layers: 10:23}]", "if you wrote 10:23, which YAML reads as 623, write 10-23"),
        ("[{layers: 0-9}, {layers: 010}, {layers: 11-23}]", "if you wrote 010, which YAML reads as 8"),
    ],
)
def test_a_range_that_serve_misread_is_refused_with_that_cause(shards, told):
    with pytest.raises(SetupError, match=told):
        Settings.read(yaml.safe_load(f"{{model: m, shards: {shards}}}")).named_shards(24)


def test_the_command_line_takes_the_same_spellings(checkpoint, capsys):
    folder = str(checkpoint("mixtral"))
    assert main(["plan", folder, "--device", "8GiB", "--dtype", "half"]) == 0
    assert "in float16" in capsys.readouterr().out
    assert main(["serve", folder, "--layers", "0–2", "--layers", "5:7"]) == 1
    assert "No shard holds layers 3-4" in capsys.readouterr().err


def test_a_good_config_is_described(checkpoint, tmp_path, capsys):
    assert (
        main(["check", write(tmp_path / "c.yaml", {"model": str(checkpoint("mixtral"))} | ranges("0-4", "2-7"))]) == 0
    )
    assert "Layers 0-1, 5-7 have no second copy" in capsys.readouterr().out


def test_the_default_config_listens_on_loopback_and_overlaps():
    config = read_config(ROOT / "serve_config.yaml")
    ((_, settings),) = applications(config)
    assert config["http_options"]["host"] == "127.0.0.1"
    assert [shard.layers for shard in settings.named_shards(24)] == [(0, 14), (10, 23)]


def test_the_manual_names_every_setting():
    manual = (ROOT / "docs" / "settings.md").read_text()
    assert not [name for name in (*Settings.model_fields, *ShardSettings.model_fields) if f"`{name}`" not in manual]


@pytest.mark.exhaustive  # lint-imports checks the same in the source
def test_scheduling_loads_neither_torch_nor_ray_and_a_shard_needs_no_ray():
    for module, absent in (("router.scheduling.scheduler", {"torch", "ray"}), ("shards.runtime.shard", {"ray"})):
        code = f"import sys, {module}; print(sorted({absent} & sys.modules.keys()))"
        assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
