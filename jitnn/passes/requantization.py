"""Reshapes, pools and concatenates quantised tensors as integers.

A QDQ graph dequantises before each such operation, and quantises again after it.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from jitnn import ops
from jitnn.ir.dtypes import F32, I8, U8, DType, value_range
from jitnn.ops import Tensor
from jitnn.ops.elementwise import Cast
from jitnn.ops.quantized import quantize
from jitnn.ops.views import Concat, Reshape, Slice, Transpose
from jitnn.ops.windows import Pool
from jitnn.passes.algebra import function_of, number
from jitnn.passes.rewrite import Uses, with_inputs

_SCALES = 1e-30, 1e30
"""Within these, an 8-bit step times the scale, divided by it again, rounds to that step."""
_MOST_MOVES = 8


class _Grid(NamedTuple):
    dtype: DType
    scale: float
    zero: float

    @property
    def is_exact(self) -> bool:
        least, most = value_range(self.dtype)
        is_step = least <= self.zero <= most and self.zero == int(self.zero)
        return _SCALES[0] < self.scale < _SCALES[1] and is_step


def _without(x: Tensor, function: str, neutral: float) -> tuple[Tensor, float]:
    """x as a function of a float32 tensor and a number, which may be left out."""
    if function_of(x) == function and x.inputs[0].shape == x.shape:
        constant = number(x.inputs[1])
        if constant is not None:
            return x.inputs[0], constant
    return x, neutral


def _quantized(value: Tensor) -> tuple[Tensor, _Grid] | None:
    """The floats that `value` is the quantised form of."""
    if type(value.op) is not Cast or value.dtype not in (I8, U8) or value.inputs[0].dtype != F32:
        return None
    rounded, zero = _without(value.inputs[0], "add", 0)
    if function_of(rounded) != "rint":
        return None
    x, scale = _without(rounded.inputs[0], "div", 1)
    return x, _Grid(value.dtype, scale, zero)


def _dequantized(value: Tensor) -> tuple[Tensor, _Grid] | None:
    """The integers that `value` is the dequantised form of."""
    shifted, scale = _without(value, "mul", 1)
    steps, zero = _without(shifted, "sub", 0)
    if type(steps.op) is not Cast or steps.inputs[0].dtype not in (I8, U8):
        return None
    return steps.inputs[0], _Grid(steps.inputs[0].dtype, scale, zero)


def move_integers(value: Tensor, uses: Uses) -> Tensor | None:
    """Exact, since quantising keeps the order of values, and dequantised ones are never NaN."""
    if (found := _quantized(value)) is None or not found[1].is_exact:
        return None
    floats, grid = found

    @cache
    def integers(x: Tensor, moves: int, may_convert: bool) -> Tensor | None:
        """Converting from another grid pays only where all of its elements are needed."""
        if source := _dequantized(x):
            if source[1] == grid:
                return source[0]
            if not (may_convert and moves):
                return None
            return quantize(x / grid.scale, ops.constant(grid.zero, F32), grid.dtype)
        keeps_all = isinstance(x.op, Reshape | Transpose | Concat)
        pools = isinstance(x.op, Pool) and x.op.function == "max" and not uses.shared(x)
        if moves == _MOST_MOVES or not (keeps_all or pools or isinstance(x.op, Slice)):
            return None
        parts = [integers(part, moves + 1, may_convert and keeps_all) for part in x.inputs]
        moved = [part for part in parts if part is not None]
        return with_inputs(x, moved) if len(moved) == len(parts) else None

    return integers(floats, 0, True)
