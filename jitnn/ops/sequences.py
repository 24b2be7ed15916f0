"""Operations that count or order the positions along an axis."""

from __future__ import annotations

import math
from collections.abc import Callable

from jitnn.ir.errors import ShapeError
from jitnn.ir.index import Size
from jitnn.ops import elementwise as ew
from jitnn.ops import views
from jitnn.ops.builder import known
from jitnn.ops.creation import arange, coordinates
from jitnn.ops.indexing import as_positions, cumulative, take, take_along_axis
from jitnn.ops.rearranging import flatten
from jitnn.ops.rules import axis_of
from jitnn.ops.sorting import Groups, argsort, equal_rows, inverse_permutation
from jitnn.ops.tensor import Tensor


def float_range(first: Tensor, end: Tensor, step: Tensor) -> Tensor:
    span = known(((end - first) / step).reshape(())).item()
    if not math.isfinite(span):
        raise ShapeError(f"a range needs a finite number of steps, not {span}")
    return arange(math.ceil(span), dtype=first.dtype) * step + first


def running(function: str, x: Tensor, axis: int, exclusive: int, reverse: int) -> Tensor:
    """Totals by "add" or "mul". An `exclusive` one leaves its own element out."""
    if exclusive:
        step = -1 if reverse else 1
        x = views.pad_axis(x, axis, step, -step, int(function == "mul"))
    return cumulative(function, x, axis, bool(reverse))


def reverse_sequences(x: Tensor, lengths: Tensor, batch_axis: int, time_axis: int) -> Tensor:
    """Reverses the first `lengths` steps of each sequence, and leaves the rest."""
    time = coordinates(x.shape, time_axis)
    ends = as_positions(lengths).reshape([-1 if a == batch_axis else 1 for a in range(x.ndim)])
    positions = ew.where(time < ends, ends - 1 - time, time)
    return take_along_axis(x, views.broadcast_to(positions, x.shape), time_axis)


def one_hot(indices: Tensor, count: Size, axis: int) -> Tensor:
    """One-hot booleans along a new axis. An index outside of the classes has none."""
    chosen = views.expand_dims(as_positions(indices), axis)
    return chosen == coordinates([count] * chosen.ndim, axis_of(axis, chosen.ndim))


def bucketize(x: Tensor, edges: Tensor, *, right: bool) -> Tensor:
    """Counts the edges below each value, or with `right` not above it. NaN lies beyond them all."""
    x = x[..., None]
    return ((edges <= x if right else edges < x) | ew.isnan(x)).sum(-1)


def unique(
    x: Tensor, axis: int | None, group: Callable[[Tensor], Groups]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The distinct slices along an axis, or the distinct elements; and then their `Groups`."""
    x, axis = (x.reshape(x.size), 0) if axis is None else (x, axis)
    groups = group(flatten(views.moveaxis(x, axis, 0), 1))
    return take(x, groups.first, axis), *groups


def by_first_occurrence(rows: Tensor) -> Groups:
    """Groups the equal rows of a matrix, in the order in which they first occur."""
    groups = equal_rows(rows)
    order = argsort(groups.first)
    inverse = inverse_permutation(order)[groups.inverse]
    return Groups(groups.first[order], inverse, groups.counts[order])
