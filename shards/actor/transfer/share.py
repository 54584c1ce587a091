"""A shard's share of a broadcast update."""

from typing import TYPE_CHECKING

from shards.actor.transfer.staging import BUFFERS, ENDS, Peer, Staging, file_name

if TYPE_CHECKING:
    from shards.model.layer_range import LayerRange


def fetch_share(model: "LayerRange", staging: Staging, update: str, source: Peer) -> None:
    holds_an_end = model.span.first == 0 or model.span.last == model.config.num_layers - 1
    parts = {str(layer) for layer in model.layers} | ({ENDS} if holds_an_end else set())
    if model.draft_head:  # some families number it as one more layer
        parts.add(str(model.config.num_layers))
    staging.fetch(update, source, parts.__contains__)


def add_unsent_buffers(model: "LayerRange", staging: Staging, update: str, source: Peer) -> None:
    """A trainer that sends `named_parameters()` leaves out buffers, such as a router's bias. They keep their values.

    They join the update on both nodes, so that the archive is a whole checkpoint too.
    """
    from safetensors.torch import save  # here, since a worker sets its threads before torch loads

    from shards.checkpoint.formats import QuantizedWeight
    from shards.model import hf

    target_of = hf.key_mapper(model.module, model.config.family.key_rules)
    sent = {target_of(key).key for key in staging.weight_map(update) if ".experts." not in key}
    wanted = model.tensors().keys() - sent - model.computed
    buffers = {
        key: buffer.cpu().contiguous()
        for key, buffer in model.module.named_buffers()
        if key in wanted and not isinstance(model.module.get_submodule(key.rpartition(".")[0]), QuantizedWeight)
    }
    if buffers:
        data = save(buffers, metadata={"format": "pt"})
        for node in (staging, source):
            node.write(update, file_name(0, f"{BUFFERS}-{model.span}"), [data])
