"""The Serve config that `lapstrake serve` runs: from a file, the flags, and a plan where no ranges are given."""

import argparse
import os

from lapstrake.commands.flags import overridden, read_flags, read_settings
from lapstrake.config_file import applications, read_config, settings_class
from lapstrake.settings import ModelSettings, Settings
from router.json_types import Json
from shards.checkpoint.config import ModelConfig, count_layers
from shards.checkpoint.source import Source
from shards.protocol.errors import SetupError

HEAD_LABELS = {"lapstrake/role": "router"}


def make_config(args: argparse.Namespace) -> Json:
    if not (args.model or args.config):
        raise SetupError("Give a MODEL, or --config.")
    app = {"name": "lapstrake", "import_path": "lapstrake:build", "args": {}}
    config: Json = read_config(args.config) if args.config else {"applications": [app]}
    _override_settings(config, args)
    given = {name: value for name, value in {"host": args.host, "port": args.port}.items() if value is not None}
    http = config.get("http_options") or {}
    if isinstance(http, dict):
        config["http_options"] = {"host": "127.0.0.1", "port": 8000} | http | given
    return config


def _override_settings(config: Json, args: argparse.Namespace) -> None:
    """A flag applies to each of Lapstrake's applications that has its setting. What is malformed is left to `check`."""
    flags = read_flags(args, Settings) | ({"model": args.model} if args.model else {})
    ours = [(app, section) for app in config["applications"] if (section := settings_class(app))]
    num_services = sum(section is Settings for _, section in ours)
    if (args.model or args.layers) and num_services > 1:
        raise SetupError(f"The config has {num_services} services, so MODEL and --layers are ambiguous: edit it.")
    for app, section in ours:
        if not (flags or args.layers or args.device) or not isinstance(app.get("args") or {}, dict):
            continue
        fields = app["args"] = overridden(app.get("args") or {}, flags, section)
        if args.layers and section is Settings:
            fields["shards"] = [{"layers": layers} for layers in args.layers]
        settings = read_settings(section, fields, flags)
        if args.device:
            fields["shards"] = [_on_device(shard, args.device) for shard in _shards(fields, settings)]


def _shards(fields: Json, settings: ModelSettings) -> list[Json]:
    """With the default spelled out."""
    return fields.get("shards") or [{"layers": f"0-{count_layers(_source(settings)) - 1}"}]


def _on_device(shard: Json, device: str) -> Json:
    kept = {name: value for name, value in shard.items() if name not in ("num_gpus", "experts") or device != "cpu"}
    return kept | {"device": device}


def _source(settings: ModelSettings) -> Source:
    return Source(settings.model, settings.revision)


def add_plan(config: Json, device: str | None, on_cluster: bool) -> bool:
    """Gives the config's one service a shard for each device that is found, and prints the plan.

    Returns False where only the planner's reserves do not fit: one shard then tries the whole model.
    """
    ((app, settings),) = applications(config)
    model = ModelConfig.read(_source(settings))

    # These load torch, for which the faults above should not wait.
    from lapstrake.commands.plan_report import describe, headline
    from lapstrake.planning.advice import misfit
    from lapstrake.planning.automatic import best_plan, goal_of, lighter_goals, quantized_footprints
    from lapstrake.planning.discovery import FRONT_BYTES, cluster_devices, local_devices
    from lapstrake.planning.plan import with_gpu_steps

    wanted = device or "auto"
    addresses: dict[str, str] = {}
    if on_cluster:
        devices, addresses = cluster_devices(wanted)
        why_no_gpu = ""
    else:
        devices, why_no_gpu = local_devices(wanted)
    if not devices:
        return False  # the shard waits for a node
    goal = goal_of(settings, model, devices)
    plan = best_plan(goal)
    if plan is None:
        if goal.footprint.whole < max(each.size for each in devices) + FRONT_BYTES:
            return False
        *_, lightest = lighter_goals(goal)
        raise misfit(lightest, quantized_footprints(settings, model, lightest))
    if "max_num_batched_tokens" not in settings.model_fields_set:
        plan = with_gpu_steps(plan)
    shards = [plan.shard(index) for index in plan.ranges]
    for index, shard in zip(plan.ranges, shards):
        if on_cluster:  # Ray gives each node this resource, which unlike its id outlives a restart
            shard["resources"] = {f"node:{addresses[plan.goal.devices[index].machine]}": 0.001}
    app["args"] |= {"shards": shards, "max_num_batched_tokens": plan.goal.footprint.load.max_num_batched_tokens}
    no_gpu = [f"No GPU is used, since {why_no_gpu}."] if why_no_gpu else []
    print("\n".join([headline(settings.model, settings, model), *no_gpu, *describe(plan)]), flush=True)
    return True


def keep_on_head(config: Json) -> None:
    """Machines that join may leave at any time, so nothing of the config moves to them, and they run no proxy."""
    config.setdefault("proxy_location", "HeadOnly")
    for app, settings in applications(config):
        fields = app["args"]
        if isinstance(settings, Settings):  # the front ends follow the router
            fields["router"] = _on_head(fields.get("router") or {})
        fields["shards"] = [_on_head(shard) for shard in _shards(fields, settings)]


def _on_head(placement: Json) -> Json:
    return placement | {"label_selector": placement.get("label_selector") or dict(HEAD_LABELS)}


def make_paths_absolute(config: Json) -> None:
    for app, settings in applications(config):
        fields = app["args"]
        if isinstance(settings, Settings):
            fields["served_model_name"] = settings.served_model_name or settings.model
            fields["weight_folders"] = [_absolute(folder) for folder in settings.weight_folders]
            fields["weights_archive"] = settings.weights_archive and _absolute(settings.weights_archive)
            fields["keys_file"] = settings.keys_file and _absolute(settings.keys_file)
            fields["request_log_file"] = settings.request_log_file and _absolute(settings.request_log_file)
            if settings.chat_template and os.path.isfile(settings.chat_template):
                fields["chat_template"] = _absolute(settings.chat_template)
        if os.path.isdir(settings.model):
            fields["model"] = _absolute(settings.model)


def _absolute(path: str) -> str:
    return path if path.startswith("~") else os.path.abspath(path)
