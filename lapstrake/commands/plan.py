"""`lapstrake plan MODEL --device SIZE ...`. It downloads the config and the index, but no weights."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from lapstrake.commands.flags import VLLM_NAMES, add_flags, read_flags, read_settings
from lapstrake.commands.terminal import escape_controls
from lapstrake.settings import Settings, parse_tokens
from router.json_types import Json
from shards.checkpoint.config import ModelConfig
from shards.checkpoint.source import Source
from shards.protocol.errors import SetupError

if TYPE_CHECKING:
    from lapstrake.planning.plan import Plan

CONTEXT = 8192
LEAST = {"concurrency": 1, "typical_length": 1, "survive": 0, "cores": 1}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a hub id or a folder")
    add(
        "--device",
        action="append",
        metavar="[COUNTx][cpu:]SIZE[:BANDWIDTH][@MACHINE]",
        help="a GPU or a CPU's memory, as in 24GiB, cpu:64GiB or 4x80GB:3350GB/s@a; default: this machine's",
    )
    add("--concurrency", type=int, metavar="N", help="requests at once; default: 16")
    add("--typical-length", type=tokens, metavar="TOKENS", help="of a prompt and its answer; default: 2048")
    add("--survive", type=int, default=0, metavar="N", help="machines that may be lost at once; default: 0")
    add("--output", metavar="FILE", help="write a Serve config")
    add("--kuberay", action="store_true", help="write a RayService instead")
    add("--image", help="of the RayService's pods")
    add("--cores", type=int, metavar="N", help="that a pod has for each device; default: 2, and more where idle")
    note = f"They go into the config. Here --max-model-len is at most {CONTEXT} by default, and --max-num-seqs is the "
    aliases = VLLM_NAMES | {"max_model_len": ["--context"]}
    add_flags(parser, Settings, note + "concurrency.", aliases, show_defaults=False)


def tokens(text: str) -> int:
    return int(str(parse_tokens(text)))


def run(args: argparse.Namespace) -> int:
    _refuse_wrong_options(args)
    config, plan, fields = make_plan(args)

    from lapstrake.commands.plan_report import describe, headline
    from lapstrake.planning.kuberay import ray_service
    from lapstrake.planning.plan import MACHINE_LABEL

    print("\n".join([headline(args.model, Settings.read(fields), config), *describe(plan)]))
    if not args.output:
        return 0
    pinned = _needs_labels(plan, names_machines=any("@" in text for text in args.device or ()))
    document = ray_service(plan, fields, args.image, args.cores) if args.kuberay else plan.serve_config(fields, pinned)
    try:
        Path(args.output).write_text(as_yaml(document))
    except OSError as error:
        raise SetupError(f"The file {args.output!r} cannot be written ({error.strerror}): change --output.") from None
    print(f"\nWrote {escape_controls(args.output)}.")
    if pinned and not args.kuberay:
        print("Each shard waits for a Ray node with its machine's label:")
        print("\n".join(f"  ray start ... --labels {MACHINE_LABEL}={name}" for name in plan.machines))
    return 0


def _refuse_wrong_options(args: argparse.Namespace) -> None:
    for name, least in LEAST.items():
        value = getattr(args, name)
        if value is not None and value < least:
            raise SetupError(f"--{name.replace('_', '-')} is {value}: make it at least {least}.")
    if args.kuberay and not args.output:
        raise SetupError("--kuberay writes a file: add --output FILE.")
    for name in ("image", "cores"):
        if getattr(args, name) and not args.kuberay:
            raise SetupError(f"--{name} is for a RayService: add --kuberay.")


def make_plan(args: argparse.Namespace) -> tuple[ModelConfig, "Plan", Json]:
    """Also returns the `args` of the plan's config, but for its shards."""
    flags = read_flags(args, Settings)
    given = read_settings(Settings, {"model": args.model} | flags, flags)

    # These load torch, for which --help and a wrong flag should not wait.
    from lapstrake.planning.advice import misfit
    from lapstrake.planning.automatic import goal_of, quantized_footprints
    from lapstrake.planning.devices import read_devices
    from lapstrake.planning.discovery import local_devices
    from lapstrake.planning.footprint import CONCURRENCY, TYPICAL_LENGTH
    from lapstrake.planning.plan import with_gpu_steps

    devices = read_devices(args.device) if args.device else local_devices()[0]
    config = ModelConfig.read(Source(given.model, given.revision))
    concurrency = args.concurrency or min(CONCURRENCY, given.max_num_seqs)
    fields = _settings_fields(given, config, concurrency)
    if concurrency > fields["max_num_seqs"]:
        raise SetupError(f"--concurrency is {concurrency}, but --max-num-seqs lets only {given.max_num_seqs} run.")
    settings = Settings.read(fields)
    goal = goal_of(settings, config, devices)
    footprint = goal.footprint.under(concurrency=concurrency, typical=args.typical_length or TYPICAL_LENGTH)
    goal = replace(goal, footprint=footprint, survive=args.survive)
    plan = goal.solve()
    if plan is None:
        raise misfit(goal, quantized_footprints(settings, config, goal))
    if "max_num_batched_tokens" not in flags:
        plan = with_gpu_steps(plan)
    return config, plan, fields | {"max_num_batched_tokens": plan.goal.footprint.load.max_num_batched_tokens}


def _settings_fields(given: Settings, config: ModelConfig, concurrency: int) -> Json:
    source = config.source
    fields = given.model_dump(mode="json", exclude_unset=True)
    if source.on_hub:
        fields["revision"] = source.revision  # the commit that was sized
    else:
        fields["model"] = str(source.folder.absolute())
    limit = config.max_model_len(given.max_model_len)
    fields["max_model_len"] = given.max_model_len or min(CONTEXT, limit)
    fields.setdefault("max_num_seqs", concurrency)
    return fields


def _needs_labels(plan: "Plan", names_machines: bool) -> bool:
    """Ray gives each shard any whole GPU. Shards need pinning only where the GPUs are not interchangeable."""
    devices = plan.goal.devices
    equal_gpus = len({device._replace(machine="") for device in devices}) == 1 and devices[0].is_gpu
    interchangeable = equal_gpus and not plan.goal.survive
    several_machines = len({device.machine for device in devices}) > 1
    return several_machines and (names_machines or not interchangeable)


class _Dumper(yaml.SafeDumper):
    """For people to edit: no aliases, and the Serve config inside a RayService as a block."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def as_yaml(document: Json) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=120)
