"""The register-tiled product that matrix, convolution and attention kernels all run on."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from jitnn.codegen.cpu.arithmetic import element_of
from jitnn.codegen.cpu.builder import (
    Condition,
    Function,
    Int,
    Value,
    ceil_div,
    least,
    select,
)
from jitnn.codegen.cpu.memory import LINE_BYTES, prefetch, read, write
from jitnn.codegen.cpu.multipliers import ROWS, FloatRuns, Multiplier
from jitnn.ir.dtypes import DType
from jitnn.ir.index import Size

HALF_ROWS = ROWS // 2
_ALWAYS_FETCHED = 4
_LEAD_BYTES = 2048
_STREAM_LEAD_BYTES = 4096
_BUSY_SUMS = 8
"""Independent sums that keep two multipliers busy. A tile with fewer is no faster."""


class Matrix(NamedTuple):
    """Rows of consecutive elements, `stride` elements apart."""

    address: Value
    stride: Int
    element: str = "float"

    def at(self, row: Int, column: Int = 0) -> Matrix:
        address = self.address.offset(row * self.stride, self.element).offset(column, self.element)
        return self._replace(address=address)


class Prefetch(NamedTuple):
    """A product's part in fetching the panel that comes next: part `part` of `parts`."""

    panel: Value
    part: Int
    parts: Int


class Offsets(NamedTuple):
    """Where each step of the depth lies in a left row, if the steps are not side by side."""

    table: Value
    run: int
    """So many steps are side by side, from each multiple of it."""


class _Tile(NamedTuple):
    rows: int
    sure_rows: int
    """How many of them every call has."""
    columns: int


class _Operands(NamedTuple):
    left: Value
    left_stride: Int
    rows: Int
    right: Value
    steps: Int
    sums: Value
    sums_stride: Int
    adds: Condition
    start: Value | None = None
    second: Value | None = None
    """Another panel."""
    ahead: Value | None = None
    pace: Int = 0
    """So many bytes from `ahead` on are prefetched in each turn of the loop."""
    table: Value | None = None
    run: int = 1


@dataclass(frozen=True)
class Microkernel:
    """Up to `ROWS` rows of a matrix, times a panel that is `width` columns wide."""

    multiplier: Multiplier
    width: int
    total_rows: Size
    """Rows are cut into full tiles and a remainder; if it is static, fewer variants are needed."""
    packed: DType | None = None
    """The panel's type, unless it is staged."""

    @property
    def _dtype(self) -> DType:
        return self.multiplier.right if self.packed is None else self.packed

    @property
    def _lanes(self) -> int:
        return self.multiplier.columns

    @property
    def _turn_bytes(self) -> int:
        return self.multiplier.unroll * self.multiplier.group * self.width * self._dtype.itemsize

    def _heights(self) -> list[int]:
        if isinstance(self.total_rows, int):
            return sorted({min(self.total_rows, ROWS), self.total_rows % ROWS or ROWS})
        vectors = self.width // self._lanes
        return [h for h in (2, 4) if h * vectors >= _BUSY_SUMS] + [ROWS]

    def last_columns(self, total: Size) -> int:
        """The last panel gets narrower code of its own, if that saves a tenth of the work."""
        if not isinstance(total, int):
            return self.width
        last = total % self.width or self.width
        last += -last % self._lanes
        is_worth_it = 10 * (self.width - last) >= total or isinstance(self.multiplier, FloatRuns)
        return last if total <= self.width or is_worth_it else self.width

    def used_columns(self, f: Function, total: Size, length: Int) -> Iterator[int]:
        """A branch for each number of columns to multiply, in a panel that has `length`."""
        last = self.last_columns(total)
        if last == self.width or (isinstance(total, int) and total <= self.width):
            yield last
            return
        for used, chosen in [(self.width, length > last), (last, length <= last)]:
            with f.when(chosen):
                yield used

    def _columns(self, panel: Value, step: Value, extra: int, column: int) -> Value:
        element, group = element_of(self._dtype), self.multiplier.group
        line = panel.offset(step * (group * self.width), element)
        address = line.offset((extra * self.width + column) * group, element)
        return self.multiplier.as_right(read(address, element, group * self._lanes), self._dtype)

    def undo_shift(self, right: Value, depth: Int, to: Value) -> None:
        """Writes what each row's sums must start from, for a multiplier with a `shift`."""
        f, multiplier, lanes = right.function, self.multiplier, self._lanes
        shifts = f.constant(multiplier.shift * 0x01010101, "i32", lanes)
        totals = [shifts.like(0)] * (self.width // lanes)
        with f.loop(0, ceil_div(depth, multiplier.group), 1, totals) as k:
            for n, total in enumerate(totals):
                columns = self._columns(right, k, 0, n * lanes)
                totals[n] = multiplier.multiply_add(shifts, columns, total)
        for n, total in enumerate(totals):
            write(to.offset(n * lanes), -total)

    def multiply(
        self,
        left: Matrix,
        rows: Int,
        right: Value,
        depth: Int,
        sums: Matrix,
        adds: Condition = False,
        ahead: Prefetch | None = None,
        columns: int | None = None,
        start: Value | None = None,
        offsets: Offsets | None = None,
    ) -> None:
        """`sums = left @ right`, or `+=` if `adds`. `sums` has room for `ROWS` rows.

        `columns`, a multiple of the vector width, leaves out the rest of the panel. `start` is
        from `undo_shift`. Both operands are padded with zeros to whole groups of the depth.
        """
        f, steps = right.function, ceil_div(depth, self.multiplier.group)
        operands = _Operands(*left[:2], rows, right, steps, *sums[:2], adds, start)
        if offsets is not None:
            operands = operands._replace(**offsets._asdict())
        if ahead is not None:
            pace = (self._turn_bytes - 1) // ahead.parts + 1
            address = ahead.panel.offset(
                pace * (steps // self.multiplier.unroll) * ahead.part, "i8"
            )
            # A lone tile is bound by memory, and fetches just ahead of itself.
            address = select(f.lift(ahead.parts > 1), address, right.offset(_LEAD_BYTES, "i8"))
            operands = operands._replace(ahead=address, pace=pace)
        heights, count = self._heights(), f.lift(rows)
        for lower, height in zip([0, *heights], heights, strict=False):
            sure = height if isinstance(self.total_rows, int) else lower + 1
            with f.when(len(heights) == 1 or (count > lower) & (count <= height)):
                self._run(_Tile(height, sure, columns or self.width), operands)

    def multiply_two(
        self,
        left: Matrix,
        rows: Int,
        panels: tuple[Value, Value],
        depth: Int,
        sums: Matrix,
        adds: Condition,
    ) -> None:
        """At most `HALF_ROWS` rows times two panels. The second's sums start that many rows down.

        So few rows are bound by memory, which delivers two streams faster than one.
        """
        steps = ceil_div(depth, self.multiplier.group)
        operands = _Operands(*left[:2], rows, panels[0], steps, *sums[:2], adds, second=panels[1])
        if isinstance(self.total_rows, int):
            self._run(_Tile(self.total_rows, 1, self.width), operands)
            return
        # One row is the usual case in decoding, and repeating it would outlast the reads.
        f = left.address.function
        for height, applies in ((1, f.lift(rows) <= 1), (HALF_ROWS, f.lift(rows) > 1)):
            with f.when(applies):
                self._run(_Tile(height, 1, self.width), operands)

    def _run(self, tile: _Tile, operands: _Operands) -> None:
        """A function of its own keeps the sums in registers. Static operands are built into it."""
        caller = operands.left.function
        dynamic = {key: x for key, x in operands._asdict().items() if isinstance(x, Value)}
        name = f"tile{len(caller.module.functions)}_{tile.rows}x{tile.columns}"
        f = Function(caller.module, name, {key: x.element for key, x in dynamic.items()})
        parameters: dict[str, Any] = dict(zip(dynamic, f.parameters, strict=True))
        self._define(f, tile, operands._replace(**parameters))
        caller.run(name, *dynamic.values())

    def _prefetch(self, address: Value, pace: Int) -> None:
        """Most tiles share the next panel with several others, and so need few of the lines."""
        lines = range(0, self._turn_bytes, LINE_BYTES)
        always = _ALWAYS_FETCHED
        for line in lines[:always]:
            prefetch(address.offset(line, "i8"))
        if lines[always:]:
            with address.function.when(pace > always * LINE_BYTES):
                for line in lines[always:]:
                    prefetch(address.offset(line, "i8"))

    def _stream(self, panels: list[Value], step: Value) -> None:
        """The processor's own prefetching stops at each page's end."""
        step_bytes = self._turn_bytes // self.multiplier.unroll
        for panel, line in itertools.product(panels, range(0, self._turn_bytes, LINE_BYTES)):
            address = panel.offset(step * step_bytes, "i8").offset(_STREAM_LEAD_BYTES + line, "i8")
            prefetch(address, self.multiplier.machine.streams_into_l1)

    def _define(self, f: Function, tile: _Tile, x: _Operands) -> None:
        multiplier, lanes, element = self.multiplier, self._lanes, self.multiplier.total
        panels = [x.right] if x.second is None else [x.right, x.second]
        left = Matrix(x.left, x.left_stride, element_of(multiplier.left))
        # Rows past the last repeat it, so that they read nothing out of range.
        starts = [
            left.at(row if row < tile.sure_rows else least(row, x.rows - 1)).address
            for row in range(tile.rows)
        ]
        columns = range(0, tile.columns, lanes)
        places = list(itertools.product(range(len(panels)), range(tile.rows), columns))
        if len(panels) > 1:
            # Registers hold the rows' factors while the columns pass, not the reverse.
            places.sort(key=lambda place: (place[0], place[2]))
        totals = [multiplier.zeros(f)] * len(places)
        if x.start is not None:
            totals = [read(x.start.offset(column), element, lanes) for *_, column in places]

        def step(k: Value, extra: int) -> None:
            @cache
            def vector(panel: int, column: int) -> Value:
                return self._columns(panels[panel], k, extra, column)

            place, beyond = k * multiplier.group, extra * multiplier.group
            if x.table is not None:
                entry = x.table.offset(place, "i64").offset(beyond - beyond % x.run, "i64")
                place, beyond = read(entry, "i64", changes=False), beyond % x.run

            @cache
            def factor(row: int) -> Value:
                address = starts[row].offset(place, left.element).offset(beyond, left.element)
                return multiplier.factor(address)

            for n, (panel, row, column) in enumerate(places):
                totals[n] = multiplier.multiply_add(factor(row), vector(panel, column), totals[n])

        unrolled = x.steps & -self.multiplier.unroll
        totals.append(x.right if x.ahead is None else x.ahead)
        with f.loop(0, unrolled, self.multiplier.unroll, totals) as k:
            if x.ahead is not None:
                self._prefetch(totals[-1], x.pace)
                totals[-1] = totals[-1].offset(x.pace, "i8")
            if x.second is not None:
                self._stream(panels, k)
            for extra in range(self.multiplier.unroll):
                step(k, extra)
        totals.pop()
        if (unrolled < x.steps) is not False:
            with f.loop(unrolled, x.steps, 1, totals) as k:
                step(k, 0)
        output, by_place = Matrix(x.sums, x.sums_stride), dict(zip(places, totals, strict=True))
        totals, addresses = [], []
        for panel, row in itertools.product(range(len(panels)), range(tile.rows)):
            line, column = output.at(panel * HALF_ROWS + row), 0
            for total in multiplier.sums([by_place[panel, row, each] for each in columns]):
                totals.append(total)
                addresses.append(line.at(0, column).address)
                column += total.lanes
        if x.adds is not False:
            with f.when(x.adds, totals):
                for n, address in enumerate(addresses):
                    totals[n] += read(address, element, totals[n].lanes)
        for total, address in zip(totals, addresses, strict=True):
            write(address, total)
