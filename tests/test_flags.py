"""The flags of `lapstrake serve`, as far as the config that it would run."""

import argparse
import io
import re
from importlib.metadata import version

import pytest
import yaml

from lapstrake.cli import main
from lapstrake.commands import serve
from lapstrake.commands.flags import add_flags, read_flags
from lapstrake.commands.serve_config import keep_on_head, make_config
from lapstrake.commands.terminal import ProgressLines
from lapstrake.config_file import applications
from lapstrake.settings import JoinSettings, Settings
from shards.protocol.errors import SetupError
from tests.ports import free_port


def config_of(*words):
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    return yaml.safe_load(yaml.safe_dump(make_config(parser.parse_args(list(map(str, words))))))


def settings_of(*words):
    return [settings for _, settings in applications(config_of(*words))]


def test_every_setting_has_a_flag(capsys):
    with pytest.raises(SystemExit):
        main(["serve", "--help"])
    flags = set(re.findall(r"--[a-z-]+", capsys.readouterr().out))
    names = {*Settings.model_fields, "router_replicas", "api_label_selector"} - {"model", "shards", "router", "api"}
    assert {"--" + name.replace("_", "-") for name in names} <= flags


def test_a_new_setting_gets_its_flag_by_itself():
    class Later(Settings):
        log_level: int = 1
        origins: tuple[str, ...] = ()

    parser = argparse.ArgumentParser()
    add_flags(parser, Later, "")
    flags = read_flags(parser.parse_args(["--log-level", "2", "--origins", "a", "b"]), Later)
    later = Later.read({"model": "m"} | flags)
    assert (later.log_level, later.origins) == (2, ("a", "b"))


@pytest.mark.parametrize(
    ("words", "name", "meant"),
    [
        ("--dtype half", "dtype", "float16"),
        ("--max-model-len 32K", "max_model_len", 32768),
        ("--max_model_len=25.6k", "max_model_len", 25600),
        ("-q int8", "quantization", "int8"),
        ("--kv-cache-dtype INT8", "kv_cache_dtype", "int8_per_token_head"),
        ("--served-model-name 007", "served_model_name", "007"),
        ("--revision 1.10", "revision", "1.10"),
        ("--chat-template {{messages}}", "chat_template", "{{messages}}"),
        ("--gpu-memory-utilization 0.95", "gpu_memory_utilization", 0.95),
        ("--trust-remote-code", "trust_remote_code", True),
        ("--no-enable-prefix-caching", "enable_prefix_caching", False),
        ("--speculation MTP", "speculation", "mtp"),
        ("--speculation", "speculation", True),
        ("--no-speculation", "speculation", False),
        ("--weights-archive None", "weights_archive", None),
        ("--weight-folders a b --weight-folders c", "weight_folders", ["a", "b", "c"]),
        ('--weight-folders ["a","b"]', "weight_folders", ["a", "b"]),
    ],
)
def test_a_flag_is_read_as_vllm_users_write_it(words, name, meant):
    assert getattr(settings_of("m", *words.split())[0], name) == meant


@pytest.mark.parametrize(("words", "meant"), [("--speculation m", True), ("--speculation mtp m", "mtp")])
def test_a_switch_with_modes_does_not_take_the_model_for_one(monkeypatch, words, meant):
    found = []
    monkeypatch.setattr(serve, "run", lambda args: found.extend(applications(make_config(args))) or 0)
    assert main(["serve", *words.split()]) == 0
    ((_, settings),) = found
    assert (settings.model, settings.speculation) == ("m", meant)


def test_a_joined_shard_takes_speculation_too():
    joined = JoinSettings.read({"model": "m", "speculation": "mtp", "shards": [{"layers": "4-7"}]})
    assert joined.options(joined.shards[0]).draft_head
    with pytest.raises(SetupError, match="`speculation` is wrong: write true for prompt lookup, mtp"):
        Settings.read({"model": "m", "speculation": "eagle"})


def test_flags_override_a_config_and_reach_its_spares(tmp_path):
    args = {"model": "m", "dtype": "float16", "max_num_seqs": 7, "shards": [{"layers": "0-7", "num_gpus": 1}]}
    service = {"name": "a", "import_path": "lapstrake:build", "args": args | {"api": {"num_cpus": 2, "replicas": 5}}}
    spare = {"name": "b", "import_path": "lapstrake:build_shard", "route_prefix": None, "args": args}
    (path := tmp_path / "c.yaml").write_text(yaml.safe_dump({"applications": [service, spare]}))
    flags = "--dtype float32 --api-server-count 3 --router-label-selector a=b --layers 0-3 --layers 4-7 --device cpu"
    service, spare = settings_of("other", "--config", path, *flags.split())
    for each in (service, spare):
        assert (each.model, each.dtype, each.max_num_seqs, each.shards[0].device) == ("other", "float32", 7, "cpu")
    assert (service.api.replicas, service.api.num_cpus, service.router.label_selector) == (3, 2, {"a": "b"})
    assert [shard.layers for shard in (*service.shards, *spare.shards)] == [(0, 3), (4, 7), (0, 7)]


def test_nothing_of_a_config_moves_to_machines_that_join(checkpoint):
    config = config_of(checkpoint("mixtral"))
    keep_on_head(config)
    ((_, settings),) = applications(config)
    assert config["proxy_location"] == "HeadOnly"
    assert settings.router.label_selector == settings.shards[0].label_selector == {"lapstrake/role": "router"}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("serve", "Give a MODEL"),
        ("serve m --max-model-len lots", "--max-model-len is wrong"),
        ("serve m --dtype fp8", "--dtype is wrong"),
        ("serve m --api-replicas 0", "--api-replicas is wrong"),
        ("serve m --router-resources disk", "write KEY=VALUE"),
        ("serve m --router-resources disk=much", "--router-resources is wrong"),
        ("serve m --weight-folders [a]", "not valid JSON"),
        ("serve m --tensor-parallel-size 2", "split by layer"),
        ("serve m --api-key secret", "set LAPSTRAKE_API_KEY"),
        ("serve m --accept-joins 0.0.0.0", "at which other machines reach this one"),
        ("serve m --accept-joins 127.0.0.1 --address 127.0.0.1:1", "--address names one"),
        ("join http://127.0.0.1:8000", "not understood"),
        ("join 127.0.0.1:{closed}", "Connection refused"),
        ("join 127.0.0.1:{closed} --layers 7-0", "--layers is wrong"),
    ],
)
def test_a_wrong_flag_gets_one_sentence(capsys, words, cause):
    assert main(words.format(closed=free_port()).split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and "secret" not in line


def test_the_version_is_the_packages(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"lapstrake {version('lapstrake')}\n"


def test_a_terminal_keeps_one_line_for_each_bar():
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    lines = ["a:   5%|#", "b:  10%|#", "a:  50%|##", "ready"]
    terminal, file = Terminal(), io.StringIO()
    for stream in (terminal, file):
        output = ProgressLines(stream)
        for line in lines:
            output.show(line)
    assert file.getvalue().splitlines() == lines
    assert terminal.getvalue().endswith("\x1b[2Aa:  50%|##\x1b[K\nb:  10%|#\x1b[K\nready\n")
