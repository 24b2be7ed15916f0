"""Products with 8- or 4-bit weights, on the instructions that multiply pairs of int16s.

Each block of a left row becomes int16s and a power of two. Codes then need only a mask or a shift,
and a block's integer sums are scaled once. Where the operands may not be rounded, a second int16
holds what the first has left over.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from jitnn.codegen.cpu.analysis import points
from jitnn.codegen.cpu.arithmetic import element_of, widen
from jitnn.codegen.cpu.builder import Function, Int, Value, call, ceil_div, fma, least, select
from jitnn.codegen.cpu.frame import Frame
from jitnn.codegen.cpu.machine import Machine
from jitnn.codegen.cpu.matmul import Matmul
from jitnn.codegen.cpu.memory import LINE_BYTES, prefetch, read, write
from jitnn.codegen.cpu.microkernel import Matrix
from jitnn.codegen.cpu.multipliers import ROWS, Int16Pairs, Multiplier
from jitnn.codegen.cpu.point import Point
from jitnn.codegen.cpu.staging import Span
from jitnn.ir import index, scalar
from jitnn.ir.codes import SHORT_SCALE_SHIFT, zero_and_scale
from jitnn.ir.dtypes import BF16, F32, FLOATS, I32, U8, U16
from jitnn.ir.index import FloorDiv, Size, flatten
from jitnn.ir.kernel import MatmulKernel
from jitnn.ir.scalar import Call, Cast, Const, Load, Scalar
from jitnn.ir.terms import walk

CODE_GROUP = 4
"""The bytes of a column that lie side by side, and so fill a lane."""
_BLOCK = 32
_SCALE, _SUM, _RECORD = 16, 17, 18
"""In words: a staged block has its int16s, then its scale, then their sum."""
_ROUNDER = 1.5 * 2**23
"""Added to a float, it leaves the nearest integer in the low bits."""
_ROUNDER_BITS = 0x4B400000
_LEAST_EXPONENT = 30
"""Biased. It keeps the scale of the second int16 a normal number."""
_TILES = 8
_LEAD_BYTES = 4096


class Codes(NamedTuple):
    """A right operand that is `(code - zero) * scale`, as `passes/coded_weights.py` spells it."""

    codes: Load
    bits: int
    zero: Load | float | None
    """None if it shares a word with the scale."""
    scale: Load
    block: int
    """The steps of the depth that share a scale."""


def _without_casts(x: Scalar) -> Scalar:
    return _without_casts(x.operand) if isinstance(x, Cast) and x.dtype in FLOATS else x


def as_codes(kernel: MatmulKernel, machine: Machine) -> Codes | None:
    weight = _without_casts(kernel.right)
    if not isinstance(weight, Call) or weight.function != "mul":
        return None
    steps, factor = weight.operands
    scales = [x for x in walk([factor]) if isinstance(x, Load)]
    if len(scales) != 1:
        return None
    scale, offset = scales[0], None
    if isinstance(steps, Call) and steps.function == "sub":
        steps, offset = steps.operands
    zero: Load | float | None
    if scale.dtype == U16 and (offset, factor) == zero_and_scale(scale):
        zero = None
    elif scale.dtype not in (F32, BF16) or factor is not scalar.cast(scale, F32):
        return None
    elif offset is None or isinstance(offset, Const):
        zero = 0 if offset is None else float(offset.value)
    elif isinstance(offset, Load):
        zero = offset
    else:
        return None
    loads, depth = [x for x in walk([steps]) if isinstance(x, Load)], kernel.depth
    if len(loads) != 1 or loads[0].dtype != U8 or "pmaddwd" not in machine.dots:
        return None
    byte = scalar.cast(loads[0], I32)
    nibble = scalar.select(scalar.holds([depth % 2 - 1]), scalar.call("shr", byte, 4), byte & 15)
    bits = {scalar.cast(loads[0], F32): 8, scalar.cast(nibble, F32): 4}.get(steps)
    if bits is None or not isinstance(depth.extent, int):
        return None
    padded, width = (
        depth.extent + -depth.extent % _BLOCK,
        Multiplier(machine).panel_width(kernel.column.extent),
    )
    quotients = [x for x in walk([scale.offset]) if isinstance(x, FloorDiv)]
    block = next((x.divisor for x in quotients if x.dividend is depth), padded)
    if not isinstance(block, int) or block % _BLOCK:
        return None

    def is_in_panels(x: Load, step: int, group: int = 1) -> bool:
        panels, rows = index.ceil_div(kernel.column.extent, width), -(-padded // step)
        column, row = kernel.column, depth // step
        point = column // width, row // group, column % width, row % group
        offset = flatten(point, (panels, rows // group, width, group))
        return not x.when and x.offset == offset and x.buffer.size == panels * rows * width

    parameters = [scale, zero] if isinstance(zero, Load) else [scale]
    fits = all(is_in_panels(x, block) for x in parameters)
    fits &= is_in_panels(loads[0], 8 // bits, CODE_GROUP)
    return Codes(loads[0], bits, zero, scale, block) if fits else None


class _Operands(NamedTuple):
    left: Value
    rows: Int
    codes: Value
    scales: Value
    zeros: Value | None
    first: Int
    last: Int
    """Blocks of the depth. `left` and `codes` start at the first, and the others at block 0."""
    sums: Value


class CodedMatmul(Matmul):
    runs_tiles = False
    staged_depth = 4096

    def __init__(self, frame: Frame, kernel: MatmulKernel, codes: Codes) -> None:
        super().__init__(frame, kernel, Multiplier(frame.machine))
        self.codes, self.machine = codes, frame.machine
        # Only the option `weights` makes 16-bit scales, and it has cost far more than one int16.
        may_round = kernel.left.dtype != F32 or kernel.tf32 or codes.scale.dtype != F32
        self.digits = 1 if may_round else 2
        self.depth_block += -self.depth_block % _BLOCK
        self.pitch = self.depth_block // _BLOCK * self.digits * _RECORD
        self.tiles = _TILES
        self.tallest = (ROWS if self.machine.registers > 16 else 4) // self.digits

    def emit(self) -> Size:
        super().emit()
        kernel = self.kernel
        outputs = points([kernel.row, kernel.column])
        # Each task stages its rows again, so there are few.
        return index.ceil_div(outputs, 1 << 15) + self.machine.threads - 1

    def block(self, point: Point, rows: Span, first: Value, last: Value) -> None:
        f, height = self.f, self.tiles * ROWS
        group = 1 << 40 if self.one_pass else 16
        left = Matrix(self.frame.scratch(height * self.pitch), self.pitch)
        waiting = self.frame.scratch((ROWS if self.one_pass else group * height) * self.width)
        with f.loop(first, last, group) as start:
            for depths in self._depths():
                self._fetch_start(point.at({self.kernel.column: start * self.width}), depths)
                self._round_left(point, rows, depths, left)
                with (
                    f.loop(start, least(start + group, last)) as panel,
                    f.loop(0, rows.length, self.tallest) as row,
                ):
                    sums, columns = Matrix(waiting, self.width), self._columns(panel)
                    sums = sums if self.one_pass else sums.at((panel - start) * height + row)
                    count = least(rows.length - row, self.tallest)
                    tile = Span(rows.var, rows.start + row, rows.start + row + count)
                    self._multiply(point, left.at(row), count, depths, columns, sums)
                    with f.when(depths.stop >= self.depth):
                        self._epilogue(point, tile, columns, sums)

    def _fetch_start(self, point: Point, depths: Span) -> None:
        """What a tile would have prefetched before its start arrives while the rows are rounded."""
        for load, size in ((self.codes.codes, _LEAD_BYTES), (self.codes.scale, _LEAD_BYTES // 4)):
            address = point.at({depths.var: depths.start}).address(load.buffer, load.offset)
            with self.f.loop(0, size, LINE_BYTES) as line:
                prefetch(address.offset(line, "i8"))

    def _round_left(self, point: Point, rows: Span, depths: Span, to: Matrix) -> None:
        with self.f.loop(0, rows.length) as row:
            here = point.at({rows.var: rows.start + row})
            for at in here.sweep(depths.var, _BLOCK, *depths[1:]):
                x = at.operand(self.kernel.left)
                block = (at.index(depths.var) - depths.start) // _BLOCK
                record = to.at(row, block * (self.digits * _RECORD)).address
                self._round_block(x if at.mask is None else select(at.mask, x, 0), record)

    def _round_block(self, x: Value, record: Value) -> None:
        """An infinity or a NaN becomes the scale, and so reaches the sums."""
        largest = _reduced("umax", x.bitcast("i32") & 0x7FFFFFFF)
        exponent = select(largest >> 23 < _LEAST_EXPONENT, _LEAST_EXPONENT, largest >> 23)
        steps = x * (268 - exponent << 23).bitcast("float")
        scale = select(exponent < 255, exponent - 14 << 23, largest).bitcast("float")
        # A lane's two int16s meet the codes that are half of a lane apart.
        half = 16 // self.codes.bits
        order = [k - k % (2 * half) + k % 2 * half + k // 2 % half for k in range(_BLOCK)]
        for _ in range(self.digits):
            clipped = select(steps < 32767, select(steps > -32767, steps, -32767), 32767)
            rounded = clipped + _ROUNDER
            whole = rounded.bitcast("i32") - _ROUNDER_BITS
            total = -_reduced("add", whole)
            write(record, whole.resize("i16").shuffle(order))
            write(record.offset(_SCALE), scale)
            zero = self._whole_zero
            write(
                record.offset(_SUM),
                total.convert("sitofp", "float") if zero is None else total * zero,
            )
            steps, scale = (steps - (rounded - _ROUNDER)) * 2.0**14, scale * 2.0**-14
            record = record.offset(_RECORD)

    @property
    def _whole_zero(self) -> int | None:
        """With such a zero point, the integer sums start from its share."""
        zero = self.codes.zero
        return int(zero) if isinstance(zero, int | float) and zero in range(256) else None

    def _multiply(
        self, point: Point, left: Matrix, rows: Int, depths: Span, columns: Span, sums: Matrix
    ) -> None:
        def address(x: Load, depth: Int) -> Value:
            return point.at({columns.var: columns.start, depths.var: depth}).address(
                x.buffer, x.offset
            )

        f, (codes, _, zero, scale, _) = self.f, self.codes
        operands = _Operands(
            *(left.address, rows, address(codes, depths.start), address(scale, 0)),
            address(zero, 0) if isinstance(zero, Load) else None,
            *(depths.start // _BLOCK, ceil_div(depths.stop, _BLOCK), sums.address),
        )
        heights = sorted({min(height, self.tallest) for height in (1, 2, 4, ROWS)})
        if isinstance(self.rows, int) and self.rows <= self.tallest:
            heights = [self.rows]
        dynamic = {key: x for key, x in operands._asdict().items() if isinstance(x, Value)}
        count = f.lift(rows)
        for lower, height in zip([0, *heights], heights, strict=False):
            # A function of its own keeps the sums in registers.
            name = f"coded_tile{len(f.module.functions)}_{height}"
            tile = Function(f.module, name, {key: x.element for key, x in dynamic.items()})
            parameters: dict[str, Any] = dict(zip(dynamic, tile.parameters, strict=True))
            self._define(tile, height, lower + 1, operands._replace(**parameters))
            with f.when((count > lower) & (count <= height)):
                f.run(name, *dynamic.values())

    def _define(self, f: Function, height: int, sure_rows: int, x: _Operands) -> None:
        lanes, width, bits = self.lanes, self.width, self.codes.bits
        left, sums, columns = (
            Matrix(x.left, self.pitch),
            Matrix(x.sums, width),
            range(0, width, lanes),
        )
        # Rows past the last repeat it, so that they read nothing that is stale.
        starts = [left.at(r if r < sure_rows else least(r, x.rows - 1)) for r in range(height)]
        with f.when(True if self.one_pass else f.lift(x.first).equals(0)):
            for row, column in itertools.product(range(height), columns):
                write(sums.at(row, column).address, f.constant(0, "float", lanes))
        with f.loop(0, x.last - x.first) as block:
            records = [
                start.at(0, block * (self.digits * _RECORD)).at(0, digit * _RECORD).address
                for start in starts
                for digit in range(self.digits)
            ]
            codes = x.codes.offset(block * (_BLOCK * bits // 8 * width), "i8")
            products = self._block_products(f, records, codes)
            offset = (x.first + block) // (self.codes.block // _BLOCK) * width
            dtype = self.codes.scale.dtype
            scales = x.scales.offset(offset, element_of(dtype))
            for line in range(0, width * dtype.itemsize, LINE_BYTES):
                prefetch(scales.offset(_LEAD_BYTES // 4 + line, "i8"))
            for n, column in enumerate(columns):
                zeros, scale = self._zeros_and_scales(x, offset + column)
                for row in range(height):
                    address = sums.at(row, column).address
                    total = read(address, lanes=lanes)
                    for digit in range(row * self.digits, (row + 1) * self.digits):
                        steps = products[digit * len(columns) + n].convert("sitofp", "float")
                        if self._whole_zero is None:
                            steps = fma(zeros, read(records[digit].offset(_SUM)), steps)
                        total = fma(steps * scale, read(records[digit].offset(_SCALE)), total)
                    write(address, total)

    def _zeros_and_scales(self, x: _Operands, offset: Int) -> tuple[Value | float, Value]:
        """For a vector of columns."""
        zero, dtype = self.codes.zero, self.codes.scale.dtype
        stored = read(x.scales.offset(offset, element_of(dtype)), element_of(dtype), self.lanes)
        if zero is None:
            words = stored.resize("i32", signed=False)
            scales = ((words & 0xFFF0) << SHORT_SCALE_SHIFT - 4).bitcast("float")
            return (words & 15).convert("sitofp", "float"), scales
        scales = widen(stored, dtype, self.machine)
        if isinstance(zero, Load):
            assert x.zeros is not None
            return read(x.zeros.offset(offset), lanes=self.lanes), scales
        return zero, scales

    def _block_products(self, f: Function, records: list[Value], codes: Value) -> list[Value]:
        """For each record, and each vector of columns within it."""
        lanes, bits, line_bytes = self.lanes, self.codes.bits, CODE_GROUP * self.width
        fields, vectors, lines = 16 // bits, self.width // lanes, _BLOCK * bits // 32
        totals = []
        for record in records:
            start = read(record.offset(_SUM), "i32") if self._whole_zero else f.constant(0, "i32")
            totals += [start.spread(lanes)] * vectors

        def step(line: Int, chosen: Sequence[int]) -> None:
            address = codes.offset(line * line_bytes, "i8")
            for ahead in range(0, line_bytes if 0 in chosen else 0, LINE_BYTES):
                prefetch(address.offset(_LEAD_BYTES + ahead, "i8"), self.machine.streams_into_l1)
            for field in chosen:
                weights = []
                for vector in range(vectors):
                    words = read(address.offset(vector * lanes, "i32"), "i16", 2 * lanes)
                    words = words.binary("lshr", field * bits) if field else words
                    weights.append(words if field == fields - 1 else words & (1 << bits) - 1)
                for n, record in enumerate(records):
                    pair = read(record.offset(line * fields).offset(field), "i32").spread(lanes)
                    for place, weight in enumerate(weights, n * vectors):
                        totals[place] = _add_pair_products(
                            self.machine, pair, weight, totals[place]
                        )

        # Where no registers are left to hold the codes, they are read again for each field.
        is_full = len(totals) + 2 * vectors + 2 > self.machine.registers
        for chosen in [[field] for field in range(fields)] if is_full else [range(fields)]:
            with f.loop(0, lines, 1 + is_full, totals) as line:
                for extra in range(1 + is_full):
                    step(line + extra, chosen)
        return totals


def _add_pair_products(machine: Machine, row: Value, columns: Value, total: Value) -> Value:
    """Each lane of `row` and `columns` holds two int16s."""
    if "vpdpbusd" not in machine.dots:
        return Int16Pairs(machine).multiply_add(row, columns, total)
    name = f"llvm.x86.avx512.vpdpwssd.{32 * total.lanes}"  # VNNI has both instructions.
    return call(name, "i32", total.lanes, total, row, columns.reinterpret("i32"))


def _reduced(function: str, x: Value) -> Value:
    return call(f"llvm.vector.reduce.{function}.{x.suffix}", x.element, 1, x)
