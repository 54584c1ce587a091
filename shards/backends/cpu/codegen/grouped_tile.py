"""The K loop that decodes a quantised checkpoint's weights to float32, for any group of whole vectors.

It serves every format in a float32 model, and FP8 on a CPU that cannot take `fp8_tile`.
"""

from llvmlite import ir

from shards.backends.cpu.codegen.emitter import F16, F32, FLOATS, I8, I16, I32, I64, INTS, Emitter, constant
from shards.backends.cpu.codegen.gemm_tile import RegisterTile
from shards.backends.cpu.codegen.grouped_format import SCALE_TYPES, SHIFTED, GroupedFormat, decode_e4m3, decode_scales
from shards.backends.cpu.jit import LANES


def _load_codes(e: Emitter, format: str, address: ir.Value) -> ir.Value:
    """LANES codes as float32. See SHIFTED."""
    b = e.b
    if format == "e4m3":
        return decode_e4m3(e, e.load(address, ir.VectorType(I8, LANES)))
    if format == "uint8":
        return b.sitofp(b.zext(e.load(address, ir.VectorType(I8, LANES)), INTS), FLOATS)
    pairs = e.load(address, ir.VectorType(I8, LANES // 2))
    repeated = e.shuffle(pairs, pairs, [lane // 2 for lane in range(LANES)])
    if format == "uint4":
        nibbles = b.and_(b.lshr(b.zext(repeated, INTS), constant(INTS, 0, 4)), constant(INTS, 15))
        return b.sitofp(nibbles, FLOATS)
    shorts = ir.VectorType(I16, LANES)
    top_nibble = b.and_(b.mul(b.zext(repeated, shorts), constant(shorts, 1 << 12, 1 << 8)), constant(shorts, -0x1000))
    half = b.and_(b.ashr(top_nibble, constant(shorts, 3)), constant(shorts, -0x7200))  # clears the sign's copies
    return b.fpext(b.bitcast(half, ir.VectorType(F16, LANES)), FLOATS)


def k_loop(format: GroupedFormat, tile: RegisterTile, width: ir.Value, group: ir.Value) -> None:
    """Weights are dequantised in registers."""
    e = tile.e
    b = e.b
    step_bytes = LANES * format.bits // 8
    num_steps = b.udiv(width, I64(LANES))
    group_steps = b.udiv(group, I64(LANES))
    num_groups = e.cdiv(width, group)
    unshift = F32(SHIFTED.get(format.codes, 1.0) * SHIFTED.get(format.scales, 1.0))

    def load_scale(row: ir.Value, index: ir.Value) -> ir.Value:
        stored = e.load(e.at(row, index, format.scale_bytes), ir.VectorType(SCALE_TYPES[format.scales], 1))
        return e.broadcast(b.fmul(b.extract_element(decode_scales(e, format.scales, stored), I32(0)), unshift))

    def load_zero_point(row: ir.Value, index: ir.Value) -> ir.Value:
        if not format.zero_points:
            return constant(FLOATS, 2.0 ** (format.bits - 1))
        return e.broadcast(b.uitofp(e.load(e.at(b.add(row, index), num_groups, format.scale_bytes), I8), F32))

    with e.loop(0, num_groups) as (index, _):
        scales = [load_scale(row, index) for row in tile.scales]
        zeros = [load_zero_point(row, index) for row in tile.scales]
        first = b.mul(index, group_steps)
        with e.loop(first, e.min(b.add(first, group_steps), num_steps)) as (step, _):

            def load_row(r: int) -> ir.Value:
                codes = _load_codes(e, format.codes, e.at(tile.rows[r], step, step_bytes))
                return b.fmul(codes if format.codes in SHIFTED else b.fsub(codes, zeros[r]), scales[r])

            tile.prefetch(step, step_bytes)
            tile.outer_product(load_row, lambda t: e.load(e.at(tile.tokens[t], step, 4 * LANES), FLOATS), e.fma)

    if format.row_scales:
        offset = format.row_scale_offset(e, num_groups)
        factors = [e.broadcast(e.load(b.add(row, offset), F32)) for row in tile.scales]
        for accumulators in tile.accumulators:
            for accumulator, factor in zip(accumulators, factors):
                b.store(b.fmul(b.load(accumulator), factor), accumulator)
