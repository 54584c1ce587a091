"""The `lapstrake` command."""

import argparse
import importlib
import sys
from importlib.metadata import PackageNotFoundError, version

from shards.protocol.errors import SetupError

COMMANDS = {
    "serve": "start a service from a model or a Serve config, and say when it is ready",
    "join": "add this machine to a running service, with the layers that most need a copy",
    "check": "tell what is wrong with a Serve config, without starting Ray",
    "plan": "choose layer ranges for a model and some devices, without its weights",
    "status": "show a running service's shards, routes and load",
    "chat": "talk to a running service",
    "batch": "run a file of requests in OpenAI's batch format, and resume it if it is interrupted",
    "bench": "measure any OpenAI server",
}


def _version() -> str:
    try:
        return version("lapstrake")
    except PackageNotFoundError:
        return "from a checkout that is not installed"


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="lapstrake", description="Serve a model over overlapping layer shards.")
    parser.add_argument("--version", action="version", version=f"lapstrake {_version()}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, text in COMMANDS.items():
        command = commands.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.")
        if argv[:1] == [name]:  # the others' imports would take seconds
            module = importlib.import_module(f"lapstrake.commands.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
            if respell := command.get_default("respell"):
                argv = respell(argv)
    try:
        args = parser.parse_args(argv)
        return int(args.run(args))
    except SetupError as error:
        print(f"lapstrake: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
