"""What each elementwise op computes, in terms of the emitters' scalar functions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from jitnn.ir import sizes
from jitnn.ir.dtypes import ALL, FLOATS, INTEGERS, NUMBERS, UNSIGNED, DType
from jitnn.ir.functions import FUNCTIONS
from jitnn.ir.index import Size
from jitnn.ir.scalar import Const, Scalar, call, cast, const, select

GELU_TANH_SCALE = math.sqrt(2 / math.pi)
GELU_TANH_CUBE = 0.044715


class Formula(NamedTuple):
    compute: Callable[..., Scalar]
    accepts: frozenset[DType]
    cost: int = 1
    """Roughly, in simple instructions: what fusion weighs before computing something twice."""
    gives_bool: bool = False


def _sigmoid(x: Scalar) -> Scalar:
    return 1 / (1 + call("exp", -x))


def _gelu(x: Scalar) -> Scalar:
    return x * 0.5 * (1 + call("erf", x * math.sqrt(0.5)))


def _gelu_tanh(x: Scalar) -> Scalar:
    """(1 + tanh u) / 2 is sigmoid 2u, which needs one exponential."""
    return x / (1 + call("exp", x * (x * x * GELU_TANH_CUBE + 1) * (-2 * GELU_TANH_SCALE)))


def _softplus(x: Scalar) -> Scalar:
    return call("max", x, 0) + call("log1p", call("exp", -call("abs", x)))


def _sign(x: Scalar) -> Scalar:
    rest = call("abs", x) if x.dtype in FLOATS else x  # NaN stays, and -0 gives 0.
    below = x if x.dtype in UNSIGNED else select(x < 0, const(-1, x.dtype), rest)
    return select(x > 0, const(1, x.dtype), below)


def _needs_flooring(remainder: Scalar, divisor: Scalar) -> Scalar:
    return call("ne", remainder, 0) & call("xor", remainder < 0, divisor < 0)


def _mod(a: Scalar, b: Scalar) -> Scalar:
    remainder = call("rem", a, b)
    floored = select(_needs_flooring(remainder, b), remainder + b, remainder)
    if a.dtype in INTEGERS:
        return floored
    size = call("abs", floored)  # A zero takes the divisor's sign too.
    return select(b < 0, -size, size)


def _floor_divide(a: Scalar, b: Scalar) -> Scalar:
    remainder = call("rem", a, b)
    whole = a / b if a.dtype in INTEGERS else call("rint", (a - remainder) / b)
    floored = whole - cast(_needs_flooring(remainder, b), a.dtype)
    if a.dtype in INTEGERS:
        return floored
    # Only a zero dividend can give -0, and adding 0 clears any other.
    return select(call("eq", a, 0) | call("eq", b, 0), a / b, floored + 0)


def _power(base: Scalar, exponent: Scalar) -> Scalar:
    if isinstance(exponent, Const) and exponent.value in (1, 2, 3, 4):
        return math.prod([base] * (int(exponent.value) - 1), start=base)
    if base.dtype in FLOATS:
        if isinstance(exponent, Const) and exponent.value in (0.5, -0.5, -1):
            # Unlike a square root, a power gives +0 for -0 and +inf for -inf.
            root = select(call("eq", base, -math.inf), math.inf, call("sqrt", base) + 0)
            return root if exponent.value == 0.5 else 1 / (base if exponent.value == -1 else root)
        return call("pow", base, exponent)
    result: Scalar = const(1, base.dtype)
    square = base
    for bit in range(8 * base.dtype.itemsize):
        chosen = call("ne", call("shr", exponent, bit) & 1, 0)
        result, square = select(chosen, result * square, result), square * square
    vanishes = (exponent < 0) & call("ne", call("abs", base), 1)
    return select(vanishes, const(0, base.dtype), result)


_SIMPLE = "neg abs not add sub mul min max and or xor shl shr eq ne lt le floor ceil trunc rint"

FORMULAS = {
    **{
        name: Formula(partial(call, name), f.accepts, 1 if name in _SIMPLE.split() else 8, f[3])
        for name, f in FUNCTIONS.items()
    },
    "pow": Formula(_power, NUMBERS, 8),
    "where": Formula(select, ALL),
    "relu": Formula(lambda x: call("max", x, 0), NUMBERS),
    "sign": Formula(_sign, NUMBERS, 3),
    "mod": Formula(_mod, NUMBERS, 12),
    "floor_divide": Formula(_floor_divide, NUMBERS, 16),
    "sigmoid": Formula(_sigmoid, FLOATS, 12),
    "softplus": Formula(_softplus, FLOATS, 20),
    "gelu": Formula(_gelu, FLOATS, 16),
    "gelu_tanh": Formula(_gelu_tanh, FLOATS, 16),
}


def _floor_divide_sizes(a: Size, b: Size) -> Size:
    if sizes.less(0, b):
        return a // sizes.dimension(b)
    return 0 if sizes.equal(b, 0) else -a // sizes.dimension(-b)


def _divide_sizes(a: Size, b: Size) -> Size:
    same_sign = sizes.at_most(0, a) == sizes.at_most(0, b)
    return _floor_divide_sizes(a, b) if same_sign else -_floor_divide_sizes(-a, b)


SIZE_FORMULAS: dict[str, Callable[..., Size]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": lambda a: sizes.maximum(a, -a),
    "div": _divide_sizes,
    "floor_divide": _floor_divide_sizes,
    "rem": lambda a, b: 0 if sizes.equal(b, 0) else a - b * _divide_sizes(a, b),
    "mod": lambda a, b: 0 if sizes.equal(b, 0) else a - b * _floor_divide_sizes(a, b),
    "min": sizes.minimum,
    "max": sizes.maximum,
    "eq": sizes.equal,
    "ne": lambda a, b: not sizes.equal(a, b),
    "lt": sizes.less,
    "le": sizes.at_most,
    "where": lambda condition, a, b: a if condition else b,
}
"""The same ops on dynamic sizes, for shape arithmetic."""
