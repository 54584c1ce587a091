"""Ties a config to one checkpoint when the application is built. It imports no torch and reads no weights."""

from typing import TypeVar

from lapstrake.settings import ModelSettings, Settings, ShardSettings
from router.scheduling.routes import held_by_fewer
from shards.checkpoint.config import read_cuts
from shards.checkpoint.source import Source
from shards.protocol.errors import SetupError
from shards.protocol.messages import Span

AppSettings = TypeVar("AppSettings", bound=ModelSettings)


def pin_model(settings: AppSettings) -> tuple[AppSettings, list[ShardSettings]]:
    """Pins what could change under a shard that restarts later: the hub's commit, and a relative path."""
    source = Source(settings.model, settings.revision)
    pinned = {"revision": source.revision} if source.on_hub else {"model": str(source.folder.absolute())}
    if isinstance(settings, Settings):
        pinned["served_model_name"] = settings.served_model_name or settings.model
    return settings.model_copy(update=pinned), fitted_shards(settings, source)


def fitted_shards(settings: ModelSettings, source: Source) -> list[ShardSettings]:
    """The shards with their names, and each range narrowed to the model's legal cuts."""
    cuts = read_cuts(source)
    named = settings.named_shards(cuts.num_layers)
    shards = [shard.model_copy(update={"layers": cuts.usable(shard.layers)}) for shard in named]
    gaps = held_by_fewer(1, [shard.layers for shard in shards], cuts.num_layers)
    if gaps and isinstance(settings, Settings):
        group = next(group for group in cuts.groups if group.first == gaps[0].first)
        nearest = max(named, key=lambda shard: len(set(shard.layers.layers) & set(group.layers))).layers
        wider = Span(min(nearest.first, group.first), max(nearest.last, group.last))
        raise SetupError(
            f"Layers {group} share keys and values, and no shard holds them all: widen the range {nearest} to {wider}."
        )
    return shards
