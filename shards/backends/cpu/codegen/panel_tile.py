"""The GEMM microkernel for quantised weights, without its arithmetic: a subclass supplies that.

A lane is a weight row. The products of a span of columns are summed, and the spans are then scaled and added in order.
So a token's result has the same bits in any batch.

A few tokens meet the weights in registers, as these are unpacked. For more, a panel of weights is unpacked once into
the L1 cache, and all tokens pass over it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

from llvmlite import ir

from shards.backends.cpu.codegen import transposed
from shards.backends.cpu.codegen.emitter import FLOATS, I32, I64, VECTOR_BYTES, Emitter, constant
from shards.backends.cpu.codegen.gemm_tile import Arguments
from shards.backends.cpu.codegen.grouped_format import MAX_SPAN, GroupedFormat
from shards.backends.cpu.codegen.prefetch import INTO_L1, LINE, STREAMS, Prefetcher
from shards.backends.cpu.jit import LANES, USE_SDOT

# The register tile: as many accumulators as the registers hold (16 on AVX2, 32 on AVX-512).
# Arm has 32, but with SDOT a vector of sums takes four: two halves of two parts.
TILE_VECTORS, TILE_TOKENS = (1, 5) if USE_SDOT else (4, 6) if LANES == 16 else (2, 5)
PANEL_ROWS = TILE_VECTORS * LANES
PANEL_COLUMNS = MAX_SPAN
BATCH_TOKENS = 32 * TILE_TOKENS  # that pass over a panel before it is unpacked again
UNROLLED_COLUMNS = 16

Sum = list[ir.Value]  # the accumulators of one vector of sums


class PanelKernel(ABC):
    """Emits out[t, r] = w[r] . x[index[t]], for any number of tokens."""

    codes_type: ir.VectorType  # of unpacked weights
    single_token_chains = 1  # of additions, each of which waits for the one before. Only exact sums can have more.

    @abstractmethod
    def _unpack_word(self, word: ir.Value) -> list[ir.Value]:
        """32 stored bits of each row, as vectors of `codes_type`."""

    @abstractmethod
    def _load_values(self, address: ir.Value) -> list[ir.Value]:
        """The activations that meet one vector of codes, in every lane."""

    @abstractmethod
    def _new_sum(self) -> Sum:
        """Of zeros."""

    @abstractmethod
    def _accumulate(self, total: Sum, codes: ir.Value, values: list[ir.Value]) -> None:
        """Adds a dot product in each lane."""

    @abstractmethod
    def _to_floats(self, chains: list[Sum]) -> ir.Value:
        """What these add up to."""

    def __init__(self, e: Emitter, format: GroupedFormat, args: Arguments) -> None:
        self.e = e
        self.b = e.b
        self.format = format
        self.args = args
        self.width = e.b.mul(args.w_stride, I64(8 // format.bits))
        self.num_groups = e.cdiv(self.width, format.group) if format.group else I64(1)
        self.lane_columns = self.codes_type.count // LANES
        self.panel_column_bytes = PANEL_ROWS * 4 // self.lane_columns
        self.code_rows = transposed.Rows(e, args.w, args.w_stride, args.num_rows)
        self.scale_rows = transposed.Rows(e, args.scales, args.scales_stride, args.num_rows)
        self.next_codes = e.at(args.w, args.rows_ahead, args.w_stride)
        self.next_scales = e.at(args.scales, args.rows_ahead, args.scales_stride)
        self.block_bytes = e.b.mul(args.num_rows, args.w_stride)
        # Decoded scales: [TILE_VECTORS, groups, 1 or 2, LANES].
        self.group_bytes = (1 + format.has_offsets) * VECTOR_BYTES
        self.scales_bytes = e.b.mul(self.num_groups, I64(self.group_bytes))
        self.scales = e.scratch(e.b.mul(self.scales_bytes, I64(TILE_VECTORS)))
        self.factors = e.scratch(TILE_VECTORS * VECTOR_BYTES)

    def emit(self) -> None:
        self._products(self.args.num_tokens)

    def _products(self, num_tokens: ir.Value) -> None:
        self.e.specialize(num_tokens, TILE_TOKENS, self._in_registers)
        with self.b.if_then(self.b.icmp_signed(">", num_tokens, I64(TILE_TOKENS))):
            self._over_panels()

    def _token(self, number: ir.Value) -> ir.Value:
        e = self.e
        return e.at(self.args.x, e.load(e.at(self.args.index, number, 8), I64), self.args.x_stride)

    def _values(self, token: ir.Value, column: ir.Value, i: int) -> list[ir.Value]:
        """The 16-bit activations that meet code vector i from `column` on."""
        return self._load_values(self.e.at(self.e.at(token, self.lane_columns * i, 2), column, 2))

    def _codes(self, rows: list[ir.Value], column: ir.Value) -> list[ir.Value]:
        """The quad that starts at `column`: a vector for each `lane_columns` columns."""
        offset = self.b.udiv(column, I64(8 // self.format.bits))
        words = transposed.load_columns(self.e, rows, offset, I32, 4)
        return [codes for word in words for codes in self._unpack_word(word)]

    def _decode_scales(self, first_row: ir.Value, vector: ir.Value) -> None:
        e = self.e
        rows = self.scale_rows.addresses(first_row)
        target = e.at(self.scales, vector, self.scales_bytes)

        def decode(first: ir.Value, count: int) -> None:
            groups = transposed.load_scales(e, self.format, rows, first, count, self.num_groups)
            for i, value in enumerate(value for group in groups for value in group):
                e.store(e.at(e.at(target, first, self.group_bytes), i, VECTOR_BYTES), value)

        e.in_tiles(self.num_groups, 4, decode)
        factors = transposed.load_factors(e, self.format, rows, self.num_groups, self._code_factor())
        e.store(e.at(self.factors, vector, VECTOR_BYTES), factors)

    def _scales_of(self, vector: int, column: ir.Value) -> ir.Value:
        """The address of a group's decoded scales. Its offsets follow, if the format has them."""
        group = self.b.udiv(column, I64(self.format.group)) if self.format.group else I64(0)
        return self.e.at(self.e.at(self.scales, vector, self.scales_bytes), group, self.group_bytes)

    def _add_span(self, result: ir.Value, total: ir.Value, vector: int, token: ir.Value, column: ir.Value) -> ir.Value:
        """`result` plus the span from `column` on, whose codes gave the sum `total`, in float32."""
        return self.e.multiply_add(total, self.e.load(self._scales_of(vector, column), FLOATS), result)

    def _code_factor(self) -> float:
        """The power of two that `_unpack_word` leaves out."""
        return 1.0

    def _dequantize(self, result: ir.Value, token: ir.Value) -> ir.Value:
        """Applies the token's scale, if activations have one."""
        return result

    def _store(self, result: ir.Value, number: ir.Value, first_row: ir.Value, vector: int) -> None:
        """Dequantises one vector of a token's results, and stores the rows that exist."""
        e = self.e
        b = self.b
        args = self.args
        factors = e.load(e.at(self.factors, vector, VECTOR_BYTES), FLOATS)
        row = b.add(first_row, I64(vector * LANES))
        target = e.at(e.at(args.out, number, args.out_stride), row, 4)
        dequantized = self._dequantize(b.fmul(result, factors), self._token(number))
        e.store_first(target, dequantized, b.sub(args.num_rows, row))

    def _codes_ahead(self, first_row: ir.Value) -> Prefetcher:
        """The next block is prefetched at the rate at which this one is read."""
        done = self.b.mul(first_row, self.args.w_stride)
        return Prefetcher.in_streams(self.e, self.next_codes, self.block_bytes, done)

    def _prefetch_scales(self, first_row: ir.Value, number: ir.Value, step: int) -> None:
        """The next block's, for the `step` columns of LANES rows that have this number."""
        e = self.e
        b = self.b
        format = self.format
        stride = self.args.scales_stride
        share = b.udiv(b.mul(stride, I64(LANES * step * 256)), self.width)  # in 256ths of a byte
        start = b.add(e.at(self.next_scales, first_row, stride), b.lshr(b.mul(number, share), I64(8)))
        for line in range(0, LANES * (format.scale_bytes + format.zero_points) * step // format.span, LINE):
            e.prefetch(e.at(start, line, 1), INTO_L1)

    def _in_registers(self, num_tokens: int) -> None:
        e = self.e
        b = self.b
        args = self.args
        format = self.format
        step = max(format.span, format.quad_columns)
        tokens = [self._token(I64(t)) for t in range(num_tokens)]
        num_chains = self.single_token_chains if num_tokens == 1 else 1

        with e.loop(0, args.num_rows, LANES) as (first_row, _):
            self._decode_scales(first_row, I64(0))
            rows = self.code_rows.addresses(first_row)
            codes_ahead = self._codes_ahead(first_row)
            results = [e.accumulator() for _ in tokens]
            totals = [[self._new_sum() for _ in range(num_chains)] for _ in tokens]

            def end_span(column: ir.Value) -> None:
                for token, result, chains in zip(tokens, results, totals):
                    b.store(self._add_span(b.load(result), self._to_floats(chains), 0, token, column), result)
                    for accumulator in (each for chain in chains for each in chain):
                        b.store(accumulator.allocated_type(None), accumulator)

            with e.loop(0, self.width, step) as (first, number):
                self._prefetch_scales(first_row, number, step)
                with e.loop(first, b.add(first, I64(step)), format.quad_columns) as (column, _):
                    codes_ahead.emit(e, b.udiv(column, I64(format.quad_columns)), 16 * LANES)
                    for i, codes in enumerate(self._codes(rows, column)):
                        for token, chains in zip(tokens, totals):
                            self._accumulate(chains[i % num_chains], codes, self._values(token, column, i))
                        if format.span < step and self.lane_columns * (i + 1) == format.span:  # a quad has two spans
                            end_span(first)
                end_span(b.add(first, I64(step - format.span)))
            for t, result in enumerate(results):
                self._store(b.load(result), I64(t), first_row, 0)

    def _over_panels(self) -> None:
        e = self.e
        b = self.b
        args = self.args
        panel = e.scratch(PANEL_COLUMNS * self.panel_column_bytes)  # [columns / lane_columns, rows, lane_columns]
        results = e.scratch(BATCH_TOKENS * PANEL_ROWS * 4)  # float32 [tokens, rows]
        num_batches = e.cdiv(args.num_tokens, BATCH_TOKENS)
        with e.loop(0, args.num_rows, PANEL_ROWS) as (first_row, _):
            with e.loop(0, I64(TILE_VECTORS)) as (vector, _):
                self._decode_scales(e.at(first_row, vector, LANES), vector)
            prefetch = self._prefetcher(first_row)
            with e.even_parts(args.num_tokens, num_batches) as (first_token, count):
                with e.loop(results, e.at(results, count, 4 * PANEL_ROWS), VECTOR_BYTES) as (address, _):
                    e.store(address, constant(FLOATS, 0.0))
                with e.loop(0, self.width, PANEL_COLUMNS) as (first_column, _):
                    columns = first_column, e.min(b.add(first_column, I64(PANEL_COLUMNS)), self.width)
                    self._unpack(panel, first_row, *columns)
                    with e.even_parts(count, e.cdiv(count, TILE_TOKENS)) as (first, size):
                        tile_results = e.at(results, first, 4 * PANEL_ROWS)
                        tile = partial(self._tile, panel, columns, b.add(first_token, first), tile_results, prefetch)
                        e.specialize(size, TILE_TOKENS, tile, minimum=(TILE_TOKENS + 1) // 2)
                with e.loop(0, count) as (token, _):
                    for vector in range(TILE_VECTORS):
                        result = e.load(e.at(e.at(results, token, 4 * PANEL_ROWS), vector, VECTOR_BYTES), FLOATS)
                        self._store(result, b.add(first_token, token), first_row, vector)

    def _prefetcher(self, first_row: ir.Value) -> Callable[[], None]:
        """For each UNROLLED_COLUMNS of each tile: prefetches an even share of the next block."""
        e = self.e
        b = self.b
        args = self.args
        num_calls = b.mul(e.cdiv(args.num_tokens, TILE_TOKENS), b.udiv(self.width, I64(UNROLLED_COLUMNS)))
        streams = self._codes_ahead(first_row)
        codes = e.variable(streams.start)
        scales = e.variable(e.at(self.next_scales, first_row, args.scales_stride))
        code_share = e.cdiv(b.mul(args.w_stride, I64(PANEL_ROWS // STREAMS)), num_calls)
        scale_share = e.cdiv(b.mul(args.scales_stride, I64(PANEL_ROWS)), num_calls)
        most_bytes = max(STREAMS * LINE, PANEL_ROWS * self.format.bits)  # of a call, where there are just two tiles

        def prefetch() -> None:
            streams._replace(start=b.load(codes)).emit(e, I64(0), most_bytes)
            e.prefetch(b.load(scales), INTO_L1)
            b.store(b.add(b.load(codes), code_share), codes)
            b.store(b.add(b.load(scales), scale_share), scales)

        return prefetch

    def _unpack(self, panel: ir.Value, first_row: ir.Value, first_column: ir.Value, end_column: ir.Value) -> None:
        e = self.e
        with e.loop(0, I64(TILE_VECTORS)) as (vector, _):
            rows = self.code_rows.addresses(e.at(first_row, vector, LANES))
            with e.loop(first_column, end_column, self.format.quad_columns) as (column, _):
                start = e.at(panel, self.b.sub(column, first_column), self.panel_column_bytes)
                target = e.at(start, vector, VECTOR_BYTES)
                for i, codes in enumerate(self._codes(rows, column)):
                    e.store(e.at(target, i, 4 * PANEL_ROWS), codes)

    def _tile(
        self,
        panel: ir.Value,
        columns: tuple[ir.Value, ir.Value],
        first_token: ir.Value,
        results: ir.Value,
        prefetch: Callable[[], None],
        num_tokens: int,
    ) -> None:
        """Adds the panel's product with these tokens to `results`."""
        e = self.e
        b = self.b
        span = self.format.span
        tokens = [self._token(b.add(first_token, I64(t))) for t in range(num_tokens)]
        with e.loop(*columns, span) as (first, _):
            totals = [[self._new_sum() for _ in range(TILE_VECTORS)] for _ in tokens]
            end = e.opaque(b.add(first, I64(span)))  # so that a short span stays a loop: unrolled, its tile spills
            with e.loop(first, end, UNROLLED_COLUMNS) as (column, _):
                prefetch()
                source = e.at(panel, b.sub(column, columns[0]), self.panel_column_bytes)
                for i in range(UNROLLED_COLUMNS // self.lane_columns):
                    start = e.at(source, i, 4 * PANEL_ROWS)
                    vectors = [e.load(e.at(start, v, VECTOR_BYTES), self.codes_type) for v in range(TILE_VECTORS)]
                    for token, token_totals in zip(tokens, totals):
                        values = self._values(token, column, i)
                        for total, codes in zip(token_totals, vectors):
                            self._accumulate(total, codes, values)
            for t, token in enumerate(tokens):
                for vector, total in enumerate(totals[t]):
                    result = e.at(results, t * TILE_VECTORS + vector, VECTOR_BYTES)
                    before = e.load(result, FLOATS)
                    e.store(result, self._add_span(before, self._to_floats([total]), vector, token, first))
