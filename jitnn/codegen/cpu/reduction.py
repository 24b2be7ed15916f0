"""A `Reduce` at a point: in each lane by itself, or else across the lanes of a vector."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from jitnn.codegen.cpu.analysis import points, scattered
from jitnn.codegen.cpu.arithmetic import apply, pairwise
from jitnn.codegen.cpu.builder import (
    Int,
    Value,
    alike,
    ceil_div,
    fma,
    innermost,
    least,
    most,
    select,
)
from jitnn.ir.dtypes import F32, I8, I32, U8, DType
from jitnn.ir.index import Var
from jitnn.ir.scalar import Call, Cast, Reduce, Scalar
from jitnn.ir.terms import walk

if TYPE_CHECKING:
    from jitnn.codegen.cpu.point import Point

Step = Callable[["Point"], None]

CHAINS = 4
"""Independent vectors that it takes to hide the latency of an addition."""
FLOAT32_STEPS = 128
"""Longer float32 sums are cut into pieces, which are added in float64."""
_UNROLLED_STEPS = 9


def across(function: str, dtype: DType, x: Value, lanes: int = 1) -> Value:
    """Combine halves until `lanes` are left."""
    while x.lanes > lanes:
        half = x.lanes // 2
        x = apply(function, dtype, x.part(0, half), x.part(half, half))
    return x


def combine(point: Point, function: str, total: Value, body: Scalar) -> Value:
    """One step of a reduction."""
    if isinstance(body, Call) and (function, body.function) == ("add", "mul"):
        machine = point.frame.machine
        a, b = alike(*map(point.value, body.operands))
        if total.is_float:
            return fma(a, b, total)
        has_instruction = "pmaddwd" in machine.dots and a.lanes == machine.lanes
        if has_instruction and all(map(_is_widened_byte, body.operands)):
            # With one factor's upper half zero, each lane holds a single product.
            return total + pairwise(a.reinterpret("i16"), (b & 0xFFFF).reinterpret("i16"))
    return apply(function, body.dtype, total, point.value(body))


def _is_widened_byte(x: Scalar) -> bool:
    return isinstance(x, Cast) and x.dtype == I32 and x.operand.dtype in (I8, U8)


def reduce(point: Point, term: Reduce) -> Value:
    return reduce_in_one_pass(point, [term], None)[0]


def reduce_in_one_pass(point: Point, siblings: Sequence[Reduce], also: Step | None) -> list[Value]:
    """They differ only in their bodies, and none needs another. `also` is done at each step."""
    term, bodies = siblings[0], [x.body for x in siblings]
    inner = [t for t in walk(bodies) if isinstance(t, Reduce) and t.free <= term.free]
    point = point.given({t: point.value(t) for t in inner})
    if not any(map(point.varies, siblings)):
        point = point.first
    f = point.function
    # Like any pure value, it is computed outside the loops that it does not depend on.
    terms = walk(siblings)
    needs = [point.bindings[var] for var in term.free]
    needs += [point.known[t] for t in terms if t in point.known]
    scope = innermost([f.constant(0), *map(f.lift, needs)])
    if also or not point.frame.written.isdisjoint(terms):
        scope = f.scope
    with f.inside(scope):
        return _Reduction(point, siblings, also).results()


def reduce_part(point: Point, term: Reduce, part: Value, parts: int) -> Value:
    """One of `parts` about equal parts of a reduction, cut along its outermost loop."""
    reduction = _Reduction(point, [term], None)
    axis = reduction.axes[0]
    extent = point.index(axis.extent)
    grain = reduction.width * CHAINS if axis is reduction.vector_axis else 1
    size = ceil_div(extent, grain * parts) * grain
    start = part * size
    return reduction.results(start, most(start, least(start + size, extent)))[0]


class _Reduction:
    def __init__(self, point: Point, siblings: Sequence[Reduce], also: Step | None) -> None:
        self.point, self.term, self.also = point, siblings[0], also
        self.bodies = [x.body for x in siblings]
        self.axes = list(self.term.axes)
        self.vector_axis: Var | None = None
        self.width = point.lanes.width if point.lanes else 1
        lanes = point.frame.machine.lanes
        long = [a for a in reversed(self.axes) if not isinstance(a.extent, int) or a.extent >= 4]
        if point.lanes is None and long:
            self.vector_axis = min(long, key=lambda axis: scattered(self.bodies, axis, lanes))
            self.axes.sort(key=lambda axis: axis is self.vector_axis)
            self.width = lanes
        self.identity = point.value(self.term.identity)

    def results(self, start: Int = 0, stop: Int | None = None) -> list[Value]:
        totals = self._accurately(self.point, self.axes, start, stop)
        return [self._across(total, 1) for total in totals] if self.vector_axis else totals

    def _across(self, x: Value, lanes: int) -> Value:
        return across(self.term.function, self.term.dtype, x, lanes)

    def _steps(self, axes: Sequence[Var]) -> int | None:
        """How many additions each lane makes, if that is static and few."""
        count = points(axes)
        if isinstance(count, int) and self.vector_axis in axes:
            count = -(-count // self.width)
        return count if isinstance(count, int) and count <= FLOAT32_STEPS else None

    def _accurately(
        self, point: Point, axes: Sequence[Var], first: Int = 0, stop: Int | None = None
    ) -> list[Value]:
        f, axis = point.function, axes[0]
        stop = point.index(axis.extent) if stop is None else stop
        if (self.term.function, self.term.dtype) != ("add", F32) or self._steps(axes):
            return self._plainly(point, axes, first, stop)
        rest = self._steps(axes[1:])
        piece = FLOAT32_STEPS // rest if rest else 1
        piece *= self.width * CHAINS if axis is self.vector_axis else 1
        totals = [f.constant(0, "double", self.width)] * len(self.bodies)
        with f.loop(first, stop, piece, totals) as start:
            if rest:
                parts = self._plainly(point, axes, start, least(start + piece, stop))
            else:
                parts = self._accurately(point.at({axis: start}), axes[1:])
            for n, part in enumerate(parts):
                totals[n] += part.convert("fpext", "double")
        return [total.convert("fptrunc", "float") for total in totals]

    def _plainly(self, point: Point, axes: Sequence[Var], start: Int, stop: Int) -> list[Value]:
        count = len(self.bodies)
        totals = [self.identity.spread(self.width)] * count
        if (axis := self.vector_axis) is not None:
            wide = self.width * CHAINS
            long = not isinstance(axis.extent, int) or axis.extent >= 2 * wide
            if long and not scattered(self.bodies, axis, wide):
                totals += [self.identity.spread(wide)] * count
        self._loops(point, axes, start, stop, totals)
        for n, chains in enumerate(totals[count:]):
            folded = self._across(chains, self.width)
            totals[n] = apply(self.term.function, self.term.dtype, totals[n], folded)
        return totals[:count]

    def _loops(
        self, point: Point, axes: Sequence[Var], start: Int, stop: Int, totals: list[Value]
    ) -> None:
        (axis, *rest), count = axes, len(self.bodies)

        def step(inside: Point) -> None:
            if rest:
                self._loops(inside, rest, 0, inside.index(rest[0].extent), totals)
            else:
                totals[:count] = self._add(inside, totals[:count])

        if axis is self.vector_axis:
            if len(totals) > count:
                wide = totals[count].lanes
                end = stop - stop % wide
                for inside in point.sweep(axis, wide, start, end, totals, whole=True):
                    totals[count:] = self._add(inside, totals[count:])
                if isinstance(axis.extent, int) and axis.extent % wide == 0:
                    return
                start = end
            for inside in point.sweep(axis, self.width, start, stop, totals):
                step(inside)
        elif isinstance(steps := points(axes), int) and steps <= _UNROLLED_STEPS:
            assert isinstance(start, int) and isinstance(stop, int)
            for index in range(start, stop):
                step(point.at({axis: index}))
        else:
            with point.function.loop(start, stop, 1, totals) as position:
                step(point.at({axis: position}))

    def _add(self, point: Point, totals: list[Value]) -> list[Value]:
        results = list(map(partial(combine, point, self.term.function), totals, self.bodies))
        if self.also:
            self.also(point)
        if self.vector_axis is None or point.mask is None:
            return results
        return list(map(partial(select, point.mask), results, totals))
