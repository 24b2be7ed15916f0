"""Operators on boxes, for object detection."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from jitnn import ops
from jitnn.frontends.onnx.registry import operator
from jitnn.frontends.onnx.types import one_size, scalar
from jitnn.ir import sizes
from jitnn.ir.dtypes import I64, compute_type
from jitnn.ir.errors import ShapeError
from jitnn.ops import Tensor
from jitnn.ops.boxes import suppress
from jitnn.ops.indexing import take_at
from jitnn.ops.sampling import LINEAR, taps_around, total, weighted_pixels
from jitnn.ops.sorting import flatnonzero, top_k, unravel


@operator("NonMaxSuppression", center_point_box=(0, 1))
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int,
) -> Tensor:
    if scores.ndim != 3 or not sizes.same_shape(boxes.shape, (*scores.shape[::2], 4)):
        raise ShapeError(f"boxes {boxes!r} and scores {scores!r} are not of one set of boxes")
    if most is None or 0 in scores.shape:
        return ops.zeros((0, 3), I64)
    images, classes, count = scores.shape
    good = scores == scores if score_threshold is None else scores > scalar(score_threshold)
    if score_threshold is not None:
        count = one_size(good.sum(-1).max())
    order = top_k(ops.where(good, scores, -math.inf), count)[1]
    a, b = boxes[..., :2], boxes[..., 2:]
    a, b = (a - b / 2, a + b / 2) if center_point_box else (a, b)
    corners = ops.concat([ops.minimum(a, b), ops.maximum(a, b)], -1)
    corners = take_at(corners, (0, None, 2), [order[:, :, None]], (images, classes, 4, count))
    threshold = ops.constant(0, boxes.dtype) if iou_threshold is None else scalar(iou_threshold)
    candidates = ops.take_along_axis(good, order, -1).reshape(images * classes, count)
    kept = suppress(candidates, corners.reshape(images * classes, 4, count), threshold)
    chosen = flatnonzero(kept & (ops.cumsum(kept.astype(I64), -1) <= scalar(most)))
    image, kind, _ = unravel(chosen, order.shape)
    return ops.stack([image, kind, ops.take(order.reshape(order.size), chosen)], 1)


def _bins_and_samples(values: Tensor, axis: int) -> Tensor:
    """[boxes, bins, samples] along one image axis, within [boxes, 1, *bins, *samples]."""
    return ops.expand_dims(values, (1, 3 - axis, 5 - axis))


@operator(
    "RoiAlign",
    mode=("avg", "max"),
    coordinate_transformation_mode=("half_pixel", "output_half_pixel"),
)
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: str = "output_half_pixel",
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
) -> Tensor:
    wide, centred = compute_type(x.dtype), coordinate_transformation_mode == "half_pixel"
    corners = rois.astype(wide)[:, :, None, None] * spatial_scale - 0.5 * centred
    taps, counts, used, visible = [], [], [], []
    for axis, bins in enumerate((output_height, output_width)):
        start, size = corners[:, 1 - axis], x.shape[2 + axis]
        step = ops.clip(corners[:, 3 - axis] - start, None if centred else 1) / bins
        count = ops.ceil(step) if sampling_ratio <= 0 else ops.full((1, 1, 1), sampling_ratio, wide)
        sample = ops.arange(one_size(ops.maximum(count.max(), 1).astype(I64)), dtype=wide)
        points = start + ops.arange(bins, dtype=wide)[:, None] * step
        points = _bins_and_samples(points + (sample + 0.5) * step / ops.maximum(count, 1), axis)
        taps.append(taps_around(ops.clip(points, 0, size - 1), LINEAR))
        counts.append(count[:, None])
        used.append(_bins_and_samples(sample < count, axis))
        visible.append((points >= -1) & (points <= size))
    terms = weighted_pixels(x.astype(wide), taps, "edge", batch_indices.reshape(-1, *[1] * 5))
    taken, seen, samples = used[0] & used[1], visible[0] & visible[1], counts[0] * counts[1]
    if mode == "avg":
        result = ops.where(taken & seen, total(terms), 0).sum((4, 5)) / ops.maximum(samples, 1)
    else:
        values = ops.where(seen, functools.reduce(ops.maximum, terms), 0)
        peaks = ops.where(taken, values, -math.inf).max((4, 5))
        result = ops.where((counts[0] > 0) & (counts[1] > 0), peaks, 0)
    return result.astype(x.dtype)


@operator("MaxRoiPool")
def max_roi_pool(
    x: Tensor, rois: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float
) -> Tensor:
    scaled = rois[:, 1:, None, None].astype(compute_type(x.dtype)) * spatial_scale
    corners = ops.trunc(scaled + ops.sign(scaled) * 0.5)
    covered = []
    for axis, bins in enumerate(pooled_shape):
        start = corners[:, 1 - axis]
        step = ops.maximum(corners[:, 3 - axis] - start + 1, 1) / bins
        number = ops.arange(bins, dtype=step.dtype)[:, None]
        pixel = ops.arange(x.shape[2 + axis], dtype=step.dtype) - start
        within = (pixel >= ops.floor(number * step)) & (pixel < ops.ceil((number + 1) * step))
        covered.append(_bins_and_samples(within, axis))
    pixels = ops.take(x, rois[:, 0].astype(I64))[:, :, None, None]
    peaks = ops.where(covered[1], pixels, -math.inf).max(5, True)
    peaks = ops.where(covered[0], peaks, -math.inf).max((4, 5))
    return ops.where(ops.any(covered[0], (4, 5)) & ops.any(covered[1], (4, 5)), peaks, 0)
