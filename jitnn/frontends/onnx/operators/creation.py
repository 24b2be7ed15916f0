"""Operators that make tensors from attributes and sizes."""

from __future__ import annotations

from collections.abc import Sequence

from jitnn import ops
from jitnn.frontends.onnx.float_sizes import whole_size
from jitnn.frontends.onnx.registry import Takes, operator
from jitnn.frontends.onnx.types import (
    AnyTensor,
    Weight,
    one_int,
    one_size,
    scalar,
    size_list,
    stored,
    tagged,
)
from jitnn.ir.dtypes import F32, I64, INTEGERS, DType, compute_type
from jitnn.ir.errors import ShapeError
from jitnn.ir.index import product
from jitnn.ops import Tensor, sequences
from jitnn.ops.builder import from_sizes
from jitnn.ops.creation import coordinates
from jitnn.ops.indexing import as_positions
from jitnn.ops.rules import axis_of, common_type


@operator("Constant")
def constant(
    *,
    value: Weight | None = None,
    sparse_value: Weight | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> AnyTensor:
    if weight := value or sparse_value:
        return weight.traced()
    numbers = ((value_float, F32), (value_floats, F32), (value_int, I64), (value_ints, I64))
    for given, dtype in numbers:
        if given is not None:
            return ops.constant(given, dtype)
    raise ShapeError("it has no value")


@operator("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Weight | None = None) -> AnyTensor:
    fill = ops.constant(0, F32) if value is None else value.traced()
    return tagged(ops.broadcast_to(scalar(stored(fill)), size_list(shape)), fill.dtype)


@operator("Shape", takes=Takes.ANYTHING)
def shape(x: AnyTensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return from_sizes(x.shape[start:end])


@operator("Size", takes=Takes.ANYTHING)
def size(x: AnyTensor) -> Tensor:
    return from_sizes(product(x.shape))


@operator("Range", ignores=["stash_type"])
def arange(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    dtype = common_type([start, limit, delta])
    if dtype in INTEGERS:
        return ops.arange(one_size(start), one_size(limit), one_int(delta), dtype)
    low, high, stride = (whole_size(scalar(x)) for x in (start, limit, delta))
    if low is not None and high is not None and isinstance(stride, int):
        return ops.arange(low, high, stride, dtype)
    first, end, step = (scalar(x).astype(compute_type(dtype)) for x in (start, limit, delta))
    return sequences.float_range(first, end, step).astype(dtype)


@operator("EyeLike")
def eye_like(x: Tensor, *, k: int, dtype: DType | None = None) -> Tensor:
    diagonal = coordinates(x.shape, 0) + k == coordinates(x.shape, 1)
    return diagonal.astype(x.dtype if dtype is None else dtype)


@operator("Trilu")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int) -> Tensor:
    offset = coordinates(x.shape, -1) - coordinates(x.shape, axis_of(-2, x.ndim))
    diagonal = 0 if k is None else scalar(k)
    return ops.where(offset >= diagonal if upper else offset <= diagonal, x, 0)


@operator("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int, opset: int) -> Tensor:
    count, chosen = one_size(depth.astype(I64)), as_positions(indices)
    if opset >= 11:
        chosen = ops.where(chosen < 0, chosen + count, chosen)
    return ops.where(sequences.one_hot(chosen, count, axis), values[1], values[0])
