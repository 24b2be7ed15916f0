"""Pooling over boxes (x1, y1, x2, y2). Pairs of settings are for the height, then the width."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import jitnn.ops as ops
from jitnn.ir import sizes
from jitnn.ir.dtypes import FLOATS, I64, DType, compute_type
from jitnn.ir.errors import ShapeError
from jitnn.ir.index import product
from jitnn.ops.barriers import stored_channels_last
from jitnn.ops.builder import known_sizes
from jitnn.ops.rules import common_type, of_rank
from jitnn.ops.sampling import LINEAR, taps_around, total, weighted_pixels
from jitnn.ops.tensor import Tensor


def _bins_and_samples(values: Tensor, axis: int) -> Tensor:
    """[boxes, bins, samples] along one image axis, within [boxes, 1, *bins, *samples]."""
    return ops.expand_dims(values, (1, 3 - axis, 5 - axis))


def _scaled(boxes: Tensor, scales: Sequence[float], dtype: DType) -> Tensor:
    return (boxes.astype(dtype) * ops.constant([*scales[::-1]] * 2, dtype))[:, :, None, None]


def _check_operands(x: Tensor, boxes: Tensor, shape: Sequence[int]) -> None:
    common_type([of_rank("the images", x, 4)], FLOATS)
    if boxes.ndim != 2 or not sizes.equal(boxes.shape[1], 4):
        raise ShapeError(f"each box must have four coordinates, unlike {boxes!r}")
    if len(shape) != 2 or min(shape) < 1:
        raise ShapeError(f"the result needs a positive height and width, not {list(shape)}")


def roi_align(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    shape: Sequence[int],
    scales: Sequence[float],
    sampling: Sequence[int],
    *,
    mode: str = "avg",
    centred: bool = False,
) -> Tensor:
    """Combines bilinear samples in each bin. A `sampling` of 0 takes one for each pixel."""
    _check_operands(x, boxes, shape)
    wide = compute_type(x.dtype)
    corners = _scaled(boxes, scales, wide) - 0.5 * centred
    taps, counts, used, visible = [], [], [], []
    for axis, bins in enumerate(shape):
        start, size = corners[:, 1 - axis], x.shape[2 + axis]
        step = ops.clip(corners[:, 3 - axis] - start, None if centred else 1) / bins
        count = ops.ceil(step) if sampling[axis] <= 0 else ops.full((1, 1, 1), sampling[axis], wide)
        sample = ops.arange(known_sizes(ops.maximum(count.max(), 1).astype(I64))[0], dtype=wide)
        points = start + ops.arange(bins, dtype=wide)[:, None] * step
        points = _bins_and_samples(points + (sample + 0.5) * step / ops.maximum(count, 1), axis)
        taps.append(taps_around(ops.clip(points, 0, size - 1), LINEAR))
        counts.append(count[:, None])
        used.append(_bins_and_samples(sample < count, axis))
        visible.append((points >= -1) & (points <= size))
    # Channels share their positions. What a convolution gives has them last already.
    is_copied = not x.inputs and sizes.at_most(
        product(x.shape[2:]), boxes.shape[0] * math.prod(shape)
    )
    x = stored_channels_last(x) if is_copied else x
    terms = weighted_pixels(x.astype(wide), taps, "edge", images.reshape(-1, *[1] * 5))
    taken, seen, samples = used[0] & used[1], visible[0] & visible[1], counts[0] * counts[1]
    if mode == "avg":
        result = ops.where(taken & seen, total(terms), 0).sum((4, 5)) / ops.maximum(samples, 1)
    else:
        values = ops.where(seen, functools.reduce(ops.maximum, terms), 0)
        peaks = ops.where(taken, values, -math.inf).max((4, 5))
        result = ops.where((counts[0] > 0) & (counts[1] > 0), peaks, 0)
    return (stored_channels_last(result) if is_copied else result).astype(x.dtype)


def roi_pool(
    x: Tensor, boxes: Tensor, images: Tensor, shape: Sequence[int], scales: Sequence[float]
) -> Tensor:
    """The largest pixel that each bin touches."""
    _check_operands(x, boxes, shape)
    scaled = _scaled(boxes, scales, compute_type(x.dtype))
    corners = ops.trunc(scaled + ops.sign(scaled) * 0.5)
    covered = []
    for axis, bins in enumerate(shape):
        start = corners[:, 1 - axis]
        step = ops.maximum(corners[:, 3 - axis] - start + 1, 1) / bins
        number = ops.arange(bins, dtype=step.dtype)[:, None]
        pixel = ops.arange(x.shape[2 + axis], dtype=step.dtype) - start
        within = (pixel >= ops.floor(number * step)) & (pixel < ops.ceil((number + 1) * step))
        covered.append(_bins_and_samples(within, axis))
    pixels = ops.take(x, images.astype(I64))[:, :, None, None]
    peaks = ops.where(covered[1], pixels, -math.inf).max(5, True)
    peaks = ops.where(covered[0], peaks, -math.inf).max((4, 5))
    return ops.where(ops.any(covered[0], (4, 5)) & ops.any(covered[1], (4, 5)), peaks, 0)
