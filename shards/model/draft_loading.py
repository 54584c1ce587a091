"""Fills a draft head from a checkpoint, by the same rules as a layer range."""

from shards.checkpoint.tensors import Checkpoint
from shards.model.draft_head import DraftHead
from shards.model.loading import LoadPlan, Quantize
from shards.protocol.errors import SetupError


class DraftLoadPlan(LoadPlan):
    model: DraftHead

    def _require_same_model(self) -> None:
        """The plan of the model's own layers has checked that."""

    def _candidates(self) -> dict[str, str]:
        names = {key: self.model.name_of(key) for key in self.checkpoint.files}
        return {key: name for key, name in names.items() if name}


def plan_draft_head(head: DraftHead, checkpoint: Checkpoint, quantize: Quantize) -> LoadPlan | None:
    """None for an update without a head, as most trainers save one. The head then keeps its weights."""
    source = checkpoint.source
    checkpoint = Checkpoint(source, checkpoint.strategy, head.config.family.skip_files)
    if not any(map(head.name_of, checkpoint.files)):
        if head.device.type != "meta":
            return None
        raise SetupError(
            f"{source.model!r} has no multi-token-prediction head, which fine-tunes and conversions often drop: "
            "use a checkpoint that has one, or set `speculation: true` for prompt lookup."
        )
    try:
        return DraftLoadPlan(head, checkpoint, quantize)
    except SetupError as error:
        raise SetupError(f"In the head for `speculation: mtp`, which loads as a model of one layer: {error}") from None
