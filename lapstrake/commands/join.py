"""`lapstrake join HEAD`: this machine becomes a Ray node with a shard on each device, until the command ends."""

import argparse
import os
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress

from lapstrake import own_cluster
from lapstrake.commands.flags import add_flags, read_flags, read_settings
from lapstrake.commands.head_address import HeadAddress
from lapstrake.settings import ModelSettings, parse_span
from shards.protocol.errors import SetupError

CONNECT_SECONDS = 10
HEAD_SILENCE_SECONDS = 30  # after a minute Ray would end this process, with a message of its own


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("head", metavar="HEAD[:PORT]", help="as in `serve --accept-joins`, or of any Ray cluster; default port: 6379")
    add("--layers", metavar="FIRST-LAST", help="one shard with this range; default: what most needs a copy")
    add("--device", choices=("auto", "cuda", "cpu"), help="the kind of device to use; default: all that are found")
    add("--service", metavar="NAME", help="the application to join; default: the cluster's only one")
    add("--model", help="where this machine has the service's checkpoint; default: the service's `model`")
    add_flags(parser, ModelSettings, "Each is the service's by default.", show_defaults=False)


def run(args: argparse.Namespace) -> int:
    flags = read_flags(args, ModelSettings)
    if args.model:
        flags["model"] = os.path.abspath(args.model) if os.path.isdir(args.model) else args.model
    read_settings(ModelSettings, {"model": "any"} | flags, flags)
    try:
        layers = parse_span(args.layers) if args.layers else None
    except ValueError as error:
        raise SetupError(f"--layers is wrong: {error}.") from None
    head, own_ip = _reach(HeadAddress.read(args.head))
    own_cluster.prepare(networked=True)

    from lapstrake.commands.joined import Joined  # it loads Ray, which reads the environment above
    from lapstrake.running import RunningService

    # Ray puts the working directory on every worker's path, where a user's router.py would shadow ours.
    with tempfile.TemporaryDirectory(prefix="lapstrake-") as folder, chdir(folder), _node(head, own_ip) as is_connected:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, signal.default_int_handler)
        joined = Joined(RunningService(args.service), is_connected)
        try:
            joined.start(flags, args.device, layers)
            joined.watch()
        except KeyboardInterrupt:
            return 0
        finally:
            joined.leave()


def _reach(head: HeadAddress) -> tuple[HeadAddress, str]:
    """The head by its IP address, and this machine's own on the way to it."""
    try:
        with socket.create_connection(head, CONNECT_SECONDS) as connection:
            return HeadAddress(connection.getpeername()[0], head.port), connection.getsockname()[0]
    except (OSError, UnicodeError) as error:
        raise SetupError(
            f"Nothing answers at {head} ({getattr(error, 'strerror', None) or error}): "
            "check the address, and that `lapstrake serve` runs there with --accept-joins."
        ) from None


@contextmanager
def _node(head: HeadAddress, own_ip: str) -> Iterator[Callable[[], bool]]:
    """Inside this block, this process is connected through a node of its own. Yields a test of whether it still is."""
    import ray
    from ray.exceptions import AuthenticationError

    with ExitStack() as stack:
        try:
            raylet_lives = stack.enter_context(own_cluster.joined_node(str(head), own_ip))
            ray.init(str(head), _node_ip_address=own_ip, logging_level="error", log_to_driver=False)
        except AuthenticationError:
            raise SetupError(
                f"The cluster at {head} wants its token: copy its ~/.ray/auth_token here, or set RAY_AUTH_TOKEN to it."
            ) from None
        except (ConnectionError, RuntimeError) as error:  # such as another version of Ray or Python
            cause = " ".join(str(error).split())[:400].rstrip(".")
            raise SetupError(f"This machine cannot join {head} ({cause}): give Ray's port, not the API's.") from None
        answered_at = time.monotonic()

        def is_connected() -> bool:
            nonlocal answered_at
            with suppress(SetupError):
                _reach(head)
                answered_at = time.monotonic()
            return raylet_lives() and time.monotonic() - answered_at < HEAD_SILENCE_SECONDS

        try:
            yield is_connected
        finally:
            if is_connected():  # or this would wait for the head
                ray.shutdown()
