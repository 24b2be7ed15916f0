"""A convolution's windows, multiplied where they lie in the image.

The windows of a tile of pixels are evenly spaced, unless the tile meets the padding or the end of
a line. Only those tiles are staged. A table gives each step of the depth its place in a window.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from jitnn.codegen.cpu.analysis import has_lookup, run_stride
from jitnn.codegen.cpu.builder import Value, all_of, least, select
from jitnn.codegen.cpu.frame import Frame
from jitnn.codegen.cpu.memory import read, write
from jitnn.codegen.cpu.microkernel import Matrix, Offsets
from jitnn.codegen.cpu.multipliers import ROWS, Multiplier
from jitnn.codegen.cpu.point import Point
from jitnn.codegen.cpu.staging import Span
from jitnn.ir.index import FloorDiv, Index, Var, bounds, free_variables, stride
from jitnn.ir.kernel import MatmulKernel
from jitnn.ir.scalar import Buffer, Load
from jitnn.ir.terms import substitute, walk

_MAX_DEPTH = 1 << 14
_STAGED = -1
_FEW_ROWS, _SHORT_LINE = 4 * ROWS, 2 * ROWS
"""With fewer pixels, or shorter lines, too few tiles would be spared their staging."""


class _Parts(NamedTuple):
    """An index is `start + within`, and grows by `step` from a row to the next in its line."""

    start: Index
    within: Index
    step: Index


class DirectWindows:
    def __init__(
        self, frame: Frame, depth: Var, image: Buffer, offset: _Parts, run: int, tests: list[Index]
    ) -> None:
        self.frame, self.image, self.offset, self.tests = frame, image, offset, tests
        origin, lanes, self.run = Point(frame), frame.machine.lanes, run
        assert isinstance(depth.extent, int)
        self.tables = [frame.scratch(depth.extent + lanes, 8) for _ in range(2)]
        for at in origin.sweep(depth, lanes):
            for table, x in zip(self.tables, (offset.within, depth), strict=True):
                write(table.offset(at.index(depth), "i64"), at.indices(x, "i64").spread(lanes))

    def prepare(
        self, point: Point, rows: Span, tiles: int, stage: Callable[[Span, Value], None]
    ) -> Value:
        """Stages the tiles that need it. Gives each tile's first offset, or for those `_STAGED`."""
        f, starts = self.frame.function, self.frame.scratch(tiles, 8)
        with f.loop(0, rows.length, ROWS) as row:
            first = rows.start + row
            here = point.at({rows.var: first})
            is_direct = all_of(here.holds(self.tests))
            start = select(is_direct, f.lift(here.index(self.offset.start)), _STAGED)
            write(starts.offset(row // ROWS, "i64"), start)
            with f.when(~is_direct):
                stage(Span(rows.var, f.pin(first), least(f.pin(first) + ROWS, rows.stop)), row)
        return starts

    def tile(
        self, starts: Value, row: Value, depths: Span, staged: Matrix
    ) -> tuple[Matrix, Offsets]:
        f, start = self.frame.function, read(starts.offset(row // ROWS, "i64"), "i64")
        is_staged, step = start.equals(_STAGED), Point(self.frame).index(self.offset.step)
        address = select(
            is_staged,
            staged.address,
            self.frame.addresses[self.image].offset(start, staged.element),
        )
        table = select(is_staged, self.tables[1], self.tables[0].offset(depths.start, "i64"))
        pitch = select(is_staged, f.lift(staged.stride), step)
        return Matrix(address, pitch, staged.element), Offsets(table, self.run)


def as_direct_windows(
    frame: Frame, kernel: MatmulKernel, multiplier: Multiplier
) -> DirectWindows | None:
    x, row, depth = kernel.left, kernel.row, kernel.depth
    if not isinstance(x, Load) or x.dtype != multiplier.left or kernel.channels == depth.extent:
        return None
    if (
        not isinstance(depth.extent, int)
        or depth.extent > _MAX_DEPTH
        or depth.extent % multiplier.group
    ):
        return None
    jumps = [t for t in walk([x.offset, x.when]) if isinstance(t, FloorDiv) and row in t.free]
    least_sizes = [(row.extent, _FEW_ROWS), *((jump.divisor, _SHORT_LINE) for jump in jumps)]
    if any(isinstance(size, int) and size < limit for size, limit in least_sizes):
        return None
    if any(jump.dividend is not row for jump in jumps) or any(map(has_lookup, (x.offset, *x.when))):
        return None
    within_line: dict[Any, int] = dict.fromkeys(jumps, 0)

    def parts(index: Index) -> _Parts | None:
        start = substitute(index, {depth: 0})
        step = stride(substitute(start, within_line), row)
        is_apart = free_variables([index - start]) <= {depth}
        if not is_apart or step is None or free_variables([step]):
            return None
        return _Parts(start, index - start, step)

    ends = [row.extent, *((jump + 1) * jump.divisor for jump in jumps)]
    tests = [end - row - ROWS for end in ends]
    for condition in map(parts, x.when):
        if condition is None or (limits := bounds(condition.within)) is None:
            return None
        if not isinstance(condition.step, int):
            return None
        tests.append(condition.start + limits[0] + min(condition.step, 0) * (ROWS - 1))
    if (offset := parts(x.offset)) is None:
        return None
    for run in (multiplier.group * multiplier.unroll, multiplier.group):
        if run == 1 or run_stride(offset.within, depth, run) == 1:
            return DirectWindows(frame, depth, x.buffer, offset, run, tests)
    return None
