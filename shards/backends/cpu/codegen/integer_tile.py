"""Integer products for `panel_tile`: quantised weights by int16 activations (W8A16, W4A16).

A span is summed exactly in int32, in whatever order. So without SDOT, a single token mostly takes `integer_rows`.
"""

from functools import reduce

from llvmlite import ir

from shards.backends.cpu.codegen import integer_dot, integer_rows, integer_weights
from shards.backends.cpu.codegen.emitter import F32, FLOATS, I64, INTS, VECTOR_BYTES
from shards.backends.cpu.codegen.panel_tile import PanelKernel, Sum
from shards.backends.cpu.codegen.prefetch import IN_ADDRESS_ORDER
from shards.backends.cpu.jit import LANES, USE_SDOT


class IntegerKernel(PanelKernel):
    codes_type = integer_dot.CODES
    single_token_chains = 2

    def emit(self) -> None:
        b = self.b
        num_tokens = self.args.num_tokens
        if not USE_SDOT:
            step = integer_rows.step_columns(self.format)
            has_whole_steps = b.icmp_signed("==", b.urem(self.width, I64(step)), I64(0))
            by_rows = b.and_(b.icmp_signed("==", num_tokens, I64(1)), has_whole_steps)
            with b.if_then(by_rows):
                self._row_by_row(step)
            num_tokens = b.select(by_rows, I64(0), num_tokens)
        self._products(num_tokens)

    def _code_factor(self) -> float:
        return integer_weights.code_factor(self.format)

    def _unpack_word(self, word: ir.Value) -> list[ir.Value]:
        unpack = integer_weights.unpack_to_bytes if USE_SDOT else integer_weights.unpack_to_shorts
        return unpack(self.e, self.format, self.b.bitcast(word, self.codes_type))

    def _load_values(self, address: ir.Value) -> list[ir.Value]:
        return integer_dot.load_parts(self.e, address)

    def _new_sum(self) -> Sum:
        return [self.e.accumulator(INTS) for _ in range(integer_dot.NUM_PARTS)]

    def _accumulate(self, total: Sum, codes: ir.Value, values: list[ir.Value]) -> None:
        integer_dot.accumulate(self.e, total, codes, values)

    def _to_floats(self, chains: list[Sum]) -> ir.Value:
        total = reduce(self.b.add, (integer_dot.join_parts(self.e, chain) for chain in chains))
        return self.b.sitofp(total, FLOATS)

    def _dequantize(self, result: ir.Value, token: ir.Value) -> ir.Value:
        return self.b.fmul(result, self._span_sum(token, self.width))

    def _span_sum(self, token: ir.Value, column: ir.Value) -> ir.Value:
        """The sum of a token's span, in every lane. The token's scale follows the last."""
        e = self.e
        address = e.at(e.at(token, self.width, 2), self.b.udiv(column, I64(self.format.span)), 4)
        return e.broadcast(e.load(address, F32))

    def _add_span(self, result: ir.Value, total: ir.Value, vector: int, token: ir.Value, column: ir.Value) -> ir.Value:
        e = self.e
        result = super()._add_span(result, total, vector, token, column)
        if not self.format.has_offsets:
            return result
        offsets = e.load(e.at(self._scales_of(vector, column), 1, VECTOR_BYTES), FLOATS)
        return e.multiply_add(self._span_sum(token, column), offsets, result)

    def _row_by_row(self, step: int) -> None:
        e = self.e
        b = self.b
        args = self.args
        format = self.format
        step_bytes = step * format.bits // 8
        token = self._token(I64(0))
        values = integer_rows.deinterleave(e, format, token, self.width)
        # Address order takes two passes. With 4-bit codes the second is so long that the memory would stand idle.
        in_address_order = IN_ADDRESS_ORDER and format.bits == 8
        if in_address_order:
            stored_sums = e.scratch(b.mul(b.udiv(self.width, I64(step)), I64(LANES * VECTOR_BYTES)))
        with e.loop(0, args.num_rows, LANES) as (first_row, _):
            self._decode_scales(first_row, I64(0))
            row = self.code_rows.addresses(first_row)[0]
            if in_address_order:
                integer_rows.store_word_sums(e, format, row, args.w_stride, values, out=stored_sums)
            codes_ahead = self._codes_ahead(first_row)
            result = e.accumulator()
            with e.loop(0, self.width, step) as (first, number):
                self._prefetch_scales(first_row, number, step)
                if in_address_order:
                    word_sums = integer_rows.load_word_sums(e, stored_sums, number)
                else:
                    word_sums = integer_rows.sum_words(
                        e,
                        format,
                        row=e.at(row, number, step_bytes),
                        stride=args.w_stride,
                        values=e.at(values, first, 2),
                        prefetch=codes_ahead.paced(e, number, LANES * step_bytes, VECTOR_BYTES),
                    )
                for i, total in enumerate(integer_rows.span_sums(e, format, word_sums)):
                    column = e.at(first, i, format.span)
                    b.store(self._add_span(b.load(result), b.sitofp(total, FLOATS), 0, token, column), result)
            self._store(b.load(result), I64(0), first_row, 0)
