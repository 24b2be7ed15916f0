"""Evaluates a block of an operand into scratch memory, as float32."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jitnn.codegen.cpu.analysis import accesses, is_contiguous, run_stride
from jitnn.codegen.cpu.builder import Int, Value, least
from jitnn.codegen.cpu.memory import write
from jitnn.codegen.cpu.microkernel import Matrix
from jitnn.codegen.cpu.point import Point
from jitnn.ir.dtypes import F32
from jitnn.ir.index import Index, Var, stride
from jitnn.ir.scalar import Load, Scalar


class Span(NamedTuple):
    var: Var
    start: Int
    stop: Int

    @property
    def length(self) -> Int:
        return self.stop - self.start


def row_stride(operand: Scalar, row: Var, column: Var) -> Index | None:
    """The stride of rows, if the operand is a float32 matrix that can be read where it lies."""
    if not isinstance(operand, Load) or operand.when or operand.dtype != F32:
        return None
    return stride(operand.offset, row) if stride(operand.offset, column) == 1 else None


def in_place(point: Point, operand: Scalar, rows: Span, columns: Span) -> Matrix | None:
    step = row_stride(operand, rows.var, columns.var)
    if step is None or not isinstance(operand, Load):
        return None
    corner = point.at({rows.var: rows.start, columns.var: columns.start})
    return Matrix(corner.address(operand.buffer, operand.offset), corner.index(step))


def transposed(vectors: Sequence[Value]) -> list[Value]:
    """A square, by shuffles that stay within groups of four lanes or move whole groups."""
    count, rows = len(vectors), list(vectors)
    distance = 1
    while distance < count:
        low = [i + (count - distance) * bool(i & distance) for i in range(count)]
        for i in range(count):
            if not i & distance:
                a, b = rows[i], rows[i + distance]
                rows[i] = a.shuffle(low, b)
                rows[i + distance] = a.shuffle([pick + distance for pick in low], b)
        distance *= 2
    return rows


def transpose(
    point: Point, evaluate: Callable[[Point], Value], rows: Span, columns: Span, to: Matrix
) -> None:
    """Evaluates vectors along the rows. `to` needs room for both lengths, rounded up to vectors."""
    lanes = point.frame.machine.lanes
    with point.function.loop(columns.start, columns.stop, lanes) as column:
        sources = [least(column + lane, columns.stop - 1) for lane in range(lanes)]
        for at in point.sweep(rows.var, lanes, *rows[1:], aligned=False):
            square = [evaluate(at.at({columns.var: source})).spread(lanes) for source in sources]
            corner = to.at(at.index(rows.var) - rows.start, column - columns.start)
            for row, vector in enumerate(transposed(square)):
                write(corner.at(row).address, vector)


def stage(point: Point, operand: Scalar, rows: Span, columns: Span, to: Matrix) -> None:
    """`columns` starts at a multiple of the vector width, and `to` has room as for `transpose`."""
    f, lanes = point.function, point.frame.machine.lanes

    def copy(at: Point, row: Value) -> None:
        place = to.at(row - rows.start, at.index(columns.var) - columns.start)
        write(place.address, at.operand(operand))

    if all(run_stride(x.offset, columns.var, lanes) in (0, 1, 2) for x in accesses([operand])):
        with f.loop(rows.start, rows.stop) as row:
            for at in point.at({rows.var: row}).sweep(columns.var, lanes, *columns[1:]):
                copy(at, row)
    elif is_contiguous([operand], rows.var, 1):
        transpose(point, lambda at: at.operand(operand), rows, columns, to)
    else:
        # In this order a gather's offsets and padding tests are worked out once for all rows.
        for at in point.sweep(columns.var, lanes, *columns[1:]):
            with f.loop(rows.start, rows.stop) as row:
                copy(at.at({rows.var: row}), row)
