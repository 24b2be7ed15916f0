"""Moving elements in blocks, windows and diagonals, and by tuples of indices."""

from __future__ import annotations

from collections.abc import Sequence

import jitnn.ops as ops
from jitnn.ir import sizes
from jitnn.ir.errors import ShapeError
from jitnn.ir.index import Size, product
from jitnn.ops.indexing import scatter_at, take_at
from jitnn.ops.rules import at_least, axis_of, of_rank
from jitnn.ops.tensor import Tensor


def tile(x: Tensor, counts: Sequence[Size]) -> Tensor:
    if len(counts) != x.ndim:
        raise ShapeError(f"{x!r} needs {x.ndim} repeats, not {len(counts)}")
    pairs = list(zip(counts, x.shape, strict=True))
    spread = ops.expand_dims(x, range(0, 2 * x.ndim, 2))
    repeated = ops.broadcast_to(spread, [size for pair in pairs for size in pair])
    return ops.reshape(repeated, [count * size for count, size in pairs])


def sliding_windows(x: Tensor, axis: int, length: Size, step: int = 1) -> Tensor:
    """The whole windows along an axis, which two replace: the window, and the place in it."""
    starts = ops.arange(0, x.shape[axis_of(axis, x.ndim)] - length + 1, step)
    return ops.take(x, starts[:, None] + ops.arange(length), axis)


def flatten(x: Tensor, axis: int) -> Tensor:
    """The axes before `axis` become the rows, and the rest the columns."""
    axis = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return x.reshape(product(x.shape[:axis]), product(x.shape[axis:]))


def pieces(x: Tensor, axis: int, length: Size, count: int) -> list[Tensor]:
    """Of one length, but for those that the end of the axis cuts short."""
    return [ops.slice(x, axis, n * length, (n + 1) * length) for n in range(count)]


def diagonal(x: Tensor, offset: int = 0) -> Tensor:
    """Of the last two axes. A positive offset is above the main diagonal."""
    x = x[..., max(-offset, 0) :, max(offset, 0) :]
    shape = (*x.shape[:-2], sizes.minimum(*x.shape[-2:]))
    return take_at(x, (*range(x.ndim - 1), x.ndim - 2), [], shape)


def with_diagonal(x: Tensor, values: Tensor, offset: int = 0) -> Tensor:
    """x with `values` in place of that diagonal."""
    if 0 in values.shape:
        return x
    rows = ops.arange(x.shape[-2])
    by_row = ops.take(values, ops.clip(rows + min(offset, 0), 0, values.shape[-1] - 1), -1)
    return ops.where(rows[:, None] + offset == ops.arange(x.shape[-1]), by_row[..., None], x)


def depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    """The channels are ordered (block row, block column, depth), or in mode "CRD" depth first."""
    images, channels, height, width = of_rank("the input", x, 4).shape
    at_least("the block size", 1, blocksize)
    depth, block = channels // blocksize**2, (blocksize, blocksize)
    if mode == "DCR":
        x = x.reshape(images, *block, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(images, depth, *block, height, width).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(images, depth, height * blocksize, width * blocksize)


def space_to_depth(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    images, channels, height, width = of_rank("the input", x, 4).shape
    at_least("the block size", 1, blocksize)
    rows, columns = height // blocksize, width // blocksize
    x = x.reshape(images, channels, rows, blocksize, columns, blocksize)
    x = x.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return x.reshape(images, channels * blocksize**2, rows, columns)


def _tuples(x: Tensor, indices: Tensor, batch: int) -> tuple[list[Tensor], range]:
    """The columns of `indices`, shaped to broadcast over the slices that they pick; and the axes
    of those slices, which follow the axes of the tuples."""
    count = sizes.fixed(indices.shape[axis_of(-1, indices.ndim)])
    rest = x.ndim - batch - count
    if rest < 0 or not 0 <= batch < indices.ndim:
        raise ShapeError(f"indices {indices!r} with {batch} batch axes do not fit {x!r}")
    shape = indices.shape[:-1] + (1,) * rest
    columns = [indices[..., column].reshape(shape) for column in range(count)]
    return columns, range(indices.ndim - 1, len(shape))


def gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    columns, kept = _tuples(x, indices, batch_dims)
    sources = (*range(batch_dims), *[None] * len(columns), *kept)
    return take_at(x, sources, columns, indices.shape[:-1] + x.shape[batch_dims + len(columns) :])


def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, combine: str | None) -> Tensor:
    columns, kept = _tuples(x, indices, 0)
    if not sizes.same_shape(updates.shape, indices.shape[:-1] + x.shape[len(columns) :]):
        raise ShapeError(f"updates {updates!r} do not fit indices {indices!r} into {x!r}")
    sources = (*[None] * len(columns), *kept)
    return scatter_at(x, sources, columns, updates, combine)
