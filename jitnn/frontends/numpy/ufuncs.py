"""NumPy's ufuncs and their methods, on tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jitnn import ops
from jitnn.frontends.numpy.promotion import array, for_ufunc, is_weak
from jitnn.ir import sizes
from jitnn.ir.dtypes import BOOL, FLOATS, I64, INTEGERS, U8, U64, DType, compute_type, value_range
from jitnn.ir.errors import ShapeError, UnsupportedError
from jitnn.ops import Tensor, reductions, special
from jitnn.ops.builder import uniform_value
from jitnn.ops.indexing import combiner_for, cumulative
from jitnn.ops.rules import axes_of

Rule = Callable[..., Any]


def _widened(rule: Rule) -> Rule:
    """A formula of several steps rounds to a 16-bit type only once."""

    def widened(*xs: Tensor) -> Tensor:
        return ops.cast(rule(*[x.astype(compute_type(x.dtype)) for x in xs]), xs[0].dtype)

    return widened


def _rounding(rule: Rule) -> Rule:
    return lambda x: rule(x) if x.dtype in FLOATS else x


def _of_floats(test: Rule) -> Rule:
    return lambda x: test(x) if x.dtype in FLOATS else ops.full(x.shape, False)


def _ordering(rule: Rule) -> Rule:
    return lambda *xs: rule(*[x.astype(U8) if x.dtype == BOOL else x for x in xs])


def _logical(rule: Rule) -> Rule:
    return lambda *xs: rule(*[x.astype(BOOL) for x in xs])


def _ignoring_nan(rule: Rule) -> Rule:
    return lambda a, b: ops.where(a != a, b, ops.where(b != b, a, rule(a, b)))


def _power(base: Tensor, exponent: Tensor) -> Tensor:
    fixed = uniform_value(exponent)
    if base.dtype in INTEGERS and fixed is not None and fixed < 0:
        raise ShapeError(f"integers cannot be raised to the negative power {fixed}")
    return ops.sqrt(base) if fixed == 0.5 and not exponent.ndim else ops.power(base, exponent)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return ops.matmul(a.astype(I64), b.astype(I64)) != 0 if a.dtype == BOOL else ops.matmul(a, b)


_SAME_NAME = (
    "acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor cos "
    "cosh divide equal exp expm1 floor_divide fmod left_shift log log1p maximum minimum mod "
    "negative not_equal reciprocal right_shift sign sin sinh sqrt square subtract tan tanh"
)
_COMPARISONS = (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)
_RULES: dict[np.ufunc, Rule] = {
    **{getattr(np, name): getattr(ops, name) for name in _SAME_NAME.split()},
    **{ufunc: _ordering(getattr(ops, ufunc.__name__)) for ufunc in _COMPARISONS[:4]},
    np.add: lambda a, b: a | b if a.dtype == BOOL else a + b,
    np.multiply: lambda a, b: a & b if a.dtype == BOOL else a * b,
    np.absolute: lambda x: x if x.dtype == BOOL else abs(x),
    np.fabs: ops.abs,
    np.positive: lambda x: x,
    np.conjugate: lambda x: x,
    np.power: _power,
    np.float_power: ops.power,
    np.divmod: lambda a, b: (a // b, a % b),
    np.matmul: matmul,
    np.vecdot: lambda a, b: matmul(a[..., None, :], b[..., None])[..., 0, 0],
    np.floor: _rounding(ops.floor),
    np.ceil: _rounding(ops.ceil),
    np.trunc: _rounding(ops.trunc),
    np.rint: ops.round,
    np.isnan: _of_floats(ops.isnan),
    np.isinf: _of_floats(ops.isinf),
    np.isfinite: special.is_finite,
    np.signbit: special.sign_bit,
    np.logical_and: _logical(ops.bitwise_and),
    np.logical_or: _logical(ops.bitwise_or),
    np.logical_xor: _logical(ops.bitwise_xor),
    np.logical_not: _logical(ops.bitwise_not),
    np.fmax: _ignoring_nan(ops.maximum),
    np.fmin: _ignoring_nan(ops.minimum),
    np.heaviside: lambda x, at_zero: ops.where(x == 0, at_zero, ops.maximum(ops.sign(x), 0)),
    np.exp2: lambda x: 2**x,
    np.log2: _widened(lambda x: special.logarithm(x, 2)),
    np.log10: _widened(lambda x: special.logarithm(x, 10)),
    np.cbrt: _widened(special.cube_root),
    np.hypot: _widened(special.hypot),
    np.logaddexp: _widened(special.log_add_exp),
    np.copysign: _widened(special.copy_sign),
    **dict.fromkeys((np.deg2rad, np.radians), _widened(lambda x: x * (math.pi / 180))),
    **dict.fromkeys((np.rad2deg, np.degrees), _widened(lambda x: x * (180 / math.pi))),
}
_SCIPY_RULES: dict[str, Rule] = {
    "erf": ops.erf,
    "erfc": _widened(special.erfc),
    "expit": ops.sigmoid,
    "ndtr": _widened(lambda x: special.erfc(x * -math.sqrt(0.5)) * 0.5),
}
"""By name, so that SciPy need not be imported."""
_COMBINERS: dict[np.ufunc, str] = {
    np.add: "add",
    np.multiply: "mul",
    np.maximum: "max",
    np.minimum: "min",
    np.logical_or: "max",
    np.logical_and: "min",
}


def has_rule(ufunc: np.ufunc) -> bool:
    return ufunc in _RULES or ufunc.__name__ in _SCIPY_RULES


def call(ufunc: np.ufunc, *operands: Any, dtype: Any = None) -> Any:
    if ufunc in _COMPARISONS:
        return _compared(_RULES[ufunc], *for_ufunc(ufunc, _comparable(*operands), dtype))
    rule = _RULES.get(ufunc) or _SCIPY_RULES[ufunc.__name__]
    return rule(*for_ufunc(ufunc, operands, dtype))


def _compared(rule: Rule, a: Tensor, b: Tensor) -> Any:
    """Only int64 and uint64 have no type in common."""
    if a.dtype == b.dtype:
        return rule(a, b)
    signs = [(x >= 0).astype(U8) for x in (a, b)]
    return ops.where(signs[0] == signs[1], rule(a.astype(U64), b.astype(U64)), rule(*signs))


def _comparable(a: Any, b: Any) -> tuple[Any, Any]:
    """NumPy compares integers with a number that their type cannot hold."""
    x, number = (b, a) if is_weak(a) else (a, b)
    if type(number) is int and isinstance(x, Tensor) and x.dtype in INTEGERS:
        least, most = value_range(x.dtype)
        if not least <= number <= most:
            beyond = math.copysign(math.inf, number)
            return (beyond, b) if is_weak(a) else (a, beyond)
    return a, b


def outer(ufunc: np.ufunc, a: Any, b: Any, *, dtype: Any = None) -> Any:
    a, b = array(a), array(b)
    return call(ufunc, ops.reshape(a, a.shape + (1,) * b.ndim), b, dtype=dtype)


def combiner(ufunc: np.ufunc, dtype: DType) -> str:
    if ufunc not in _COMBINERS:
        known = ", ".join(each.__name__ for each in _COMBINERS)
        raise UnsupportedError(f"this method of {ufunc.__name__} is not supported, only of {known}")
    return combiner_for(dtype, _COMBINERS[ufunc])


def _accumulated(ufunc: np.ufunc, x: Any, dtype: Any) -> Tensor:
    """Sums and products of integers are 64 bits wide."""
    x = array(x, BOOL if ufunc in (np.logical_or, np.logical_and) else dtype)
    if dtype is None and ufunc in (np.add, np.multiply) and x.dtype not in FLOATS:
        return ops.cast(x, U64 if x.dtype.kind == "u" else I64)
    return ops.cast(x, x.dtype)


def reduce(
    ufunc: np.ufunc,
    x: Any,
    /,
    axis: Any = 0,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    x = _accumulated(ufunc, x, dtype)
    function, neutral = combiner(ufunc, x.dtype), ufunc.identity if initial is None else initial
    is_empty = any(x.shape[a] == 0 for a in axes_of(axis, x.ndim))
    if neutral is None and (where is not True or is_empty):
        shape = sizes.describe_shape(x.shape)
        raise ShapeError(f"the {ufunc.__name__} of none of the elements of {shape} needs initial=")
    if where is not True:
        skipped = initial if ufunc.identity is None else ufunc.identity
        x = ops.where(ops.broadcast_to(array(where), x.shape), x, array(skipped, x.dtype))
    result = reductions.reduce(function, x, axis, keepdims)
    return result if initial is None else call(ufunc, result, array(initial, x.dtype))


def accumulate(ufunc: np.ufunc, x: Any, /, axis: int = 0, dtype: Any = None) -> Tensor:
    x = _accumulated(ufunc, x, dtype)
    return cumulative(combiner(ufunc, x.dtype), x, axis)


METHODS: dict[str, Rule] = {
    "__call__": call,
    "outer": outer,
    "reduce": reduce,
    "accumulate": accumulate,
}
