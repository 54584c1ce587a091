"""`lapstrake check CONFIG`. It downloads the config, the index and the tokenizer, but no weights."""

import argparse

from lapstrake.config_file import applications, read_config
from lapstrake.model.pin import fitted_shards
from lapstrake.settings import Settings, ShardSettings, api_name
from lapstrake.user_config import check_deployments
from router.api.keys_file import KeysFile
from router.json_types import Json
from router.scheduling.routes import format_layers, format_spans, held_by_fewer
from shards.checkpoint.config import ModelConfig
from shards.checkpoint.source import Source

GIB = 2**30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", help="a Serve config file")
    parser.add_argument("--remote", action="store_true", help="the shards run elsewhere: skip this machine's memory")


def run(args: argparse.Namespace) -> int:
    print("\n".join(check(read_config(args.config), local=not args.remote)))
    return 0


def check(config: Json, local: bool) -> list[str]:
    """Raises `SetupError` at the first fault, or returns lines that describe the service."""
    found = applications(config)
    apps = [(settings, Source(settings.model, settings.revision)) for _, settings in found]
    shards = [fitted_shards(settings, source) for settings, source in apps]
    for (app, settings), app_shards in zip(found, shards):
        front = ["router", api_name(app_shards)] if isinstance(settings, Settings) else []
        check_deployments(app.get("deployments") or [], front, [str(shard.name) for shard in app_shards])
        if local and isinstance(settings, Settings) and settings.keys_file:
            KeysFile(settings.keys_file)

    import torch  # late, so that the faults above are reported without waiting for its import

    from lapstrake.commands.machine import Machine
    from lapstrake.model.info import read_model
    from shards.runtime.gpus import probe
    from shards.runtime.memory import free_bytes
    from shards.runtime.shard import cache_bytes_per_token, needs_of, plan_range

    machine = None
    if local:
        wants_gpu = any(shard.device != "cpu" for app_shards in shards for shard in app_shards)
        cards, why_no_gpu = probe() if wants_gpu else ([], "")
        machine = Machine(cards, why_no_gpu, free_bytes(torch.device("cpu")))
    lines = []
    # In the builders' order: services take their GPUs before spares.
    order = sorted(range(len(apps)), key=lambda index: not isinstance(apps[index][0], Settings))
    for index in order:
        settings, source = apps[index]
        app_shards = shards[index]
        model = ModelConfig.read(source)
        model.max_model_len(settings.max_model_len)  # raises if the model has less
        precision = model.precision(settings.dtype, settings.quantization, settings.kv_cache_dtype)
        lines.append(f"{settings.model}: {model.num_layers} layers in {precision}")
        needs = []
        for shard in app_shards:
            options = settings.options(shard, "cuda" if shard.device == "cuda" else "cpu")
            plan = plan_range(model, options)
            if local and not source.on_hub:
                plan.validate()
            needs.append(needs_of(plan.model, options))
            lines.append(f"  {shard.name}: layers {shard.layers}, {plan.model.weight_bytes / GIB:.2f} GiB of weights")
            if plan.model.draft_head:
                lines[-1] += " with the draft head"
            if plan.model.host_layers and shard.device != "cpu":
                layers = format_layers(plan.model.host_layers)
                lines[-1] += f", of which {needs[-1].on_host / GIB:.2f} are experts in host memory (layers {layers})"
            if mapped := sum(plan.mapped_bytes.values()):
                lines[-1] += f", and a table of {mapped / GIB:.2f} GiB that stays on disk"
            if settings.kv_cache_dtype != "auto":
                lines[-1] += f"; {cache_bytes_per_token(plan.model, options) / 1024:.3g} KiB of cache a token"
        if machine:
            shares = machine.admit(settings, app_shards, needs)
            lines += _describe_cpu(app_shards, [share.why_cpu for share in shares])
        if isinstance(settings, Settings):
            read_model(settings)
            ranges = [shard.layers for shard in app_shards for _ in range(shard.least_replicas)]
            lines.append(describe_spares(format_spans(held_by_fewer(2, ranges, model.num_layers))))
    return lines


def _describe_cpu(shards: list[ShardSettings], reasons: list[str]) -> list[str]:
    """A sentence for each reason."""
    names: dict[str, list[str]] = {}
    for shard, reason in zip(shards, reasons):
        if reason:
            names.setdefault(reason, []).append(str(shard.name))
    return [f"{', '.join(each)} will run on the CPU, since {reason}." for reason, each in names.items()]


def describe_spares(layers: str) -> str:
    if not layers:
        return "Every layer has a second copy."
    return f"Layers {layers} have no second copy: if their shard dies, requests wait for it to restart."
