"""Depthwise convolution and pooling, several neighbouring pixels at a time.

One pixel needs two loads for each multiplication. Neighbours share their weights and most of their
inputs, which then stay in registers. So do the rows of a float64 or integer product.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce

from jitnn.codegen.cpu.analysis import accesses, has_lookup, points, scattered
from jitnn.codegen.cpu.arithmetic import apply
from jitnn.codegen.cpu.builder import ceil_div, least
from jitnn.codegen.cpu.frame import Frame
from jitnn.codegen.cpu.loops import each_point
from jitnn.codegen.cpu.memory import UNCACHED, prefetch
from jitnn.codegen.cpu.point import Point
from jitnn.codegen.cpu.reduction import combine
from jitnn.ir import sizes
from jitnn.ir.dtypes import F32
from jitnn.ir.index import Var
from jitnn.ir.kernel import Store
from jitnn.ir.scalar import Hole, Reduce, Scalar
from jitnn.ir.terms import substitute, walk

_PIXELS = (7, 6, 5, 4)
_DYNAMIC_PIXELS = 6
_HELD_WEIGHTS, _WIDEST_WINDOW = 13, 33
_MOST_TAPS = 1024
"""As in a matrix kernel, so many products may be summed in float32."""


@dataclass
class Strip:
    """Consecutive points of a map's last axis but one, from `start` on."""

    axes: Sequence[Var]
    start: Var
    window: Reduce
    lines: Sequence[Var]
    steps: list[list[Scalar]]
    """For each pixel, the reduction's body at each step along the axis that is not in `lines`."""
    results: list[Hole]
    stores: list[tuple[Store, ...]]

    def emit(self, frame: Frame) -> None:
        *outer, pixel, channel = self.axes
        f, origin, count = frame.function, Point(frame), len(self.steps)
        extent = origin.index(pixel.extent)
        grid = [*[origin.index(axis.extent) for axis in outer], ceil_div(extent, count)]
        # Strips down a row-major image read whole rows, which the processor foresees.
        is_across = self.window.axes[-1] not in self.lines
        is_large = is_across and origin.index(points(self.axes)) > UNCACHED
        for place, first, last in frame.share(grid):
            with f.loop(first, last) as strip:
                # The last strip overlaps the one before, and stores the same values again.
                bindings = {self.start: least(strip * count, extent - count)}
                point = origin.at(bindings | dict(zip(outer, place, strict=True)))
                for at in point.sweep(channel, frame.machine.lanes):
                    if is_large is not False:
                        with f.when(is_large):
                            self._fetch_next(at)
                    self._vector(at)

    def _fetch_next(self, point: Point) -> None:
        """The next strip's results, and the line of its inputs that no strip has read yet."""
        ahead = point.at(
            {self.start: point.function.pin(point.index(self.start)) + len(self.steps)}
        )
        ahead = ahead.at({line: point.index(line.extent) - 1 for line in self.lines})
        for bodies, stores in zip(self.steps, self.stores, strict=True):
            for access in accesses([bodies[-1], stores]):
                if self.start in access.free and not has_lookup(access.offset):
                    prefetch(ahead.address(access.buffer, access.offset))

    def _vector(self, point: Point) -> None:
        identity = point.value(self.window.identity).spread(point.frame.machine.lanes)
        function, dtype = self.window.function, self.window.dtype
        # Overlapping windows of a pooling share whole columns, each of which is combined once.
        columns = list(dict.fromkeys(body for bodies in self.steps for body in bodies))
        shares = bool(self.lines) and 3 * len(columns) <= 2 * sum(map(len, self.steps))
        shares &= len(columns) < point.frame.machine.registers
        parts = [[body] for body in columns] if shares else self.steps
        order = list(itertools.product(range(len(parts)), range(len(parts[0]))))
        if len(parts[0]) > _HELD_WEIGHTS:  # Registers then hold the inputs while the weights pass.
            order.sort(key=lambda place: place[1])
        totals = [identity] * len(parts)
        for line in each_point(point, self.lines, totals):
            for n, tap in order:
                totals[n] = combine(line, function, totals[n], parts[n][tap])
        if shares:
            total_of, both = (
                dict(zip(columns, totals, strict=True)),
                partial(apply, function, dtype),
            )
            totals = [reduce(both, [total_of[body] for body in bodies]) for bodies in self.steps]
        point = point.given(dict(zip(self.results, totals, strict=True)))
        for stores in self.stores:
            point.store(stores)


def as_strip(axes: Sequence[Var], stores: tuple[Store, ...], lanes: int) -> Strip | None:
    windows = [term for term in walk(stores) if isinstance(term, Reduce)]
    if len(windows) != 1 or len(axes) < 2:
        return None
    (window,), (*_, pixel, channel) = windows, axes
    taps = points(window.axes)
    is_short = isinstance(taps, int) and taps <= _MOST_TAPS
    if not is_short and (window.function, window.dtype) == ("add", F32):
        return None
    if scattered(stores, channel, lanes) or not {pixel, channel} <= window.free:
        return None
    counts = _PIXELS[window.dtype.itemsize > 4 :]
    count = _PIXELS[-1] if isinstance(pixel.extent, int) else _DYNAMIC_PIXELS
    if not sizes.at_most(count, pixel.extent):
        return None
    if isinstance(extent := pixel.extent, int):
        count = min((n for n in counts if n <= extent), key=lambda n: -(-extent // n) * (n + 1))
    start = Var("strip", pixel.extent - (count - 1))

    @cache
    def unrolled(across: Var | None) -> list[list[Scalar]]:
        taps = [{}] if across is None else [{across: k} for k in range(sizes.fixed(across.extent))]
        return [
            [substitute(window.body, {pixel: start + n, **tap}) for tap in taps]
            for n in range(count)
        ]

    def loads_a_step(across: Var | None) -> float:
        steps = unrolled(across)
        return len(accesses(map(tuple, steps))) / (count * len(steps[0]))

    short = [
        x for x in window.axes[::-1] if isinstance(x.extent, int) and x.extent <= _WIDEST_WINDOW
    ]
    across = min([*short, None], key=loads_a_step)
    if loads_a_step(across) > 0.75 * len(accesses([window.body])):
        return None
    lines = [axis for axis in window.axes if axis is not across]
    results = [Hole(f"pixel{n}", window.dtype) for n in range(count)]
    each = [substitute(stores, {window: hole, pixel: start + n}) for n, hole in enumerate(results)]
    return Strip(axes, start, window, lines, unrolled(across), results, each)
