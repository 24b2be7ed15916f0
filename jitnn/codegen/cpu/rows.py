"""The schedules of row kernels."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from jitnn.codegen.cpu import analysis
from jitnn.codegen.cpu.access import fetch
from jitnn.codegen.cpu.analysis import accesses, cost, points, scattered, task_count
from jitnn.codegen.cpu.arithmetic import apply, stored_element
from jitnn.codegen.cpu.builder import Value, least
from jitnn.codegen.cpu.frame import Frame
from jitnn.codegen.cpu.loops import each_point, shared_points, shared_runs, vector_widths, vectors
from jitnn.codegen.cpu.memory import read, write
from jitnn.codegen.cpu.point import Point
from jitnn.codegen.cpu.reduction import reduce_in_one_pass, reduce_part
from jitnn.ir import sizes
from jitnn.ir.dtypes import BOOL, F32
from jitnn.ir.index import Index, Size, Var, flatten, free_variables
from jitnn.ir.kernel import RowKernel, Store
from jitnn.ir.scalar import Call, Hole, Load, Reduce, Scalar
from jitnn.ir.terms import Term, substitute, walk

_LONE_ROW = 1 << 15
"""A kernel with one row longer than this cuts it into `_PARTS`, for threads to share."""
_PARTS = 64
_SHORT_ROW = 128
_BAND, _BANDED_ROW = 8, 256
"""So many rows of up to this length go through each pass together, in the first-level cache."""
_KEPT_ROW = 1 << 16
"""The longest row whose costly values are kept between passes rather than computed again."""
_MANY_PASSES = 6
"""With so many to come, any arithmetic counts as costly."""


def _worth_keeping(reduction: Reduce, later: Any, lanes: int) -> Scalar | None:
    """The largest costly part of a reduction's body that is needed again."""
    axes = set(reduction.axes)
    needed = set(walk([later], lambda term: term is not reduction))
    is_often = sum(isinstance(term, Reduce) for term in needed) >= _MANY_PASSES

    def is_costly(term: Term) -> bool:
        gathers = isinstance(term, Load) and scattered([term], reduction.axes[-1], lanes) > 0
        costly = gathers or analysis.is_costly(term) or (is_often and isinstance(term, Call))
        return costly and not axes.isdisjoint(term.free)

    for term in reversed(walk([reduction.body])):
        if isinstance(term, Scalar) and term in needed and any(map(is_costly, walk([term]))):
            return term
    return None


def _is_softmax_weight(term: Scalar, frame: Frame) -> bool:
    is_exp = isinstance(term, Call) and term.function == "exp"
    return is_exp and term.children[0] in frame.nonpositive


def _streams(kernel: RowKernel, siblings: list[Reduce]) -> list[Load | Store]:
    """Memory is idle during a costly pass over a cached row, which so fetches what comes next."""
    terms = walk([x.body for x in siblings], lambda term: not isinstance(term, Reduce))
    if not any(analysis.is_costly(x) and kernel.inner[-1] in x.free for x in terms):
        return []
    if points(kernel.outer) == 1 or not sizes.at_most(points(kernel.inner), _KEPT_ROW):
        return []
    everywhere = {*kernel.outer, *kernel.inner}
    return [x for x in accesses(kernel.fields) if free_variables([x.offset]) == everywhere]


def _in_passing(
    kernel: RowKernel, stores: list[Store], streams: list[Load | Store], ahead: int, point: Point
) -> None:
    """Does `stores`, and prefetches this row's results and the inputs of the row so far ahead."""
    point.store(stores)
    for stream in streams:
        row = kernel.outer[-1]
        fetch(point.at({row: point.index(row) + ahead * isinstance(stream, Load)}), stream)


class _Rows:
    """Those that go through each pass together: by default, the ones at a single point."""

    most = 1
    slot: Index = 0
    """Tells their scratch memory apart."""

    def __init__(self, point: Point) -> None:
        self.point = point

    def __iter__(self) -> Iterator[Point]:
        yield self.point

    def keep(self, point: Point, results: Mapping[Hole, Value]) -> None:
        """For the later passes."""
        self.point = point.given(results)


class _Band(_Rows):
    """A short row mostly waits for its reductions, unless the next rows' are under way too."""

    most = _BAND

    def __init__(self, point: Point, axis: Var, first: Value, stop: Value) -> None:
        self.point, self.slot = point, Var("slot", _BAND)
        self._axis, self._first, self._count = axis, first, least(stop - first, _BAND)
        self._results: dict[Hole, Load] = {}

    def __iter__(self) -> Iterator[Point]:
        assert isinstance(self.slot, Var)
        with self.point.function.loop(0, self._count) as slot:
            row = self.point.at({self._axis: self._first + slot, self.slot: slot})
            yield row.given({hole: row.value(x) for hole, x in self._results.items()})

    def keep(self, point: Point, results: Mapping[Hole, Value]) -> None:
        for hole in results:
            buffer = point.frame.scratch_buffer(hole.dtype, _BAND)
            point.given(results).store([Store(buffer, self.slot, hole)])
            self._results[hole] = Load(buffer, self.slot, ())


def _siblings(pending: list[Reduce]) -> list[Reduce]:
    """The first, and one more that can share its pass since they read the same."""
    first = pending[0]

    def traits(term: Reduce) -> object:
        needs = {x for x in walk([term.body]) if isinstance(x, Load | Reduce)}
        return term.function, term.dtype, term.axes, term.free, needs

    return [first, *[x for x in pending[1:] if traits(x) == traits(first)][:1]]


def _reduce_rows(rows: _Rows, kernel: RowKernel) -> tuple[tuple[Store, ...], tuple[Store, ...]]:
    """Computes the reductions in order. Gives the stores, with holes in their place."""
    frame, rest, numbers = rows.point.frame, (kernel.row_stores, kernel.stores), itertools.count()
    is_along_rows = rows.point.lanes is None
    while pending := [term for term in walk([rest]) if isinstance(term, Reduce)]:
        siblings = _siblings(pending)
        holes = [Hole(f"reduction{next(numbers)}", x.dtype) for x in siblings]
        replacements: dict[Term, Scalar] = dict(zip(siblings, holes, strict=True))
        stores = []
        later = substitute(rest, dict(zip(siblings[1:], holes[1:], strict=True)))
        kept = _worth_keeping(siblings[0], later, frame.machine.lanes) if is_along_rows else None
        if kept is not None and sizes.at_most(length := points(kernel.inner), _KEPT_ROW):
            room = length if isinstance(length, int) else _KEPT_ROW
            room += -room % frame.machine.lanes
            buffer = frame.scratch_buffer(kept.dtype, room * rows.most)
            offset = rows.slot * room + flatten(kernel.inner, [x.extent for x in kernel.inner])
            stores.append(Store(buffer, offset, kept))
            replacements[kept] = Load(buffer, offset, ())
        for reduction, hole in zip(siblings, holes, strict=True):
            body = reduction.body
            if reduction.function == "max" and body.dtype == F32:
                frame.nonpositive.add(replacements.get(body, body) - hole)
            elif reduction.function == "add" and _is_softmax_weight(body, frame):
                # The sum is from 1 to the row's length, so its reciprocal is safe.
                replacements[body / reduction] = replacements.get(body, body) * (1 / hole)
        streams = _streams(kernel, siblings) if is_along_rows else []
        also = (
            partial(_in_passing, kernel, stores, streams, rows.most) if stores or streams else None
        )
        for point in rows:
            results = reduce_in_one_pass(point, siblings, also)
            rows.keep(point, dict(zip(holes, results, strict=True)))
        rest = substitute(rest, replacements)
    return rest


def _reduce_together(frame: Frame, kernel: RowKernel) -> Iterator[tuple[Point, RowKernel]]:
    """All threads reduce parts of a lone row, and the last to finish goes on with the rest."""
    f, point = frame.function, Point(frame, dict.fromkeys(kernel.outer, 0))
    reductions = [term for term in kernel.terms if isinstance(term, Reduce)]
    reductions = [x for x in reductions if not any(type(t) is Reduce for t in walk([x.body]))]
    workspace, counter = frame.workspace(8 * _PARTS * len(reductions))

    def slot(number: int, part: Value) -> Value:
        return workspace.offset(part + number * _PARTS, "i64")

    for _, first, last in frame.share([_PARTS]):
        with f.loop(first, last) as part:
            for number, term in enumerate(reductions):
                value = reduce_part(point, term, part, _PARTS)
                write(slot(number, part), value.resize("i8") if term.dtype == BOOL else value)
        count = (last - first).resize("i32")
        earlier = f.emit("i32", 1, f"atomicrmw add {counter}, {count} acq_rel")
        with f.when((earlier + count).equals(_PARTS)):
            write(counter, count.like(0))
            totals = [point.value(term.identity) for term in reductions]
            with f.loop(0, _PARTS, 1, totals) as part:
                for number, term in enumerate(reductions):
                    value = read(slot(number, part), stored_element(term.dtype))
                    value = value.resize("i1") if term.dtype == BOOL else value
                    totals[number] = apply(term.function, term.dtype, totals[number], value)
            holes = {term: Hole(f"shared{n}", term.dtype) for n, term in enumerate(reductions)}
            stores = substitute((kernel.row_stores, kernel.stores), holes)
            known = dict(zip(holes.values(), totals, strict=True))
            yield point.given(known), RowKernel(kernel.outer, kernel.inner, *stores)


def _compute(rows: _Rows, kernel: RowKernel, side_by_side: bool = False) -> None:
    row_stores, stores = _reduce_rows(rows, kernel)
    *lines, last = kernel.inner
    for point in rows:
        point.store(row_stores)
        for line in each_point(point, kernel.inner if side_by_side else lines) if stores else ():
            widths = vector_widths(point.frame, last, stores)
            for at in [line] if side_by_side else vectors(line, last, widths):
                at.store(stores)


def _suits_a_row_in_each_lane(kernel: RowKernel, lanes: int) -> bool:
    """Where both ways read whole vectors, this one spares short rows the sum across lanes."""
    stores, length = kernel.row_stores + kernel.stores, points(kernel.inner)
    across, along = (scattered(stores, axes[-1], lanes) for axes in (kernel.outer, kernel.inner))
    fills_vectors = isinstance(rows := kernel.outer[-1].extent, int) and rows >= lanes
    longest = _SHORT_ROW if fills_vectors and not across else lanes // 2
    return across < along or (isinstance(length, int) and length <= longest)


def row_kernel(frame: Frame, kernel: RowKernel) -> Size:
    lanes, outer, inner = frame.machine.lanes, kernel.outer, kernel.inner
    everything, length = kernel.row_stores + kernel.stores, points(inner)
    holes = {term: Hole("", term.dtype) for term in kernel.terms if isinstance(term, Reduce)}
    # Passes share what is costly, and what is the same all along a row is computed once.
    passes = substitute((*[x.body for x in holes], kernel.stores), holes)
    once = {x: Hole("", x.dtype) for x in walk(passes) if type(x) is Call and not x.free}
    work = cost(substitute(passes, once)) + 4 * len(holes)
    tasks = task_count(points(outer) * (length * work + 50 * lanes), lanes)
    if points(outer) == 1 and holes and not sizes.at_most(length, _LONE_ROW):
        for point, rest in _reduce_together(frame, kernel):
            _compute(_Rows(point), rest)
        return tasks
    side_by_side = points(outer) != 1 and _suits_a_row_in_each_lane(kernel, lanes)
    is_short = isinstance(length, int) and length <= _BANDED_ROW
    if is_short and kernel.stores and points(outer) != 1 and not side_by_side:
        for point, start, stop in shared_runs(frame, outer, 1):
            with frame.function.loop(start, stop, _BAND) as first:
                _compute(_Band(point, outer[-1], first, stop), kernel)
        return tasks
    widths = vector_widths(frame, outer[-1], everything) if side_by_side else [1]
    for point in shared_points(frame, outer, widths):
        _compute(_Rows(point), kernel, side_by_side)
    return 1 if points(outer) == 1 else tasks
