"""Elementwise operators, with torch's type promotion."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jitnn import ops
from jitnn.frontends.torch.registry import Result, operator
from jitnn.frontends.torch.values import Operand, converted, promoted_type
from jitnn.ir.dtypes import BOOL, F32, F64, FLOATS, HALVES, I64, INTEGERS, U8, DType, compute_type
from jitnn.ir.errors import InputError
from jitnn.ir.functions import convert
from jitnn.ops import Tensor, special
from jitnn.ops.builder import known, known_sizes
from jitnn.ops.checks import require


def _numbers(dtype: DType, *operands: Operand) -> list[Tensor]:
    """In the type to compute in. Torch does not round a scalar to a tensor's 16 bits."""

    def is_rounded(x: Operand) -> bool:
        if isinstance(x, Tensor):
            return not x.ndim and x.dtype != dtype
        return not isinstance(x, int | float) or float(convert(np.asarray(x), dtype)) != x

    if dtype in HALVES and any(map(is_rounded, operands)):
        dtype = F32
    return [converted(x, U8 if dtype == BOOL else dtype) for x in operands]


def _unary(names: str, function: Callable[[Tensor], Tensor]) -> None:
    @operator(names)
    def unary(x: Tensor, *, result: Result) -> Tensor:
        return function(*_numbers(result.dtype, x))


def _rounding(name: str) -> None:
    @operator(f"{name} prims.{name}")
    def rounded(x: Tensor) -> Any:
        return getattr(ops, name)(x) if x.dtype in FLOATS else x


def _binary(names: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    @operator(names)
    def binary(a: Operand, b: Operand, *, result: Result) -> Tensor:
        return function(*_numbers(result.dtype, a, b))


def _dividend_and_divisor(a: Operand, b: Operand, result: Result) -> tuple[Tensor, Tensor]:
    """Eager mode refuses to divide integers by zero, except on a GPU."""
    dividend, divisor = _numbers(result.dtype, a, b)
    is_size = not (divisor.needs_kernel or divisor.is_constant)
    if result.dtype in INTEGERS and result.fake.is_cpu and not is_size and 0 not in result.shape:
        divisor = require(divisor, divisor != 0, "an integer is divided by zero")
    return dividend, divisor


def _division(names: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    @operator(names)
    def division(a: Operand, b: Operand, *, result: Result) -> Tensor:
        return function(*_dividend_and_divisor(a, b, result))


def _bitwise(names: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    """Logical operators are these too, since their result is bool."""

    @operator(names)
    def bitwise(a: Operand, b: Operand, *, result: Result) -> Tensor:
        return function(converted(a, result.dtype), converted(b, result.dtype))


def _comparison(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    @operator(f"{name} prims.{name}")
    def compare(a: Operand, b: Operand) -> Tensor:
        dtype = promoted_type(a, b)
        dtype = U8 if dtype == BOOL and name not in ("eq", "ne") else dtype
        return function(converted(a, dtype), converted(b, dtype))


_SAME_NAME = (
    "abs acos acosh asin asinh atan atanh cos cosh erf exp expm1 log log1p reciprocal relu rsqrt "
    "sigmoid silu sin sinh sqrt tan tanh"
)
for _name in _SAME_NAME.split():
    _unary(f"{_name} prims.{_name}", getattr(ops, _name))
_unary("neg prims.neg", ops.negative)
_unary("sign prims.sign", lambda x: ops.where(ops.isnan(x), 0, ops.sign(x)))
_unary("_neg_view", ops.negative)
_unary("exp2 prims.exp2", lambda x: ops.power(2, x))


def _special(names: str, function: Callable[[Tensor], Tensor]) -> None:
    _unary(names, lambda x: function(x.astype(compute_type(x.dtype))))


_special("log2 prims.log2", lambda x: special.logarithm(x, 2))
_special("log10 prims.log10", lambda x: special.logarithm(x, 10))
_special("erfc prims.erfc", special.erfc)
_special("special_erfcx prims.erfcx", special.erfcx)
_special("erfinv prims.erf_inv", special.erfinv)
_special("special_ndtri prims.ndtri", special.normal_quantile)
_special("lgamma prims.lgamma", special.log_gamma)
_special("digamma prims.digamma", special.digamma)
_special("angle", lambda x: ops.where(ops.isnan(x), x, (x < 0).astype(x.dtype) * math.pi))


def _bessel(order: int, name: str) -> None:
    scaled = functools.partial(special.scaled_bessel_i, order)
    _special(f"special_i{order}e prims.bessel_i{order}e", scaled)
    spellings = f"{name} special_modified_bessel_i{order} prims.bessel_i{order}"
    _special(spellings, lambda x: scaled(x) * ops.exp(abs(x)))


_bessel(0, "i0")
_bessel(1, "special_i1")

for _name in ("ceil", "floor", "round", "trunc"):
    _rounding(_name)

_binary("mul prims.mul", ops.multiply)
_binary("pow prims.pow", ops.power)
_binary("atan2 prims.atan2", ops.atan2)
_binary(
    "hypot prims.hypot", lambda *x: special.hypot(*[n.astype(compute_type(n.dtype)) for n in x])
)
_division("fmod prims.fmod", ops.fmod)
_division("remainder prims.remainder", special.mod_from_fmod)
_division("floor_divide", ops.floor_divide)
_binary("maximum clamp_min prims.maximum", ops.maximum)
_binary("minimum clamp_max prims.minimum", ops.minimum)
_binary("fmax prims.fmax", lambda a, b: ops.where(ops.isnan(b) | (a > b), a, b))
_binary("fmin prims.fmin", lambda a, b: ops.where(ops.isnan(b) | (a < b), a, b))
_binary("bitwise_left_shift __lshift__ prims.shift_left", ops.left_shift)
_binary("bitwise_right_shift __rshift__ prims.shift_right_arithmetic", ops.right_shift)

for _name in ("and", "or", "xor"):
    _spellings = f"bitwise_{_name} logical_{_name} __{_name}__ prims.bitwise_{_name}"
    _bitwise(_spellings, getattr(ops, f"bitwise_{_name}"))

_comparison("eq", ops.equal)
_comparison("ne", ops.not_equal)
_comparison("lt", ops.less)
_comparison("le", ops.less_equal)
_comparison("gt", ops.greater)
_comparison("ge", ops.greater_equal)


@operator("bitwise_not logical_not prims.bitwise_not")
def invert(x: Tensor, *, result: Result) -> Tensor:
    return ~x.astype(result.dtype)


def _scaled(dtype: DType, a: Operand, b: Operand, alpha: Operand) -> list[Tensor]:
    left, right, factor = _numbers(dtype, a, b, alpha)
    return [left, right if alpha == 1 else right * factor]


@operator("add prims.add")
def add(a: Operand, b: Operand, alpha: Operand = 1, *, result: Result) -> Tensor:
    return ops.add(*_scaled(result.dtype, a, b, alpha))


@operator("sub prims.sub")
def subtract(a: Operand, b: Operand, alpha: Operand = 1, *, result: Result) -> Tensor:
    return ops.subtract(*_scaled(result.dtype, a, b, alpha))


@operator("rsub")
def subtract_from(a: Operand, b: Operand, alpha: Operand = 1, *, result: Result) -> Tensor:
    return subtract(b, a, alpha, result=result)


@operator("div prims.div")
def divide(a: Operand, b: Operand, rounding_mode: str | None = None, *, result: Result) -> Tensor:
    operands = _dividend_and_divisor(a, b, result)
    if rounding_mode == "floor":
        return ops.floor_divide(*operands)
    quotient = ops.divide(*operands)
    return ops.trunc(quotient) if rounding_mode and quotient.dtype in FLOATS else quotient


@operator("clamp hardtanh")
def clamp(x: Tensor, low: Operand | None, high: Operand | None, *, result: Result) -> Tensor:
    bounds = [None if bound is None else converted(bound, result.dtype) for bound in (low, high)]
    return ops.clip(x.astype(result.dtype), *bounds)


@operator("where prims.where")
def where(condition: Tensor, a: Operand, b: Operand, *, result: Result) -> Tensor:
    return ops.where(condition.astype(BOOL), converted(a, result.dtype), converted(b, result.dtype))


@operator("masked_fill")
def masked_fill(x: Tensor, mask: Tensor, value: Operand, *, result: Result) -> Tensor:
    return where(mask, value, x, result=result)


@operator("gelu")
def gelu(x: Tensor, approximate: str) -> Tensor:
    return ops.gelu(x, approximate)


@operator(
    "rrelu rrelu_with_noise_functional",
    when=lambda arguments: not arguments["training"],
    ignores=("training", "generator"),
)
def rrelu(x: Tensor, *, lower: float, upper: float, noise: Tensor | None = None) -> Any:
    (wide,) = _numbers(compute_type(x.dtype), x)
    leaked = ops.leaky_relu(wide, (lower + upper) / 2)
    return leaked if noise is None else [leaked, noise]


@operator("frexp prims.frexp")
def frexp(x: Tensor) -> list[Tensor]:
    """From the bits of a float64, in which only its own smallest numbers need scaling first."""
    wide = x.astype(F64)
    is_tiny, is_plain = abs(wide) < 2.0**-1000, (wide != 0) & special.is_finite(wide)
    bits = ops.bitcast(ops.where(is_tiny, wide * 2.0**100, wide), I64)
    exponent = (bits >> 52 & 0x7FF) - 1022
    fraction = ops.where(is_plain, ops.bitcast(bits - (exponent << 52), F64), wide)
    return [fraction, ops.where(is_plain, exponent - ops.where(is_tiny, 100, 0), 0)]


@operator("nextafter prims.nextafter")
def nextafter(a: Tensor, b: Tensor, *, result: Result) -> Tensor:
    a, b = a.astype(result.dtype), b.astype(result.dtype)
    bits = ops.bitcast(abs(a), f"i{a.dtype.itemsize}")
    size = ops.bitcast(ops.where((a == 0) | ((a < b) == (a > 0)), bits + 1, bits - 1), a.dtype)
    moved = ops.where(ops.where(a == 0, b, a) < 0, -size, size)
    return ops.where(ops.isnan(a) | ops.isnan(b), math.nan, ops.where(a == b, b, moved))


@operator("signbit prims.signbit")
def signbit(x: Tensor) -> Tensor:
    if x.dtype in FLOATS:
        return special.sign_bit(x)
    return x < 0 if x.dtype != BOOL else ops.zeros(x.shape, BOOL)


operator("isfinite prims.isfinite")(special.is_finite)


@operator("item _local_scalar_dense prims.item")
def item(x: Tensor) -> Any:
    return known_sizes(x)[0] if x.dtype in INTEGERS else known(x).item()


@operator("_assert_scalar")
def assert_scalar(holds: bool, message: str) -> None:
    if not holds:
        raise InputError(message)
