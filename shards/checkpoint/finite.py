"""Refuses weights that hold NaN or infinity, or that would once they are cast to the dtype that is served."""

import math

import torch
from torch import Tensor

from shards.protocol.errors import SetupError

EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)  # scales stored as a byte s, which means 2^(s-127); 255 is NaN


def require_finite(key: str, values: Tensor, held_as: torch.dtype = torch.float32) -> None:
    peak = _peak(values) if values.numel() else 0.0
    if not math.isfinite(peak):
        raise SetupError(f"The tensor {key} is not finite (it holds NaN or infinity): use a checkpoint that is.")
    if peak > torch.finfo(held_as).max and torch.tensor(peak, dtype=torch.float64).to(held_as).isinf():
        name = str(held_as).removeprefix("torch.")
        raise SetupError(f"The tensor {key} holds {peak:.3g}, which is not finite in {name}: set a wider `dtype`.")


def _peak(values: Tensor) -> float:
    """The largest magnitude, or NaN. Reductions need no scratch tensor, and are several times faster than `isfinite`.

    Of exponents and e4m3 codes it tells only whether there is a NaN.
    """
    if values.dtype in EXPONENTS:
        has_nan = values.view(torch.uint8).max() == 0xFF
        return math.nan if has_nan else 0.0
    if values.dtype == torch.float8_e4m3fn:  # NaN is 0xFF or 0x7F, and there is no infinity
        has_nan = values.view(torch.uint8).max() == 0xFF or values.view(torch.int8).max() == 0x7F
        return math.nan if has_nan else 0.0
    if values.itemsize == 1:
        values = values.float()
    return float(torch.stack(values.aminmax()).abs().max())
