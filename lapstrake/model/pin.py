"""Ties a config to one checkpoint when the application is built. It imports no torch and reads no weights."""

from typing import TypeVar

from lapstrake.settings import ModelSettings, Settings, ShardSettings
from shards.checkpoint.config import count_layers
from shards.checkpoint.source import Source

AppSettings = TypeVar("AppSettings", bound=ModelSettings)


def pin_model(settings: AppSettings) -> tuple[AppSettings, list[ShardSettings]]:
    """Pins what could change under a shard that restarts later: the hub's commit, and a relative path."""
    source = Source(settings.model, settings.revision)
    pinned = {"revision": source.revision} if source.on_hub else {"model": str(source.folder.absolute())}
    if isinstance(settings, Settings):
        pinned["served_model_name"] = settings.served_model_name or settings.model
    return settings.model_copy(update=pinned), settings.named_shards(count_layers(source))
