"""`lapstrake check CONFIG`. It downloads the config, the index and the tokenizer, but no weights."""

import argparse
from typing import Any

from lapstrake.config_file import applications, read_config
from lapstrake.settings import Settings
from router.routes import held_by_fewer, spell
from shards.checkpoint.config import ModelConfig, count_layers
from shards.checkpoint.source import Source
from shards.errors import SetupError

GIB = 2**30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", help="a Serve config file")
    parser.add_argument("--remote", action="store_true", help="the shards run elsewhere: skip this machine's memory")


def run(args: argparse.Namespace) -> int:
    print("\n".join(check(read_config(args.config), local=not args.remote)))
    return 0


def check(config: dict[str, Any], local: bool) -> list[str]:
    """Raises the first fault. Returns a description."""
    apps = [(settings, Source(settings.model, settings.revision)) for _, settings in applications(config)]
    shards = [settings.named_shards(count_layers(source)) for settings, source in apps]

    import torch  # only now: the faults above are told without waiting for it

    from lapstrake.model import read_model
    from shards.memory import free_bytes
    from shards.shard import plan_range

    lines, needs, gpus = [], {"cpu": 0.0, "cuda": 0.0}, torch.cuda.device_count()
    for (settings, source), named in zip(apps, shards):
        model = ModelConfig.read(source)
        model.max_model_len(settings.max_model_len)
        lines.append(f"{settings.model}: {model.num_layers} layers in {model.dtype(settings.dtype)}")
        for shard in named:
            on_gpu = shard.device == "cuda" or shard.num_gpus or (shard.device == "auto" and local and gpus)
            plan = plan_range(model, settings.options(shard, "cuda" if on_gpu else "cpu"))
            if local and not source.on_hub:
                plan.validate()
            if local and on_gpu and not gpus:
                raise SetupError(
                    f"The shard {shard.name} asks for a GPU, and this machine has none: set `device: auto`."
                )
            size = plan.model.weight_bytes
            needs["cuda" if on_gpu else "cpu"] += shard.least_replicas * (size + (shard.cache_gib or 0) * GIB)
            lines.append(f"  {shard.name}: layers {shard.layers}, {size / GIB:.2f} GiB of weights")
        if isinstance(settings, Settings):
            read_model(settings)
            ranges = [shard.layers for shard in named for _ in range(shard.least_replicas)]
            lines.append(describe_spares(spell(held_by_fewer(2, ranges, model.num_layers))))
    for kind, need in needs.items():
        devices = [torch.device("cuda", index) for index in range(gpus)] if kind == "cuda" else [torch.device("cpu")]
        if local and need and need >= (free := sum(map(free_bytes, devices))):
            raise SetupError(
                f"The shards need {need / GIB:.1f} GiB of {'GPU ' * (kind == 'cuda')}memory and this machine has "
                f"{free / GIB:.1f} GiB free: use less overlap, a smaller `cache_gib`, or more machines."
            )
    return lines


def describe_spares(layers: str) -> str:
    if not layers:
        return "Every layer has a second copy."
    return f"Layers {layers} have no second copy: if their shard dies, requests wait for it to restart."
