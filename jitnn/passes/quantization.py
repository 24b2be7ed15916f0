"""Runs products of dequantised 8-bit operands (QDQ graphs) on the integers themselves."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from jitnn import ops
from jitnn.ir import sizes
from jitnn.ir.dtypes import F32, I8, U8, Array, value_range
from jitnn.ir.index import product
from jitnn.ops import Tensor
from jitnn.ops.builder import contents
from jitnn.ops.elementwise import Cast
from jitnn.ops.products import Contraction
from jitnn.ops.quantized import integer_conv, integer_matmul
from jitnn.ops.windows import Conv
from jitnn.passes.algebra import function_of
from jitnn.passes.rewrite import Uses, under_views, viewed_source

_MAX_DEPTH = 1 << 15
"""Up to this many products of differences of 8-bit integers, the sum fits in an int32."""


class _Quantized(NamedTuple):
    """`(integers - zero) * scale`, where the last two have one entry, or one for each column."""

    integers: Tensor
    scale: Tensor
    zero: Tensor


def for_each_column(operand: Tensor, parameter: Tensor) -> Array | None:
    """A parameter of what `operand` is a view of, if only the last axis changes it."""
    if parameter.size == 1:
        return contents(parameter).reshape(())
    if not operand.is_constant:
        return None
    spread = contents(under_views(operand, lambda x: ops.broadcast_to(parameter, x.shape)))
    first = spread[(0,) * (spread.ndim - 1)]
    return first if (spread == first).all() else None


def _quantized(operand: Tensor) -> _Quantized | None:
    source = viewed_source(operand)
    if function_of(source) != "mul":
        return None
    steps, scale = source.inputs
    steps, zero = steps.inputs if function_of(steps) == "sub" else (steps, ops.constant(0, F32))
    if not isinstance(steps.op, Cast) or steps.shape != source.shape:
        return None
    (integers,) = steps.inputs
    if integers.dtype not in (I8, U8) or not (scale.is_constant and zero.is_constant):
        return None
    scales, zeros = for_each_column(operand, scale), for_each_column(operand, zero)
    if scales is None or zeros is None or not np.isfinite(scales).all():
        return None
    if (np.clip(np.rint(zeros), *value_range(integers.dtype)) != zeros).any():
        return None
    viewed = under_views(operand, lambda _: integers)
    return _Quantized(viewed, ops.constant(scales), ops.constant(zeros, integers.dtype))


def integer_product(value: Tensor, uses: Uses) -> Tensor | None:
    """The integer sum is exact, so the result differs only by the roundings that it saves."""
    op = value.op
    if not isinstance(op, Contraction) or value.dtype != F32 or value.inputs[0].dtype != F32:
        return None
    a, b = map(_quantized, value.inputs)
    if a is None or b is None or a.scale.ndim or a.zero.ndim:
        return None
    if not sizes.at_most(product(op.depth(b.integers.shape)), _MAX_DEPTH):
        return None
    scale = a.scale * b.scale
    size, limits = abs(contents(scale)), np.finfo(F32)
    is_zero = (contents(a.scale) == 0) | (contents(b.scale) == 0)
    if not (is_zero | ((limits.tiny <= size) & (size <= limits.max))).all():
        return None
    if not isinstance(op, Conv):
        return integer_matmul(a.integers, b.integers, a.zero, b.zero).astype(F32) * scale
    rank = value.ndim
    weight = b.integers.transpose(rank - 1, rank - 2, *range(rank - 2))
    sums = integer_conv(a.integers, weight, a.zero, b.zero, groups=op.groups, **op.window.settings)
    return sums.astype(F32) * scale.reshape(-1, *[1] * (rank - 2))
