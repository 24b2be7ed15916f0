"""Floats and integers of 8 bits or fewer, such as float8 and int4, held as a uint8 of bits each."""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np

from jitnn.ir.dtypes import F32, F64, FLOATS, I8, I32, I64, U8, DType
from jitnn.ops import elementwise as ew
from jitnn.ops.tensor import Tensor

_FRACTION_BITS, _BIAS = 23, 127
"""Of float32."""


def _codes(dtype: DType) -> list[float]:
    """The value of each pattern of bits."""
    patterns = np.arange(1 << ml_dtypes.finfo(dtype).bits, dtype=U8)
    return list(patterns.view(dtype).astype(F32).tolist())


def _code(value: float, dtype: DType) -> int:
    with np.errstate(all="ignore"):
        return int(np.array(value, F32).astype(dtype).view(U8))


def _power_of_two(exponent: Tensor) -> Tensor:
    return ew.bitcast(ew.left_shift(exponent + _BIAS, _FRACTION_BITS), F32)


def decode(bits: Tensor, dtype: DType) -> Tensor:
    """The values, as float32, int8 or uint8."""
    if "float" not in dtype.name:
        limits = ml_dtypes.iinfo(dtype)
        low = bits & ((1 << int(limits.bits)) - 1)
        least = int(limits.min)
        return (low.astype(I8) ^ -least) + least if least else low
    info, code, values = ml_dtypes.finfo(dtype), bits.astype(I32), _codes(dtype)
    if info.nmant == 0:
        value = ew.where(code == 0, values[0], _power_of_two(code - _BIAS))
    else:
        sign, one = 1 << (info.bits - 1), 1 << info.nmant
        exponent, fraction = ew.right_shift(code & (sign - 1), info.nmant), code & (one - 1)
        significand = ew.where(exponent == 0, fraction, fraction + one).astype(F32)
        value = significand * _power_of_two(
            ew.maximum(exponent, 1) + (info.minexp - 1 - info.nmant)
        )
        value = ew.where((code & sign) != 0, -value, value)
    for pattern, special in enumerate(values):
        if not math.isfinite(special):
            value = ew.where(code == pattern, special, value)
    return value


def encode(x: Tensor, dtype: DType, saturate: bool = True, rounding: str = "up") -> Tensor:
    """The bits of x as `dtype`. Floats round to nearest even.

    Among integers, values wrap. A float that an integer type cannot hold has no standard result,
    so it wraps or gives 0, whichever it does in ml_dtypes.

    With `saturate`, a float beyond the range becomes the largest one, not infinity or NaN. A type
    with no fraction rounds "up", "down" or to "nearest", as `rounding` says.
    """
    if "float" not in dtype.name:
        limits, whole = ml_dtypes.iinfo(dtype), x.astype(I64)
        if x.dtype in FLOATS and _code(limits.max + 2, dtype) == 0:
            whole = ew.where((whole >= limits.min) & (whole <= limits.max), whole, 0)
        return (whole & ((1 << int(limits.bits)) - 1)).astype(U8)
    info = ml_dtypes.finfo(dtype)
    if info.nmant == 0:
        return _encode_exponent(x.astype(F32), saturate, rounding)
    x = x if x.dtype == F64 else x.astype(F32)
    has_nan = any(map(math.isnan, _codes(dtype)))
    largest, sign = float(info.max), 1 << (info.bits - 1)
    size = ew.minimum(abs(x), largest if saturate or not has_nan else 2 * largest)
    exponent = ew.right_shift(ew.bitcast(size.astype(F32), I32), _FRACTION_BITS) - _BIAS
    exponent = ew.clip(exponent, info.minexp, info.maxexp + 1)
    # A significand that rounds up to the next power of two carries into the exponent by itself.
    significand = ew.round(size * _power_of_two(info.nmant - exponent).astype(x.dtype))
    code = ew.left_shift(exponent - info.minexp, info.nmant) + significand.astype(I32)
    code = ew.where(code > _code(largest, dtype), _code(math.inf, dtype), code)
    negative = ew.bitcast(x.astype(F32), I32) < 0
    if _code(-0.0, dtype) == 0:
        negative &= code != 0
    code = ew.where(ew.isnan(x), _code(math.nan, dtype), code)
    return ew.where(negative, code | sign, code).astype(U8)


def _encode_exponent(x: Tensor, saturate: bool, rounding: str) -> Tensor:
    nan, whole = 0xFF, 1 << _FRACTION_BITS
    bits = ew.bitcast(abs(x), I32)
    nudge = {"up": whole - 1, "nearest": whole // 2, "down": 0}[rounding]
    code = ew.right_shift(ew.minimum(bits, nan * whole) + nudge, _FRACTION_BITS)
    code = ew.where(abs(x) <= 2.0**-_BIAS, 0, code)
    code = ew.minimum(code, nan - 1) if saturate else ew.where(abs(x) < 2.0**-_BIAS, nan, code)
    return ew.where(ew.isnan(x), nan, code).astype(U8)
