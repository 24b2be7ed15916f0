"""The operators that ONNX Runtime's quantisers write."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jitnn import ops
from jitnn.frontends.onnx.geometry import AUTO_PAD
from jitnn.frontends.onnx.operators import arithmetic, pooling, quantization, reductions
from jitnn.frontends.onnx.operators.casts import decoded
from jitnn.frontends.onnx.operators.microsoft_fused import (
    biased,
    embed_layer_normalization,
    microsoft,
)
from jitnn.frontends.onnx.operators.quantization import dequantize_linear, matmul_integer, per_row
from jitnn.frontends.onnx.registry import Takes
from jitnn.frontends.onnx.types import AnyTensor, Narrow, scalar
from jitnn.ir.dtypes import F32, U8, DType, compute_type
from jitnn.ir.index import Size, ceil_div
from jitnn.ops import Tensor
from jitnn.ops.quantized import dequantize, quantize

microsoft("QuantizeLinear", takes=Takes.ANYTHING)(quantization.quantize_linear)
microsoft("DequantizeLinear", takes=Takes.ANYTHING)(dequantize_linear)


def _requantized(x: Tensor, scale: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    return quantize(x / scalar(scale), None if zero is None else scalar(zero), dtype)


def _unary(name: str, function: Callable[..., Tensor], **choices: Any) -> None:
    @microsoft(name, forwards=function, **choices)
    def mapping(
        x: Tensor,
        x_scale: Tensor,
        x_zero: Tensor | None,
        scale: Tensor,
        zero: Tensor | None = None,
        *,
        channels_last: int = 0,
        **attributes: Any,
    ) -> Tensor:
        real = dequantize_linear(x, x_scale, x_zero)
        real = function(ops.moveaxis(real, -1, 1) if channels_last else real, **attributes)
        return _requantized(
            ops.moveaxis(real, 1, -1) if channels_last else real, scale, zero, x.dtype
        )


def _binary(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    @microsoft(name)
    def mapping(
        a: Tensor,
        a_scale: Tensor,
        a_zero: Tensor | None,
        b: Tensor,
        b_scale: Tensor,
        b_zero: Tensor | None,
        scale: Tensor,
        zero: Tensor | None = None,
    ) -> Tensor:
        real = function(
            dequantize_linear(a, a_scale, a_zero), dequantize_linear(b, b_scale, b_zero)
        )
        return _requantized(real, scale, zero, a.dtype)


_unary("QLinearAveragePool", pooling.average_pool, auto_pad=AUTO_PAD)
_unary("QLinearGlobalAveragePool", pooling.global_average_pool)
_unary("QLinearLeakyRelu", arithmetic.leaky_relu)
_unary("QLinearSigmoid", ops.sigmoid)
_unary("QLinearSoftmax", reductions.softmax)
_binary("QLinearAdd", ops.add)
_binary("QLinearMul", ops.multiply)


@microsoft("QLinearConcat")
def qlinear_concat(scale: Tensor, zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
    parts = list(map(dequantize_linear, triples[::3], triples[1::3], triples[2::3]))
    return _requantized(ops.concat(parts, axis), scale, zero, zero.dtype)


@microsoft("QLinearWhere")
def qlinear_where(condition: Tensor, *operands: Tensor) -> Tensor:
    if_true, if_false = dequantize_linear(*operands[:3]), dequantize_linear(*operands[3:6])
    scale, zero = operands[6:]
    return _requantized(ops.where(condition, if_true, if_false), scale, zero, zero.dtype)


@microsoft("QEmbedLayerNormalization", forwards=embed_layer_normalization)
def quantized_embedding_norm(
    words: Tensor, segments: Tensor | None, *rest: Any, **attributes: Any
) -> tuple[Tensor, ...]:
    """Five quantised tables are followed by the mask, their scales and their zero points."""
    parts = zip(rest[:5], rest[6:11], rest[11:], strict=True)
    tables: list[Any] = [None if part[0] is None else dequantize_linear(*part) for part in parts]
    return embed_layer_normalization(words, segments, *tables, *rest[5:6], **attributes)


@microsoft("QGemm")
def qgemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    sums = matmul_integer(a.T if transA else a, b.T if transB else b, a_zero, b_zero)
    real = biased(sums, bias).astype(F32) * (a_scale * b_scale * alpha)
    return real if scale is None or zero is None else _requantized(real, scale, zero, zero.dtype)


@microsoft("MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    factor = per_row(a_scale).astype(F32) * b_scale.astype(F32)
    real = matmul_integer(a, b, a_zero, b_zero).astype(F32) * factor
    return biased(real.astype(b_scale.dtype), bias)


@microsoft("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    a, a_scale, a_zero = quantization.dynamic_quantize_linear(a)
    return matmul_integer_to_float(a, b, a_scale, b_scale, a_zero, b_zero, bias)


def _unpacked(x: Tensor, bits: int, count: Size | None = None) -> Tensor:
    """The codes in the bytes along the last axis, lowest bits first."""
    codes = ops.right_shift(x[..., None], ops.arange(0, 8, bits, U8)) & ((1 << bits) - 1)
    return codes.reshape(*x.shape[:-1], x.shape[-1] * (8 // bits))[..., :count]


@microsoft("MatMulNBits", ignores=["accuracy_level"], bits=(2, 4, 8), weight_prepacked=[0])
def matmul_n_bits(
    a: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    bits: int = 4,
    block_size: int,
) -> Tensor:
    blocks, codes = ceil_div(K, block_size), _unpacked(packed.reshape(N, -1), bits, K)
    if zeros is None:
        zeros = ops.constant(1 << (bits - 1), U8)
    elif zeros.dtype == U8:
        zeros = _unpacked(zeros.reshape(N, -1), bits, blocks)

    def for_each_code(x: Tensor) -> Tensor:
        x = x.reshape(N, blocks) if x.ndim else x
        if groups is None or not x.ndim:
            return quantization.spread(x, codes, 1, block_size)
        return ops.take(x, groups[:K], 1)

    weights = dequantize(
        codes, for_each_code(scales).astype(compute_type(a.dtype)), for_each_code(zeros)
    )
    return ops.linear(a, weights.astype(a.dtype), bias)


@microsoft("GatherBlockQuantized", takes=Takes.ANYTHING, bits=(2, 4, 8))
def gather_block_quantized(
    table: AnyTensor,
    indices: Tensor,
    scales: Tensor,
    zeros: AnyTensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    shift = None if zeros is None else decoded(zeros)
    if not isinstance(table, Narrow):
        middle = ops.constant(1 << (bits - 1), U8)
        shift = middle if shift is None else _unpacked(shift, bits, scales.shape[-1])
        table = _unpacked(table, bits)
    real = dequantize_linear(table, scales, shift, axis=quantize_axis, block_size=block_size)
    return ops.take(real, indices, gather_axis)
