"""Shape arithmetic that an exporter spelled in floats, such as `int(floor(height / 2))`.

Worked out as floats, it would tie a plan to one size. Where the floats are exact, it is redone
here in integers, which stay dynamic.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np

from jitnn.ir import sizes
from jitnn.ir.dtypes import F32, F64, Array
from jitnn.ir.index import Size, exact_quotient
from jitnn.ops import Tensor
from jitnn.ops.builder import SMALL, from_sizes, known, known_sizes
from jitnn.ops.elementwise import Cast, Elementwise
from jitnn.ops.leaves import Constant, Sizes
from jitnn.ops.views import Concat, View

_EXACT_BELOW = 1 << 24
_MAX_DEPTH = 12
_FINEST = 1 << 10


class _Inexact(Exception):
    pass


@dataclass(frozen=True)
class _Ratio:
    top: Size
    bottom: int

    def checked(self) -> _Ratio:
        if not (sizes.less(-_EXACT_BELOW, self.top) and sizes.less(self.top, _EXACT_BELOW)):
            raise _Inexact
        return self

    def rounded(self, function: str) -> _Ratio:
        """Right even for a quotient that is not exact, since it cannot round to an integer."""
        up = function == "ceil" or (function == "trunc" and sizes.less(self.top, 0))
        return _Ratio((self.top + up * (self.bottom - 1)) // self.bottom, 1)


def _combined(function: str, a: _Ratio, b: _Ratio | None = None) -> _Ratio:
    if function in ("floor", "ceil", "trunc"):
        return a.rounded(function)
    if b is None or any(x.bottom & (x.bottom - 1) for x in (a, b)):
        raise _Inexact
    left, right, bottom = a.top * b.bottom, b.top * a.bottom, a.bottom * b.bottom
    if function in ("add", "sub"):
        return _Ratio(left + right if function == "add" else left - right, bottom).checked()
    if function == "mul":
        return _Ratio(a.top * b.top, bottom).checked()
    if function == "div" and isinstance(right, int) and right > 0:
        return _Ratio(left, right).checked()
    if function in ("min", "max"):
        return a if sizes.at_most(left, right) == (function == "min") else b
    raise _Inexact


def _of_number(number: Any) -> _Ratio:
    if not isinstance(number, float):
        return _Ratio(number, 1).checked()
    if not (number * _FINEST).is_integer():
        raise _Inexact
    return _Ratio(*number.as_integer_ratio()).checked()


def _each(function: Any, *arrays: Array) -> Array:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def _ratios(x: Tensor, depth: int) -> Array:
    op, shape = x.op, cast(tuple[int, ...], x.shape)
    if depth > _MAX_DEPTH or not isinstance(x.size, int) or x.size > SMALL:
        raise _Inexact
    if isinstance(op, Sizes):
        return _each(_of_number, np.array(known_sizes(x), object).reshape(shape))
    if x.dtype not in (F32, F64):
        raise _Inexact
    if isinstance(op, Constant):
        return _each(_of_number, known(x).astype(object))
    if not isinstance(op, Cast | Elementwise | View | Concat):
        raise _Inexact
    operands = [_ratios(operand, depth + 1) for operand in x.inputs]
    if isinstance(op, Elementwise):
        return _each(partial(_combined, op.function), *operands)
    moved = operands[0] if isinstance(op, Cast) else op.fold(operands, shape)
    if moved is None:
        raise _Inexact
    return moved


def truncated_sizes(x: Tensor) -> Tensor | None:
    """A float tensor as int64, if it is such arithmetic."""
    try:
        whole = _each(lambda ratio: ratio.rounded("trunc").top, _ratios(x, 0))
    except _Inexact:
        return None
    return from_sizes(whole)


def whole_size(x: Tensor) -> Size | None:
    """The one number of a float tensor, if it is such arithmetic and is an integer."""
    try:
        ratio: _Ratio = _ratios(x, 0).item()
    except _Inexact:
        return None
    return exact_quotient(ratio.top, ratio.bottom)
