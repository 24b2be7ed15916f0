"""Functions of float32 and float64 that are composed from the elementwise ops."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from jitnn.ir.dtypes import BOOL, F64, FLOATS
from jitnn.ops import elementwise as ew
from jitnn.ops.creation import ones
from jitnn.ops.tensor import Tensor

_ERFC_UNDERFLOWS = 26.5
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
"""The even ones, from the second."""
_SHIFT = 10
"""From here on, Stirling's series with those is exact in float64."""


def sign_bit(x: Tensor) -> Tensor:
    return ew.bitcast(x, f"i{x.dtype.itemsize}") < 0


def is_finite(x: Tensor) -> Tensor:
    return abs(x) < math.inf if x.dtype in FLOATS else ones(x.shape, BOOL)


def hypot(a: Tensor, b: Tensor) -> Tensor:
    """Scaled, so that the squares cannot overflow."""
    most, least = ew.maximum(abs(a), abs(b)), ew.minimum(abs(a), abs(b))
    length = ew.where(most == 0, 0, most * ew.sqrt(1 + ew.square(least / most)))
    return ew.where(ew.isinf(a) | ew.isinf(b), math.inf, length)


def cube_root(x: Tensor) -> Tensor:
    """A step of Newton's method makes up for the rounding of 1/3."""
    root = copy_sign(abs(x) ** (1 / 3), x)
    return ew.where((x == 0) | ew.isinf(x), x, root + (x / (root * root) - root) / 3)


def log_add_exp(a: Tensor, b: Tensor) -> Tensor:
    return ew.maximum(a, b) + ew.log1p(ew.exp(ew.where(a == b, 0, -abs(a - b))))


def logarithm(x: Tensor, base: int) -> Tensor:
    """Exact at the powers of the base, as `floor(log2(x))` needs."""
    quotient = ew.log(x) / math.log(base)
    nearest, slack = ew.round(quotient), 2 * float(np.finfo(x.dtype).eps)
    return ew.where(abs(quotient - nearest) < slack * abs(nearest), nearest, quotient)


def copy_sign(x: Tensor, sign: Tensor) -> Tensor:
    return ew.where(sign_bit(sign), -abs(x), abs(x))


@functools.cache
def _erfc_series(degree: int) -> list[float]:
    """Of log(erfc(x) / t) + x * x, which is smooth in t = 2 / (2 + x), by powers of 2 * t - 1."""

    def smooth(t: float) -> float:
        x = 2 / t - 2
        return math.log(math.erfc(x) / t) + x * x

    domain = [2 / (2 + _ERFC_UNDERFLOWS), 1]
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(smooth), degree, domain)
    return [float(n) for n in series.convert([0, 1], np.polynomial.Polynomial).coef]


def _polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    """The constant term comes first."""
    *rest, second, first = coefficients
    return functools.reduce(lambda total, n: total * x + n, reversed(rest), first * x + second)


def _erfc_parts(x: Tensor) -> tuple[Tensor, Tensor]:
    """The t and s for which erfc(|x|) is t * exp(s - x * x)."""
    t = 2 / (2 + abs(x))
    return t, _polynomial(_erfc_series(22 if x.dtype == F64 else 9), 2 * t - 1)


def erfc(x: Tensor) -> Tensor:
    """`1 - erf(x)` would have no correct digit in the tail."""
    t, smooth = _erfc_parts(x)
    tail = t * ew.exp(smooth - x * x)
    return ew.where(x < 0, 2 - tail, tail)


def erfcx(x: Tensor) -> Tensor:
    """exp(x * x) * erfc(x)."""
    t, smooth = _erfc_parts(x)
    series = _polynomial([math.prod(range(-1, -2 * n, -2)) for n in range(7)], 0.5 / (x * x))
    far = series / (abs(x) * math.sqrt(math.pi))
    tail = ew.where(abs(x) < _ERFC_UNDERFLOWS, t * ew.exp(smooth), far)
    return ew.where(x < 0, 2 * ew.exp(x * x) - tail, tail)


def _inverse_erfc(log_tail: Tensor) -> Tensor:
    """The x >= 0 with that log(erfc(x)), by Newton's steps from Winitzki's estimate."""
    spread = log_tail + ew.log(2 - ew.exp(log_tail))
    middle = 2 / (math.pi * 0.147) + spread / 2
    x = ew.sqrt(ew.maximum(ew.sqrt(middle * middle - spread / 0.147) - middle, 0))
    for _ in range(3 if x.dtype == F64 else 2):
        scaled = erfcx(x)
        x += (ew.log(scaled) - x * x - log_tail) * scaled * (math.sqrt(math.pi) / 2)
    return ew.where(log_tail == -math.inf, math.inf, x)


def erfinv(y: Tensor) -> Tensor:
    x = copy_sign(_inverse_erfc(ew.log1p(-abs(y))), y)
    # Near zero, only erf itself has the digits.
    polished = x - (ew.erf(x) - y) * ew.exp(x * x) * (math.sqrt(math.pi) / 2)
    return ew.where(
        abs(y) < 0.5, ew.where(abs(y) < 1e-8, y * (math.sqrt(math.pi) / 2), polished), x
    )


def normal_quantile(p: Tensor) -> Tensor:
    x = _inverse_erfc(ew.log(2 * ew.minimum(p, 1 - p))) * math.sqrt(2)
    return ew.where(p == 0.5, 0, copy_sign(x, p - 0.5))


def log_gamma(x: Tensor) -> Tensor:
    """Of the gamma function's magnitude. The terms cancel, so they are float64."""
    wide = x.astype(F64)
    z = ew.where(wide < 0, 1 - wide, wide)
    rising = ew.where(z < _SHIFT, functools.reduce(ew.multiply, [z + n for n in range(_SHIFT)]), 1)
    z = ew.where(z < _SHIFT, z + _SHIFT, z)
    terms = [b / (2 * n * (2 * n - 1)) for n, b in enumerate(_BERNOULLI, 1)]
    stirling = (z - 0.5) * ew.log(z) - z + math.log(math.tau) / 2
    positive = stirling + _polynomial(terms, 1 / (z * z)) / z - ew.log(rising)
    reflected = ew.log(math.pi / abs(ew.sin((wide - ew.round(wide)) * math.pi))) - positive
    result = ew.where(wide < 0, reflected, ew.where((wide == 1) | (wide == 2), 0, positive))
    return ew.where(ew.isinf(wide), math.inf, result).astype(x.dtype)


def digamma(x: Tensor) -> Tensor:
    wide = x.astype(F64)
    z = ew.where(wide < 0, 1 - wide, wide)
    skipped = functools.reduce(ew.add, [1 / z, *(1 / (z + n) for n in range(1, _SHIFT))])
    z += _SHIFT
    terms = [0, *(b / (2 * n) for n, b in enumerate(_BERNOULLI, 1))]
    positive = ew.log(z) - 0.5 / z - _polynomial(terms, 1 / (z * z)) - skipped
    turn = wide - ew.round(wide)
    reflected = ew.where(turn == 0, math.nan, positive - math.pi / ew.tan(turn * math.pi))
    return ew.where(wide < 0, reflected, positive).astype(x.dtype)


def scaled_bessel_i(order: int, x: Tensor) -> Tensor:
    """exp(-|x|) times the modified Bessel function, from its power series or its asymptotic one."""
    size, (limit, count) = abs(x), (20, 40) if x.dtype == F64 else (9, 18)
    unit = size / limit
    powers = [
        (limit / 2) ** (2 * n + order) / (math.factorial(n) * math.factorial(n + order))
        for n in range(count)
    ]
    near = _polynomial(powers, unit * unit) * (unit if order else 1) * ew.exp(-size)
    ratios = [((2 * n - 1) ** 2 - 4 * order**2) / (8 * n * limit) for n in range(1, count)]
    far = _polynomial([1, *np.cumprod(ratios).tolist()], 1 / unit) / ew.sqrt(size * math.tau)
    result = ew.where(size < limit, near, far)
    return copy_sign(result, x) if order else result


def mod_from_fmod(a: Tensor, b: Tensor) -> Tensor:
    """As `mod`, but a zero has the dividend's sign, as in PyTorch and TFLite."""
    result = ew.mod(a, b)
    return ew.where(result == 0, ew.fmod(a, b), result) if result.dtype in FLOATS else result
