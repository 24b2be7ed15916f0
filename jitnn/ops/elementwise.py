"""Ops that compute each element from the same position of their broadcast inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitnn.ir import dtypes, sizes
from jitnn.ir import scalar as sc
from jitnn.ir.dtypes import BOOL, F32, FLOATS, I32, I64, Array, DType, compute_type
from jitnn.ir.errors import ShapeError
from jitnn.ir.evaluate import evaluate_scalar
from jitnn.ir.functions import convert
from jitnn.ir.graph import Op, Operand, Point, TensorType, Value
from jitnn.ops.builder import apply, as_tensor, op, supported, uniform_value
from jitnn.ops.formulas import FORMULAS, SIZE_FORMULAS
from jitnn.ops.rules import aligned_shape, broadcast_shape, common_type
from jitnn.ops.tensor import Tensor, TensorLike
from jitnn.ops.views import Broadcast, broadcast_to, reshape


@dataclass(frozen=True)
class Pointwise(Op):
    """Each input is a scalar, or has the result's rank with a static 1 where it is broadcast."""

    @property
    def cost(self) -> int:
        return 1

    def compute(self, *operands: sc.Scalar) -> sc.Scalar:
        raise NotImplementedError

    def element(self, out: Point, inputs: Sequence[Operand]) -> sc.Scalar:
        return self.compute(*[x.broadcast_to(out) for x in inputs])


@dataclass(frozen=True)
class Elementwise(Pointwise):
    """One of `FORMULAS`."""

    function: str

    @property
    def name(self) -> str:
        return self.function

    @property
    def cost(self) -> int:
        return FORMULAS[self.function].cost

    def result(self, inputs: Sequence[Value]) -> TensorType:
        formula, operands = FORMULAS[self.function], inputs
        if self.function == "where":
            if inputs[0].dtype != BOOL:
                raise ShapeError(f"the condition must be bool, not {inputs[0]!r}")
            operands = inputs[1:]
        dtype = common_type(operands, formula.accepts)
        shape = broadcast_shape(*[x.shape for x in inputs])
        return TensorType(BOOL if formula.gives_bool else dtype, shape)

    def compute(self, *operands: sc.Scalar) -> sc.Scalar:
        return FORMULAS[self.function].compute(*operands)

    def fold(self, arrays: Sequence[Array], shape: tuple[int, ...]) -> Array | None:
        if any(array.dtype == object for array in arrays):
            on_sizes = SIZE_FORMULAS.get(self.function)
            return (
                np.asarray(np.frompyfunc(on_sizes, len(arrays), 1)(*arrays)) if on_sizes else None
            )
        holes = [sc.Hole(str(i), compute_type(array.dtype)) for i, array in enumerate(arrays)]
        given = {hole: convert(a, hole.dtype) for hole, a in zip(holes, arrays, strict=True)}
        folded = np.broadcast_to(evaluate_scalar(self.compute(*holes), given), shape)
        return folded if folded.dtype == BOOL else convert(folded, arrays[-1].dtype)


@dataclass(frozen=True)
class Cast(Pointwise):
    dtype: DType

    def result(self, inputs: Sequence[Value]) -> TensorType:
        return TensorType(self.dtype, inputs[0].shape)

    def compute(self, *operands: sc.Scalar) -> sc.Scalar:
        return sc.cast(sc.cast(operands[0], self.dtype), compute_type(self.dtype))

    def fold(self, arrays: Sequence[Array], shape: tuple[int, ...]) -> Array | None:
        (x,) = arrays
        if x.dtype != object:
            return convert(x, self.dtype)
        if self.dtype == BOOL:
            return np.asarray(np.frompyfunc(SIZE_FORMULAS["ne"], 2, 1)(x, 0))
        limit = 1 << 31
        fits = self.dtype == I32 and all(
            sizes.at_most(-limit, size) and sizes.less(size, limit) for size in x.flat
        )
        return x if fits or self.dtype == I64 else None


@dataclass(frozen=True)
class Bitcast(Pointwise):
    source: DType
    dtype: DType

    def result(self, inputs: Sequence[Value]) -> TensorType:
        if self.source.itemsize != self.dtype.itemsize or BOOL in (self.source, self.dtype):
            raise ShapeError(
                f"the types must be numbers of one size, not {self.source} and {self.dtype}"
            )
        return TensorType(self.dtype, inputs[0].shape)

    def compute(self, *operands: sc.Scalar) -> sc.Scalar:
        bits = sc.Bitcast(sc.cast(operands[0], self.source), self.dtype)
        return sc.cast(bits, compute_type(self.dtype))


def as_tensors(*operands: TensorLike) -> list[Tensor]:
    """Numbers take the type of the tensors among them."""
    types = [x.dtype for x in operands if isinstance(x, Tensor | np.ndarray)]
    like = types[0] if types else F32 if any(isinstance(x, float) for x in operands) else None
    return [as_tensor(x, like) for x in operands]


def pointwise(primitive: Pointwise, *inputs: Tensor) -> Tensor:
    """Computes before broadcasting, so that a mask or a bias is worked out at its own size."""
    shape = primitive.result(inputs).shape
    compact = []
    for x in inputs:
        x = reshape(x, aligned_shape(x.shape, shape)) if x.ndim else x
        x = x.inputs[0] if isinstance(x.op, Broadcast) else x
        fill = uniform_value(x) if x.ndim else None
        compact.append(x if fill is None else as_tensor(fill, x.dtype))
    return broadcast_to(apply(primitive, *compact), shape)


def elementwise(function: str, *operands: TensorLike) -> Tensor:
    return pointwise(Elementwise(function), *as_tensors(*operands))


def _unary(name: str, function: str | None = None) -> Callable[[TensorLike], Tensor]:
    def unary(x: TensorLike) -> Tensor:
        return elementwise(function or name, x)

    unary.__name__ = unary.__qualname__ = name
    return op(unary)


def _binary(name: str, function: str | None = None) -> Callable[[TensorLike, TensorLike], Tensor]:
    def binary(a: TensorLike, b: TensorLike) -> Tensor:
        return elementwise(function or name, a, b)

    binary.__name__ = binary.__qualname__ = name
    return op(binary)


abs = _unary("abs")
acos = _unary("acos")
acosh = _unary("acosh")
asin = _unary("asin")
asinh = _unary("asinh")
atan = _unary("atan")
atanh = _unary("atanh")
bitwise_not = _unary("bitwise_not", "not")
ceil = _unary("ceil")
cos = _unary("cos")
cosh = _unary("cosh")
erf = _unary("erf")
exp = _unary("exp")
expm1 = _unary("expm1")
floor = _unary("floor")
log = _unary("log")
log1p = _unary("log1p")
negative = _unary("negative", "neg")
relu = _unary("relu")
round = _unary("round", "rint")
sigmoid = _unary("sigmoid")
sign = _unary("sign")
sin = _unary("sin")
sinh = _unary("sinh")
softplus = _unary("softplus")
sqrt = _unary("sqrt")
tan = _unary("tan")
tanh = _unary("tanh")
trunc = _unary("trunc")

add = _binary("add")
atan2 = _binary("atan2")
bitwise_and = _binary("bitwise_and", "and")
bitwise_or = _binary("bitwise_or", "or")
bitwise_xor = _binary("bitwise_xor", "xor")
divide = _binary("divide", "div")
"""Integers round towards zero."""
equal = _binary("equal", "eq")
floor_divide = _binary("floor_divide")
fmod = _binary("fmod", "rem")
"""The remainder has the dividend's sign."""
left_shift = _binary("left_shift", "shl")
less = _binary("less", "lt")
less_equal = _binary("less_equal", "le")
maximum = _binary("maximum", "max")
minimum = _binary("minimum", "min")
mod = _binary("mod")
"""The remainder has the divisor's sign."""
multiply = _binary("multiply", "mul")
not_equal = _binary("not_equal", "ne")
power = _binary("power", "pow")
right_shift = _binary("right_shift", "shr")
subtract = _binary("subtract", "sub")


@op
def greater(a: TensorLike, b: TensorLike) -> Tensor:
    return less(b, a)


@op
def greater_equal(a: TensorLike, b: TensorLike) -> Tensor:
    return less_equal(b, a)


@op
def true_divide(a: TensorLike, b: TensorLike) -> Tensor:
    """The `/` operator: integers give float32."""

    def as_float(x: TensorLike) -> TensorLike:
        return cast(x, F32) if isinstance(x, Tensor | np.ndarray) and x.dtype not in FLOATS else x

    return divide(as_float(a), as_float(b))


@op
def where(condition: TensorLike, if_true: TensorLike, if_false: TensorLike) -> Tensor:
    inputs = [as_tensor(condition), *as_tensors(if_true, if_false)]
    always = uniform_value(inputs[0])
    if always is None:
        return pointwise(Elementwise("where"), *inputs)
    return broadcast_to(inputs[1 if always else 2], Elementwise("where").result(inputs).shape)


@op
def cast(x: TensorLike, dtype: Any) -> Tensor:
    """Floats become integers by dropping the fraction, and saturate; integers wrap."""
    x, dtype = as_tensor(x), supported(dtype)
    if isinstance(x.op, Cast) and x.inputs[0].dtype == dtype and dtypes.covers(x.dtype, dtype):
        return x.inputs[0]
    return x if x.dtype == dtype else pointwise(Cast(dtype), x)


@op
def bitcast(x: TensorLike, dtype: Any) -> Tensor:
    x, dtype = as_tensor(x), supported(dtype)
    return x if x.dtype == dtype else pointwise(Bitcast(x.dtype, dtype), x)


@op
def gelu(x: TensorLike, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise ShapeError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return elementwise("gelu" if approximate == "none" else "gelu_tanh", x)


@op
def silu(x: TensorLike) -> Tensor:
    return multiply(x, sigmoid(x))


@op
def leaky_relu(x: TensorLike, slope: TensorLike = 0.01) -> Tensor:
    return where(less(x, 0), multiply(x, slope), x)


@op
def elu(x: TensorLike, alpha: TensorLike = 1.0) -> Tensor:
    return where(less(x, 0), multiply(expm1(x), alpha), x)


@op
def square(x: TensorLike) -> Tensor:
    return multiply(x, x)


@op
def reciprocal(x: TensorLike) -> Tensor:
    return divide(1, x)


@op
def rsqrt(x: TensorLike) -> Tensor:
    return divide(1, sqrt(x))


@op
def clip(x: TensorLike, low: TensorLike | None = None, high: TensorLike | None = None) -> Tensor:
    """Where the bounds cross, `high` wins."""
    x = as_tensor(x) if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


@op
def isnan(x: TensorLike) -> Tensor:
    return not_equal(x, x)


@op
def isinf(x: TensorLike) -> Tensor:
    return equal(abs(x), math.inf)
