"""Matrix products and convolutions.

A unit of work is a block of rows times a panel of columns. The block of the left operand stays in
the second-level cache while panels pass it, and each panel is fetched during the one before.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, TypeGuard

from jitnn.codegen.cpu.analysis import (
    accesses,
    has_lookup,
    is_contiguous,
    is_costly,
    points,
    run_stride,
    task_count,
)
from jitnn.codegen.cpu.arithmetic import element_of
from jitnn.codegen.cpu.builder import Condition, Int, Value, ceil_div, least, most, select
from jitnn.codegen.cpu.convolution import split_depth
from jitnn.codegen.cpu.direct_windows import DirectWindows, as_direct_windows
from jitnn.codegen.cpu.frame import Frame
from jitnn.codegen.cpu.machine import Machine
from jitnn.codegen.cpu.memory import LINE_BYTES, UNCACHED, prefetch, read, write
from jitnn.codegen.cpu.microkernel import HALF_ROWS, Matrix, Microkernel, Prefetch
from jitnn.codegen.cpu.multipliers import DOT_COLUMNS, ROWS, FloatRuns, Multiplier, multiplier_of
from jitnn.codegen.cpu.point import Point, evaluate
from jitnn.codegen.cpu.staging import Left, Right, Span, interleaved
from jitnn.codegen.cpu.transposed_epilogue import as_transposed_epilogue
from jitnn.ir import index
from jitnn.ir.dtypes import I32
from jitnn.ir.index import Size, Var, free_variables, stride
from jitnn.ir.kernel import MatmulKernel, Store
from jitnn.ir.scalar import Call, Load, Scalar
from jitnn.ir.terms import Term, substitute, walk

_DEPTH_BLOCK = 1024
_LEFT_FLOATS = 48 << 10
"""With the waiting sums and two panels, this fits a second-level cache of 512 KiB."""
_SUM_FLOATS = 32 << 10
_SMALL_PANEL = 8 << 10
_MAX_TILES = 32
_UNROLLED_TAPS = 27
RUN = 8
"""Steps of the depth for which a right operand is evaluated together."""
_MANY_WEIGHTS = 1 << 16
"""Enough to give every thread work, even with one row."""


def _round_up(x: int, multiple: int) -> int:
    return x + -x % multiple


def is_narrow(columns: Size) -> bool:
    """Whether weights are stored by columns, for dot products, rather than in panels."""
    return isinstance(columns, int) and columns <= DOT_COLUMNS


def as_stored(machine: Machine, kernel: MatmulKernel) -> MatmulKernel:
    """With `packed` only where the weights lie in panels."""
    if not is_narrow(kernel.column.extent) or isinstance(multiplier_of(machine, kernel), FloatRuns):
        return kernel
    return kernel.changed(packed=False)


def packed_address(point: Point, kernel: MatmulKernel, panel: Int, k: Int) -> Value:
    weights, multiplier = kernel.right, multiplier_of(point.frame.machine, kernel)
    width = multiplier.panel_width(kernel.column.extent)
    assert isinstance(weights, Load)
    start = point.at({kernel.column: 0, kernel.depth: 0}).address(weights.buffer, weights.offset)
    groups = ceil_div(point.index(kernel.depth.extent), multiplier.group) + bool(multiplier.shift)
    return start.offset(
        (panel * (groups * multiplier.group) + k) * width, element_of(weights.dtype)
    )


def _unshifted(frame: Frame, kernel: MatmulKernel, shift: int, width: int) -> MatmulKernel:
    """Takes the left operand's shift out of the results, by the sums that end each panel."""
    weights, total = kernel.right, kernel.accumulator
    assert isinstance(weights, Load)
    words = frame.alias(weights.buffer, I32)
    offset = substitute(weights.offset, {kernel.depth: 0}) // 4
    sums = Load(words, offset + index.ceil_div(kernel.depth.extent, 4) * width, ())
    excess = sums * shift
    # Joined with the zero point's share, it is worked out once for all the rows.
    shares = [x.operands[1] for x in walk(kernel.stores) if _subtracts_from(x, total)]
    moves = {total - x: total - (x + excess) for x in shares if total not in walk([x])}
    return kernel.changed(stores=substitute(kernel.stores, {total: total - excess, **moves}))


def _subtracts_from(term: Term, minuend: Scalar) -> TypeGuard[Call]:
    return isinstance(term, Call) and term.function == "sub" and term.operands[0] is minuend


def few_tasks(kernel: MatmulKernel, machine: Machine) -> Size:
    """For schedules in which each task prepares its part of the left operand again."""
    outputs = points([kernel.batch, kernel.row, kernel.column])
    return index.ceil_div(outputs, 1 << 15) + machine.threads - 1


class _LeftBlock(NamedTuple):
    matrix: Matrix
    starts: Value | None = None
    """With direct windows, what `prepare` gave. The matrix then holds only the staged tiles."""


class Matmul:
    staged_depth = 256
    """A panel that has to be staged should serve more rows, so it is shorter."""
    runs_tiles = True

    def __init__(self, frame: Frame, kernel: MatmulKernel, multiplier: Multiplier) -> None:
        self.frame, self.kernel, self.f = frame, kernel, frame.function
        self.origin, self.multiplier = Point(frame), multiplier
        self.lanes, group = frame.machine.lanes, 4 // multiplier.left.itemsize
        self.width = multiplier.panel_width(kernel.column.extent)
        if kernel.packed and multiplier.shift:
            self.kernel = _unshifted(frame, kernel, multiplier.shift, self.width)
        self.left = Left(multiplier, kernel.left, kernel.row, kernel.depth)
        self.right = Right(multiplier, kernel.right, self.width)
        packed = kernel.right.dtype if kernel.packed else None
        self.micro = Microkernel(multiplier, self.width, kernel.row.extent, packed)
        self.rows, self.columns, self.depth = (
            self.origin.index(var.extent) for var in (kernel.row, kernel.column, kernel.depth)
        )
        self.depth_block = group * (_DEPTH_BLOCK if kernel.packed else self.staged_depth)
        if isinstance(self.depth, int):
            blocks = -(-self.depth // self.depth_block)
            self.depth_block = _round_up(-(-self.depth // blocks), 16 * multiplier.group)
        self.one_pass = isinstance(self.depth, int) and self.depth <= self.depth_block
        self.has_whole_runs = isinstance(self.depth, int) and self.depth % RUN == 0
        self.tiles = min(_LEFT_FLOATS * group // (ROWS * self.depth_block), _MAX_TILES)
        if isinstance(self.rows, int):
            self.tiles = min(self.tiles, -(-self.rows // ROWS))
        self.windows: DirectWindows | None = None
        if self.runs_tiles and self.left.row_stride is None:
            self.windows = as_direct_windows(frame, kernel, multiplier)
        self.transposed = (
            as_transposed_epilogue(self.kernel, self.lanes) if self.runs_tiles else None
        )
        self.keeps_sums = not self.one_pass or self.transposed is not None
        """Whether those of all the tiles of a block wait for a later pass or for the epilogue."""

    def emit(self) -> Size:
        kernel = self.kernel
        batches = self.origin.index(kernel.batch.extent)
        tiles, panels = ceil_div(self.rows, ROWS), ceil_div(self.columns, self.width)
        # Each block reads every panel, so short ones are made only to give all threads some work.
        needed, balanced = (
            ceil_div(n * self.frame.machine.threads, batches * panels) for n in (1, 4)
        )
        blocks = most(least(tiles, needed), least(tiles // 4, balanced))
        blocks = most(blocks, ceil_div(tiles, self.tiles))
        for (batch, block), first, last in self.frame.share([batches, blocks, panels]):
            start, stop = (tiles * (block + i) // blocks * ROWS for i in (0, 1))
            rows = Span(kernel.row, start, least(stop, self.rows))
            self.block(self.origin.at({kernel.batch: batch}), rows, first, last)
        weights = kernel.column.extent * kernel.depth.extent
        staged = self.left.row_stride is None
        if staged and isinstance(weights, int) and weights >= _MANY_WEIGHTS:
            return few_tasks(kernel, self.frame.machine)
        outputs = kernel.batch.extent * (kernel.row.extent + 8) * kernel.column.extent
        return task_count(outputs * (kernel.depth.extent + 8), self.lanes)

    @property
    def _is_one_panel(self) -> bool:
        return isinstance(self.columns, int) and self.columns <= self.width

    @property
    def _is_one_small_panel(self) -> bool:
        """Then nothing follows it, and prefetching would only take the slots of a tile's loads."""
        return (
            self._is_one_panel and self.one_pass and self.depth_block * self.width <= _SMALL_PANEL
        )

    def _columns(self, panel: Value) -> Span:
        start = panel * self.width
        return Span(self.kernel.column, start, least(start + self.width, self.columns))

    def _depths(self) -> Iterator[Span]:
        if self.one_pass:
            yield Span(self.kernel.depth, 0, self.depth)
            return
        with self.f.loop(0, self.depth, self.depth_block) as k:
            yield Span(self.kernel.depth, k, least(k + self.depth_block, self.depth))

    def block(self, point: Point, rows: Span, first: Value, last: Value) -> None:
        """With one pass over the depth, sums go straight to the epilogue. Else they wait."""
        f, height = self.f, self.tiles * ROWS
        group = 1 << 40 if self.one_pass else _SUM_FLOATS // (height * self.width)
        kept = (1 if self.one_pass else group) * height + self.lanes if self.keeps_sums else ROWS
        waiting = self.frame.scratch(kept * self.width + self.lanes)
        with f.loop(first, last, group) as start:
            stop = least(start + group, last)
            for depths in self._depths():
                left = self._tiles(point, rows, depths)
                with f.loop(start, stop) as panel:
                    sums = Matrix(waiting, self.width, self.multiplier.total)
                    if not self.one_pass:
                        sums = sums.at((panel - start) * height)
                    self._panel(point, left, rows, depths, panel, (start, stop), sums)

    def _panel(
        self,
        point: Point,
        left: _LeftBlock,
        rows: Span,
        depths: Span,
        panel: Value,
        group: tuple[Value, Int],
        sums: Matrix,
    ) -> None:
        """One of a `group` of panels, which go through the depth together."""
        f, kernel, columns = self.f, self.kernel, self._columns(panel)
        finishes, adds, onward = depths.stop >= self.depth, depths.start > 0, panel + 1 < group[1]
        following = (
            select(onward | finishes, panel + 1, group[0]),
            select(onward, depths.start, select(f.lift(finishes), 0, depths.stop)),
        )
        if kernel.packed:
            right = packed_address(point, kernel, panel, depths.start)
        else:
            right = self._staged_right(point, depths, columns)
        start = None
        if self.multiplier.shift and not kernel.packed:
            start = self.frame.scratch(self.width)
            self.micro.undo_shift(right, depths.length, start)
        # With few rows, every other panel is multiplied along with the one before it.
        few = kernel.packed and not self._is_one_panel and self.rows <= HALF_ROWS
        if few is not False:
            second = (panel - group[0]) & 1
            with f.when(second.equals(0) & few):
                other = packed_address(
                    point, kernel, select(onward, panel + 1, panel), depths.start
                )
                self.micro.multiply_two(
                    left.matrix, rows.length, (right, other), depths.length, sums, adds
                )
            before = 0 if self.one_pass else self.tiles * ROWS
            sums = sums.at(select(f.lift(few), second, 0) * (HALF_ROWS - before))
        with f.loop(0, rows.length, ROWS) as row:
            count, parts = least(rows.length - row, ROWS), ceil_div(rows.length, ROWS)
            tile = Span(rows.var, rows.start + row, rows.start + row + count)
            own = sums.at(row) if self.keeps_sums else sums
            factors, offsets = left.matrix.at(row), None
            if self.windows and left.starts is not None:
                factors, offsets = self.windows.tile(left.starts, row, depths, factors)
            ahead = None
            if kernel.packed and not self._is_one_small_panel:
                ahead = Prefetch(packed_address(point, kernel, *following), row // ROWS, parts)
            elif not kernel.packed:
                each = ceil_div(depths.length, parts)
                self._fetch_right(point, following[0], following[1] + row // ROWS * each, each)
            self._fetch_for_epilogue(point, tile, columns, finishes)
            self._fetch_left(left.matrix.at(row + ROWS), depths, panel.equals(group[0]))
            if few is not True:
                with f.when(True if few is False else ~few):
                    for used in self.micro.used_columns(f, kernel.column.extent, columns.length):
                        operands = factors, count, right, depths.length
                        self.micro.multiply(*operands, own, adds, ahead, used, start, offsets)
            if self.transposed is None:
                with f.when(finishes):
                    self._epilogue(point, tile, columns, own)
        if self.transposed is not None:
            with f.when(finishes):
                self.transposed.emit(point, rows, columns, sums, self.tiles * ROWS)

    def _right_run(self, point: Point, start: Int) -> Iterator[Value]:
        """Indexed by whole runs, quantised weights visibly share their scales and their bytes."""
        depth = self.kernel.depth
        run = Var("depth_run", depth.extent // RUN)
        point = point.at({run: start // RUN})
        for extra in range(RUN):
            operand = substitute(self.kernel.right, {depth: run * RUN + extra})
            yield replace(self.right, operand=operand).value(point)

    def _staged_right(self, point: Point, depths: Span, columns: Span) -> Value:
        right, group = self.kernel.right, self.multiplier.group
        panel = self.right.room(self.frame, self.depth_block)
        quantised = not isinstance(right, Load) and is_contiguous([right], columns.var, self.width)
        if quantised and self.has_whole_runs:
            for at in point.sweep(columns.var, self.width, *columns[1:]):
                with self.f.loop(0, depths.length, RUN) as first:
                    lines = list(self._right_run(at, depths.start + first))
                    for n in range(0, RUN, group):
                        write(panel.at(first).at(n).address, interleaved(lines[n : n + group]))
        else:
            self.right.stage(point, depths, columns, panel)
        return panel.address

    def _fetch_left(self, tile: Matrix, depths: Span, is_new: Value) -> None:
        is_large = self.rows * self.depth > UNCACHED
        if self.left.row_stride is not None and is_large is not False:
            step = LINE_BYTES // self.multiplier.left.itemsize
            with self.f.when(is_new & is_large), self.f.loop(0, depths.length, step) as k:
                for row in range(ROWS):
                    prefetch(tile.at(row, k).address)

    def _fetch_for_epilogue(self, point: Point, rows: Span, columns: Span, due: Condition) -> None:
        """A residual's lines then arrive while the tile is multiplied."""
        if loads := self._streams([store.value for store in self.kernel.stores], rows.var):
            with self.f.when(due), self.f.loop(rows.start, rows.stop) as row:
                for load in loads:
                    self._fetch(point.at({rows.var: row, columns.var: columns.start}), load)

    def _streams(self, roots: Iterable[Any], down: Var) -> list[Load | Store]:
        """Those that run along the columns, and whose addresses are safe to work out anywhere."""
        return [
            access
            for access in accesses(roots)
            if down in free_variables([access.offset])
            and run_stride(access.offset, self.kernel.column, self.width) == 1
            and not has_lookup(access.offset)
        ]

    def _fetch(self, point: Point, access: Load | Store) -> None:
        address = point.address(access.buffer, access.offset)
        for line in range(0, self.width * access.buffer.dtype.itemsize, LINE_BYTES):
            prefetch(address.offset(line, "i8"))

    def _fetch_right(self, point: Point, panel: Value, start: Value, count: Int) -> None:
        """Prefetches `count` rows of a panel that is yet to be staged."""
        column, depth = self.kernel.column, self.kernel.depth
        for load in self._streams([self.kernel.right], depth):
            run = Var("depth_run", depth.extent)
            step = stride(substitute(load.offset, {depth: run * LINE_BYTES}), run)
            # `step` elements for each 64 steps of the depth; one prefetch a line is enough.
            skip = (
                LINE_BYTES**2 // (step * load.buffer.dtype.itemsize)
                if isinstance(step, int) and step
                else 1
            )
            with self.f.loop(start, start + count, max(skip, 1)) as k:
                self._fetch(point.at({column: panel * self.width, depth: k}), load)

    def _tiles(self, point: Point, rows: Span, depths: Span) -> _LeftBlock:
        if self.windows is None:
            return _LeftBlock(self._left(point, rows, depths))
        block = self.left.room(self.frame, self.tiles * ROWS, self.depth_block)

        def stage(tile: Span, row: Value) -> None:
            self._stage(point, tile, depths, block.at(row))

        return _LeftBlock(block, self.windows.prepare(point, rows, self.tiles, stage))

    def _left(self, point: Point, rows: Span, depths: Span) -> Matrix:
        if (matrix := self.left.in_place(point, rows, depths)) is not None:
            return matrix
        block = self.left.room(self.frame, self.tiles * ROWS, self.depth_block)
        self._stage(point, rows, depths, block)
        return block

    def _stage(self, point: Point, rows: Span, depths: Span, to: Matrix) -> None:
        if split := split_depth(self.kernel, self.kernel.channels):
            self._stage_taps(point, rows, depths, to, *split)
        else:
            self.left.stage(point, rows, depths, to)
        self.left.pad(rows, depths, to)

    def _stage_taps(
        self,
        point: Point,
        rows: Span,
        depths: Span,
        to: Matrix,
        left: Scalar,
        tap: Var,
        channel: Var,
    ) -> None:
        """A convolution's padding tests and addresses are worked out once for each tap."""
        f, taps, channels = self.f, point.index(tap.extent), point.index(channel.extent)
        width, unrolled = self.multiplier.staged_lanes, 0
        if self.one_pass and isinstance(taps, int) and isinstance(channels, int):
            if channels <= 4 * width:
                width = 1 << (channels - 1).bit_length()
            # A partial vector spills into the next tap's place, which must be written after it.
            if taps <= _UNROLLED_TAPS and (channels <= width or channels % width == 0):
                unrolled = taps
        aligned = self.one_pass or index.exact_quotient(channel.extent, width) is not None

        def copy(at: Point, row: Value, number: Int) -> None:
            line = to.at(row - rows.start, at.index(channel)).at(
                0, number * channels - depths.start
            )
            write(line.address, replace(self.left, operand=left).value(at.at({tap: number})))

        with f.loop(rows.start, rows.stop) as row:
            here = point.at({rows.var: row})
            if unrolled:
                for at in here.sweep(channel, width):
                    for number in range(unrolled):
                        copy(at, row, number)
            else:
                for (position,), *span in self.frame.runs([taps, channels], *depths[1:]):
                    low, high = (0, channels) if self.one_pass else span
                    for at in here.sweep(channel, width, low, high, aligned=aligned):
                        copy(at, row, position)

    def _epilogue(self, point: Point, rows: Span, columns: Span, sums: Matrix) -> None:
        stores = self.kernel.stores
        # The phases of a transposed convolution lie in runs that a narrower vector may fit.
        moving = [x for x in accesses(stores) if rows.var in free_variables([x.offset])]
        widths = [n for n in (32, 16, 8, 4) if n <= min(self.width, 2 * self.lanes)] or [1]
        width = min(
            widths, key=lambda n: sum(run_stride(x.offset, columns.var, n) is None for x in moving)
        )
        together = 2 if any(map(is_costly, walk(stores))) else 1
        for vector in point.sweep(columns.var, width, *columns[1:]):
            column = vector.index(columns.var) - columns.start
            with self.f.loop(0, rows.length, together) as first:
                points = []
                for n in range(together):
                    row = least(first + n, rows.length - 1) if n else first
                    total = read(sums.at(row, column).address, sums.element, width)
                    place = vector.at({rows.var: rows.start + row})
                    points.append(place.given({self.kernel.accumulator: total}))
                evaluate(points, [store.value for store in stores])
                for place in points:
                    place.store(stores)
