"""Ops that combine elements along axes: sums and extremes, softmax, and norms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from jitnn.ir import scalar as sc
from jitnn.ir import sizes
from jitnn.ir.dtypes import ALL, BOOL, FLOATS, I64, NUMBERS, U64, Array, compute_type
from jitnn.ir.errors import ShapeError
from jitnn.ir.graph import Op, Operand, Point, Shape, TensorType, Value
from jitnn.ir.index import Size, product
from jitnn.ops import elementwise as ew
from jitnn.ops.builder import apply, as_tensor, op
from jitnn.ops.formulas import SIZE_FORMULAS
from jitnn.ops.rules import axes_of, axis_of, common_type, of_least_rank
from jitnn.ops.tensor import Axes, Tensor, TensorLike
from jitnn.ops.views import reshape


@dataclass(frozen=True)
class RowOp(Op):
    """Works on each row of its one input. A row runs along `axes`, which stay in the result."""

    axes: tuple[int, ...]

    def collapsed(self, x: Value) -> Shape:
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(x.shape))

    def along(
        self, function: str, out: Point, x: Operand, body: Callable[[Point], sc.Scalar]
    ) -> sc.Scalar:
        """Combine `body(point)` over the row that holds `out`."""

        def at(offsets: Point) -> sc.Scalar:
            inner = dict(zip(self.axes, offsets, strict=True))
            return body(tuple(inner.get(axis, i) for axis, i in enumerate(out)))

        outside = [i for axis, i in enumerate(out) if axis not in self.axes]
        return sc.reduce_over(function, [x.shape[axis] for axis in self.axes], outside, at)

    def average(self, out: Point, x: Operand, body: Callable[[Point], sc.Scalar]) -> sc.Scalar:
        total = self.along("add", out, x, body)
        count = sc.index_value(product(x.shape[axis] for axis in self.axes))
        return total / sc.cast(count, total.dtype)


@dataclass(frozen=True)
class Reduction(RowOp):
    function: str
    """ "add", "mul", "min", "max" or "mean"."""

    @property
    def name(self) -> str:
        return f"reduce_{self.function}"

    def result(self, inputs: Sequence[Value]) -> TensorType:
        accepts = ALL if self.function in ("min", "max") else NUMBERS
        return TensorType(common_type(inputs, accepts), self.collapsed(inputs[0]))

    def element(self, out: Point, inputs: Sequence[Operand]) -> sc.Scalar:
        (x,) = inputs
        if self.function == "mean":
            return self.average(out, x, x.at)
        return self.along(self.function, out, x, x.at)

    def fold(self, arrays: Sequence[Array], shape: tuple[int, ...]) -> Array | None:
        (x,) = arrays
        if x.dtype in NUMBERS and self.function in ("add", "mean") and x.size:
            total = np.sum if self.function == "add" else np.mean
            wide = np.float64 if x.dtype in FLOATS else x.dtype
            return np.asarray(total(x, self.axes, wide, keepdims=True), x.dtype)
        if x.dtype != object or self.function not in SIZE_FORMULAS:
            return None
        combine = np.frompyfunc(SIZE_FORMULAS[self.function], 2, 1)
        folded = x
        for axis in self.axes:
            folded = combine.reduce(folded, axis, keepdims=True)
        return folded


@dataclass(frozen=True)
class ArgExtreme(RowOp):
    """The position of the first or last extreme along one axis. NaN counts as an extreme."""

    function: str
    last: bool

    def result(self, inputs: Sequence[Value]) -> TensorType:
        if inputs[0].shape[self.axes[0]] == 0:
            raise ShapeError(f"axis {self.axes[0]} of {inputs[0]!r} is empty, so it has no extreme")
        return TensorType(I64, self.collapsed(inputs[0]))

    def element(self, out: Point, inputs: Sequence[Operand]) -> sc.Scalar:
        (x,) = inputs
        extreme, pick = self.along(self.function, out, x, x.at), "max" if self.last else "min"

        def candidate(point: Point) -> sc.Scalar:
            element = x.at(point)
            hit = sc.call("eq", element, extreme) | sc.call("ne", element, element)
            return sc.select(hit, sc.index_value(point[self.axes[0]]), sc.identity(pick, I64))

        return self.along(pick, out, x, candidate)


@dataclass(frozen=True)
class Softmax(RowOp):
    def result(self, inputs: Sequence[Value]) -> TensorType:
        return TensorType(common_type(inputs, FLOATS), inputs[0].shape)

    def element(self, out: Point, inputs: Sequence[Operand]) -> sc.Scalar:
        (x,) = inputs
        peak = self.along("max", out, x, x.at)

        def weight(point: Point) -> sc.Scalar:
            return sc.call("exp", x.at(point) - peak)

        return weight(out) * (1 / self.along("add", out, x, weight))


@dataclass(frozen=True)
class Normalize(RowOp):
    """Layer norm if `centred`, else RMS norm; with no scale or shift."""

    epsilon: float
    centred: bool

    @property
    def name(self) -> str:
        return "layer_norm" if self.centred else "rms_norm"

    def result(self, inputs: Sequence[Value]) -> TensorType:
        return TensorType(common_type(inputs, FLOATS), inputs[0].shape)

    def element(self, out: Point, inputs: Sequence[Operand]) -> sc.Scalar:
        (x,) = inputs
        centre = self.average(out, x, x.at) if self.centred else None

        def deviation(point: Point) -> sc.Scalar:
            return x.at(point) if centre is None else x.at(point) - centre

        variance = self.average(out, x, lambda point: deviation(point) * deviation(point))
        return deviation(out) * (1 / sc.call("sqrt", variance + self.epsilon))


def _sorted_axes(axis: Axes, x: Tensor) -> tuple[int, ...]:
    return tuple(sorted(axes_of(axis, x.ndim)))


def _dropping(result: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    kept = [size for axis, size in enumerate(result.shape) if keepdims or axis not in axes]
    return reshape(result, kept)


def reduce(function: str, x: TensorLike, axis: Axes, keepdims: bool) -> Tensor:
    x = as_tensor(x)
    axes = _sorted_axes(axis, x)
    return _dropping(apply(Reduction(axes, function), x), axes, keepdims) if axes else x


@op
def sum(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Bools are counted, in int64; other types stay as they are."""
    x = as_tensor(x)
    return reduce("add", ew.cast(x, I64) if x.dtype == BOOL else x, axis, keepdims)


@op
def prod(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return reduce("mul", x, axis, keepdims)


@op
def mean(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Of floats only."""
    common_type([as_tensor(x)], FLOATS)
    return reduce("mean", x, axis, keepdims)


def truncated_mean(x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    """Of any numbers. Integers are summed in 64 bits, and their mean rounds towards zero."""
    if x.dtype in FLOATS:
        return mean(x, axis, keepdims)
    total = sum(x if x.dtype == U64 else x.astype(I64), axis, keepdims)
    return ew.divide(total, product(x.shape[a] for a in axes_of(axis, x.ndim))).astype(x.dtype)


@op
def max(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return reduce("max", x, axis, keepdims)


@op
def min(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return reduce("min", x, axis, keepdims)


@op
def any(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return max(ew.cast(x, BOOL), axis, keepdims)


@op
def all(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return min(ew.cast(x, BOOL), axis, keepdims)


def norm(x: Tensor, axis: Axes = None, keepdims: bool = False, p: float = 2) -> Tensor:
    """The p-norm of the elements along the axes, for any order that NumPy has for vectors."""
    if p == 0:
        return sum(x != 0, axis, keepdims).astype(x.dtype)
    if p == 1:
        return sum(abs(x), axis, keepdims)
    if p == 2:
        return ew.sqrt(sum(x * x, axis, keepdims))
    if math.isinf(p):
        return (max if p > 0 else min)(abs(x), axis, keepdims)
    return sum(abs(x) ** p, axis, keepdims) ** (1 / p)


def _arg_extreme(function: str, x: Tensor, axis: int, keepdims: bool, last: bool) -> Tensor:
    axes = (axis_of(axis, x.ndim),)
    return _dropping(apply(ArgExtreme(axes, function, last), x), axes, keepdims)


@op
def argmax(x: TensorLike, axis: int, keepdims: bool = False, *, last: bool = False) -> Tensor:
    return _arg_extreme("max", as_tensor(x), axis, keepdims, last)


@op
def argmin(x: TensorLike, axis: int, keepdims: bool = False, *, last: bool = False) -> Tensor:
    return _arg_extreme("min", as_tensor(x), axis, keepdims, last)


@op
def softmax(x: TensorLike, axis: Axes = -1) -> Tensor:
    x = as_tensor(x)
    return apply(Softmax(_sorted_axes(axis, x)), x)


def _widened(x: Tensor) -> Tensor:
    return ew.cast(x, compute_type(common_type([x], FLOATS)))


@op
def log_softmax(x: TensorLike, axis: Axes = -1) -> Tensor:
    x = as_tensor(x)
    shifted = _widened(x) - max(_widened(x), axis, True)
    # The peak's own 1 stays out of the sum, where it would swallow a tiny rest.
    at_peak = shifted == 0
    ties = sum(ew.cast(at_peak, shifted.dtype), axis, True) - 1
    rest = sum(ew.where(at_peak, 0, ew.exp(shifted)), axis, True) + ties
    return ew.cast(shifted - ew.log1p(rest), x.dtype)


@op
def logsumexp(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    x = as_tensor(x)
    peak = max(_widened(x), axis, True)
    shift = ew.where(ew.abs(peak) < math.inf, peak, 0)
    result = ew.log(sum(ew.exp(_widened(x) - shift), axis, True)) + shift
    return _dropping(ew.cast(result, x.dtype), _sorted_axes(axis, x), keepdims)


def _affine(x: Tensor, weight: TensorLike | None, bias: TensorLike | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@op
def layer_norm(
    x: TensorLike,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    *,
    axis: Axes = -1,
    epsilon: float = 1e-5,
) -> Tensor:
    x = as_tensor(x)
    return _affine(apply(Normalize(_sorted_axes(axis, x), float(epsilon), True), x), weight, bias)


@op
def rms_norm(
    x: TensorLike, weight: TensorLike | None = None, *, axis: Axes = -1, epsilon: float = 1e-5
) -> Tensor:
    x = as_tensor(x)
    return _affine(apply(Normalize(_sorted_axes(axis, x), float(epsilon), False), x), weight, None)


@op
def group_norm(
    x: TensorLike,
    groups: Size,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    *,
    epsilon: float = 1e-5,
) -> Tensor:
    """Of [images, channels, ...]. With a group for each channel, it is an instance norm.

    `weight` and `bias` have one entry for each channel.
    """
    x = of_least_rank("the input", as_tensor(x), 2)
    images, channels, *spatial = x.shape
    if groups == channels:
        members: Shape = () if spatial else (1,)
    elif sizes.less(0, groups) and sizes.equal(channels % groups, 0):
        members = (channels // groups,)
    else:
        given = sizes.describe(groups)
        raise ShapeError(f"the number of groups must divide the channels of {x!r}, unlike {given}")
    grouped = reshape(x, (images, groups, *members, *spatial))
    normal = reshape(layer_norm(grouped, axis=range(2, grouped.ndim), epsilon=epsilon), x.shape)
    weight, bias = (
        None if y is None else reshape(as_tensor(y, x.dtype), (-1, *[1] * len(spatial)))
        for y in (weight, bias)
    )
    return _affine(normal, weight, bias)


@op
def batch_norm(
    x: TensorLike,
    mean: TensorLike,
    variance: TensorLike,
    weight: TensorLike = 1,
    bias: TensorLike = 0,
    *,
    epsilon: float = 1e-5,
) -> Tensor:
    """With stored statistics, which like `weight` and `bias` have one entry for each of axis 1."""
    x = as_tensor(x)
    wide = _widened(x)

    def per_channel(values: TensorLike) -> Tensor:
        values = ew.cast(as_tensor(values, wide.dtype), wide.dtype)
        return reshape(values, values.shape + (1,) * (x.ndim - 1 - values.ndim))

    scale = per_channel(weight) / ew.sqrt(per_channel(variance) + epsilon)
    return ew.cast((wide - per_channel(mean)) * scale + per_channel(bias), x.dtype)
