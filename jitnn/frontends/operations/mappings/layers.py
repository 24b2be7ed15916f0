"""Convolutions, pooling, products and resizing."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitnn import ops
from jitnn.frontends.operations.arguments import (
    Ints,
    channels_first,
    chosen,
    counted,
    in_layout,
    int_list,
    moves,
    of_shape,
)
from jitnn.frontends.operations.mappings.arithmetic import activate
from jitnn.ir import sizes
from jitnn.ir.dtypes import F32, I64
from jitnn.ir.errors import ShapeError
from jitnn.ir.index import Size
from jitnn.ops import Tensor, sampling
from jitnn.ops.builder import as_tensor
from jitnn.ops.rules import at_least, of_rank
from jitnn.ops.transposed import full_extents
from jitnn.ops.windows import Window

SAME, VALID = 1, 2


class Sliding(NamedTuple):
    """How a window moves, and what follows. A `scheme` takes the place of explicit pads."""

    stride_h: int = 1
    stride_w: int = 1
    dilation_h: int = 1
    dilation_w: int = 1
    pad_h: Sequence[int] = (0, 0)
    pad_w: Sequence[int] = (0, 0)
    scheme: int | None = None
    act: int = 0
    nchw: bool = False
    stride_d: int | None = None
    """Makes the window three-dimensional."""
    dilation_d: int = 1

    def operands(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        rank = 4 if self.stride_d is None else 5
        return channels_first(x, self.nchw, rank), channels_first(weight, False, rank)

    @property
    def strides(self) -> tuple[int, ...]:
        return (*([] if self.stride_d is None else [self.stride_d]), self.stride_h, self.stride_w)

    def window(self, extents: Sequence[Size], taps: Sequence[Size]) -> Window:
        rank = len(extents)
        dilations = (self.dilation_d, self.dilation_h, self.dilation_w)[-rank:]
        at_least("strides and dilations", 1, *self.strides, *dilations)
        at_least("pads", 0, *self.pad_h, *self.pad_w)
        window = Window(tuple(taps), self.strides, dilations, (), ())
        if self.scheme is not None and chosen("padding", {SAME: True, VALID: False}, self.scheme):
            return window.with_same_padding(extents)
        return window.with_padding([*[(0, 0)] * (rank - 2), self.pad_h, self.pad_w])

    def result(self, y: Tensor) -> Tensor:
        return in_layout(activate(y, self.act), self.nchw)


def conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, groups: int | None = 1, **how: Any
) -> Tensor:
    """The weight is [filters, height, width, channels in a group]. `groups=None` follows it."""
    sliding = Sliding(**how)
    x, weight = sliding.operands(x, weight)
    if groups is None:
        groups = sizes.fixed(x.shape[1]) // max(sizes.fixed(weight.shape[1]), 1)
    window = sliding.window(x.shape[2:], weight.shape[2:])
    return sliding.result(ops.conv(x, weight, bias, groups=groups, **window.settings))


def depthwise_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, multiplier: int | None = None, **how: Any
) -> Tensor:
    """The weight is [1, height, width, filters]."""
    *_, height, width, filters = of_rank("the weight", weight, 4).shape
    channels = channels_first(x, how.get("nchw", False)).shape[1]
    filters = filters if multiplier is None else channels * multiplier
    of_shape("the weight", weight, (1, height, width, filters))
    return conv(x, weight.swapaxes(0, 3), bias, None, **how)


def transpose_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    shape: Ints | None = None,
    groups: int = 1,
    extra: Sequence[int] = (),
    **how: Any,
) -> Tensor:
    """The pads are those of a convolution over the result, which has `shape` if that is given."""
    sliding = Sliding(**how)
    x, weight = sliding.operands(x, weight)
    filters, depth, *taps = weight.shape
    extents = [size * step for size, step in zip(x.shape[2:], sliding.strides, strict=True)]
    if shape is not None:
        extents = list(counted("shape", int_list(shape), x.ndim)[1 + sliding.nchw :][: len(taps)])
    window = sliding.window(extents, taps)
    full = full_extents(x, taps, window.strides, window.dilations)
    sized = shape is not None or sliding.scheme == SAME
    cuts = [
        (front, (whole - front - size if sized else back) - more)
        for (front, back), whole, size, more in zip(
            window.padding, full, extents, extra or [0] * len(taps), strict=True
        )
    ]
    at_least("groups", 1, groups)
    grouped = weight.reshape(groups, filters // groups, depth, *taps).swapaxes(1, 2)
    weight = grouped.reshape(groups * depth, filters // groups, *taps)
    settings = window.with_padding(cuts).settings
    return sliding.result(ops.conv_transpose(x, weight, bias, groups=groups, **settings))


def l2_pool(x: Tensor, size: Sequence[int], **settings: Any) -> Tensor:
    return ops.sqrt(ops.average_pool(x * x, size, **settings))


def pool(
    x: Tensor,
    function: Callable[..., Tensor],
    size_h: Size,
    size_w: Size,
    round_up: bool = False,
    **how: Any,
) -> Tensor:
    sliding, taps = Sliding(**how), (size_h, size_w)
    x = channels_first(x, sliding.nchw)
    window = sliding.window(x.shape[2:], taps)
    window = window.rounded_up(x.shape[2:]) if round_up else window
    return sliding.result(function(x, **window.pool_settings))


def fully_connected(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, act: int = 0, keep_rank: bool = False
) -> Tensor:
    units, depth = of_rank("the weight", weight, 2).shape
    bias = None if bias is None else of_shape("the bias", bias, [units])
    return activate(ops.linear(x if keep_rank else x.reshape(-1, depth), weight, bias), act)


def matmul(
    a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False, act: int = 0
) -> Tensor:
    return activate((a.mT if transpose_a else a) @ (b.mT if transpose_b else b), act)


def _steps(size: Size, target: float, align_corners: bool) -> tuple[Tensor, Tensor]:
    """The result's positions, and the step in the input. A float target is a factor."""
    if isinstance(target, float):
        if not 0 < target < math.inf:
            raise ShapeError(f"a scale must be positive, not {target}")
        target = math.floor(np.float32(min(target, 2.0**48)) * np.float32(sizes.fixed(size)))
    length = int(target)
    at_least("the new size", 1, length)
    ends = int(align_corners and length > 1)
    return ops.arange(length, dtype=F32), as_tensor(size - ends, F32) / (length - ends)


def resize_bilinear(
    x: Tensor,
    height: float,
    width: float,
    nchw: bool = False,
    align_corners: bool = False,
    half_pixel: bool = False,
) -> Tensor:
    x, shift = channels_first(x, nchw).astype(F32), half_pixel / 2
    for axis, target in (2, height), (3, width):
        i, step = _steps(x.shape[axis], target, align_corners)
        points = (i + shift) * step - shift
        positions, weights = sampling.filter_taps(
            points, x.shape[axis], sampling.LINEAR, None, False
        )
        # A point on a pixel reads only that one, so a NaN in the next does not spread.
        positions = ops.where(weights == 0, positions[0], positions)
        x = sampling.filtered(x, axis, positions, weights, unroll=True)
    return in_layout(x, nchw)


@moves
def resize_nearest(
    x: Tensor,
    height: float,
    width: float,
    nchw: bool = False,
    align_corners: bool = False,
    half_pixel: bool = False,
) -> Tensor:
    x = channels_first(x, nchw)
    for axis, target in (2, height), (3, width):
        i, step = _steps(x.shape[axis], target, align_corners)
        nearest = ((i + half_pixel / 2) * step + align_corners / 2).astype(I64)
        x = ops.take(x, ops.minimum(nearest, x.shape[axis] - 1), axis)
    return in_layout(x, nchw)
