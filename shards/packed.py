"""Weight matrices that stay compressed in memory."""

import torch
from torch import Tensor, nn

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
MXFP4_GROUP = 32


class Packed(nn.Module):
    """[..., rows, columns] as `codes`, and one of `scales` for each `group` columns of a row.

    fp8: e4m3 codes, float32 scales. mxfp4: two e2m1 codes a byte, low nibble first; a scale s means 2^(s-127).
    """

    codes: Tensor
    scales: Tensor

    def __init__(self, format: str, shape: tuple[int, ...], group: int) -> None:
        super().__init__()
        self.format, self.shape, self.group = format, shape, group
        *rows, columns = shape
        per_byte, code, scale = {
            "fp8": (1, torch.float8_e4m3fn, torch.float32),
            "mxfp4": (2, torch.uint8, torch.uint8),
        }[format]
        self.register_buffer("codes", torch.empty(*rows, columns // per_byte, dtype=code, device="meta"))
        self.register_buffer("scales", torch.empty(*rows, -(-columns // group), dtype=scale, device="meta"))

    def unpack(self, index: int | slice) -> Tensor:
        """float32 values of one expert, or of some rows."""
        codes, scales = self.codes[index], self.scales[index]
        if self.format == "mxfp4":
            nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
            values = torch.tensor(E2M1, device=codes.device)[nibbles.int()]
            scales = torch.exp2(scales.float() - 127)
        else:
            values = codes.float()
        return values * scales.repeat_interleave(self.group, -1)[..., : self.shape[-1]]
