"""The schedules of map, row and serial kernels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from jitnn.codegen.cpu import analysis
from jitnn.codegen.cpu.analysis import (
    cost,
    is_contiguous,
    points,
    run_stride,
    scattered,
    task_count,
)
from jitnn.codegen.cpu.arithmetic import element_of
from jitnn.codegen.cpu.builder import Int, Value, ceil_div, least
from jitnn.codegen.cpu.frame import Frame
from jitnn.codegen.cpu.memory import read
from jitnn.codegen.cpu.microkernel import Matrix
from jitnn.codegen.cpu.point import Point
from jitnn.codegen.cpu.reduction import CHAINS, reduce
from jitnn.codegen.cpu.rewrites import merge_axes, split_at_seams
from jitnn.codegen.cpu.staging import Span, transpose
from jitnn.ir import sizes
from jitnn.ir.dtypes import BOOL
from jitnn.ir.index import Size, Var, flatten
from jitnn.ir.kernel import MapKernel, RowKernel, SerialKernel, Store
from jitnn.ir.scalar import Hole, Load, Reduce, Scalar
from jitnn.ir.terms import Term, substitute, walk

_TILE_ROWS, _TILE_COLUMNS = 128, 128
_TURNS = 4
_KEPT_ROW = 1 << 16
"""The longest row whose costly values are kept between passes rather than computed again."""


def _shared_runs(
    frame: Frame, axes: Sequence[Var], width: int
) -> Iterator[tuple[Point, Value, Value]]:
    """This call's share of the grid: a point of the outer axes, and a range of the last."""
    origin = Point(frame)
    *extents, last = [origin.index(axis.extent) for axis in axes]
    for outer, low, high in frame.share([*extents, ceil_div(last, width)]):
        stop = frame.function.lift(least(high * width, last))
        yield origin.at(dict(zip(axes[:-1], outer, strict=True))), low * width, stop


def _vectors(
    point: Point, axis: Var, widths: Sequence[int], start: Int = 0, stop: Int | None = None
) -> Iterator[Point]:
    """Vectors of the first of `widths` as far as they go, and then of the second, if any."""
    stop = point.index(axis.extent) if stop is None else stop
    for width in widths[:-1]:
        end = stop - stop % width
        yield from point.sweep(axis, width, start, end, whole=True)
        start = end
    yield from point.sweep(axis, widths[-1], start, stop)


def _shared_points(frame: Frame, axes: Sequence[Var], widths: Sequence[int]) -> Iterator[Point]:
    """This call's share of the grid, in vectors along the last axis."""
    if not axes:
        for _ in frame.share([]):
            yield Point(frame)
        return
    last = axes[-1]
    if len(axes) > 1 and isinstance(last.extent, int) and last.extent <= 4 * widths[0]:
        # A short axis is not worth cutting up, and whole it has static bounds.
        runs: Iterator[tuple[Point, Any, Any]] = (
            (point, 0, last.extent) for point in _shared_points(frame, axes[:-1], [1])
        )
    else:
        runs = _shared_runs(frame, axes, widths[0])
    for point, start, stop in runs:
        yield from _vectors(point, last, widths, start, stop)


def _widths(frame: Frame, axis: Var, stores: Sequence[Store]) -> list[int]:
    """Several vectors at once hide the latency of reductions, and of short loops' overhead."""
    lanes = frame.machine.lanes
    terms = walk(stores)
    reduces = any(isinstance(term, Reduce) for term in terms)
    work = cost(stores)
    if not reduces and isinstance(work, int) and work > 300:
        return [lanes]
    chained = reduces or any(map(analysis.is_costly, terms))
    for wide in (lanes * CHAINS, lanes * 2) if chained else (lanes * 2,):
        if scattered(stores, axis, wide) or (isinstance(axis.extent, int) and axis.extent < wide):
            continue
        if isinstance(axis.extent, int) and axis.extent % wide == 0:
            return [wide]
        return [wide, lanes]
    return [lanes]


def _crossing(
    axes: Sequence[Var], stores: Sequence[Store], lanes: int
) -> tuple[Var, list[Load]] | None:
    """An outer axis, and the loads that are contiguous along it rather than along the last."""
    long = [axis for axis in axes if not isinstance(axis.extent, int) or axis.extent >= lanes]
    if len(long) < 2 or long[-1] is not axes[-1]:
        return None
    loads = [t for t in walk(stores, lambda t: not isinstance(t, Reduce)) if isinstance(t, Load)]
    loads = [
        load for load in loads if run_stride(load.offset, axes[-1], lanes) not in (-1, 0, 1, 2)
    ]
    for axis in reversed(long[:-1]):
        crossing = [x for x in loads if x.dtype != BOOL and is_contiguous([x], axis, 1)]
        if crossing:
            return axis, crossing
    return None


def _map_in_tiles(
    frame: Frame, axes: Sequence[Var], stores: Sequence[Store], across: Var, loads: Sequence[Load]
) -> None:
    """Transposes a tile of each of `loads` into scratch memory, and reads them from there."""
    f, origin, lanes, last = frame.function, Point(frame), frame.machine.lanes, axes[-1]
    others = [axis for axis in axes[:-1] if axis is not across]
    height, width = origin.index(across.extent), origin.index(last.extent)
    grid = [origin.index(axis.extent) for axis in others]
    grid += [ceil_div(height, _TILE_ROWS), ceil_div(width, _TILE_COLUMNS)]
    for (*outer, band), first, stop in frame.share(grid):
        point = origin.at(dict(zip(others, outer, strict=True)))
        rows = Span(across, band * _TILE_ROWS, least((band + 1) * _TILE_ROWS, height))
        with f.loop(first * _TILE_COLUMNS, stop * _TILE_COLUMNS, _TILE_COLUMNS) as column:
            columns = Span(last, column, least(column + _TILE_COLUMNS, width))
            tiles = {}
            for load in loads:
                stride = _TILE_COLUMNS + 16
                address = frame.scratch(_TILE_ROWS * stride, load.dtype.itemsize)
                tiles[load] = Matrix(address, stride, element_of(load.dtype))
                transpose(point, partial(Point.value, root=load), rows, columns, tiles[load])
            with f.loop(0, rows.length) as row:
                for at in point.at({across: rows.start + row}).sweep(last, lanes, *columns[1:]):
                    place = row, at.index(last) - column
                    known = {
                        x: read(t.at(*place).address, t.element, lanes) for x, t in tiles.items()
                    }
                    at.given(known).store(stores)


def map_kernel(frame: Frame, kernel: MapKernel) -> Size:
    work: Size = 0
    for nest in split_at_seams(kernel.axes, kernel.stores):
        axes, stores = merge_axes(*nest)
        if crossing := _crossing(axes, stores, frame.machine.lanes):
            _map_in_tiles(frame, axes, stores, *crossing)
        else:
            widths = _widths(frame, axes[-1], stores) if axes else []
            for point in _shared_points(frame, axes, widths):
                point.store(stores)
        work += points(axes) * cost(stores)
    return task_count(work, frame.machine.lanes)


def _each_point(point: Point, axes: Sequence[Var]) -> Iterator[Point]:
    if not axes:
        yield point
        return
    with point.function.loop(0, point.index(axes[0].extent)) as index:
        yield from _each_point(point.at({axes[0]: index}), axes[1:])


def _worth_keeping(reduction: Reduce, later: Any, lanes: int) -> Scalar | None:
    """The largest costly part of a reduction's body that is needed again."""
    axes = set(reduction.axes)
    needed = set(walk([later], lambda term: term is not reduction))

    def is_costly(term: Term) -> bool:
        gathers = isinstance(term, Load) and scattered([term], reduction.axes[-1], lanes) > 0
        costly = gathers or analysis.is_costly(term)
        return costly and not axes.isdisjoint(term.free)

    for term in reversed(walk([reduction.body])):
        if isinstance(term, Scalar) and term in needed and any(map(is_costly, walk([term]))):
            return term
    return None


def _reduce_row(
    point: Point, kernel: RowKernel
) -> tuple[Point, tuple[Store, ...], tuple[Store, ...]]:
    """Computes the reductions in order. Gives the stores, with holes in their place."""
    frame, rest = point.frame, (kernel.row_stores, kernel.stores)
    while pending := [term for term in walk([rest]) if isinstance(term, Reduce)]:
        reduction = pending[0]
        hole = Hole(f"reduction{len(point.known)}", reduction.dtype)
        replacements: dict[Term, Scalar] = {reduction: hole}
        stores = []
        kept = None if point.lanes else _worth_keeping(reduction, rest, frame.machine.lanes)
        if kept is not None and sizes.at_most(length := points(kernel.inner), _KEPT_ROW):
            row = frame.scratch_buffer(kept.dtype, length if isinstance(length, int) else _KEPT_ROW)
            offset = flatten(kernel.inner, [axis.extent for axis in kernel.inner])
            stores.append(Store(row, offset, kept))
            replacements[kept] = Load(row, offset, ())
        point = point.given({hole: reduce(point, reduction, stores)})
        rest = substitute(rest, replacements)
    return point, *rest


def row_kernel(frame: Frame, kernel: RowKernel) -> Size:
    lanes, outer, inner = frame.machine.lanes, kernel.outer, kernel.inner
    everything = kernel.row_stores + kernel.stores
    length = points(inner)
    side_by_side = bool(outer) and (
        scattered(everything, outer[-1], lanes) < scattered(everything, inner[-1], lanes)
        or (isinstance(length, int) and length <= lanes // 2)
    )
    widths = _widths(frame, outer[-1], everything) if side_by_side else [1]
    for row in _shared_points(frame, outer, widths):
        row, row_stores, stores = _reduce_row(row, kernel)
        row.store(row_stores)
        if stores and side_by_side:
            for point in _each_point(row, inner):
                point.store(stores)
        elif stores:
            for line in _each_point(row, inner[:-1]):
                for point in _vectors(line, inner[-1], _widths(frame, inner[-1], stores)):
                    point.store(stores)
    passes = [term.body for term in kernel.terms if isinstance(term, Reduce)]
    holes = {term: Hole("", term.dtype) for term in kernel.terms if isinstance(term, Reduce)}
    work = sum(cost([substitute(x, holes)]) for x in [*passes, kernel.stores])
    return task_count(points(outer) * (length * work + 50 * lanes), lanes) if outer else 1


def serial_kernel(frame: Frame, kernel: SerialKernel) -> Size:
    width, lanes, stores = frame.machine.lanes, kernel.lanes, kernel.stores
    if lanes and all(run_stride(store.offset, lanes[-1], width) == 1 for store in stores):
        for outer, start, stop in _shared_runs(frame, lanes, width):
            for step in _each_point(outer, kernel.steps):
                for point in step.sweep(lanes[-1], width, start, stop):
                    point.store(stores)
    elif lanes:
        # Neighbouring lanes take turns, so that one need not wait for its own last store.
        f, width = frame.function, 1
        for outer, start, stop in _shared_runs(frame, lanes, 1):
            with f.loop(start, stop, _TURNS) as first:
                for step in _each_point(outer, kernel.steps):
                    with f.loop(first, least(first + _TURNS, stop)) as lane:
                        step.at({lanes[-1]: lane}).store(stores)
    else:
        for only in _shared_points(frame, [], []):
            for point in _each_point(only, kernel.steps):
                point.store(stores)
    return task_count(points(lanes + kernel.steps) * cost(stores), width) if lanes else 1
