"""Elementwise arithmetic, logic and activations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from jitnn import ops
from jitnn.frontends.onnx.operators.casts import decoded
from jitnn.frontends.onnx.registry import Takes, operator
from jitnn.frontends.onnx.types import AnyTensor, scalar
from jitnn.ir.dtypes import F32, F64, FLOATS, compute_type, covers
from jitnn.ops import Tensor, elementwise
from jitnn.ops.builder import known

_PLAIN: dict[str, Callable[..., Tensor]] = {
    "Abs": ops.abs,
    "Acos": ops.acos,
    "Acosh": ops.acosh,
    "Asin": ops.asin,
    "Asinh": ops.asinh,
    "Atan": ops.atan,
    "Atanh": ops.atanh,
    "BitwiseNot": ops.bitwise_not,
    "Ceil": ops.ceil,
    "Cos": ops.cos,
    "Cosh": ops.cosh,
    "Erf": ops.erf,
    "Exp": ops.exp,
    "Expm1": ops.expm1,
    "Floor": ops.floor,
    "Log": ops.log,
    "Log1p": ops.log1p,
    "Neg": ops.negative,
    "Not": ops.bitwise_not,
    "Reciprocal": ops.reciprocal,
    "Relu": ops.relu,
    "Round": ops.round,
    "Sigmoid": ops.sigmoid,
    "Sign": ops.sign,
    "Sin": ops.sin,
    "Sinh": ops.sinh,
    "Softplus": ops.softplus,
    "Sqrt": ops.sqrt,
    "Tan": ops.tan,
    "Tanh": ops.tanh,
    "Add": ops.add,
    "And": ops.bitwise_and,
    "BitwiseAnd": ops.bitwise_and,
    "BitwiseOr": ops.bitwise_or,
    "BitwiseXor": ops.bitwise_xor,
    "Div": ops.divide,
    "Equal": ops.equal,
    "Greater": ops.greater,
    "GreaterOrEqual": ops.greater_equal,
    "Less": ops.less,
    "LessOrEqual": ops.less_equal,
    "Mul": ops.multiply,
    "Or": ops.bitwise_or,
    "Sub": ops.subtract,
    "Xor": ops.bitwise_xor,
}
_VARIADIC = {"Max": ops.maximum, "Min": ops.minimum, "Sum": ops.add}


def _folding(combine: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def folded(first: Tensor, *others: Tensor) -> Tensor:
        return functools.reduce(combine, others, first)

    return folded


for _name, _function in _PLAIN.items():
    operator(_name)(_function)
for _name, _combine in _VARIADIC.items():
    operator(_name)(_folding(_combine))
operator("Where")(ops.where)
operator("Gelu", approximate=("none", "tanh"))(ops.gelu)


@operator("Mean")
def mean(first: Tensor, *others: Tensor) -> Tensor:
    return functools.reduce(ops.add, others, first) / (len(others) + 1)


def _is_exact_in_float32(x: Tensor) -> bool:
    return covers(F32, x.dtype) or (
        x.is_constant and bool((known(x) == known(x).astype(F32)).all())
    )


@operator("Pow")
def power(base: Tensor, exponent: Tensor) -> Tensor:
    if base.dtype == exponent.dtype or exponent.dtype not in FLOATS:
        wide = compute_type(base.dtype) if base.dtype != exponent.dtype else base.dtype
        # In float32, a large odd exponent would become even, and lose a negative base's sign.
        wide = F64 if wide == F32 and not _is_exact_in_float32(exponent) else wide
    else:
        wide = F32 if base.dtype in FLOATS and F64 not in (base.dtype, exponent.dtype) else F64
    return ops.power(base.astype(wide), exponent.astype(wide)).astype(base.dtype)


@operator("Mod", fmod=(0, 1))
def mod(a: Tensor, b: Tensor, *, fmod: int) -> Tensor:
    return ops.fmod(a, b) if fmod else ops.mod(a, b)


@operator("BitShift", direction=("LEFT", "RIGHT"))
def bit_shift(x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    return ops.left_shift(x, count) if direction == "LEFT" else ops.right_shift(x, count)


@operator("IsNaN", takes=Takes.ANYTHING)
def is_nan(x: AnyTensor) -> Tensor:
    return ops.isnan(decoded(x))


@operator("IsInf", takes=Takes.ANYTHING)
def is_inf(x: AnyTensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    x = decoded(x)
    return (x == -math.inf) & bool(detect_negative) | (x == math.inf) & bool(detect_positive)


@operator("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    return ops.clip(x, *[scalar(b) if isinstance(b, Tensor) else b for b in (min, max)])


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return ops.leaky_relu(x, alpha)


@operator("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return ops.leaky_relu(x, slope)


@operator("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return elementwise.elu(x, alpha)


@operator("Selu")
def selu(x: Tensor, *, alpha: float, gamma: float) -> Tensor:
    return elu(x, alpha=alpha) * gamma


@operator("Celu")
def celu(x: Tensor, *, alpha: float) -> Tensor:
    return ops.where(x < 0, ops.expm1(x / alpha) * alpha, x)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return ops.clip(x * alpha + beta, 0, 1)


@operator("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.where(x > alpha, x, 0)


@operator("Shrink")
def shrink(x: Tensor, *, bias: float, lambd: float) -> Tensor:
    """The standard's function body casts both to the input's type, which is wrong for integers."""
    wide = x if x.dtype in FLOATS else x.astype(F64)
    up, down = ((wide + n).astype(x.dtype) if bias else x for n in (bias, -bias))
    return ops.where(wide < -lambd, up, ops.where(wide > lambd, down, 0))


@operator("Softsign")
def softsign(x: Tensor) -> Tensor:
    return x / (1 + abs(x))
