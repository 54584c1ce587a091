"""`lapstrake plan MODEL --device SIZE ...`. It downloads the config and the index, but no weights."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from lapstrake.commands.check import describe_spares
from lapstrake.commands.terminal import bar, escape_controls, table
from lapstrake.settings import Settings, ShardSettings, parse_dtype, parse_quantization
from router.json_types import Json
from router.scheduling.routes import format_spans, held_by_fewer
from shards.checkpoint.config import DTYPES, ModelConfig
from shards.checkpoint.source import Source
from shards.protocol.errors import SetupError
from shards.protocol.messages import Span

if TYPE_CHECKING:
    from lapstrake.planning.plan import Plan

CONTEXT = 8192


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a hub id or a folder")
    add("--device", action="append", required=True, metavar="[cpu:]SIZE[@MACHINE]", help="a GPU, or a CPU's memory")
    add("--context", type=int, metavar="TOKENS", help=f"of one request; default: {CONTEXT}, or the model's if less")
    add("--concurrency", type=int, default=16, metavar="N", help="requests at once, at full context; default: 16")
    add("--survive", type=int, default=0, metavar="N", help="machines that may be lost at once; default: 0")
    add("--dtype", type=parse_dtype, choices=("auto", *DTYPES), default="auto")
    add("--quantization", type=parse_quantization, choices=("int8", "int4", None), metavar="{int8,int4}")
    add("--revision", help="of a hub model")
    add("--output", metavar="FILE", help="write a Serve config")
    add("--kuberay", action="store_true", help="write a RayService instead")
    add("--image", help="of the RayService's pods")


def run(args: argparse.Namespace) -> int:
    for name, least in (("context", 2), ("concurrency", 1), ("survive", 0)):
        value = getattr(args, name)
        if value is not None and value < least:
            raise SetupError(f"--{name} is {value}: make it at least {least}.")
    if args.kuberay and not args.output:
        raise SetupError("--kuberay writes a file: add --output FILE.")
    if args.image and not args.kuberay:
        raise SetupError("--image is for a RayService: add --kuberay.")

    # These load torch, for which --help should not wait.
    from lapstrake.planning.devices import read_devices
    from lapstrake.planning.footprint import Footprint
    from lapstrake.planning.kuberay import ray_service
    from lapstrake.planning.plan import MACHINE_LABEL, Plan

    devices = read_devices(args.device)
    config = ModelConfig.read(Source(args.model, args.revision))
    fields = _model_settings(args, config)
    # What GPUs cannot run, such as --quantization, is then refused here and not when a shard starts.
    kind = "cuda" if any(device.kind == "gpu" for device in devices) else "cpu"
    options = Settings.read(fields).options(ShardSettings(layers=Span(0, config.num_layers - 1)), kind)
    plan = Plan.make(Footprint.measure(config, options), devices, args.survive)
    precision = " and ".join(filter(None, [config.dtype(args.dtype), args.quantization]))
    print(
        f"{escape_controls(args.model)}: {config.num_layers} layers in {precision}, "
        f"for {args.concurrency} requests of {fields['max_model_len']} tokens\n"
    )
    print("\n".join(_describe(plan)))
    if not args.output:
        return 0
    # Ray gives each shard any whole GPU. Shards need pinning to machines only where the GPUs are not interchangeable.
    equal_gpus = all(device.kind == "gpu" and device.size == devices[0].size for device in devices)
    interchangeable = equal_gpus and not args.survive
    names_machines = any("@" in text for text in args.device)
    several_machines = len({device.machine for device in devices}) > 1
    pinned = several_machines and (names_machines or not interchangeable)
    document = ray_service(plan, fields, args.image) if args.kuberay else plan.serve_config(fields, pinned)
    _write(args.output, document)
    print(f"\nWrote {escape_controls(args.output)}.")
    if pinned and not args.kuberay:
        print("Each shard waits for a Ray node with its machine's label:")
        print("\n".join(f"  ray start ... --labels {MACHINE_LABEL}={name}" for name in plan.machines))
    return 0


def _model_settings(args: argparse.Namespace, config: ModelConfig) -> Json:
    source = config.source
    limit = config.max_model_len(None)
    if args.context and args.context > limit:
        raise SetupError(f"--context is {args.context}, but the model's context is {limit} tokens: lower it.")
    fields = {
        "model": args.model if source.on_hub else str(source.folder.absolute()),
        "revision": source.revision if source.on_hub else None,  # the commit that was sized
        "dtype": args.dtype,
        "quantization": args.quantization,
        "max_model_len": args.context or min(CONTEXT, limit),
        "max_num_seqs": args.concurrency,
    }
    return {name: value for name, value in fields.items() if value is not None}


def _describe(plan: "Plan") -> list[str]:
    from lapstrake.planning.devices import amount
    from lapstrake.planning.plan import failure_groups

    footprint = plan.footprint
    num_layers = len(plan.footprint.layers)
    rows = [["shard", "layers", "", "weights", "cache", "usable", "device"]]
    for index, span in plan.ranges.items():
        sizes = footprint.weights(span), footprint.cache(span), plan.devices[index].usable, plan.devices[index].size
        rows.append([plan.name(index), str(span), bar(span, num_layers), *map(amount, sizes)])
    lines = [*table(rows), ""]
    for layer, nbytes in footprint.mapped.items():
        holders = ", ".join(plan.name(index) for index, span in plan.ranges.items() if layer in span.layers)
        lines.append(f"Layer {layer} maps a table of {amount(nbytes)}, which needs a fast local disk on {holders}.")
    idle = [plan.name(index) for index in range(len(plan.devices)) if index not in plan.ranges]
    if idle:
        lines.append(f"Too small for any layer, and left out: {', '.join(idle)}.")
    if plan.survive:
        unit, _ = failure_groups(plan.devices)
        plural = "s" if plan.survive > 1 else ""
        return [*lines, f"Every layer outlives the loss of any {plan.survive} {unit}{plural}."]
    return [*lines, describe_spares(format_spans(held_by_fewer(2, plan.ranges.values(), num_layers)))]


class _Dumper(yaml.SafeDumper):
    """For people to edit: no aliases, and the Serve config inside a RayService as a block."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def _write(path: str, document: Json) -> None:
    try:
        Path(path).write_text(yaml.dump(document, Dumper=_Dumper, sort_keys=False))
    except OSError as error:
        raise SetupError(f"The file {path!r} cannot be written ({error.strerror}): change --output.") from None
