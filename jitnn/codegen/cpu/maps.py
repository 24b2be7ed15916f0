"""The schedules of map and serial kernels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from jitnn.codegen.cpu.analysis import (
    cost,
    has_lookup,
    is_contiguous,
    points,
    run_stride,
    task_count,
)
from jitnn.codegen.cpu.arithmetic import element_of
from jitnn.codegen.cpu.builder import Int, ceil_div, least
from jitnn.codegen.cpu.frame import Frame
from jitnn.codegen.cpu.loops import each_point, shared_points, shared_runs, vector_widths
from jitnn.codegen.cpu.memory import UNCACHED, read
from jitnn.codegen.cpu.microkernel import Matrix
from jitnn.codegen.cpu.point import Point
from jitnn.codegen.cpu.rewrites import merge_axes, split_at_seams, split_last_axis, split_off_edges
from jitnn.codegen.cpu.staging import Span, transpose
from jitnn.codegen.cpu.windows import as_strip
from jitnn.ir.dtypes import BOOL
from jitnn.ir.index import Size, Var, stride
from jitnn.ir.kernel import MapKernel, SerialKernel, Store
from jitnn.ir.scalar import Load, Reduce
from jitnn.ir.terms import substitute, walk

_TILE_ROWS = _TILE_COLUMNS = 128
_TURNS = 4
_LONG_RUN = 1 << 12
"""In bytes."""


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


def _long_copy(axes: Sequence[Var], stores: Sequence[Store]) -> Load | None:
    """The source, if the stores only copy long runs of a tensor that is too large for a cache."""
    if not axes or len(stores) != 1 or type(source := stores[0].value) is not Load or source.when:
        return None
    run, size = axes[-1].extent, stores[0].buffer.size
    if not isinstance(run, int) or not isinstance(size, int):
        return None
    is_long = run * source.dtype.itemsize >= _LONG_RUN and size > UNCACHED and source.dtype != BOOL
    runs_on = all(stride(x.offset, axes[-1]) == 1 for x in (source, stores[0]))
    return source if is_long and runs_on else None


def _copy(frame: Frame, axes: Sequence[Var], source: Load, store: Store) -> None:
    """The C library can write whole cache lines without reading them first."""
    for outer, start, stop in shared_runs(frame, axes, frame.machine.lanes):
        point, size = outer.at({axes[-1]: start}), (stop - start) * source.dtype.itemsize
        to, of = (point.address(x.buffer, x.offset) for x in (store, source))
        frame.function.run("llvm.memcpy.p0.p0.i64", to, of, size, False)


def map_kernel(frame: Frame, kernel: MapKernel) -> Size:
    work: Size = 0
    parts = split_at_seams((list(kernel.axes), kernel.stores))
    parts = [split_last_axis(merge_axes(part), frame.machine.lanes) for part in parts]
    for axes, stores in (
        nest for part in parts for nest in split_off_edges(part, frame.machine.lanes)
    ):
        if crossing := _crossing(axes, stores, frame.machine.lanes):
            _map_in_tiles(frame, axes, stores, *crossing)
        elif (source := _long_copy(axes, stores)) is not None:
            _copy(frame, axes, source, stores[0])
        elif strip := as_strip(axes, stores, frame.machine.lanes):
            strip.emit(frame)
        else:
            widths = vector_widths(frame, axes[-1], stores) if axes else []
            for point in shared_points(frame, axes, widths):
                point.store(stores)
        work += points(axes) * cost(stores)
    return task_count(work, frame.machine.lanes)


def _last_result(kernel: SerialKernel) -> Load | None:
    """A scan's load of what its last step stored, which is zero in the first."""
    if len(kernel.steps) != 1 or len(kernel.stores) != 1:
        return None
    (step,), (store,) = kernel.steps, kernel.stores
    if store.buffer.dtype == BOOL or has_lookup(store.offset):
        return None
    last = Load(store.buffer, substitute(store.offset, {step: step - 1}), (step - 1,))
    return last if last in kernel.terms else None


def _in_order(point: Point, kernel: SerialKernel, lanes: Sequence[Mapping[Var, Int]]) -> None:
    """The lanes take turns at each step. A scan's running value stays in a register."""
    last, f = _last_result(kernel), point.function
    running = [] if last is None else [f.constant(0, element_of(last.dtype))] * len(lanes)
    for step in each_point(point, kernel.steps, running):
        for n, lane in enumerate(lanes):
            here = step.at(lane) if last is None else step.at(lane).given({last: running[n]})
            here.store(kernel.stores)
            if last is not None:
                running[n] = here.value(kernel.stores[0].value)


def serial_kernel(frame: Frame, kernel: SerialKernel) -> Size:
    width, lanes, stores = frame.machine.lanes, kernel.lanes, kernel.stores
    if lanes and all(run_stride(store.offset, lanes[-1], width) == 1 for store in stores):
        for outer, start, stop in shared_runs(frame, lanes, width):
            for step in each_point(outer, kernel.steps):
                for point in step.sweep(lanes[-1], width, start, stop):
                    point.store(stores)
    elif lanes:
        # Neighbouring lanes take turns, so that one need not wait for its own last store.
        f, width = frame.function, 1
        for outer, start, stop in shared_runs(frame, lanes, 1):
            end = stop - (stop - start) % _TURNS
            for low, high, turns in [(start, end, _TURNS), (end, stop, 1)]:
                with f.loop(low, high, turns) as first:
                    _in_order(outer, kernel, [{lanes[-1]: first + n} for n in range(turns)])
    else:
        for only in shared_points(frame, [], []):
            _in_order(only, kernel, [{}])
    return task_count(points(lanes + kernel.steps) * cost(stores), width) if lanes else 1
