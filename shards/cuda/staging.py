"""What the kernels need to know about a step, sent to the device in one copy."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shards.batch import Batch
from shards.cuda.tiling import Geometry, divide
from shards.messages import BLOCK

ALIGN = 4  # int32s. Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes.


class Launch(NamedTuple):
    """`tiling.Work` on the device."""

    rows: int
    parts: Tensor
    merges: Tensor
    slots: int


class Staged:
    """A batch on the device. Integers are int32: kernels widen whatever they multiply into an offset."""

    def __init__(
        self, batch: Batch, experts: np.ndarray, geometries: Iterable[Geometry], rotary: Any, device: torch.device
    ) -> None:
        self.batch = batch
        work = {geometry: divide(batch, geometry) for geometry in geometries}
        rings = {geometry.ring for geometry in work}
        arrays = [batch.positions, batch.starts, batch.blocks, batch.states, experts]
        arrays += [batch.pages(ring)[1] * BLOCK + batch.positions % BLOCK for ring in rings]
        arrays += [array for pieces in work.values() for piece in pieces for array in (piece.parts, piece.merges)]
        self.positions, self.starts, self.blocks, self.states, self.experts, *rest = _upload(arrays, device)
        sent = iter(rest)
        self.places = {ring: next(sent) for ring in rings}  # [T]: page * BLOCK + row
        self.launches = {
            geometry: [Launch(piece.rows, next(sent), next(sent), piece.slots) for piece in pieces]
            for geometry, pieces in work.items()
        }
        angles = self.positions[:, None] * rotary.inv_freq.float()
        self.cos, self.sin = angles.cos() * rotary.attention_scaling, angles.sin() * rotary.attention_scaling


def _upload(arrays: list[np.ndarray], device: torch.device) -> list[Tensor]:
    starts = np.cumsum([0, *(array.size + -array.size % ALIGN for array in arrays)]).tolist()
    host = np.zeros(starts[-1], np.int32)
    for array, start in zip(arrays, starts):
        host[start : start + array.size] = array.ravel()
    sent = torch.from_numpy(host).to(device)
    return [sent[start : start + array.size].view(array.shape) for array, start in zip(arrays, starts)]
