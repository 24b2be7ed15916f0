"""Operators on boxes, for object detection."""

from __future__ import annotations

from collections.abc import Sequence

from jitnn import ops
from jitnn.frontends.onnx.registry import operator
from jitnn.frontends.onnx.types import scalar
from jitnn.ir import sizes
from jitnn.ir.dtypes import I64
from jitnn.ir.errors import ShapeError
from jitnn.ops import Tensor, roi
from jitnn.ops.boxes import non_max_suppression
from jitnn.ops.compaction import unravel


@operator("NonMaxSuppression", center_point_box=(0, 1))
def nms(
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
    good = scores == scores if score_threshold is None else scores > scalar(score_threshold)
    a, b = boxes[..., :2], boxes[..., 2:]
    a, b = (a - b / 2, a + b / 2) if center_point_box else (a, b)
    corners = ops.concat([ops.minimum(a, b), ops.maximum(a, b)], -1)
    threshold = ops.constant(0, boxes.dtype) if iou_threshold is None else scalar(iou_threshold)
    kept = non_max_suppression(scores, good, corners, threshold, scalar(most))
    return ops.stack(unravel(kept, scores.shape), 1)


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
    return roi.roi_align(
        x,
        rois,
        batch_indices,
        (output_height, output_width),
        [spatial_scale] * 2,
        [sampling_ratio] * 2,
        mode=mode,
        centred=coordinate_transformation_mode == "half_pixel",
    )


@operator("MaxRoiPool")
def max_roi_pool(
    x: Tensor, rois: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float
) -> Tensor:
    return roi.roi_pool(x, rois[:, 1:], rois[:, 0], pooled_shape, [spatial_scale] * 2)
