"""Pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jitnn import ops
from jitnn.frontends.torch.registry import operator
from jitnn.ir import sizes
from jitnn.ir.dtypes import F64, FLOATS, compute_type
from jitnn.ir.index import Size
from jitnn.ops import Tensor
from jitnn.ops.pool_indices import max_pool_indices, side_by_side, tap_positions
from jitnn.ops.windows import Window, pool, window_for, window_means

Ints = Sequence[int]


def per_axis(given: Sequence[Any], rank: int) -> list[Any]:
    """One entry stands for every axis."""
    return list(given) * rank if len(given) == 1 else list(given)


def _pool_window(
    x: Tensor, rank: int, taps: Ints, strides: Ints, padding: Ints, gaps: Ints, ceil_mode: bool
) -> tuple[Tensor, Window]:
    """x with a batch axis, and the window that slides over it."""
    images = x if x.ndim == rank + 2 else x[None]
    given = (per_axis(listed, rank) for listed in (taps, strides or taps, padding, gaps))
    window = window_for(images, *given)
    return images, window.rounded_up(images.shape[2:]) if ceil_mode else window


def _like(x: Tensor, pooled: Tensor) -> Tensor:
    """Without the batch axis, if x has none."""
    return pooled if pooled.ndim == x.ndim else pooled[0]


def _pooling(rank: int) -> None:
    @operator(f"max_pool{rank}d_with_indices")
    def max_pool_with_indices(
        x: Tensor, taps: Ints, strides: Ints, padding: Ints, gaps: Ints, ceil_mode: bool
    ) -> list[Tensor]:
        images, window = _pool_window(x, rank, taps, strides, padding, gaps, ceil_mode)
        peaks = ops.max_pool(images, **window.pool_settings)
        positions = tap_positions(window, x.shape[-rank:])
        return [_like(x, peaks), _like(x, max_pool_indices(images, peaks, positions))]

    @operator(f"max_pool{rank}d")
    def max_pool(
        x: Tensor, taps: Ints, strides: Ints, padding: Ints, gaps: Ints, ceil_mode: bool
    ) -> Tensor:
        images, window = _pool_window(x, rank, taps, strides, padding, gaps, ceil_mode)
        return _like(x, ops.max_pool(images, **window.pool_settings))

    @operator(f"adaptive_max_pool{rank}d")
    def adaptive_max_pool(x: Tensor, counts: Sequence[Size]) -> list[Tensor]:
        peaks = images = x if x.ndim == rank + 2 else x[None]
        grids = []
        for axis, count in enumerate(map(sizes.dimension, per_axis(counts, rank)), 2):
            positions, ends = _bins(images.shape[axis], count)
            grids.append(ops.minimum(positions, ends - 1))
            peaks = ops.take(peaks, grids[-1], axis).max(axis)
        return [_like(x, peaks), _like(x, max_pool_indices(images, peaks, side_by_side(grids)))]

    @operator(f"avg_pool{rank}d")
    def average_pool(
        x: Tensor,
        taps: Ints,
        strides: Ints,
        padding: Ints,
        ceil_mode: bool,
        count_padding: bool,
        divisor: int | None = None,
    ) -> Tensor:
        if divisor is not None:
            images, window = _pool_window(x, rank, taps, strides, padding, [1], ceil_mode)
            total = pool("add", images.astype(compute_type(x.dtype)), **window.pool_settings)
            return _like(x, ops.divide(total, divisor))
        images, window = _pool_window(x, rank, taps, strides, padding, [1], False)
        images = images if x.dtype in FLOATS else images.astype(F64)
        means = window_means(images, window, ceil_mode=ceil_mode, counts_padding=count_padding)
        return _like(x, means)

    @operator(f"adaptive_avg_pool{rank}d _adaptive_avg_pool{rank}d")
    def adaptive_average_pool(x: Tensor, counts: Sequence[Size]) -> Tensor:
        axes = range(x.ndim - rank, x.ndim)
        if all(count == 1 for count in counts):
            return x.mean(axes, True)
        for axis, count in zip(axes, map(sizes.dimension, per_axis(counts, rank)), strict=True):
            x = _bin_means(ops.moveaxis(x.astype(compute_type(x.dtype)), axis, -1), count)
            x = ops.moveaxis(x, -1, axis)
        return x


def _bins(size: Size, count: Size) -> tuple[Tensor, Tensor]:
    """The positions from each bin's start on, as [taps, bins], and where the bins end."""
    bins, parts = ops.arange(count), count or 1
    taps = size // parts + (0 if sizes.equal(size % parts, 0) else 2)
    return bins * size // parts + ops.arange(taps)[:, None], ((bins + 1) * size - 1) // parts + 1


def _bin_means(x: Tensor, count: Size) -> Tensor:
    """The means of `count` bins along the last axis, which overlap unless they divide it."""
    size = x.shape[-1]
    if count == 0 or sizes.equal(size % count, 0):
        return x.reshape(*x.shape[:-1], count, size // (count or 1)).mean(-1)
    positions, ends = _bins(size, count)
    inside = ops.where(positions < ends, ops.take(x, ops.minimum(positions, size - 1), -1), 0)
    return inside.sum(-2) / (ends - positions[0]).astype(x.dtype)


for _rank in (1, 2, 3):
    _pooling(_rank)
