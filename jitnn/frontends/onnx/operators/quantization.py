"""Quantised operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ml_dtypes

from jitnn import ops
from jitnn.frontends.onnx.geometry import AUTO_PAD, window_of
from jitnn.frontends.onnx.operators.casts import cast, decoded
from jitnn.frontends.onnx.registry import Takes, operator
from jitnn.frontends.onnx.types import AnyTensor, is_float, scalar
from jitnn.ir import dtypes, sizes
from jitnn.ir.dtypes import F32, U8, DType, compute_type
from jitnn.ir.errors import ShapeError
from jitnn.ir.index import ceil_div
from jitnn.ops import Tensor
from jitnn.ops.padding import repeat
from jitnn.ops.quantized import dequantize, integer_conv, integer_matmul, quantize
from jitnn.ops.rules import axis_of
from jitnn.ops.views import along_axis


def spread(parameter: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or zero point for the tensor, for each slice or for each block, made to broadcast."""
    if parameter.size == 1:
        return scalar(parameter)
    axis = axis_of(axis, x.ndim)
    blocks = (*x.shape[:axis], ceil_div(x.shape[axis], max(block_size, 1)), *x.shape[axis + 1 :])
    if not sizes.same_shape(parameter.shape, blocks if block_size else [x.shape[axis]]):
        raise ShapeError(f"{parameter!r} has no entry for each part of axis {axis} of {x!r}")
    if block_size:
        return ops.slice(repeat(parameter, block_size, axis), axis, 0, x.shape[axis])
    return along_axis(parameter, axis, x.ndim)


def _rounded(steps: Tensor, zero: Tensor | None, dtype: DType, saturate: int = 1) -> AnyTensor:
    if is_float(dtype):
        return cast(
            steps if zero is None else steps + zero.astype(steps.dtype), to=dtype, saturate=saturate
        )
    if dtype in dtypes.INTEGERS:
        return quantize(steps, zero, dtype)
    if dtype == dtypes.BOOL:
        raise ShapeError("it cannot quantise to bool")
    limits = ml_dtypes.iinfo(dtype)
    return cast(ops.clip(quantize(steps, zero, dtypes.I8), limits.min, limits.max), to=dtype)


@operator("QuantizeLinear", takes=Takes.ANYTHING)
def quantize_linear(
    x: Tensor,
    scale: AnyTensor,
    zero: AnyTensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
    precision: DType | None = None,
    saturate: int = 1,
) -> AnyTensor:
    divisor = spread(decoded(scale), x, axis, block_size)
    precision = precision or (divisor.dtype if divisor.dtype in dtypes.FLOATS else F32)
    steps = (x.astype(precision) / divisor.astype(precision)).astype(compute_type(precision))
    shift = None if zero is None else spread(decoded(zero), x, axis, block_size)
    return _rounded(steps, shift, output_dtype or (U8 if zero is None else zero.dtype), saturate)


@operator("DequantizeLinear", takes=Takes.ANYTHING)
def dequantize_linear(
    x: AnyTensor,
    scale: AnyTensor,
    zero: AnyTensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> Tensor:
    x, scale = decoded(x), decoded(scale)
    shift = None if zero is None else spread(decoded(zero), x, axis, block_size)
    factor = spread(scale, x, axis, block_size).astype(compute_type(scale.dtype))
    return dequantize(x, factor, shift).astype(output_dtype or scale.dtype)


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    least, most = ops.minimum(x.min(), 0), ops.maximum(x.max(), 0)
    scale = ops.where(most == least, 1, (most - least) / 255)
    zero = quantize(-least / scale, None, U8)
    return quantize(x / scale, zero, U8), scale, zero


def per_row(parameter: Tensor) -> Tensor:
    """A left operand's scale or zero point, for the tensor or for each of its rows."""
    if parameter.size == 1:
        return scalar(parameter)
    return parameter[:, None] if parameter.ndim == 1 else parameter


def per_column(parameter: Tensor) -> Tensor:
    return scalar(parameter) if parameter.size == 1 else parameter


@operator("MatMulInteger")
def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    a_zero = None if a_zero is None else per_row(a_zero)
    return integer_matmul(a, b, a_zero, None if b_zero is None else per_column(b_zero))


@operator("QLinearMatMul", takes=Takes.ANYTHING)
def qlinear_matmul(
    a: AnyTensor,
    a_scale: Tensor,
    a_zero: AnyTensor,
    b: AnyTensor,
    b_scale: Tensor,
    b_zero: AnyTensor,
    scale: Tensor,
    zero: AnyTensor,
) -> AnyTensor:
    left, right, left_zero, right_zero = map(decoded, (a, b, a_zero, b_zero))
    if is_float(a.dtype) or is_float(b.dtype):
        left = left.astype(F32) - per_row(left_zero).astype(F32)
        sums = left @ (right.astype(F32) - per_column(right_zero).astype(F32))
    else:
        sums = matmul_integer(left, right, left_zero, right_zero).astype(F32)
    factor = per_row(a_scale).astype(F32) * per_column(b_scale).astype(F32)
    return _rounded(
        sums * (factor / per_row(scale).astype(F32)), per_row(decoded(zero)), zero.dtype
    )


@operator("ConvInteger", auto_pad=AUTO_PAD, ignores=["kernel_shape"])
def conv_integer(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    auto_pad: str,
    dilations: Sequence[int] = (),
    group: int,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    window = window_of(x, weight.shape[2:], strides, dilations, pads, auto_pad)
    x_zero = None if x_zero is None else scalar(x_zero)
    return integer_conv(x, weight, x_zero, weight_zero, groups=group, **window.settings)


@operator("QLinearConv", auto_pad=AUTO_PAD, ignores=["kernel_shape"], forwards=conv_integer)
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    sums = conv_integer(x, weight, x_zero, weight_zero, **attributes)
    sums = sums if bias is None else sums + spread(bias, sums, 1, 0)
    factor = scalar(x_scale) * spread(weight_scale, sums, 1, 0) / scalar(scale)
    return quantize(sums.astype(F32) * factor, scalar(zero), zero.dtype)
