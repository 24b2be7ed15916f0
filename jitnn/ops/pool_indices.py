"""Which pixels lie under a window, and which of them is the greatest."""

from __future__ import annotations

from collections.abc import Sequence

from jitnn.ir.index import Size, product
from jitnn.ir.sizes import fixed
from jitnn.ops import elementwise as ew
from jitnn.ops.builder import constant
from jitnn.ops.creation import arange
from jitnn.ops.indexing import take_at
from jitnn.ops.rules import broadcast_shape
from jitnn.ops.tensor import Tensor
from jitnn.ops.views import expand_dims
from jitnn.ops.windows import Window


def side_by_side(grids: Sequence[Tensor]) -> list[Tensor]:
    """Each axis's [taps, windows], made to broadcast together to [*taps, *windows]."""
    rank = len(grids)
    return [
        expand_dims(grid, [a for a in range(2 * rank) if a % rank != axis])
        for axis, grid in enumerate(grids)
    ]


def tap_positions(window: Window, extents: Sequence[Size]) -> list[Tensor]:
    """The pixel under each tap of each window, `side_by_side`. It may lie in the padding."""
    grids = []
    for size, taps, stride, dilation, before, after in zip(extents, *window, strict=True):
        starts = arange(-before, size + after - (taps - 1) * dilation, fixed(stride))
        grids.append(arange(taps)[:, None] * dilation + starts)
    return side_by_side(grids)


def max_pool_indices(x: Tensor, peaks: Tensor, positions: Sequence[Tensor]) -> Tensor:
    """For each window, the first row-major place in its plane with its peak, or the last NaN."""
    rank, extents = len(positions), x.shape[2:]
    taps = range(2, 2 + rank)
    clamped = [ew.clip(p, 0, size - 1) for p, size in zip(positions, extents, strict=True)]
    shape = (*x.shape[:2], *broadcast_shape(*[p.shape for p in positions]))
    under = take_at(x, (0, 1, *[None] * rank), clamped, shape)
    hit, flat = (under == expand_dims(peaks, taps)) | (under != under), constant(0)
    for position, within, size in zip(positions, clamped, extents, strict=True):
        hit, flat = hit & (position == within), flat * size + within
    return abs(ew.where(hit, ew.where(under != under, -flat, flat), product(extents)).min(taps))
