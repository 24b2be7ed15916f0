"""Conversions between element types."""

from __future__ import annotations

from jitnn.frontends.onnx.float_sizes import truncated_sizes
from jitnn.frontends.onnx.registry import Takes, operator
from jitnn.frontends.onnx.types import AnyTensor, Narrow, stored, tagged
from jitnn.ir import dtypes
from jitnn.ir.dtypes import I32, I64, U8, DType
from jitnn.ops import Tensor, bitcast, narrow

_ROUND_MODES = ("up", "down", "nearest")


def decoded(x: AnyTensor) -> Tensor:
    """A narrow tensor's values, as float32, int8 or uint8."""
    return narrow.decode(x.bits, x.dtype) if isinstance(x, Narrow) else x


@operator("Cast", takes=Takes.ANYTHING, round_mode=_ROUND_MODES)
def cast(x: AnyTensor, *, to: DType, saturate: int = 1, round_mode: str = "up") -> AnyTensor:
    if to in dtypes.ALL:
        x = decoded(x)
        is_size = to in (I32, I64) and x.dtype in dtypes.FLOATS and not x.is_constant
        whole = truncated_sizes(x) if is_size else None
        return (x if whole is None else whole).astype(to)
    return Narrow(narrow.encode(decoded(x), to, bool(saturate), round_mode), to)


@operator("CastLike", takes=Takes.ANYTHING, round_mode=_ROUND_MODES)
def cast_like(
    x: AnyTensor, like: AnyTensor, *, saturate: int = 1, round_mode: str = "up"
) -> AnyTensor:
    return cast(x, to=like.dtype, saturate=saturate, round_mode=round_mode)


@operator("BitCast", takes=Takes.ANYTHING)
def bit_cast(x: AnyTensor, *, to: DType) -> AnyTensor:
    bits = stored(x).astype(U8) if x.dtype == dtypes.BOOL else stored(x)
    if to == dtypes.BOOL:
        return bitcast(bits, U8) != 0
    return tagged(bitcast(bits, to if to in dtypes.ALL else U8), to)
