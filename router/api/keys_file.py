"""Reads the file of named keys, which docs/access.md describes.

Any text in it may be a secret in the wrong place, so a message gives a line and quotes nothing.
"""

import asyncio
import difflib
import logging
import re
from collections.abc import Callable
from pathlib import Path

import yaml

from router.api.callers import RESERVED_NAMES, Caller, Callers
from router.limits import Quota
from shards.protocol.errors import SetupError

log = logging.getLogger("lapstrake")
POLL_SECONDS = 1.0
MAX_BYTES = 1 << 20
MAX_NAME_LENGTH = 64
FIELDS = ("key", "max_running_requests", "tokens_per_minute", "prefix_cache")
SECRET = re.compile(r"[!-~]{1,512}")  # what passes through any client's header unchanged
COUNT = re.compile(r"[0-9]{1,15}|[1-9][0-9]{0,2}(?:[_,'\s][0-9]{3}){1,4}")
# What a paste brings along, and YAML cannot read.
SLIPS = {
    b"\xc2\xa0": "replace its no-break spaces with plain ones",
    b"```": "remove the lines with ```",
    b"\t": "replace its tabs with spaces",
}
YAML_TAG = "tag:yaml.org,2002:"


class _Fault(Exception):
    def __init__(self, node: yaml.Node, complaint: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {complaint}")


class KeysFile:
    """A file that turns wrong changes nothing, and leaves its `error`."""

    def __init__(self, path: str) -> None:
        """Raises `SetupError` if it is wrong from the start."""
        self._path = Path(path).expanduser()
        self._applied: bytes | None = self._read()
        self._seen = self._applied
        self.callers = self._parse(self._applied)
        self.error: str | None = None

    async def watch(self, on_change: Callable[[], None]) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if await asyncio.to_thread(self.poll):
                on_change()

    def poll(self) -> bool:
        """Returns whether `callers` or `error` has changed. Comparing contents also sees a link that was swapped."""
        try:
            data = self._read()
        except SetupError as error:
            self._applied = None
            return self._refuse(error)
        is_steady = data == self._seen  # else it may be half written
        self._seen = data
        if not is_steady or data == self._applied:
            return False
        self._applied = data
        try:
            self.callers = self._parse(data)
        except SetupError as error:
            return self._refuse(error)
        self.error = None
        log.info("Read the keys file again: it names %d keys", len(self.callers.names))
        return True

    def _refuse(self, error: SetupError) -> bool:
        message = f"{error} The keys from before stay in force."
        if message == self.error:
            return False
        log.error("%s", message)
        self.error = message
        return True

    def _read(self) -> bytes:
        try:
            with self._path.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise self._error(f"cannot be read ({error.strerror}): it must be on every front end's node") from None
        if len(data) > MAX_BYTES:
            raise self._error("is larger than 1 MiB")
        return data

    def _parse(self, data: bytes) -> Callers:
        if not data.strip():  # as a failed export leaves it
            raise self._error("is empty: to name no keys, write {}")
        try:
            return Callers(_read_callers(yaml.compose(data, yaml.SafeLoader)))
        except _Fault as fault:
            raise self._error(f"is wrong at {fault}") from None
        except yaml.MarkedYAMLError as error:
            where = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
            advice = next((SLIPS[slip] for slip in SLIPS if slip in data), "check the indentation and the quotes")
            raise self._error(f"is not valid YAML{where}: {advice}") from None
        except yaml.YAMLError:
            raise self._error("is not plain text: save it as UTF-8") from None
        except RecursionError:
            raise self._error("is nested too deeply") from None

    def _error(self, complaint: str) -> SetupError:
        return SetupError(f"The keys file {str(self._path)!r} {complaint}.")


def _read_callers(root: yaml.Node | None) -> list[Caller]:
    """It works on YAML's nodes, which have line numbers, and keep a key such as 007 or 1e5 as it was written."""
    if root is None or _is_null(root):
        return []
    callers: dict[str, Caller] = {}  # by secret
    for name, (name_node, entry) in _mapping(root, "write each name, with its `key` indented below it").items():
        if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
            raise _Fault(name_node, f"a name has 1 to {MAX_NAME_LENGTH} printable characters")
        if name in RESERVED_NAMES:
            raise _Fault(name_node, f"the name {name} is reserved")
        fields = _fields(entry)
        if "key" not in fields:
            raise _Fault(name_node, "this name has no `key`")
        quota = Quota(name, _count(fields, "max_running_requests"), _count(fields, "tokens_per_minute"))
        has_private_cache = _is_private(fields.get("prefix_cache"))
        for node in fields["key"].value if isinstance(fields["key"], yaml.SequenceNode) else [fields["key"]]:
            secret = _secret(node)
            if secret in callers:
                raise _Fault(node, "this key stands twice")
            callers[secret] = Caller(quota, secret, has_private_cache)
    return list(callers.values())


def _mapping(node: yaml.Node, advice: str) -> dict[str, tuple[yaml.Node, yaml.Node]]:
    """The nodes of each name and its value. Those that `<<` merges in come first, and may be overridden."""
    if not isinstance(node, yaml.MappingNode):
        raise _Fault(node, advice)
    pairs: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    for name_node, value in node.value:
        if name_node.tag == f"{YAML_TAG}merge":
            merged |= _mapping(value, "`<<` takes one alias of a mapping")
        elif (name := _text(name_node)) in pairs:
            raise _Fault(name_node, "this name stands twice")
        else:
            pairs[name] = name_node, value
    return merged | pairs


def _fields(entry: yaml.Node) -> dict[str, yaml.Node]:
    """Without those that are left empty."""
    pairs = _mapping(entry, "a name needs `key: SECRET` indented below it")
    for name, (name_node, _) in pairs.items():
        if name not in FIELDS:
            near = difflib.get_close_matches(name.lower(), FIELDS, 1)
            raise _Fault(name_node, f"this field is unknown; use {near[0] if near else ', '.join(FIELDS)}")
    return {name: value for name, (_, value) in pairs.items() if not _is_null(value)}


def _is_null(node: yaml.Node) -> bool:
    return node.tag == f"{YAML_TAG}null"


def _text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode) or not node.tag.startswith(YAML_TAG):
        raise _Fault(node, "expected plain text; quote a value that starts with !, [ or {")
    return node.value.strip()


def _secret(node: yaml.Node) -> str:
    secret = _text(node)
    if _is_null(node) or not SECRET.fullmatch(secret):
        raise _Fault(node, "a key has 1 to 512 ASCII characters, without spaces or curly quotes")
    if secret.startswith("$"):
        raise _Fault(node, "variables are not expanded, so a key may not start with $")
    return secret


def _count(fields: dict[str, yaml.Node], name: str) -> int | None:
    if name not in fields:
        return None
    text = _text(fields[name])
    count = int(re.sub("[^0-9]", "", text)) if COUNT.fullmatch(text) else 0
    if not count:
        raise _Fault(fields[name], f"`{name}` must be a whole number from 1 up, or be left out for no limit")
    return count


def _is_private(node: yaml.Node | None) -> bool:
    if node is None:
        return True
    choice = _text(node).lower()
    if choice not in ("private", "shared"):
        raise _Fault(node, "`prefix_cache` must be private or shared")
    return choice == "private"
