"""Reads a Serve config file, and finds Lapstrake's applications in it."""

import re
from pathlib import Path

import yaml

from lapstrake.settings import JoinSettings, ModelSettings, Settings
from router.json_types import Json, JsonValue
from shards.protocol.errors import SetupError

BUILDERS: dict[str, type[ModelSettings]] = {"build": Settings, "build_shard": JoinSettings}
IMPORT_PATH = re.compile(r"lapstrake[:.](\w+)")
# YAML 1.1 reads 010 as octal, 10:23 as base 60, the revision 1.10 as 1.1, and the revision 2025-01-31 as a date.
MISREAD = re.compile(r"0[0-9]+|[0-9]+(:[0-9]+)+|[0-9]+\.[0-9]*0|[0-9]{4}-[0-9]{2}-[0-9]{2}")


class _Loader(yaml.SafeLoader):
    """Refuses duplicate keys, and keeps YAML from reading some of our settings as other numbers."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        twice = next((key for key in keys if keys.count(key) > 1), None)
        if twice:
            raise SetupError(f"The key `{twice}` stands twice near line {node.start_mark.line + 1}: remove one.")
        fields = {key.value: value for key, value in node.value if isinstance(key, yaml.ScalarNode)}
        if "import_path" in fields and "args" in fields and IMPORT_PATH.fullmatch(str(fields["import_path"].value)):
            _keep_as_written(fields["args"], seen=set())
        return super().construct_mapping(node, deep)


def _keep_as_written(node: yaml.Node, seen: set[yaml.Node]) -> None:
    """Marks the scalars that YAML would misread as text. Each setting then parses its own."""
    if node in seen:  # an alias
        return
    seen.add(node)
    if isinstance(node, yaml.MappingNode):
        for _, value in node.value:
            _keep_as_written(value, seen)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _keep_as_written(item, seen)
    elif MISREAD.fullmatch(node.value):
        node.tag = yaml.SafeLoader.DEFAULT_SCALAR_TAG


def read_config(path: str | Path) -> Json:
    try:
        config = yaml.load(Path(path).read_bytes(), _Loader)
    except OSError as error:
        raise SetupError(f"The config {str(path)!r} cannot be read ({error.strerror}): check the path.") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        cause = f"line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else "it is not UTF-8 text"
        raise SetupError(f"The config {str(path)!r} is not valid YAML ({cause}): repair it.") from None
    if not isinstance(config, dict) or not isinstance(config.get("applications"), list):
        raise SetupError(f"The config {str(path)!r} needs a list of `applications`: see serve_config.yaml.")
    return config


def settings_class(app: JsonValue) -> type[ModelSettings] | None:
    """Of an application that Lapstrake builds."""
    match = IMPORT_PATH.fullmatch(str(app.get("import_path"))) if isinstance(app, dict) else None
    return BUILDERS.get(match[1]) if match else None


def applications(config: Json) -> list[tuple[Json, ModelSettings]]:
    """Validates the config. Returns the applications that Lapstrake builds, each with its settings."""
    from pydantic import ValidationError
    from ray.serve.schema import HTTPOptionsSchema, ServeApplicationSchema, ServeDeploySchema

    try:
        ServeDeploySchema.model_validate(config)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "applications"
        raise SetupError(f"Ray Serve refuses `{where}` ({first['msg'].rstrip('.')}): correct it.") from None
    sections = [(config, ServeDeploySchema), (config.get("http_options") or {}, HTTPOptionsSchema)]
    sections += [(app, ServeApplicationSchema) for app in config["applications"]]
    for section, schema in sections:
        unknown = [key for key in section if key not in schema.model_fields]
        if unknown:  # Serve would silently ignore it
            raise SetupError(f"The key `{unknown[0]}` is unknown to Ray Serve: correct it, or move it under `args`.")
    found = []
    for app in config["applications"]:
        match = IMPORT_PATH.fullmatch(app["import_path"])
        if not match:
            continue
        builder = match[1]
        if builder not in BUILDERS:
            raise SetupError(f"There is no {match[0]}: set `import_path` to lapstrake:build.")
        if builder == "build_shard" and app.get("route_prefix", "/") is not None:
            raise SetupError("An application of lapstrake:build_shard takes no HTTP: set `route_prefix: null`.")
        found.append((app, BUILDERS[builder].read(app.get("args") or {})))
    if not found:
        raise SetupError("No application is Lapstrake's: set `import_path` to lapstrake:build.")
    return found
