"""Affine quantisation, and exact products of 8-bit integers that have zero points."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from jitnn.ir.dtypes import I8, I32, U8, DType
from jitnn.ir.index import Size, product
from jitnn.ops import elementwise as ew
from jitnn.ops import views
from jitnn.ops.builder import as_tensor, known
from jitnn.ops.creation import ones
from jitnn.ops.padding import repeat
from jitnn.ops.products import matmul
from jitnn.ops.rules import common_type
from jitnn.ops.tensor import Tensor
from jitnn.ops.windows import conv


def quantize(steps: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    """A float counted in steps of the scale: rounded to even, shifted and saturated."""
    rounded = ew.round(steps)
    shifted = rounded if zero is None or _is_zero(zero) else rounded + zero.astype(rounded.dtype)
    return shifted.astype(dtype)


def dequantize(x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    steps = x.astype(scale.dtype)
    return (steps if zero is None or _is_zero(zero) else steps - zero.astype(scale.dtype)) * scale


def _is_zero(x: Tensor) -> bool:
    return x.is_constant and not known(x).any()


def _signed(x: Tensor, zero: Tensor | None) -> tuple[Tensor, Tensor]:
    """The same differences from the zero point, as int8 and an int32 zero point."""
    zero = as_tensor(0, x.dtype) if zero is None else zero
    if common_type([x, zero], frozenset({I8, U8})) == I8:
        return x, zero.astype(I32)
    return (x ^ 0x80).astype(I8), zero.astype(I32) - 0x80


def integer_matmul(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    """`(a - a_zero) @ (b - b_zero)` in int32. The zero points do not vary along the inner axis."""
    if b.ndim == 1:
        return integer_matmul(a, b[:, None], a_zero, b_zero)[..., 0]
    if a.ndim == 1:
        return integer_matmul(a[None], b, a_zero, b_zero)[..., 0, :]
    (a, a_zero), (b, b_zero) = _signed(a, a_zero), _signed(b, b_zero)
    result = matmul(a, b, dtype=I32)
    if not _is_zero(a_zero):
        result -= a_zero * (b.astype(I32).sum(-2, True) - b_zero * b.shape[-2])
    return result if _is_zero(b_zero) else result - a.astype(I32).sum(-1, True) * b_zero


def integer_conv(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None,
    weight_zero: Tensor | None,
    *,
    strides: Sequence[int],
    padding: Sequence[Sequence[Size]],
    dilations: Sequence[int],
    groups: int,
) -> Tensor:
    """As `integer_matmul`. The weight has one zero point, or one for each filter."""
    (x, x_zero), (weight, weight_zero) = _signed(x, x_zero), _signed(weight, weight_zero)
    if not _is_zero(x_zero):
        x = views.pad(x, [(0, 0), (0, 0), *padding], x_zero.astype(I8))
        padding = [(0, 0)] * len(padding)

    convolved = partial(
        conv, x, strides=strides, padding=padding, dilations=dilations, groups=groups, dtype=I32
    )
    result, per_filter = convolved(weight), (-1, *[1] * (x.ndim - 2))
    if not _is_zero(x_zero):
        sums = weight.astype(I32).sum(range(1, x.ndim)) - weight_zero * product(weight.shape[1:])
        result -= x_zero * sums.reshape(per_filter)
    if not _is_zero(weight_zero):
        windows = convolved(ones((groups, *weight.shape[1:]), I8))
        result -= repeat(windows, weight.shape[0] // groups, 1) * weight_zero.reshape(per_filter)
    return result
