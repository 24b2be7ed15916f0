"""The scalar functions that every emitter implements, with their meaning given in NumPy.

Operands share one type, never a 16-bit float. Integer arithmetic wraps. Nothing traps.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jitnn.ir.dtypes import ALL, BOOL, FLOATS, INTEGERS, NUMBERS, Array, DType, value_range


class Function(NamedTuple):
    arity: int
    accepts: frozenset[DType]
    numpy: Callable[..., Any]
    gives_bool: bool = False


def _divide(a: Array, b: Array) -> Any:
    """Integers round towards zero, and give 0 for a zero divisor."""
    return (a - np.fmod(a, b)) // b if a.dtype in INTEGERS else a / b


def _erf(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x)).astype(x.dtype)


_BITS = INTEGERS | {BOOL}
_SAME_NAME_IN_NUMPY = (
    "sqrt exp expm1 log log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh "
    "floor ceil trunc rint"
)

FUNCTIONS = {
    **{name: Function(1, FLOATS, getattr(np, name)) for name in _SAME_NAME_IN_NUMPY.split()},
    "erf": Function(1, FLOATS, _erf),
    "neg": Function(1, NUMBERS, np.negative),
    "abs": Function(1, NUMBERS, np.abs),
    "not": Function(1, _BITS, np.invert),
    "add": Function(2, NUMBERS, np.add),
    "sub": Function(2, NUMBERS, np.subtract),
    "mul": Function(2, NUMBERS, np.multiply),
    "div": Function(2, NUMBERS, _divide),
    # The sign is the dividend's; integers give 0 for a zero divisor.
    "rem": Function(2, NUMBERS, np.fmod),
    "pow": Function(2, FLOATS, np.power),
    "atan2": Function(2, FLOATS, np.arctan2),
    # NaN in either operand gives NaN.
    "min": Function(2, ALL, np.minimum),
    "max": Function(2, ALL, np.maximum),
    "and": Function(2, _BITS, np.bitwise_and),
    "or": Function(2, _BITS, np.bitwise_or),
    "xor": Function(2, _BITS, np.bitwise_xor),
    # A count outside [0, bits) shifts everything out.
    "shl": Function(2, INTEGERS, np.left_shift),
    "shr": Function(2, INTEGERS, np.right_shift),
    "eq": Function(2, ALL, np.equal, gives_bool=True),
    "ne": Function(2, ALL, np.not_equal, gives_bool=True),
    "lt": Function(2, NUMBERS, np.less, gives_bool=True),
    "le": Function(2, NUMBERS, np.less_equal, gives_bool=True),
}


def convert(x: Array, dtype: DType) -> Array:
    """Floats round to nearest even. To an integer they truncate and saturate, with NaN as 0.

    Integers wrap. To bool, anything but zero is true.
    """
    with np.errstate(all="ignore"):
        if x.dtype not in FLOATS or dtype not in INTEGERS:
            return x.astype(dtype, copy=False)
        least, most = value_range(dtype)
        wide = np.nan_to_num(x.astype(np.float64))
        return np.where(wide >= most, dtype.type(most), np.maximum(wide, least).astype(dtype))
