"""Weight matrices that stay compressed in memory."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
MXFP4_GROUP = 32
WHOLE_GROUPS = {"int8": 128, "int4": 32}  # the formats that are made while loading, and their columns per scale
WHOLE_BLOCK = 128  # their rows are a multiple of this


class QuantizedWeight(nn.Module):
    """[..., rows, columns] as `codes`, and one of `scales` for each `group` columns of a row.

    fp8: e4m3 codes, float32 scales. mxfp4: two e2m1 codes a byte, low nibble first; a scale s means 2^(s-127).
    int8: signed codes, float32 scales.
    int4: 128 columns are 32 16-bit words, and nibble n of word i is column 32n + i. Each 8 words share two bfloat16,
    `least` and `scale`, and a code q means least + scale * q.
    """

    codes: Tensor
    scales: Tensor

    def __init__(self, format: str, shape: tuple[int, ...], group: int) -> None:
        super().__init__()
        self.format = format
        self.shape = shape
        self.group = group
        *rows, columns = shape
        per_byte, code, scale = {
            "fp8": (1, torch.float8_e4m3fn, torch.float32),
            "mxfp4": (2, torch.uint8, torch.uint8),
            "int8": (1, torch.int8, torch.float32),
            "int4": (2, torch.uint8, torch.int32),
        }[format]
        self.register_buffer("codes", torch.empty(*rows, columns // per_byte, dtype=code, device="meta"))
        self.register_buffer("scales", torch.empty(*rows, -(-columns // group), dtype=scale, device="meta"))

    def dequantize(self, index: int | slice) -> Tensor:
        """float32 values of one expert, or of some rows."""
        codes = self.codes[index]
        scales = self.scales[index]
        if self.format == "int4":
            words = codes.view(torch.int16).unflatten(-1, (-1, 1, 4, 8))  # [..., blocks, 1, groups, words]
            nibbles = (words >> torch.arange(0, 16, 4, device=codes.device).view(4, 1, 1)) & 15
            least, scale = scales.view(torch.bfloat16).float().unflatten(-1, (-1, 1, 4, 1, 2)).unbind(-1)
            return (least + scale * nibbles).flatten(-4)
        if self.format == "mxfp4":
            nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
            values = torch.tensor(E2M1, device=codes.device)[nibbles.int()]
            scales = torch.exp2(scales.float() - 127)
        else:
            values = codes.float()
        return values * scales.repeat_interleave(self.group, -1)[..., : self.shape[-1]]


class QuantizedLinear(nn.Module):
    def __init__(self, linear: nn.Linear, format: str) -> None:
        super().__init__()
        self.in_features = linear.in_features
        self.out_features = linear.out_features
        self.bias = linear.bias
        self.weight = QuantizedWeight(format, tuple(linear.weight.shape), WHOLE_GROUPS[format])

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.dequantize(slice(None)).to(x.dtype), self.bias)
