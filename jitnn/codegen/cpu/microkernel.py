"""The register-tiled product that matrix, convolution and attention kernels all run on."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from jitnn.codegen.cpu.arithmetic import element_of, widen
from jitnn.codegen.cpu.builder import (
    Condition,
    Function,
    Int,
    Value,
    call,
    fma,
    least,
    select,
)
from jitnn.codegen.cpu.machine import Machine
from jitnn.codegen.cpu.memory import LINE_BYTES, prefetch, read, write
from jitnn.ir.dtypes import F32, DType
from jitnn.ir.index import Size

ROWS = 6
HALF_ROWS = ROWS // 2
_UNROLL = 4
_LEAD_BYTES = 2048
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


class _Tile(NamedTuple):
    rows: int
    sure_rows: int
    """How many of them every call has."""
    columns: int
    panels: int
    prefetches: bool


def panel_width(machine: Machine, columns: Size) -> int:
    """As many vectors as leave registers for the operands, or as a narrow matrix fills."""
    width = machine.lanes * machine.registers // 8
    while isinstance(columns, int) and width > machine.lanes and columns <= width // 2:
        width //= 2
    return width


@dataclass(frozen=True)
class Microkernel:
    """Up to `ROWS` rows of a matrix, times a panel stored as [depth][width]."""

    machine: Machine
    width: int
    total_rows: Size
    """Rows are cut into full tiles and a remainder; if it is static, fewer variants are needed."""
    dtype: DType = F32
    least_parts: int = 1
    """The fewest parts that a `Prefetch` is cut into. With more, each needs fewer instructions."""
    pairs: bool = False
    """Whether the bits of each operand are two widened int8s, and those of each sum an int32."""

    def add(self, a: Value, b: Value) -> Value:
        return (a.bitcast("i32") + b.bitcast("i32")).bitcast("float") if self.pairs else a + b

    def multiply_add(self, a: Value, b: Value, total: Value) -> Value:
        if not self.pairs:
            return fma(a, b, total)
        halves = [x.spread(total.lanes).reinterpret("i16") for x in (a, b)]
        if (name := self.machine.multiplies_pairs) is None:
            # Products of int8s fit the halves.
            both = (halves[0] * halves[1]).reinterpret("i32")
            products = (both << 16 >> 16) + (both >> 16)
        else:
            products = call(name, "i32", total.lanes, *halves)
        return self.add(products, total)

    @property
    def _step_bytes(self) -> int:
        return _UNROLL * self.width * self.dtype.itemsize

    def _heights(self) -> list[int]:
        if isinstance(self.total_rows, int):
            return sorted({min(self.total_rows, ROWS), self.total_rows % ROWS or ROWS})
        vectors = self.width // self.machine.lanes
        return [h for h in (2, 4) if h * vectors >= _BUSY_SUMS] + [ROWS]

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
    ) -> None:
        """`sums = left @ right`, or `+=` if `adds`. `sums` has room for `ROWS` rows.

        `columns`, a multiple of the vector width, leaves out the rest of the panel.
        """
        columns = columns or self.width
        f = right.function
        arguments = [*left[:2], rows, right, depth, *sums[:2], adds, right, 0]
        if ahead is not None:
            pace = (self._step_bytes - 1) // ahead.parts + 1
            address = ahead.panel.offset(pace * (depth // _UNROLL) * ahead.part, "i8")
            # A lone tile is bound by memory, and fetches just ahead of itself.
            address = select(f.lift(ahead.parts > 1), address, right.offset(_LEAD_BYTES, "i8"))
            arguments[-2:] = address, pace
        heights, count = self._heights(), f.lift(rows)
        for lower, height in zip([0, *heights], heights, strict=False):
            sure = height if isinstance(self.total_rows, int) else lower + 1
            with f.when(len(heights) == 1 or (count > lower) & (count <= height)):
                self._run(f, _Tile(height, sure, columns, 1, ahead is not None), arguments)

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
        height = self.total_rows if isinstance(self.total_rows, int) else HALF_ROWS
        arguments = [*left[:2], rows, panels[0], depth, *sums[:2], adds, panels[1], 0]
        self._run(left.address.function, _Tile(height, 1, self.width, 2, False), arguments)

    def _run(self, caller: Function, tile: _Tile, arguments: list[Any]) -> None:
        """A function of its own keeps the sums in registers. Static arguments are built into it."""
        dynamic = {f"a{n}": x for n, x in enumerate(arguments) if isinstance(x, Value)}
        name = f"tile{len(caller.module.functions)}_{tile.rows}x{tile.columns * tile.panels}"
        f = Function(caller.module, name, {key: x.element for key, x in dynamic.items()})
        parameters = iter(f.parameters)
        self._define(f, tile, *[next(parameters) if isinstance(x, Value) else x for x in arguments])
        caller.run(name, *dynamic.values())

    def _define(self, f: Function, tile: _Tile, *arguments: Any) -> None:
        """`ahead` is the second panel, or else what to prefetch, `pace` bytes at each turn."""
        left, left_stride, rows, right, depth, sums, sums_stride, adds, ahead, pace = arguments
        lanes, element = self.machine.lanes, element_of(self.dtype)
        columns = range(0, tile.columns, lanes)
        # Rows past the last repeat it, so that they read nothing out of range.
        numbers = [
            row if row < tile.sure_rows else least(row, rows - 1) for row in range(tile.rows)
        ]
        starts = [number * left_stride for number in numbers]
        places = list(itertools.product(range(tile.panels), range(tile.rows), columns))
        if tile.panels > 1:
            # Registers hold the rows' factors while the columns pass, not the reverse.
            places.sort(key=lambda place: (place[0], place[2]))
        totals = [f.constant(0, "float", lanes)] * len(places)

        def step(k: Value, extra: int) -> None:
            @cache
            def vector(panel: int, column: int) -> Value:
                line = (right, ahead)[panel].offset(k * self.width, element)
                stored = read(line.offset(extra * self.width + column, element), element, lanes)
                return widen(stored, self.dtype, self.machine)

            @cache
            def factor(row: int) -> Value:
                return read(left.offset(starts[row]).offset(k).offset(extra)).spread(lanes)

            for n, (panel, row, column) in enumerate(places):
                totals[n] = self.multiply_add(factor(row), vector(panel, column), totals[n])

        # LLVM regroups unrolled integer sums, and then runs out of registers.
        unrolled = 0 if self.pairs else depth & -_UNROLL
        if not self.pairs:
            totals.append(ahead)
            with f.loop(0, unrolled, _UNROLL, totals) as k:
                if tile.prefetches:
                    for line in range(0, self._step_bytes // self.least_parts, LINE_BYTES):
                        prefetch(totals[-1].offset(line, "i8"))
                    totals[-1] = totals[-1].offset(pace, "i8")
                for extra in range(_UNROLL):
                    step(k, extra)
            totals.pop()
        if (unrolled < depth) is not False:
            with f.loop(unrolled, depth, 1, totals) as k:
                step(k, 0)
        output = Matrix(sums, sums_stride)
        addresses = [
            output.at(p * HALF_ROWS + row).at(0, column).address for p, row, column in places
        ]
        if adds is not False:
            with f.when(adds, totals):
                for n, address in enumerate(addresses):
                    totals[n] = self.add(totals[n], read(address, "float", lanes))
        for total, address in zip(totals, addresses, strict=True):
            write(address, total)
