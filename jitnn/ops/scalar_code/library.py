"""The functions of Python, `math` and NumPy that scalar code may call."""

from __future__ import annotations

import builtins
import functools
import inspect
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jitnn.ir.dtypes import F32, F64, I8, I16, I32, I64, U8, U16, U32, DType
from jitnn.ir.errors import UnsupportedError
from jitnn.ops import elementwise as ew
from jitnn.ops import special
from jitnn.ops.scalar_code.arithmetic import Arithmetic, is_float, is_number, plain, users_code
from jitnn.ops.tensor import Tensor

Rule = Callable[..., Any]
"""Takes the `Arithmetic`, and then the call's arguments."""


def _called(function: Callable[..., Any], *args: Any, **named: Any) -> Any:
    """With arguments that the user chose."""
    with users_code():
        inspect.signature(function).bind(*args, **named)
    return function(*args, **named)


def _on_floats(function: Callable[..., Tensor]) -> Rule:
    return lambda on, *operands: _called(function, *[on.typed(x, on.float) for x in operands])


def _on_numbers(function: Callable[..., Tensor]) -> Rule:
    return lambda on, *operands: _called(function, *on.promoted(*operands, bools=False))


def _operator(symbol: str) -> Rule:
    return lambda on, a, b: on.binary(symbol, a, b)


def _logical(symbol: str) -> Rule:
    return lambda on, a, b: on.binary(symbol, on.truth(a), on.truth(b))


def _rounding(function: Callable[[Tensor], Tensor]) -> Rule:
    return lambda on, x: on.whole(function, x)


def _conversion(dtype: DType) -> Rule:
    return lambda on, x: on.widened(x.astype(dtype))


def _extreme(symbol: str) -> Rule:
    """Python's: the earlier operand stays unless a later one beats it, which decides for NaN."""

    def extreme(on: Arithmetic, *operands: Any) -> Any:
        items = elements(operands[0]) if len(operands) == 1 else operands
        return functools.reduce(lambda a, b: on.select(on.binary(symbol, b, a), b, a), items)

    return extreme


def _sum(on: Arithmetic, items: Sequence[Any], start: Any = 0) -> Any:
    return functools.reduce(functools.partial(on.binary, "+"), elements(items), start)


def _round(on: Arithmetic, x: Tensor, digits: int | None = None) -> Tensor:
    if digits is None:
        return on.whole(ew.round, x)
    x = on.typed(x, on.float)
    return ew.where(ew.isinf(x * 10.0**digits), x, ew.round(x * 10.0**digits) / 10.0**digits)


def _clip(on: Arithmetic, x: Any, low: Any, high: Any) -> Any:
    for bound, limit in ((low, ew.maximum), (high, ew.minimum)):
        x = x if bound is None else limit(*on.promoted(x, bound))
    return x


_SAME_NAME = "acos acosh asin asinh atan atan2 atanh cos cosh erf exp expm1 isinf isnan log1p sin "
_SAME_NAME += "sinh sqrt tan tanh"
_OF_FLOATS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(ew, name) for name in _SAME_NAME.split()},
    "cbrt": special.cube_root,
    "copysign": special.copy_sign,
    "degrees": lambda x: x * (180 / math.pi),
    "erfc": special.erfc,
    "exp2": lambda x: 2.0**x,
    "fabs": ew.abs,
    "hypot": special.hypot,
    "isfinite": special.is_finite,
    "log": lambda x, base=None: ew.log(x) if base is None else ew.log(x) / ew.log(base),
    "log10": functools.partial(special.logarithm, base=10),
    "log2": functools.partial(special.logarithm, base=2),
    "logaddexp": special.log_add_exp,
    "radians": lambda x: x * (math.pi / 180),
    "reciprocal": ew.reciprocal,
    "signbit": special.sign_bit,
}
_IN_MATH_AND_NUMPY = {
    **{name: _on_floats(function) for name, function in _OF_FLOATS.items()},
    **{name: _rounding(getattr(ew, name)) for name in ("ceil", "floor", "trunc")},
    "fmod": _on_numbers(ew.fmod),
}
_NUMPY_OPERATORS = re.findall(
    r"(\w+) (\S+)",
    "add + subtract - multiply * divide / floor_divide // mod % power ** less < less_equal <= "
    "greater > greater_equal >= equal == not_equal !=",
)
_RULES: dict[Any, Rule] = {
    **{
        getattr(module, name): rule
        for module in (math, np)
        for name, rule in _IN_MATH_AND_NUMPY.items()
        if hasattr(module, name)
    },
    **{getattr(np, name): _operator(symbol) for name, symbol in _NUMPY_OPERATORS},
    **{
        getattr(np, name): _on_numbers(getattr(ew, name))
        for name in ("abs", "maximum", "minimum", "negative", "sign", "square")
    },
    **{dtype.type: _conversion(dtype) for dtype in (F32, F64, I8, I16, I32, I64, U8, U16, U32)},
    abs: _on_numbers(ew.abs),
    bool: Arithmetic.truth,
    divmod: lambda on, a, b: (on.binary("//", a, b), on.binary("%", a, b)),
    float: lambda on, x: on.typed(x, on.float),
    int: lambda on, x: on.typed(x, I64 if is_float(x) else on.integer),
    max: _extreme(">"),
    min: _extreme("<"),
    pow: _operator("**"),
    round: _round,
    sum: _sum,
    math.pow: _on_floats(ew.power),
    np.clip: _clip,
    np.logical_and: _logical("&"),
    np.logical_not: Arithmetic.negation,
    np.logical_or: _logical("|"),
    np.logical_xor: _logical("^"),
    np.rint: _rounding(ew.round),
    np.round: _round,
    np.where: Arithmetic.select,
}
_SEQUENCES = (enumerate, list, range, reversed, tuple, zip)
MAX_ITERATIONS = 1024


def elements(items: Any) -> tuple[Any, ...]:
    """Of anything that a loop can run over."""
    if isinstance(items, Tensor):
        raise UnsupportedError("a number is not a sequence")
    with users_code():
        taken = tuple(plain(x) for _, x in zip(range(MAX_ITERATIONS + 1), items, strict=False))
    if len(taken) > MAX_ITERATIONS:
        raise UnsupportedError(f"loops are unrolled, so they run at most {MAX_ITERATIONS} times")
    return taken


def item(items: Any, position: Any) -> Any:
    if isinstance(items, Tensor) or _is_traced(position):
        raise UnsupportedError("only a sequence can be indexed, and only by a constant")
    with users_code():
        return plain(operator.getitem(items, position))


def _is_traced(x: Any) -> bool:
    return isinstance(x, Tensor) or (isinstance(x, tuple) and any(map(_is_traced, x)))


def call_library(
    on: Arithmetic, function: Any, args: Sequence[Any], named: Mapping[str, Any]
) -> Any:
    """Only functions with no effects run here, since a call while tracing happens just once."""
    if type(function).__module__.startswith("numba.") and hasattr(function, "bitwidth"):
        function = np.dtype(function.name).type  # A cast, such as numba.float32.
    name, given = getattr(function, "__name__", type(function).__name__), (*args, *named.values())
    if function in _SEQUENCES or function is builtins.len:
        if any(isinstance(x, Tensor) for x in given):
            raise UnsupportedError(f"{name} needs constants, since loops are unrolled")
        with users_code():
            return len(*args) if function is builtins.len else elements(function(*args, **named))
    is_pure = function in _RULES or isinstance(function, np.ufunc)
    if not _is_traced(given) and (is_pure or getattr(function, "__module__", "") == "math"):
        with users_code():
            return plain(function(*args, **named))
    if function not in _RULES:
        raise UnsupportedError(f"a call of {name} is not supported")
    takes_items = function in (max, min, sum, np.where)
    if not takes_items and not all(x is None or is_number(x) for x in given):
        raise UnsupportedError(f"{name} takes only numbers here")
    return _called(_RULES[function], on, *args, **named)
