"""A config's `deployments`, and the `user_config` of `api` and `router`: the limits that change in place."""

import logging
from collections.abc import Collection
from dataclasses import fields, replace

from lapstrake.settings import Settings
from router.json_types import Json, JsonValue
from router.limits import Limits, Overrides
from shards.protocol.errors import SetupError

log = logging.getLogger("ray.serve")
NAMES = [field.name for field in fields(Limits)]


def check_deployments(entries: list[Json], front: Collection[str], shards: Collection[str]) -> None:
    """`front` and `shards` are the names of the application's deployments. Serve would find these faults later."""
    for entry in entries:
        name = entry["name"]
        if name not in front and name not in shards:
            raise SetupError(f"`deployments` names {name!r}, which is not built: use {', '.join([*front, *shards])}.")
        if entry.get("user_config") is None:
            continue
        if name in shards:
            advice = f"move it to {' or '.join(front)}" if front else "remove it"
            raise SetupError(f"The shard {name} takes no `user_config`: {advice}.")
        check_user_config(entry["user_config"], name)


def check_user_config(user_config: JsonValue, deployment: str) -> Json:
    """Its values, read as the settings of the same names are."""
    where = f"The `user_config` of {deployment!r}"
    if not isinstance(user_config, dict):
        raise SetupError(f"{where} must be a mapping: write it as in {{max_queued_requests: 64}}.")
    for name in user_config:
        if name not in NAMES:
            raise SetupError(f"{where} cannot change `{name}`: use one of {', '.join(NAMES)}.")
    try:
        settings = Settings.read({"model": "any"} | user_config)
    except SetupError as error:
        raise SetupError(f"{where} is refused. {error}") from None
    return {name: getattr(settings, name) for name in user_config}


def read_overrides(user_config: JsonValue, deployment: str, present: Overrides) -> Overrides:
    """It does not raise, since Serve would then stop the replica, and fail to start another."""
    try:
        return Overrides(check_user_config(user_config, deployment))
    except SetupError as error:
        log.error("%s The limits stay as they were.", error)
        return replace(present, error=str(error))
