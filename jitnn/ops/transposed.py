"""Transposed convolution, as one ordinary convolution that gives every phase of the output."""

from __future__ import annotations

from collections.abc import Sequence

from jitnn.ir import sizes
from jitnn.ir.errors import ShapeError
from jitnn.ir.index import Size, ceil_div, product
from jitnn.ops import views
from jitnn.ops.builder import as_tensor, op
from jitnn.ops.tensor import Tensor, TensorLike
from jitnn.ops.windows import Padding, PerAxis, conv, window_for


def _split_into_phases(weight: Tensor, axis: int, stride: int, dilation: int) -> Tensor:
    """Replaces an axis of taps by two: the taps of one phase, reversed, and the phase."""
    weight = views.moveaxis(weight, axis, -1)
    *rest, taps = weight.shape
    untouched: list[tuple[Size, Size]] = [(0, 0)] * len(rest)
    spread = views.pad(weight[..., None], [*untouched, (0, 0), (0, dilation - 1)])
    rows = ceil_div((taps - 1) * dilation + 1, stride)
    spread = spread.reshape(*rest, taps * dilation)
    whole = views.pad(spread, [*untouched, (0, rows * stride - taps * dilation)])
    return whole.reshape(*rest, rows, stride)[..., ::-1, :]


def full_extents(
    x: Tensor, taps: Sequence[Size], strides: Sequence[Size], dilations: Sequence[Size]
) -> list[Size]:
    """The spatial sizes of a transposed convolution with no padding."""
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
    steps, gaps = ([sizes.fixed(n) for n in given] for given in (window.strides, window.dilations))
    rank, depth, features = len(steps), x.shape[1] // groups, weight.shape[1]
    # With a stride of 1 the convolution can dilate; otherwise the weight does.
    kept_gaps = [gap if step == 1 else 1 for step, gap in zip(steps, gaps, strict=True)]
    weight = weight.reshape(groups, depth, *weight.shape[1:])
    for step, gap, kept in zip(steps, gaps, kept_gaps, strict=True):
        weight = _split_into_phases(weight, 3, step, gap // kept)
    taps = weight.shape[3::2]
    weight = weight.transpose(0, *range(4, weight.ndim, 2), 2, 1, *range(3, weight.ndim, 2))
    weight = weight.reshape(groups * product(steps) * features, depth, *taps)
    reach = [(count - 1) * gap for count, gap in zip(taps, kept_gaps, strict=True)]
    phases = conv(x, weight, padding=reach, dilations=kept_gaps, groups=groups)
    images, _, *coarse = phases.shape
    phases = phases.reshape(images, groups, *steps, features, *coarse)
    interleaved = [axis for a in range(rank) for axis in (rank + 3 + a, 2 + a)]
    fine = [size * step for size, step in zip(coarse, steps, strict=True)]
    result = phases.transpose(0, 1, rank + 2, *interleaved).reshape(
        images, groups * features, *fine
    )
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
    amounts = (-start, stop - x.shape[axis])
    return views.pad(x, [amounts if a == axis else (0, 0) for a in range(x.ndim)])
