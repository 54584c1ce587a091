"""How a checkpoint's weights are quantised, in one form for all the tools that describe it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from shards.checkpoint.quantized_keys import QuantizedKeys

FLOAT_KINDS = ("fp8", "mxfp8", "mxfp4", "nvfp4")
QWEIGHT_KINDS = ("gptq", "awq")


class Scheme(NamedTuple):
    """How one module is stored."""

    kind: str  # one of the above, or "int" for compressed-tensors' integers
    bits: int
    group: int | None = None  # columns that share a scale; None: a whole row, or the whole tensor
    block_rows: int = 1  # rows that share it
    symmetric: bool = True
    reordered: bool = False  # `g_idx` may put any column in any group
    zero_offset: int = 0  # by how much the stored zero points are too low: 1 in GPTQ's first format

    @property
    def label(self) -> str:
        if self.kind in FLOAT_KINDS:
            return self.kind
        return f"w{self.bits}a16" if self.kind == "int" else f"{self.kind}-int{self.bits}"

    def __str__(self) -> str:
        words = [self.label]
        if self.group and self.block_rows > 1:
            words.append(f"in blocks of {self.block_rows}x{self.group}")
        elif self.group:
            words.append(f"in groups of {self.group}")
        notes = {"asymmetric": not self.symmetric, "act-order": self.reordered, "v1": self.zero_offset}
        words += [f"({note})" for note, applies in notes.items() if applies]
        return " ".join(words)

    def fits(self, keys: QuantizedKeys) -> bool:
        """As far as names tell."""
        if keys.codes.endswith(".qweight") or self.kind in QWEIGHT_KINDS:
            return keys.codes.endswith(".qweight") and self.kind in QWEIGHT_KINDS
        if keys.tensor_scale or self.kind == "nvfp4":
            return bool(keys.tensor_scale) and self.kind == "nvfp4"
        return self.kind in ("int", "mxfp4") or not keys.codes.endswith(("_packed", "_blocks"))


MXFP4 = Scheme("mxfp4", bits=4, group=32)
MXFP8 = Scheme("mxfp8", bits=8, group=32)


@dataclass(frozen=True)
class Quantization:
    """A module takes the first scheme that fits its tensors: that of its name, of a pattern, or else any."""

    defaults: tuple[Scheme, ...] = ()
    by_name: Mapping[str, Scheme] = field(default_factory=dict)  # by the `short_name` of a module or of one above it
    by_pattern: tuple[tuple[re.Pattern[str], Scheme], ...] = ()

    @cached_property
    def schemes(self) -> list[Scheme]:
        return list(dict.fromkeys([*self.defaults, *self.by_name.values(), *dict(self.by_pattern).values()]))

    @property
    def format(self) -> str:
        """What users are told, such as "fp8+nvfp4"."""
        return "+".join(sorted({scheme.label for scheme in self.schemes}))

    def __str__(self) -> str:
        return " and ".join(map(str, self.schemes))

    def scheme_of(self, keys: QuantizedKeys) -> Scheme:
        """Where none fits, the nearest: its check of the tensors then says what is wrong."""
        candidates = [*self._named(keys.module), *self.schemes]
        return next((scheme for scheme in candidates if scheme.fits(keys)), candidates[0])

    def _named(self, module: str) -> Iterator[Scheme]:
        name = short_name(module)
        while name:
            if name in self.by_name:
                yield self.by_name[name]
            name = name.rpartition(".")[0]
        yield from (scheme for pattern, scheme in self.by_pattern if pattern.match(module))


def short_name(module: str) -> str:
    """Without the prefixes on which a multimodal model's config and its files often disagree."""
    return re.sub(r"^(model\.|language_model\.)+", "", module)
