"""Where stored values lie in memory, and the order of each kernel's loops.

A value is stored in the order in which its kernel runs, so a convolution's result is
channels-last, and so is all that is computed from it. Readers get an offset function.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from jitnn.ir.dtypes import Array
from jitnn.ir.graph import Point, Shape
from jitnn.ir.index import (
    Extent,
    FloorDiv,
    Index,
    Lookup,
    Symbol,
    Var,
    flatten,
    free_variables,
)
from jitnn.ir.kernel import Store, WeightLayout
from jitnn.ir.plan import Slot
from jitnn.ir.terms import substitute, walk

Order = tuple[int, ...]
"""Axes, from the slowest in memory to the fastest."""
_REPEATS = 1, 2, 4, 8


class Storage(NamedTuple):
    slot: Slot
    offset: Callable[[Point], Index]


def row_major(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def offset_in(order: Order, shape: Shape) -> Callable[[Point], Index]:
    extents = [shape[axis] for axis in order]
    return lambda point: flatten([point[axis] for axis in order], extents)


@lru_cache(1024)
def order_of(offset: Index, point: Point) -> Order:
    """The order of `point`'s axes that walks `offset` most nearly in sequence."""
    # Stand-ins for the sizes, so that the answer is the same whichever call comes first.
    fixed: dict[Any, int] = {}
    for term in walk([offset], lambda term: not isinstance(term, Var | Lookup | Extent)):
        if isinstance(term, Var | Lookup | Symbol | Extent):
            fixed[term] = 64 if isinstance(term, Symbol | Extent) else 0
    start = substitute(offset, fixed)

    def stride(var: Var) -> float:
        """Less than 1 where several steps read each element."""
        for steps in _REPEATS:
            distance = substitute(offset, fixed | {var: steps}) - start
            assert isinstance(distance, int)
            if distance:
                return abs(distance) / steps
        return 0

    strides = {axis: stride(var) for axis, var in enumerate(point) if isinstance(var, Var)}
    axes = range(len(point))
    if all(strides.values()):
        return tuple(sorted(axes, key=lambda axis: -strides.get(axis, 1 << 62)))
    return tuple(sorted(axes, key=lambda axis: strides.get(axis) == 1))


def variables(point: Point, order: Iterable[int]) -> tuple[Var, ...]:
    return tuple(var for axis in order if isinstance(var := point[axis], Var))


@lru_cache(1024)
def coalesce(
    stores: tuple[Store, ...], axes: tuple[Var, ...], prefix: str
) -> tuple[tuple[Store, ...], tuple[Var, ...]]:
    """Merge neighbouring loops wherever no division results, and name the loops in order."""
    loops = list(axes[:1])
    for inner in axes[1:]:
        both = Var(f"{loops[-1].name}_", loops[-1].extent * inner.extent)
        split = {loops[-1]: both // inner.extent, inner: both % inner.extent}
        merged = substitute(stores, split, bound=True)
        if any(isinstance(t, FloorDiv) and both in free_variables([t]) for t in walk(merged)):
            loops.append(inner)
        else:
            stores, loops[-1] = merged, both
    named = {var: Var(f"{prefix}{number}", var.extent) for number, var in enumerate(loops)}
    return substitute(stores, named, bound=True), tuple(named.values())


def packed_layout(layout: WeightLayout, matrices: Callable[[], Array]) -> WeightLayout:
    """The one for these [batch, depth, column] matrices, which are read only if it matters."""
    if layout.if_small is None:
        return layout
    weights = matrices()
    pairs = np.add(weights[:, :-1:2], weights[:, 1::2], dtype=np.int16)
    return layout.if_small if abs(pairs).max(initial=0) <= 128 else layout


def packed_shape(batch: int, depth: int, columns: int, layout: WeightLayout) -> tuple[int, ...]:
    padded_depth = -(-depth // layout.depth_multiple) * layout.depth_multiple
    padded_depth += layout.group * layout.column_sums
    return batch, -(-columns // layout.panel), padded_depth, layout.panel


def packed(matrices: Array, shape: Sequence[int], layout: WeightLayout | None = None) -> Array:
    """[batch, depth, column] matrices as a view whose row-major order is the layout's."""
    batch, panels, depth, panel = shape
    missing = ((0, 0), (0, depth - matrices.shape[1]), (0, panels * panel - matrices.shape[2]))
    padded = np.pad(matrices, missing) if np.any(missing) else matrices
    group = layout.group if layout else 1
    if layout and layout.column_sums:
        sums = padded.sum(1, np.int32)[..., None]
        padded[:, -group:] = sums.view(np.int8).swapaxes(1, 2)
    return padded.reshape(batch, depth // group, group, panels, panel).transpose(0, 3, 1, 4, 2)
