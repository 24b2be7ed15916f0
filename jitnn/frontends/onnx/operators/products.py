"""Matrix products."""

from __future__ import annotations

from jitnn import ops
from jitnn.frontends.onnx.registry import operator
from jitnn.ir.dtypes import F64, FLOATS
from jitnn.ir.errors import ShapeError
from jitnn.ops import Tensor


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return ops.matmul(a, b)


def scaled(x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    return x * factor if x.dtype in FLOATS else (x.astype(F64) * factor).astype(x.dtype)


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Tensor:
    if a.ndim != 2 or b.ndim != 2:
        raise ShapeError(f"operands must be matrices, unlike {a!r} and {b!r}")
    result = scaled((a.T if transA else a) @ (b.T if transB else b), alpha)
    if c is None or beta == 0:
        return result
    return result + ops.broadcast_to(scaled(c, beta), result.shape)
