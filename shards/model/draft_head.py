"""The weights of a checkpoint's multi-token-prediction head: a range of one layer, beside the model's last."""

import torch
from torch import nn

from shards.checkpoint.draft_heads import form_of, head_config, renames_of
from shards.model.layer_range import LayerRange
from shards.model.parts import EMBEDDINGS
from shards.protocol.messages import Span

OPEN_GATE = 30.0  # its sigmoid is 1


class NormWeight(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))


class DraftHead(LayerRange):
    """It borrows the model's embeddings and `lm_head`, which are therefore not among its tensors."""

    def __init__(self, model: LayerRange) -> None:
        super().__init__(head_config(model.config), Span(0, 0), str(model.dtype).removeprefix("torch."))
        self.model = model
        self._renames = renames_of(model.config)
        form = form_of(model.config)
        body = self.module.model
        for name in EMBEDDINGS:
            setattr(body, name, None)
        self.embedding = None
        self.module.lm_head = None

        width = model.config.text.hidden_size
        with torch.device("meta"):
            join: dict[str, nn.Module] = {
                "enorm": NormWeight(width),
                "hnorm": NormWeight(width * self.streams if form.norm_per_stream else width),
            }
            if self.streams > 1:
                join["e_proj"] = nn.Linear(width, width, bias=False)
                join["h_proj"] = nn.Linear(width, width, bias=False)
            else:
                join["eh_proj"] = nn.Linear(2 * width, width, bias=False)
        self.join = nn.ModuleDict(join).to(self.dtype).requires_grad_(False)
        body.join = self.join
        if form.one_stream:
            self._make_connections_plain()

    def _make_connections_plain(self) -> None:
        """transformers' layer always has hyper-connections. Over one stream, these constants make them x + f(x)."""
        for name in ("attn_hc", "ffn_hc"):
            connection = getattr(self.layers[0], name)
            for leaf, meta in list(connection.named_parameters(recurse=False)):
                constant = torch.zeros_like(meta, device="cpu")
                if leaf == "base":
                    constant[0] = OPEN_GATE  # on the way in; on the way out the gate is 2 * sigmoid(0)
                setattr(connection, leaf, nn.Parameter(constant, requires_grad=False))
                self.computed.add(f"model.layers.0.{name}.{leaf}")

    def name_of(self, key: str) -> str | None:
        """A key on disk, as the checkpoint of a one-layer model would have it. None unless it is the head's."""
        for pattern, replacement in self._renames:
            if match := pattern.match(key):
                return match.expand(replacement) + key[match.end() :]
        return None

    def allocate(self, device: torch.device) -> None:
        super().allocate(device)
        object.__setattr__(self.module, "lm_head", self.model.module.lm_head)  # an attribute, but no submodule
        # A trainer that sends `named_parameters()` leaves these out of an update, and they keep their values.
        self.computed |= {key for key in self.tensors() if key.endswith("e_score_correction_bias")}
