"""Resizing images, and sampling them on a grid."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from jitnn import ops
from jitnn.frontends.onnx.registry import operator
from jitnn.frontends.onnx.types import size_list
from jitnn.ir import sizes
from jitnn.ir.dtypes import F32, F64, FLOATS, I64, DType
from jitnn.ir.errors import ShapeError
from jitnn.ir.index import Size, exact_quotient
from jitnn.ops import Tensor, sampling
from jitnn.ops.builder import as_tensor, known
from jitnn.ops.padding import repeat
from jitnn.ops.rules import axes_of, common_type
from jitnn.ops.views import along_axis

_TRANSFORMS = (
    "align_corners",
    "asymmetric",
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_crop_and_resize",
    "tf_half_pixel_for_nn",
)
_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda x: ops.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: ops.floor(x + 0.5),
    "floor": ops.floor,
    "ceil": ops.ceil,
}
_POLICIES = {"not_larger": min, "not_smaller": max}
_MAX_DENOMINATOR = 1024


class _Axis(NamedTuple):
    number: int
    size: Size
    length: Size
    """Of the result."""
    scale: float | None
    """None where it is the ratio of the two."""

    def factor(self, dtype: DType) -> Tensor:
        if self.scale is None:
            return as_tensor(self.length, dtype) / self.size
        return as_tensor(self.scale, dtype)

    @property
    def whole_factor(self) -> Size | None:
        if self.scale is None:
            return exact_quotient(self.length, self.size) if self.size != 0 else None
        return int(self.scale) if self.scale.is_integer() else None


def _scaled_size(size: Size, scale: float) -> Size:
    if not 0 < scale < math.inf:
        raise ShapeError(f"scales must be positive, unlike {scale}")
    # Where the float32 product cannot fall short of that of a simple ratio, sizes stay dynamic.
    ratio = Fraction(scale).limit_denominator(_MAX_DENOMINATOR)
    close = -(2**-25) * ratio <= scale - ratio <= 2**-23 * ratio
    if close and (scale == ratio or sizes.less(size * ratio.numerator, 1 << 21)):
        return sizes.dimension(size * ratio.numerator // ratio.denominator)
    return math.floor(np.float32(scale) * np.float32(sizes.fixed(size)))


def _plan_axes(
    x: Tensor, axes: Sequence[int], scales: Tensor | None, wanted: Tensor | None, policy: str
) -> list[_Axis]:
    given = [y for y in (scales, wanted) if y is not None and y.size != 0]
    if len(given) != 1 or given[0].shape != (len(axes),):
        raise ShapeError(f"it needs either scales or sizes, with {len(axes)} entries")
    extents = [x.shape[axis] for axis in axes]
    factors: Sequence[float | None] = [None] * len(axes)
    if given[0] is scales:
        common_type(given, FLOATS)
        factors = known(given[0]).tolist()
        lengths = list(map(_scaled_size, extents, known(given[0]).tolist()))
    else:
        lengths = list(map(sizes.dimension, size_list(given[0])))
    if given[0] is wanted and policy in _POLICIES:
        pairs = zip(lengths, extents, strict=True)
        scale = _POLICIES[policy](sizes.fixed(new) / sizes.fixed(old) for new, old in pairs)
        factors = [scale] * len(axes)
        lengths = [math.floor(scale * sizes.fixed(size) + 0.5) for size in extents]
    return list(map(_Axis, axes, extents, lengths, factors))


def _source_points(axis: _Axis, transform: str, region: Tensor | None, dtype: DType) -> Tensor:
    """Where each element of the result lies in the input."""
    i, factor, last = ops.arange(axis.length, dtype=dtype), axis.factor(dtype), axis.size - 1
    if transform == "asymmetric":
        return i / factor
    if transform == "tf_half_pixel_for_nn":
        return (i + 0.5) / factor
    if transform == "align_corners":
        return i * last / ops.maximum(as_tensor(axis.length - 1, dtype), 1)
    if transform == "tf_crop_and_resize":
        start, end = (0.0, 1.0) if region is None else region.astype(dtype)
        if sizes.equal(axis.length, 1):
            return (i + start + end) * 0.5 * last
        return i * (end - start) * last / (axis.length - 1) + as_tensor(last, dtype) * start
    if transform == "pytorch_half_pixel" and sizes.equal(axis.length, 1):
        return i
    points = (i + 0.5) / factor - 0.5
    if transform == "half_pixel_symmetric":
        return points + (axis.size - axis.length / factor) / 2
    return points


def _only_repeats(transform: str, rounding: str) -> bool:
    """Whether nearest sampling by a whole factor repeats each element that many times."""
    if transform in ("asymmetric", "tf_half_pixel_for_nn"):
        return rounding == "floor"
    return "half_pixel" in transform and rounding.startswith("round")


@operator(
    "Resize",
    mode=("nearest", "linear", "cubic"),
    coordinate_transformation_mode=_TRANSFORMS,
    nearest_mode=tuple(_ROUNDINGS),
    keep_aspect_ratio_policy=("stretch", *_POLICIES),
)
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    wanted: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "asymmetric",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str,
    nearest_mode: str = "floor",
    opset: int,
) -> Tensor:
    if opset < 11:
        roi, scales = None, roi
    transform, dtype = coordinate_transformation_mode, x.dtype
    crops = transform == "tf_crop_and_resize" and roi is not None and roi.size != 0
    wide = F64 if dtype == F64 else F32
    x = x if mode == "nearest" else x.astype(wide)
    planned = _plan_axes(x, axes_of(axes, x.ndim), scales, wanted, keep_aspect_ratio_policy)
    outside = ops.constant(False)
    for position, axis in enumerate(planned):
        unchanged = axis.scale == 1 or (axis.scale is None and sizes.equal(axis.size, axis.length))
        if unchanged and not crops:
            continue
        region = roi.reshape(2, -1)[:, position] if crops and roi is not None else None
        points = _source_points(axis, transform, region, wide)
        if crops:
            beyond = (points < 0) | (points > axis.size - 1)
            outside |= along_axis(beyond, axis.number, x.ndim)
        if mode != "nearest":
            shrinks = antialias and sizes.less(axis.length, axis.size)
            kernel = sampling.LINEAR if mode == "linear" else sampling.cubic(cubic_coeff_a)
            reduction = 1 / known(axis.factor(F64)).item() if shrinks else None
            x = sampling.resample(
                x,
                axis.number,
                points,
                kernel,
                stretch=None if reduction is None else sampling.stretched(kernel, reduction),
                exclude_outside=bool(exclude_outside),
            )
        elif axis.whole_factor is not None and _only_repeats(transform, nearest_mode):
            x = repeat(x, axis.whole_factor, axis.number)
        else:
            rounding = "ceil" if opset < 11 and sizes.less(axis.length, axis.size) else nearest_mode
            nearest = _ROUNDINGS[rounding](points).astype(I64)
            x = ops.take(x, ops.clip(nearest, 0, axis.size - 1), axis.number)
    if crops:
        x = ops.where(outside, ops.cast(extrapolation_value, x.dtype), x)
    return (x if dtype in FLOATS or x.dtype == dtype else ops.round(x)).astype(dtype)


@operator("Upsample", mode=("nearest", "linear", "bilinear"))
def upsample(x: Tensor, scales: Tensor | Sequence[float], *, mode: str, opset: int) -> Tensor:
    return resize(x, as_tensor(scales), mode=mode.removeprefix("bi"), opset=min(opset, 10))


@operator(
    "GridSample",
    mode=("nearest", "linear", "bilinear", "cubic", "bicubic"),
    padding_mode=("zeros", "border", "reflection"),
)
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int, mode: str, padding_mode: str
) -> Tensor:
    mode = mode.removeprefix("bi")
    return sampling.grid_sample(
        x, grid, mode=mode, padding=padding_mode, align_corners=bool(align_corners)
    )
