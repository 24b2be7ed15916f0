"""The schedules of map, row and serial kernels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from jitnn.codegen.cpu import analysis
from jitnn.codegen.cpu.analysis import cost, points, run_stride, scattered, task_count
from jitnn.codegen.cpu.builder import Value, ceil_div, least
from jitnn.codegen.cpu.frame import Frame
from jitnn.codegen.cpu.point import Point
from jitnn.codegen.cpu.reduction import CHAINS, reduce
from jitnn.ir import sizes
from jitnn.ir.index import Size, Var, flatten
from jitnn.ir.kernel import MapKernel, RowKernel, SerialKernel, Store
from jitnn.ir.scalar import Hole, Load, Reduce, Scalar
from jitnn.ir.terms import Term, substitute, walk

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


def _shared_points(frame: Frame, axes: Sequence[Var], widths: Sequence[int]) -> Iterator[Point]:
    """Vectors along the last axis, of the first of `widths` and then of the second, if any."""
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
        for width in widths[:-1]:
            end = stop - stop % width
            yield from point.sweep(last, width, start, end, whole=True)
            start = end
        yield from point.sweep(last, widths[-1], start, stop)


def _widths(frame: Frame, axis: Var, stores: Sequence[Store]) -> list[int]:
    """Several vectors at once hide the latency of reductions, and of short loops' overhead."""
    lanes = frame.machine.lanes
    work = cost(stores)
    reduces = any(isinstance(term, Reduce) for term in walk(stores))
    if not reduces and isinstance(work, int) and work > 80:
        return [lanes]
    for wide in (lanes * CHAINS, lanes * 2) if reduces else (lanes * 2,):
        if scattered(stores, axis, wide) or (isinstance(axis.extent, int) and axis.extent < wide):
            continue
        if isinstance(axis.extent, int) and axis.extent % wide == 0:
            return [wide]
        return [wide, lanes]
    return [lanes]


def map_kernel(frame: Frame, kernel: MapKernel) -> Size:
    axes, stores = analysis.merge_axes(kernel.axes, kernel.stores)
    for point in _shared_points(frame, axes, _widths(frame, axes[-1], stores) if axes else []):
        point.store(stores)
    return task_count(points(axes) * cost(stores), frame.machine.lanes)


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
                for point in line.sweep(inner[-1], lanes):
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
    else:
        width = 1
        for lane in _shared_points(frame, lanes, [1]):
            for point in _each_point(lane, kernel.steps):
                point.store(stores)
    return task_count(points(lanes + kernel.steps) * cost(stores), width) if lanes else 1
