"""Transposed convolution, as ordinary convolutions that each give some phases of the output.

Phases share one if they have as many taps. Filling up with zero taps would spread infinities.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jitnn.ir import sizes
from jitnn.ir.dtypes import Array, compute_type
from jitnn.ir.errors import ShapeError
from jitnn.ir.index import Size, product
from jitnn.ops import views
from jitnn.ops.builder import as_tensor, op
from jitnn.ops.indexing import take
from jitnn.ops.products import contraction_type
from jitnn.ops.tensor import Tensor, TensorLike
from jitnn.ops.windows import Padding, PerAxis, conv, window_for

_MAX_TAPS = 1 << 20
_FEW_TAPS = 9


class _Phases(NamedTuple):
    """Neighbouring remainders of an output position by the stride, along one axis."""

    first: int
    taps: Array
    """For each phase, the weight's taps in the order in which a convolution meets them."""
    dilation: int
    padding: tuple[int, int]


def _phases(taps: int, stride: int, dilation: int) -> list[_Phases]:
    period = stride // math.gcd(stride, dilation)
    gap, reach = dilation * period // stride, (taps - 1) * dilation // stride
    whole, extra = divmod(taps, period)
    starts = range(min(taps, period))
    together = [starts[:extra], starts[extra:]] if dilation == 1 else [[tap] for tap in starts]
    result = []
    for run in filter(None, together):
        count, (shift, first) = whole + (run[0] < extra), divmod(run[0] * dilation, stride)
        table = np.add.outer(run, period * np.arange(count)[::-1])
        result.append(_Phases(first, table, gap, (shift + (count - 1) * gap, reach - shift)))
    return sorted(result, key=lambda phases: phases.first)


def _channel_by_channel(x: Tensor, weight: Tensor, chosen: Sequence[_Phases]) -> Tensor:
    """As a sum of shifted images. In a convolution, a vector of results would mix its phases."""
    wide, groups = compute_type(contraction_type(x, weight, None)), x.shape[1]
    padded = views.pad(views.moveaxis(x, 1, -1), [(0, 0), *(p.padding for p in chosen), (0, 0)])
    padded = views.expand_dims(padded, [*range(2, 2 * len(chosen) + 1, 2), -1]).astype(wide)
    weight = views.moveaxis(weight.reshape(groups, *weight.shape[3:]), 0, -1)[..., None]
    terms = []
    for taps in np.ndindex(*(phases.taps.shape[1] for phases in chosen)):
        pixels, factors = padded, weight.astype(wide)
        for axis, (tap, phases) in enumerate(zip(taps, chosen, strict=True)):
            start, spare = tap * phases.dilation, (phases.taps.shape[1] - 1 - tap) * phases.dilation
            pixels = views.slice(pixels, 1 + 2 * axis, start, -spare or None)
            factors = views.slice(factors, 1 + 2 * axis, tap, tap + 1)
            factors = views.swapaxes(factors, 2 * axis, 1 + 2 * axis)
        terms.append(pixels * factors)
    return sum(terms[1:], terms[0]).astype(x.dtype)


def _convolved(x: Tensor, weight: Tensor, chosen: Sequence[_Phases]) -> Tensor:
    """[image, position, phase, position, phase, ..., group, feature]."""
    (groups, depth, features), rank = weight.shape[:3], len(chosen)
    for axis, phases in enumerate(chosen):
        weight = take(weight, phases.taps, 3 + 2 * axis)
    counts, taps = weight.shape[3::2], weight.shape[4::2]
    if (depth, features) == (1, 1) and groups != 1 and sizes.at_most(product(taps), _FEW_TAPS):
        return _channel_by_channel(x, weight, chosen)
    weight = weight.transpose(0, *range(3, weight.ndim, 2), 2, 1, *range(4, weight.ndim, 2))
    weight = weight.reshape(groups * product(counts) * features, depth, *taps)
    padding, dilations = [p.padding for p in chosen], [p.dilation for p in chosen]
    result = conv(x, weight, padding=padding, dilations=dilations, groups=sizes.fixed(groups))
    result = result.reshape(x.shape[0], groups, *counts, features, *result.shape[2:])
    interleaved = [axis for a in range(rank) for axis in (rank + 3 + a, 2 + a)]
    return result.transpose(0, *interleaved, 1, rank + 2)


def _joined(
    x: Tensor, weight: Tensor, axes: Sequence[tuple[int, list[_Phases]]], *chosen: _Phases
) -> Tensor:
    """`axes` has each one's stride and phases. The phases that no tap reaches are zero."""
    if len(chosen) == len(axes):
        return _convolved(x, weight, chosen)
    (stride, runs), axis = axes[len(chosen)], 2 + 2 * len(chosen)
    ends = [*(phases.first for phases in runs[1:]), stride]
    parts = [
        _cut(_joined(x, weight, axes, *chosen, phases), axis, 0, end - phases.first)
        for phases, end in zip(runs, ends, strict=True)
    ]
    return views.concat(parts, axis)


def full_extents(
    x: Tensor, taps: Sequence[Size], strides: Sequence[Size], dilations: Sequence[Size]
) -> list[Size]:
    """The spatial sizes of a transposed convolution with no padding."""
    if len(taps) != x.ndim - 2 or not taps:
        raise ShapeError(f"a window of {sizes.describe_shape(taps)} does not suit {x!r}")
    axes = zip(x.shape[2:], taps, strides, dilations, strict=True)
    return [(size - 1) * step + (count - 1) * gap + 1 for size, count, step, gap in axes]


@op
def conv_transpose(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    *,
    strides: PerAxis = 1,
    padding: Padding = 0,
    dilations: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """The weight is [input channels, output channels / groups, *window], as in ONNX and PyTorch.

    `padding` is cut from the result's edges, and a negative amount extends them.
    """
    x, weight = as_tensor(x), as_tensor(weight)
    if weight.ndim != x.ndim or x.ndim < 3 or not sizes.equal(x.shape[1], weight.shape[0]):
        raise ShapeError(f"the weight needs the rank and the channels of {x!r}, unlike {weight!r}")
    if groups < 1 or not sizes.equal(x.shape[1] % groups, 0):
        raise ShapeError(f"groups must divide the channels of {x!r}, unlike {groups}")
    window = window_for(x, weight.shape[2:], strides, padding, dilations)
    geometry = (window.taps, window.strides, window.dilations)
    taps, steps, gaps = ([sizes.fixed(n) for n in given] for given in geometry)
    if math.prod(taps) > _MAX_TAPS or max(*steps, *gaps) > _MAX_TAPS:
        raise ShapeError(f"its window, strides and dilations are at most {_MAX_TAPS:,} long")
    axes = list(zip(steps, map(_phases, taps, steps, gaps), strict=True))
    phases = _joined(x, weight.reshape(groups, x.shape[1] // groups, *weight.shape[1:]), axes)
    rank, channels = len(steps), groups * weight.shape[1]
    fine = [size * step for size, step in zip(phases.shape[1:-2:2], steps, strict=True)]
    result = views.moveaxis(phases.reshape(x.shape[0], *fine, channels), -1, 1)
    extents = full_extents(x, window.taps, steps, gaps)
    for axis, (full, before, after) in enumerate(
        zip(extents, window.before, window.after, strict=True), 2
    ):
        result = _cut(result, axis, before, full - after)
    return result if bias is None else result + as_tensor(bias).reshape(-1, *[1] * rank)


def _cut(x: Tensor, axis: int, start: Size, stop: Size) -> Tensor:
    """Zeros stand for whatever lies beyond the ends."""
    if (
        sizes.at_most(0, start)
        and sizes.at_most(start, stop)
        and sizes.at_most(stop, x.shape[axis])
    ):
        return views.slice(x, axis, start, stop)
    return views.pad_axis(x, axis, -start, stop - x.shape[axis])
