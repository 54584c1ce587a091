"""The microkernel's K loops for the weights of quantised checkpoints. `GroupedWeight` describes how they lie.

One loop decodes them to float32, for any group of whole vectors. The other multiplies 4-bit codes and 8-bit integers
by int16 activations, as `int4` does. Numba compiles each format when a model first uses it.
"""

from functools import partial
from typing import NamedTuple

from llvmlite import ir

from shards.backends.cpu.codegen import activation_layouts as layouts
from shards.backends.cpu.codegen.activation_layouts import STEP_WORDS
from shards.backends.cpu.codegen.emitter import F16, F32, FLOATS, I8, I16, I32, I64, Emitter
from shards.backends.cpu.codegen.gemm_tile import INTS, PREFETCH_BYTES, SHORTS, RegisterTile, int16_dot
from shards.backends.cpu.jit import LANES
from shards.backends.cpu.kernel_cache import FEATURES

CODE_BITS = {"e4m3": 8, "e2m1": 4, "uint8": 8, "uint4": 4}
SCALE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "e4m3": 1, "e8m0": 1}
# Small floats are decoded by shifting their bits into a float16, whose larger exponent bias makes them so much smaller.
SHIFTED = {"e4m3": 2.0**8, "e2m1": 2.0**14}
DOUBLED_E2M1 = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]
BYTES = ir.VectorType(I8, 4 * LANES)
BYTE_SHUFFLE, SHUFFLE_FEATURE = {16: ("avx512.pshuf.b.512", "+avx512bw"), 8: ("avx2.pshuf.b", "+avx2")}[LANES]


class GroupedFormat(NamedTuple):
    """All that a microkernel is compiled for."""

    codes: str
    scales: str
    zero_points: bool = False
    row_scales: bool = False
    layout: int = layouts.FLOAT32
    group: int = 0  # only in an int16 layout, where 0 means a whole row

    @property
    def name(self) -> str:
        return "_".join([self.codes, self.scales, *(str(int(number)) for number in self[2:])])

    @classmethod
    def named(cls, name: str) -> "GroupedFormat":
        codes, scales, zero_points, row_scales, layout, group = name.split("_")
        return cls(codes, scales, zero_points == "1", row_scales == "1", int(layout), int(group))

    @property
    def bits(self) -> int:
        return CODE_BITS[self.codes]

    def with_int16(self, group: int, columns: int) -> "GroupedFormat":
        """In an int16 layout, if every step then has whole groups or lies within one."""
        step = STEP_WORDS * 16 // self.bits
        whole_row = group >= columns
        aligned = whole_row or (columns % group == 0 and (step % group == 0 or group % step == 0))
        if self.codes == "e4m3" or columns < step or not aligned:
            return self
        layout = layouts.INT16_QUADS if self.bits == 4 else layouts.INT16_PAIRS
        return self._replace(layout=layout, group=0 if whole_row else group)

    def k_loop(self, tile: RegisterTile, width: ir.Value, group: ir.Value) -> None:
        e = tile.e
        b = e.b
        num_groups = _cdiv(e, width, group)
        after_scales = [e.at(row, num_groups, SCALE_BYTES[self.scales]) for row in tile.scales]
        if self.layout == layouts.FLOAT32:
            _float32(self, tile, width, group, after_scales)
        else:
            _int16(self, tile, width, after_scales)
        if not self.row_scales:
            return
        padded = b.mul(_cdiv(e, b.mul(num_groups, I64(SCALE_BYTES[self.scales])), I64(4)), I64(4))
        factors = [e.broadcast(e.load(b.add(row, padded), F32)) for row in tile.scales]
        _scale_sums(tile, factors)


def _cdiv(e: Emitter, a: ir.Value, b: ir.Value) -> ir.Value:
    return e.b.udiv(e.b.add(a, e.b.sub(b, I64(1))), b)


def _constant(like: ir.Type, *pattern: float) -> ir.Value:
    return like(list(pattern) * (like.count // len(pattern)))


def _scale_sums(tile: RegisterTile, factors: list[ir.Value]) -> None:
    b = tile.e.b
    for accumulators in tile.accumulators:
        for accumulator, factor in zip(accumulators, factors):
            b.store(b.fmul(b.load(accumulator), factor), accumulator)


def _load_e4m3(e: Emitter, address: ir.Value, count: int) -> ir.Value:
    b = e.b
    shorts = ir.VectorType(I16, count)
    widened = b.sext(e.load(address, ir.VectorType(I8, count)), shorts)
    half = b.and_(b.shl(widened, _constant(shorts, 7)), _constant(shorts, -0x4001))  # clears the sign's copy
    return b.fpext(b.bitcast(half, ir.VectorType(F16, count)), ir.VectorType(F32, count))


def _load_scales(e: Emitter, format: str, row: ir.Value, group: ir.Value, count: int) -> ir.Value:
    """float32 [count], from that group on. See SHIFTED."""
    b = e.b
    address = e.at(row, group, SCALE_BYTES[format])
    if format == "e4m3":
        return _load_e4m3(e, address, count)
    if format != "e8m0":
        return e.load_as_floats(format, address, count)
    words = ir.VectorType(I32, count)
    exponents = b.zext(e.load(address, ir.VectorType(I8, count)), words)
    return b.bitcast(b.shl(exponents, _constant(words, 23)), ir.VectorType(F32, count))


def _load_codes(e: Emitter, format: str, address: ir.Value) -> ir.Value:
    """LANES codes as float32. See SHIFTED."""
    b = e.b
    if format == "e4m3":
        return _load_e4m3(e, address, LANES)
    if format == "uint8":
        return b.sitofp(b.zext(e.load(address, ir.VectorType(I8, LANES)), INTS), FLOATS)
    pairs = e.load(address, ir.VectorType(I8, LANES // 2))
    repeated = e.shuffle(pairs, pairs, [lane // 2 for lane in range(LANES)])
    if format == "uint4":
        nibbles = b.and_(b.lshr(b.zext(repeated, INTS), _constant(INTS, 0, 4)), _constant(INTS, 15))
        return b.sitofp(nibbles, FLOATS)
    shorts = ir.VectorType(I16, LANES)
    top_nibble = b.and_(b.mul(b.zext(repeated, shorts), _constant(shorts, 1 << 12, 1 << 8)), _constant(shorts, -0x1000))
    half = b.and_(b.ashr(top_nibble, _constant(shorts, 3)), _constant(shorts, -0x7200))  # clears the sign's copies
    return b.fpext(b.bitcast(half, ir.VectorType(F16, LANES)), FLOATS)


def _float32(
    format: GroupedFormat, tile: RegisterTile, width: ir.Value, group: ir.Value, zero_points: list[ir.Value]
) -> None:
    """Weights are dequantised in registers. `zero_points` has the address of each row's."""
    e = tile.e
    b = e.b
    step_bytes = LANES * format.bits // 8
    num_steps = b.udiv(width, I64(LANES))
    group_steps = b.udiv(group, I64(LANES))
    unshift = F32(SHIFTED.get(format.codes, 1.0) * SHIFTED.get(format.scales, 1.0))

    def load_scale(row: ir.Value, index: ir.Value) -> ir.Value:
        return e.broadcast(b.fmul(b.extract_element(_load_scales(e, format.scales, row, index, 1), I32(0)), unshift))

    def load_zero_point(row: ir.Value, index: ir.Value) -> ir.Value:
        if not format.zero_points:
            return _constant(FLOATS, 2.0 ** (format.bits - 1))
        return e.broadcast(b.uitofp(e.load(b.add(row, index), I8), F32))

    with e.loop(0, _cdiv(e, num_steps, group_steps)) as (index, _):
        scales = [load_scale(row, index) for row in tile.scales]
        zeros = [load_zero_point(row, index) for row in zero_points]
        first = b.mul(index, group_steps)
        with e.loop(first, e.call("llvm.smin.i64", I64, b.add(first, group_steps), num_steps)) as (step, _):

            def load_row(r: int) -> ir.Value:
                codes = _load_codes(e, format.codes, e.at(tile.rows[r], step, step_bytes))
                return b.fmul(codes if format.codes in SHIFTED else b.fsub(codes, zeros[r]), scales[r])

            tile.prefetch(step, step_bytes)
            tile.outer_product(load_row, lambda t: e.load(e.at(tile.tokens[t], step, 4 * LANES), FLOATS), e.fma)


def _doubled_e2m1(e: Emitter, codes: ir.Value) -> ir.Value:
    """DOUBLED_E2M1 of each byte: by a table where the CPU has one (PSHUFB), and else by arithmetic."""
    b = e.b
    if SHUFFLE_FEATURE in FEATURES:
        return e.call(f"llvm.x86.{BYTE_SHUFFLE}", BYTES, _constant(BYTES, *DOUBLED_E2M1), codes)
    index = b.and_(codes, _constant(BYTES, 7))

    def beyond(limit: int) -> ir.Value:
        return e.call(f"llvm.usub.sat.v{BYTES.count}i8", BYTES, index, _constant(BYTES, limit))

    size = b.add(b.add(index, beyond(4)), b.shl(beyond(6), _constant(BYTES, 1)))
    return b.select(b.icmp_unsigned(">", codes, _constant(BYTES, 7)), b.sub(_constant(BYTES, 0), size), size)


def _e2m1_runs(e: Emitter, words: ir.Value) -> list[ir.Value]:
    """Each of a word's four codes as int16. They land in its high byte, so they are 512 times their value."""
    b = e.b
    nibbles = (b.and_(each, _constant(SHORTS, 0x0F0F)) for each in (words, b.lshr(words, _constant(SHORTS, 4))))
    even_and_odd = [b.bitcast(_doubled_e2m1(e, b.bitcast(each, BYTES)), SHORTS) for each in nibbles]
    low_bytes = [b.shl(each, _constant(SHORTS, 8)) for each in even_and_odd]
    high_bytes = [b.and_(each, _constant(SHORTS, -0x100)) for each in even_and_odd]
    return low_bytes + high_bytes


def _int16(format: GroupedFormat, tile: RegisterTile, width: ir.Value, zero_points: list[ir.Value]) -> None:
    """A step is STEP_WORDS words of a row. A lane sums the neighbouring columns of two words exactly, in int32."""
    e = tile.e
    b = e.b
    bits = format.bits
    runs = 16 // bits
    step_columns = runs * STEP_WORDS
    group_columns = min(format.group or step_columns, step_columns)
    num_scales = step_columns // group_columns  # of a step

    def spread(by_group: ir.Value, words: range) -> ir.Value:
        return e.shuffle(by_group, by_group, [word * runs // group_columns for word in words])

    def load_row(r: int, column: ir.Value, group: ir.Value, word: int) -> tuple[list[ir.Value], ir.Value]:
        words = e.load(e.at(b.add(tile.rows[r], b.udiv(column, I64(8 // bits))), word, 2), SHORTS)
        scales = _load_scales(e, format.scales, tile.scales[r], group, num_scales)
        scale = spread(scales, range(word, word + 2 * LANES, 2))
        if format.codes == "e2m1":
            return _e2m1_runs(e, words), scale
        zero = _constant(SHORTS, 1 << (bits - 1))
        if format.zero_points:
            stored = e.load(b.add(zero_points[r], group), ir.VectorType(I8, num_scales))
            zero = spread(b.zext(stored, ir.VectorType(I16, num_scales)), range(word, word + 2 * LANES))
        shifted = [b.lshr(words, _constant(SHORTS, bits * run)) for run in range(runs)]
        return [b.sub(b.and_(each, _constant(SHORTS, (1 << bits) - 1)), zero) for each in shifted], scale

    def load_token(t: int, step: ir.Value, word: int) -> list[ir.Value]:
        start = e.at(tile.tokens[t], step, 2 * step_columns)
        return [e.load(e.at(start, run * STEP_WORDS + word, 2), SHORTS) for run in range(runs)]

    def accumulate(total: ir.Value, row: tuple[list[ir.Value], ir.Value], token: list[ir.Value]) -> None:
        codes, scale = row
        e.fma(total, int16_dot(e, codes, token), scale)

    scale_bytes = len(tile.rows) * num_scales * (SCALE_BYTES[format.scales] + format.zero_points)
    last_column = b.sub(width, I64(step_columns))
    with e.loop(0, _cdiv(e, width, I64(step_columns))) as (step, _):
        column = e.call("llvm.smin.i64", I64, b.mul(step, I64(step_columns)), last_column)
        group = b.udiv(column, I64(format.group)) if format.group else I64(0)
        tile.prefetch(step, 2 * STEP_WORDS)
        e.prefetch(e.at(b.add(tile.scales[-1], I64(PREFETCH_BYTES // 4)), step, scale_bytes))
        for word in range(0, STEP_WORDS, 2 * LANES):
            tile.outer_product(
                load_row=partial(load_row, column=column, group=group, word=word),
                load_token=partial(load_token, step=step, word=word),
                accumulate=accumulate,
            )
    if format.codes == "e2m1":
        _scale_sums(tile, [_constant(FLOATS, SHIFTED.get(format.scales, 1.0) / 512)] * len(tile.rows))
