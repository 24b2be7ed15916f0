"""Ops that slide a window over images of shape [batch, channels, *spatial]."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from jitnn.ir import scalar as sc
from jitnn.ir import sizes
from jitnn.ir.dtypes import FLOATS, NUMBERS, Array, DType, compute_type
from jitnn.ir.errors import ShapeError
from jitnn.ir.graph import Op, Operand, Point, Shape, TensorType, Value
from jitnn.ir.index import Index, Size, ceil_div, product, unflatten
from jitnn.ops.builder import apply, as_tensor, op
from jitnn.ops.creation import ones
from jitnn.ops.products import Contraction, MatrixExtents, contraction_type
from jitnn.ops.rules import as_shape, common_type, of_least_rank
from jitnn.ops.tensor import Tensor, TensorLike
from jitnn.ops.views import View, along_axis, pad, transpose, within

PerAxis = int | Sequence[int]
Padding = int | Sequence[Size | Sequence[Size]]
"""One amount for every side, or for each spatial axis an amount or a (before, after) pair."""
_LONG_WINDOW = 1 << 10
_SEPARATED = 49


class Window(NamedTuple):
    taps: Shape
    strides: Shape
    dilations: Shape
    before: Shape
    after: Shape

    @property
    def padding(self) -> list[tuple[Size, Size]]:
        return list(zip(self.before, self.after, strict=True))

    @property
    def spans(self) -> list[Size]:
        """From the first tap to the last."""
        return [(n - 1) * gap + 1 for n, gap in zip(self.taps, self.dilations, strict=True)]

    @property
    def settings(self) -> dict[str, Any]:
        """As the convolutions take them."""
        return {"strides": self.strides, "padding": self.padding, "dilations": self.dilations}

    @property
    def pool_settings(self) -> dict[str, Any]:
        return {"size": self.taps, **self.settings}

    def with_padding(self, pairs: Sequence[Sequence[Size]]) -> Window:
        before, after = (as_shape([pair[side] for pair in pairs]) for side in (0, 1))
        return self._replace(before=before, after=after)

    def with_same_padding(self, extents: Sequence[Size], odd_at_end: bool = True) -> Window:
        """Gives a window for every stride that starts in the image."""
        pairs = []
        for size, stride, span in zip(extents, self.strides, self.spans, strict=True):
            total = sizes.maximum((ceil_div(size, stride) - 1) * stride + span - size, 0)
            pairs.append(halves(total, odd_at_end))
        return self.with_padding(pairs)

    def rounded_up(self, extents: Sequence[Size]) -> Window:
        """Makes room along each axis for a last, partial window, unless it starts in padding."""
        pairs = []
        for size, stride, span, (before, after) in zip(
            extents, self.strides, self.spans, self.padding, strict=True
        ):
            last = ceil_div(size + before + after - span, stride) * stride
            last -= stride if sizes.at_most(size + before, last) else 0
            pairs.append((before, sizes.maximum(last + span - size - before, 0)))
        return self.with_padding(pairs)

    def output_shape(self, x: Value) -> Shape:
        result = []
        for size, taps, stride, dilation, before, after in zip(x.shape[2:], *self, strict=True):
            room = size + before + after - (taps - 1) * dilation - 1
            if sizes.less(room, 0):
                window = sizes.describe_shape(self.taps)
                raise ShapeError(f"a window of {window} does not fit in {x!r} with its padding")
            result.append(room // stride + 1)
        return tuple(result)

    def locate(self, out: Point, tap: Point, shape: Shape) -> tuple[Point, sc.Conditions]:
        """The spatial point under a tap, and the conditions for it to lie outside the padding."""
        steps = zip(out, tap, self.strides, self.dilations, self.before, strict=True)
        point = tuple(
            i * stride + t * dilation - before for i, t, stride, dilation, before in steps
        )
        sides = [amount for pair in self.padding for amount in pair]
        limits = zip(within(point, shape), sides, strict=True)
        return point, tuple(condition for condition, amount in limits if amount != 0)


def window_for(
    x: Value, taps: Size | Sequence[Size], strides: PerAxis, padding: Padding, dilations: PerAxis
) -> Window:
    rank = x.ndim - 2
    if rank < 1:
        raise ShapeError(f"the input needs batch, channel and spatial axes, unlike {x!r}")

    def per_axis(name: str, given: Any) -> Sequence[Any]:
        listed = given if isinstance(given, Sequence) else [given] * rank
        if len(listed) != rank:
            raise ShapeError(f"{name} needs one entry for each spatial axis of {x!r}, not {given}")
        return listed

    def positive(name: str, given: Any) -> Shape:
        listed = as_shape(per_axis(name, given))
        if any(sizes.less(entry, 1) for entry in listed):
            raise ShapeError(f"{name} must be at least 1, not {sizes.describe_shape(listed)}")
        return listed

    pairs = [p if isinstance(p, Sequence) else (p, p) for p in per_axis("padding", padding)]
    named = {"the window": taps, "strides": strides, "dilations": dilations}
    extents, steps, gaps = (positive(name, given) for name, given in named.items())
    return Window(extents, steps, gaps, (), ()).with_padding(pairs)


def halves(total: Size, odd_at_end: bool) -> tuple[Size, Size]:
    half = total // 2
    return (half, total - half) if odd_at_end else (total - half, half)


@dataclass(frozen=True)
class Unfold(View):
    """`count` windows along an image's last axis, each with its (tap, channel) as channels."""

    taps: Size
    stride: Size
    count: Size

    def result(self, inputs: Sequence[Value]) -> TensorType:
        images, channels, *others, _ = inputs[0].shape
        return TensorType(inputs[0].dtype, (images, self.taps * channels, *others, self.count))

    def source(self, out: Point, shape: Shape) -> Point:
        image, channel, *others, window = out
        return (image, channel % shape[1], *others, window * self.stride + channel // shape[1])


@dataclass(frozen=True)
class Conv(Contraction):
    """The weights are [*taps, input channels in a group, output channels]."""

    window: Window
    groups: int

    def result(self, inputs: Sequence[Value]) -> TensorType:
        x, weights = inputs
        return TensorType(self.dtype, (x.shape[0], weights.shape[-1], *self.window.output_shape(x)))

    def depth(self, right: Shape) -> Shape:
        return right[:-1]

    def factors(self, out: Point, depth: Point, inputs: Sequence[Operand]) -> tuple[sc.Scalar, ...]:
        x, weights = inputs
        image, feature, *spatial = out
        point, inside = self.window.locate(tuple(spatial), depth[:-1], x.shape[2:])
        group = feature // (weights.shape[-1] // self.groups) if self.groups > 1 else 0
        element = x.at((image, group * weights.shape[-2] + depth[-1], *point), inside)
        return sc.select(sc.holds(inside), element, 0), weights.at((*depth, feature))

    def as_matrices(self, result: Value) -> MatrixExtents:
        images, features, *spatial = result.shape
        return MatrixExtents(self.groups, images * product(spatial), features // self.groups)

    def point(self, result: Value, batch: Index, row: Index, column: Index) -> Point:
        images, features, *spatial = result.shape
        image, *position = unflatten(row, (images, *spatial))
        return (image, batch * (features // self.groups) + column, *position)

    def right_matrices(self, right: Array) -> Array:
        return right.reshape(-1, self.groups, right.shape[-1] // self.groups).swapaxes(0, 1)


@dataclass(frozen=True)
class Pool(Op):
    """Combines each window by "add" or "max". Padding takes no part."""

    costly: ClassVar[bool] = True

    function: str
    window: Window

    def result(self, inputs: Sequence[Value]) -> TensorType:
        (x,) = inputs
        return TensorType(common_type(inputs, NUMBERS), x.shape[:2] + self.window.output_shape(x))

    def element(self, out: Point, inputs: Sequence[Operand]) -> sc.Scalar:
        (x,) = inputs
        neutral = sc.identity(self.function, compute_type(x.dtype))

        def under(tap: Point) -> sc.Scalar:
            point, inside = self.window.locate(out[2:], tap, x.shape[2:])
            return sc.select(sc.holds(inside), x.at((*out[:2], *point), inside), neutral)

        return sc.reduce_over(self.function, self.window.taps, out, under)


@op
def conv(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    *,
    strides: PerAxis = 1,
    padding: Padding = 0,
    dilations: PerAxis = 1,
    groups: int = 1,
    dtype: DType | None = None,
) -> Tensor:
    """The weight is [output channels, input channels / groups, *window], as in ONNX and PyTorch."""
    x, weight = as_tensor(x), as_tensor(weight)
    dtype = contraction_type(x, weight, dtype)
    if weight.ndim != x.ndim:
        raise ShapeError(f"the weight must have the rank of the input {x!r}, unlike {weight!r}")
    window = window_for(x, weight.shape[2:], strides, padding, dilations)
    if groups < 1 or not sizes.equal(weight.shape[0] % groups, 0):
        raise ShapeError(f"groups must divide the output channels of {weight!r}, unlike {groups}")
    if not sizes.equal(x.shape[1], weight.shape[1] * groups):
        needed = sizes.describe(weight.shape[1] * groups)
        raise ShapeError(f"a weight of {weight!r} needs {needed} input channels, not {x!r}")
    result = apply(Conv(dtype, window, groups), x, transpose(weight, [*range(2, x.ndim), 1, 0]))
    if bias is None:
        return result
    bias = as_tensor(bias, dtype)
    if not sizes.same_shape(bias.shape, weight.shape[:1]):
        raise ShapeError(f"the bias needs one entry for each filter of {weight!r}, not {bias!r}")
    return result + along_axis(bias, 1, x.ndim)


def pool(
    function: str,
    x: Tensor,
    size: PerAxis,
    strides: PerAxis | None,
    padding: Padding,
    dilations: PerAxis,
) -> Tensor:
    window = window_for(x, size, size if strides is None else strides, padding, dilations)
    window = without_idle_taps(window, x)
    window.output_shape(x)  # Refuses a window that does not fit, as the user gave it.
    is_exact = function == "max" or compute_type(x.dtype) == x.dtype
    for part in _by_axes(window) if is_exact else [window]:
        x = apply(Pool(function, part), x)
    return x


def _by_axes(window: Window) -> list[Window]:
    """Large windows that overlap much take far fewer steps one axis at a time."""
    count = product(window.taps)
    if not isinstance(count, int) or count < _SEPARATED or any(n != 1 for n in window.strides):
        return [window]
    axes, idle = list(zip(*window, strict=True)), (1, 1, 1, 0, 0)
    return [
        Window(*zip(*(axis if other == n else idle for other in range(len(axes))), strict=True))
        for n, axis in enumerate(axes)
        if axis != idle
    ]


def without_idle_taps(window: Window, x: Tensor) -> Window:
    """Drops the taps that only ever meet padding, of which a few bytes can ask for any number."""
    if not any(isinstance(taps, int) and taps > _LONG_WINDOW for taps in window.taps):
        return window
    axes = []
    for size, count, taps, stride, dilation, before, after in zip(
        x.shape[2:], window.output_shape(x), *window, strict=True
    ):
        first = sizes.maximum((before - (count - 1) * stride) // dilation, 0)
        first = sizes.minimum(first, taps - 1)
        last = sizes.maximum(sizes.minimum((size - 1 + before) // dilation, taps - 1), first)
        sides = before - first * dilation, after - (taps - 1 - last) * dilation
        axes.append((sizes.dimension(last + 1 - first), stride, dilation, *sides))
    return Window(*zip(*axes, strict=True))


@op
def max_pool(
    x: TensorLike,
    size: PerAxis,
    *,
    strides: PerAxis | None = None,
    padding: Padding = 0,
    dilations: PerAxis = 1,
) -> Tensor:
    """By default the windows do not overlap."""
    return pool("max", as_tensor(x), size, strides, padding, dilations)


@op
def average_pool(
    x: TensorLike,
    size: PerAxis,
    *,
    strides: PerAxis | None = None,
    padding: Padding = 0,
    dilations: PerAxis = 1,
) -> Tensor:
    """Padding is left out of the count; `pad` the input first to include it."""
    x = as_tensor(x)
    wide = x.astype(compute_type(common_type([x], FLOATS)))
    total = pool("add", wide, size, strides, padding, dilations)
    window = window_for(x, size, 1, padding, dilations)
    count: TensorLike = product(window.taps)
    if any(amount != 0 for amount in window.before + window.after):
        count = pool(
            "add", ones((1, 1, *x.shape[2:]), wide.dtype), size, strides, padding, dilations
        )
    return (total / count).astype(x.dtype)


def window_means(x: Tensor, window: Window, *, ceil_mode: bool, counts_padding: bool) -> Tensor:
    """Average pooling with the options of ONNX and PyTorch."""
    whole = window.rounded_up(x.shape[2:]) if ceil_mode else window
    if counts_padding:
        # What ceil_mode adds beyond the padding is never counted.
        x = pad(x, [(0, 0), (0, 0), *window.padding])
        ends = zip(whole.after, window.after, strict=True)
        whole = whole.with_padding([(0, end - padded) for end, padded in ends])
    return average_pool(x, **whole.pool_settings)


def local_response_norm(x: Tensor, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    """Divides by `(bias + alpha * s) ** beta`, where s sums the squares of `size` near channels."""
    wide = of_least_rank("the input", x, 2).astype(compute_type(x.dtype))
    squares = (wide * wide).reshape(x.shape[0], 1, x.shape[1], product(x.shape[2:]))
    total = pool("add", squares, (size, 1), 1, [((size - 1) // 2, size // 2), 0], 1)
    return (wide / (total.reshape(x.shape) * alpha + bias) ** beta).astype(x.dtype)
