"""A flag for each setting, made from the settings' own classes so that the two cannot drift."""

import argparse
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from lapstrake.settings import ModelSettings, Section
from router.json_types import Json, JsonValue
from shards.protocol.errors import SetupError

AppSettings = TypeVar("AppSettings", bound=ModelSettings)

PREFIX = "setting:"  # of a flag's name in argparse's result; the setting's path follows
NOTHING = ("", "none", "null")
VLLM_NAMES = {"quantization": ["-q"], "api.replicas": ["--api-server-count"]}
BY_LAYER = "a model is split by layer over all the GPUs that are found, so leave it out"
FROM_TEMPLATE = "tools and reasoning are always read, in the format of the model's chat template, so leave it out"
VLLM_ONLY = {
    ("--tensor-parallel-size", "-tp", "--pipeline-parallel-size", "-pp", "--data-parallel-size", "-dp"): BY_LAYER,
    ("--enable-expert-parallel",): BY_LAYER,
    ("--enable-auto-tool-choice", "--tool-call-parser", "--reasoning-parser"): FROM_TEMPLATE,
    ("--cpu-offload-gb",): "whole layers' experts stay in host memory instead, so give --experts cpu or --experts N",
    ("--speculative-config",): "give --speculation mtp to draft with the checkpoint's own head",
    ("--api-key",): "every user of a machine can read a command line, so set LAPSTRAKE_API_KEY instead",
}


class Flag(NamedTuple):
    path: str  # of its setting, as in "dtype" or "api.replicas"
    field: FieldInfo

    @property
    def name(self) -> str:
        return "--" + re.sub("[._]", "-", self.path)

    @property
    def kind(self) -> Any:
        """The setting's type, without None and constraints."""
        return next(each for each in _members(self.field.annotation) if each is not NoneType)

    @property
    def modes(self) -> list[str]:
        """The words that a switch takes besides true and false, as in `--speculation mtp`."""
        members = _members(self.field.annotation)
        literals = [each for each in members if get_origin(each) is Literal]
        return [word for each in literals for word in get_args(each)] if bool in members else []

    @property
    def may_be_none(self) -> bool:
        return NoneType in _members(self.field.annotation)


def flags_of(section: type[Section], prefix: str = "") -> Iterator[Flag]:
    """All but `model` and `shards`, which each command takes in its own way."""
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from flags_of(type(field.default), f"{prefix}{name}.")
        elif name not in ("model", "shards"):
            yield Flag(prefix + name, field)


def add_flags(
    parser: argparse.ArgumentParser,
    section: type[Section],
    note: str,
    aliases: Mapping[str, Sequence[str]] = VLLM_NAMES,
    show_defaults: bool = True,
) -> None:
    """A flag that is not given leaves nothing in argparse's result."""
    group = parser.add_argument_group("settings", f"{note} docs/settings.md describes each.")
    for flag in flags_of(section):
        options: dict[str, Any] = _options(flag) | {"dest": PREFIX + flag.path, "default": argparse.SUPPRESS}
        group.add_argument(flag.name, *aliases.get(flag.path, ()), help=_help(flag, show_defaults), **options)
        if "_" in flag.path and "." not in flag.path:  # vLLM also takes --max_model_len
            group.add_argument(f"--{flag.path}", help=argparse.SUPPRESS, **options)
        if flag.modes:
            negations = dict.fromkeys([f"--no-{flag.name[2:]}", f"--no-{flag.path}"])
            group.add_argument(*negations, action="store_false", dest=options["dest"], default=argparse.SUPPRESS)
    parser.set_defaults(respell=partial(_spell_out_switches, section))


def _spell_out_switches(section: type[Section], argv: list[str]) -> list[str]:
    """argparse would take the model in `--speculation MODEL` for the switch's mode."""
    modes = {name: flag.modes for flag in flags_of(section) if flag.modes for name in (flag.name, f"--{flag.path}")}
    words = []
    for word, following in zip(argv, [*argv[1:], ""]):
        is_bare = word in modes and following.lower() not in (*modes[word], "true", "false")
        words.append(f"{word}=true" if is_bare else word)
    return words


def refuse_vllm_only(parser: argparse.ArgumentParser) -> None:
    """Says what to do in place of vLLM's commonest flags that have no setting here."""
    for names, advice in VLLM_ONLY.items():
        parser.add_argument(*names, nargs="?", const=advice, action=_Refuse, help=argparse.SUPPRESS)


def read_flags(args: argparse.Namespace, section: type[Section]) -> Json:
    """The given flags, as a config would have them. Values stay text: each setting parses its own."""
    fields: Json = {}
    for flag in flags_of(section):
        if PREFIX + flag.path in vars(args):
            parent, _, name = flag.path.rpartition(".")
            mapping = fields.setdefault(parent, {}) if parent else fields
            mapping[name] = _value(flag, vars(args)[PREFIX + flag.path])
    return fields


def overridden(fields: Json, flags: Json, section: type[Section]) -> Json:
    """`fields`, with those of the `flags` that the section has."""
    merged = dict(fields)
    for name, value in flags.items():
        if name in section.model_fields:
            is_section = isinstance(section.model_fields[name].default, Section) and isinstance(fields.get(name), dict)
            merged[name] = fields[name] | value if is_section else value
    return merged


def read_settings(section: type[AppSettings], fields: Json, given: Collection[str]) -> AppSettings:
    """An error in one of the settings that were `given` as flags names the flag."""
    try:
        return section.read(fields)
    except SetupError as error:
        for flag in flags_of(section):
            named = re.match(rf"The setting `{re.escape(flag.path)}(\.[^`]*)?`", str(error))
            if named and flag.path.partition(".")[0] in given:
                raise SetupError(flag.name + str(error)[named.end() :]) from None
        raise


class _Refuse(argparse.Action):
    def __call__(self, parser: object, namespace: object, values: object, option_string: str | None = None) -> None:
        raise SetupError(f"{option_string} is vLLM's, and not taken here: {self.const}.")


def _members(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Annotated:
        return _members(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [member for each in get_args(annotation) for member in _members(each)]
    return [annotation]


def _options(flag: Flag) -> dict[str, Any]:
    origin = get_origin(flag.kind)
    if flag.modes:
        return {"nargs": "?", "const": True, "metavar": "{" + ",".join(flag.modes) + "}"}
    if flag.kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if origin in (list, tuple, dict):
        return {"action": "extend", "nargs": "+", "metavar": "KEY=VALUE" if origin is dict else "TEXT"}
    if origin is Literal:  # not `choices`, since a setting takes other spellings too
        number = ["N"] if int in _members(flag.field.annotation) else []
        return {"metavar": "{" + ",".join([*map(str, get_args(flag.kind)), *number]) + "}"}
    return {"metavar": "N" if flag.kind in (int, float) else "TEXT"}


def _help(flag: Flag, show_default: bool) -> str:
    parts = [flag.field.description]
    if show_default and flag.field.default not in (None, [], ()):
        parts.append(f"default: {str(flag.field.default).lower()}")
    return "; ".join(filter(None, parts)).replace("%", "%%")


def _value(flag: Flag, typed: Any) -> JsonValue:
    if isinstance(typed, list):
        return _collection(flag, typed)
    if isinstance(typed, str) and flag.may_be_none and typed.strip().lower() in NOTHING:
        return None
    return typed


def _collection(flag: Flag, words: list[str]) -> JsonValue:
    """From a word for each item, or from one word of JSON as vLLM takes it."""
    if len(words) == 1 and words[0].lstrip().startswith(("[", "{")):
        try:
            return json.loads(words[0])
        except ValueError as error:
            raise SetupError(f"{flag.name} is not valid JSON ({error}): repair it, or give plain words.") from None
    if get_origin(flag.kind) is not dict:
        return words
    for word in words:
        if "=" not in word:
            raise SetupError(f"{flag.name} has {word!r}: write KEY=VALUE.")
    return dict(word.split("=", 1) for word in words)
