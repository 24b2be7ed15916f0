"""Matrix products."""

from __future__ import annotations

from jitnn import ops
from jitnn.frontends.onnx.registry import operator
from jitnn.ir import sizes
from jitnn.ir.dtypes import F64, FLOATS, compute_type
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
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if b.ndim != 2:
        raise ShapeError(f"B must be a matrix, not {b!r}")
    result = scaled((a.mT if transA and a.ndim > 1 else a) @ (b.T if transB else b), alpha)
    if c is None or beta == 0:
        return result
    return result + ops.broadcast_to(scaled(c, beta), result.shape)


@operator("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return ops.einsum(equation, *operands)


@operator("Det")
def determinant(x: Tensor) -> Tensor:
    """Gaussian elimination with partial pivoting, one column at a time."""
    if x.ndim < 2 or not sizes.equal(x.shape[-1], x.shape[-2]):
        raise ShapeError(f"it takes square matrices, not {x!r}")
    rest = x.astype(compute_type(x.dtype))
    result = ops.ones((*x.shape[:-2], 1, 1), rest.dtype)
    for _ in range(sizes.fixed(x.shape[-1])):
        chosen = ops.argmax(abs(rest[..., :1]), -2, True)
        top = ops.take_along_axis(rest, ops.broadcast_to(chosen, rest[..., :1, :].shape), -2)
        swapped = ops.arange(1, rest.shape[-2])[:, None] == chosen
        below, pivot = ops.where(swapped, rest[..., :1, :], rest[..., 1:, :]), top[..., :1]
        result *= ops.where(chosen == 0, pivot, -pivot)
        rest = below[..., 1:] - ops.where(pivot == 0, 0, below[..., :1] / pivot) * top[..., 1:]
    return result.reshape(x.shape[:-2]).astype(x.dtype)
