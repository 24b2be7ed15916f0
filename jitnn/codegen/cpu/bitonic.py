"""Sorts int32 keys in scratch memory, with a bitonic network over vectors.

Each key carries its position in the low bits of a tag, so no two tags are equal and the sort is
stable. A tag is also a positive, normal float64 in the same order, because only AVX-512 has a
minimum of 64-bit integers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from jitnn.codegen.cpu.builder import Int, Value, call, ceil_div, least, most, select
from jitnn.codegen.cpu.frame import Frame
from jitnn.codegen.cpu.memory import read, write

_POSITION_BITS = 30
_BIAS = (1 << 31 + _POSITION_BITS) + (1 << 52)
_BLOCK_VECTORS = 8
"""So many are sorted in registers."""


def tags(keys: Value, positions: Value) -> Value:
    return ((keys.resize("i64") << _POSITION_BITS) + (positions + _BIAS)).bitcast("double")


def _ordered(a: Value, b: Value) -> tuple[Value, Value]:
    return select(a < b, a, b), select(b < a, a, b)


def _reversed(x: Value) -> Value:
    return x.shuffle(range(x.lanes - 1, -1, -1))


def _across_lanes(a: Value, b: Value, masks: Sequence[int]) -> list[Value]:
    """For each mask in turn, orders element i of the two vectors with element `i ^ mask`."""
    everything = range(2 * a.lanes)
    held = list(everything)

    def picked(elements: Sequence[int]) -> Value:
        return a.shuffle([held.index(i) for i in elements], b)

    for mask in masks:
        lows = [i for i in everything if i < i ^ mask]
        highs = [i ^ mask for i in lows]
        a, b = _ordered(picked(lows), picked(highs))
        held = lows + highs
    return [picked(everything[: a.lanes]), picked(everything[a.lanes :])]


def _halvings(size: int) -> list[int]:
    return [size >> n for n in range(1, size.bit_length())]


def _merged(vectors: Sequence[Value]) -> list[Value]:
    """A bitonic sequence, in order."""
    half = len(vectors) // 2
    if half == 1:
        return _across_lanes(vectors[0], vectors[1], _halvings(2 * vectors[0].lanes))
    lows, highs = zip(*map(_ordered, vectors[:half], vectors[half:]), strict=True)
    return _merged(lows) + _merged(highs)


def _sorted(vectors: Sequence[Value]) -> list[Value]:
    half = len(vectors) // 2
    if half == 1:
        runs = [2 << n for n in range(vectors[0].lanes.bit_length())]
        masks = [mask for run in runs for mask in (run - 1, *_halvings(run // 2))]
        return _across_lanes(vectors[0], vectors[1], masks)
    falling = [_reversed(x) for x in reversed(_sorted(vectors[half:]))]
    return _merged(_sorted(vectors[:half]) + falling)


class Sorter:
    def __init__(self, frame: Frame, capacity: int) -> None:
        self._function, self._lanes = frame.function, frame.machine.lanes // 2
        self._block = _BLOCK_VECTORS * self._lanes
        self._memory = frame.scratch(capacity + self._block, 8)

    def put(self, place: Int, tagged: Value) -> None:
        """A vector may overhang the capacity."""
        write(self._memory.offset(place, "double"), tagged)

    def positions(self, place: Int, lanes: int = 1) -> Value:
        """Those that the tags from `place` on carry, as int32s."""
        words = read(self._memory.offset(place, "double"), "i64", lanes)
        return words.resize("i32") & (1 << _POSITION_BITS) - 1

    def _get(self, place: Int) -> Value:
        return read(self._memory.offset(place, "double"), "double", self._lanes)

    def _doublings(self, count: Int) -> Value:
        """How often a block must double to hold so many tags."""
        f = self._function
        beyond = f.lift(most(ceil_div(count, self._block) - 1, 0))
        return 64 - call("llvm.ctlz.i64", "i64", 1, beyond, f.lift(False))

    def _in_registers(self, start: Int, stop: Int, *, bitonic: bool) -> None:
        with self._function.loop(start, stop, self._block) as first:
            places = [first + n * self._lanes for n in range(_BLOCK_VECTORS)]
            vectors = (_merged if bitonic else _sorted)([self._get(x) for x in places])
            for place, vector in zip(places, vectors, strict=True):
                self.put(place, vector)

    def _exchange(self, low: Value, high: Value, count: Int, *, mirrored: bool) -> None:
        """Orders the tags from `high` on with those from `low` on, or from `low` backwards."""
        lanes = self._lanes
        with self._function.loop(0, count, self._block) as first:
            for step in (first + n * lanes for n in range(_BLOCK_VECTORS)):
                place = low - lanes - step if mirrored else low + step
                a, b = self._get(place), self._get(high + step)
                a, b = _ordered(a, _reversed(b) if mirrored else b)
                self.put(place, a)
                self.put(high + step, _reversed(b) if mirrored else b)

    def sort(self, count: Int, wanted: Int) -> Value:
        """Puts at least the `wanted` least of `count` tags first, in order, and gives how many.

        The others stay after them. Every comparison sends the larger tag towards the end, so those
        with the missing tags up to a power of two are simply left out.
        """
        f, block = self._function, self._function.constant(self._block)
        for n in range(_BLOCK_VECTORS):
            self.put(count + n * self._lanes, f.constant(math.inf, "double", self._lanes))
        self._in_registers(0, count, bitonic=False)
        kept_levels = self._doublings(wanted)
        kept = block << kept_levels
        with f.loop(0, self._doublings(count)) as level:
            # Of two longer runs, only the first `kept` tags of each can matter.
            run, levels = block << level, f.lift(least(level, kept_levels))
            half = block << levels
            with f.loop(0, count - run, run * 2) as start:
                second, stop = start + run, least(start + least(run * 2, kept), count)
                self._exchange(start + half, second, least(half, count - second), mirrored=True)
                with f.loop(0, levels) as step:
                    gap = half >> step + 1
                    with f.loop(start, stop - gap, gap * 2) as low:
                        self._exchange(low, low + gap, least(gap, stop - gap - low), mirrored=False)
                self._in_registers(start, stop, bitonic=True)
        return f.lift(least(kept, count))
