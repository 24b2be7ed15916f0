"""Extending a tensor with its own elements."""

from __future__ import annotations

from collections.abc import Sequence

from jitnn.ir import sizes
from jitnn.ir.errors import ShapeError
from jitnn.ir.index import Size
from jitnn.ops import elementwise as ew
from jitnn.ops import views
from jitnn.ops.builder import as_tensor, op
from jitnn.ops.creation import arange
from jitnn.ops.indexing import take
from jitnn.ops.rules import axis_of
from jitnn.ops.tensor import Tensor, TensorLike

MODES = ("edge", "reflect", "symmetric", "wrap")


def folded_positions(positions: Tensor, size: Size, mode: str) -> Tensor:
    """Which element of an axis shows at integer positions that may lie beyond its ends."""
    if mode == "edge" or size == 1:
        return ew.clip(positions, 0, size - 1)
    if mode == "wrap":
        return positions % size
    repeated = int(mode == "symmetric")
    period = sizes.maximum(2 * (size - 1 + repeated), 1)
    return ew.minimum(positions % period, period - repeated - positions % period)


@op
def pad_from_edges(x: TensorLike, amounts: Sequence[Sequence[Size]], mode: str) -> Tensor:
    """As `numpy.pad` in one of `MODES`. A negative amount crops, before any padding."""
    x = as_tensor(x)
    if mode not in MODES or len(amounts) != x.ndim:
        raise ShapeError(f"{x!r} needs {x.ndim} pairs of amounts, and a mode among {MODES}")
    for axis, (before, after) in enumerate(amounts):
        end = sizes.maximum(x.shape[axis] + sizes.minimum(after, 0), 0)
        x = views.slice(x, axis, sizes.maximum(-before, 0), end)
        before, after, size = sizes.maximum(before, 0), sizes.maximum(after, 0), x.shape[axis]
        if before == 0 and after == 0:
            continue
        if (
            isinstance(before, int)
            and isinstance(after, int)
            and sizes.less(max(before, after), size)
        ):
            x = _with_margins(x, axis, before, after, mode)
        else:
            x = take(x, folded_positions(arange(-before, size + after), size, mode), axis)
    return x


def _with_margins(x: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    """Margins narrower than the axis are views, which load faster than a gather does."""
    size, skipped = x.shape[axis], int(mode == "reflect")

    def margin(width: int, at_start: bool) -> Tensor:
        taken = 1 if mode == "edge" else width
        start = skipped if at_start != (mode == "wrap") else size - skipped - taken
        part = views.slice(x, axis, start, start + taken)
        if mode == "edge":
            return views.broadcast_to(part, views.replaced(x.shape, axis, width))
        return part if mode == "wrap" else views.flip(part, [axis])

    return views.concat([margin(before, True), x, margin(after, False)], axis)


@op
def repeat(x: TensorLike, count: Size, axis: int) -> Tensor:
    """Each element `count` times in a row along an axis."""
    x = as_tensor(x)
    axis = axis_of(axis, x.ndim)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    spread = views.broadcast_to(views.expand_dims(x, axis + 1), (*before, size, count, *after))
    return spread.reshape(*before, size * count, *after)
