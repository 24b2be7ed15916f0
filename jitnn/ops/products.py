"""Matrix products, and what convolution shares with them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from jitnn.ir import scalar as sc
from jitnn.ir import sizes
from jitnn.ir.dtypes import NUMBERS, Array, DType, compute_type
from jitnn.ir.errors import ShapeError
from jitnn.ir.graph import Op, Operand, Point, Shape, TensorType, Value, broadcast_point
from jitnn.ir.index import Index, Size, product, unflatten
from jitnn.ops.builder import apply, as_tensor, op, supported
from jitnn.ops.rules import aligned_shape, broadcast_shape, common_type
from jitnn.ops.tensor import Tensor, TensorLike
from jitnn.ops.views import expand_dims, reshape, squeeze, swapaxes


class MatrixExtents(NamedTuple):
    batch: Size
    rows: Size
    columns: Size


@dataclass(frozen=True)
class Contraction(Op):
    """A sum of products of two inputs of one type, which can be laid out as a batched matmul."""

    costly: ClassVar[bool] = True

    dtype: DType
    """The result's type, which the sum is computed in. The inputs may be narrower."""

    def depth(self, right: Shape) -> Shape:
        """The extents that the sum runs over."""
        raise NotImplementedError

    def factors(self, out: Point, depth: Point, inputs: Sequence[Operand]) -> tuple[sc.Scalar, ...]:
        raise NotImplementedError

    def as_matrices(self, result: Value) -> MatrixExtents:
        raise NotImplementedError

    def point(self, result: Value, batch: Index, row: Index, column: Index) -> Point:
        """Where an element of the matrices lies in the result."""
        raise NotImplementedError

    def right_matrices(self, right: Array) -> Array:
        """A constant right input as [batch, depth, column]."""
        raise NotImplementedError

    def element(self, out: Point, inputs: Sequence[Operand]) -> sc.Scalar:
        wide = compute_type(self.dtype)

        def term(depth: Point) -> sc.Scalar:
            left, right = self.factors(out, depth, inputs)
            return sc.cast(left, wide) * sc.cast(right, wide)

        return sc.reduce_over("add", self.depth(inputs[1].shape), out, term)


@dataclass(frozen=True)
class Matmul(Contraction):
    """Both inputs have the result's rank, with a static 1 where they are broadcast."""

    def result(self, inputs: Sequence[Value]) -> TensorType:
        a, b = inputs
        batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
        return TensorType(self.dtype, (*batch, a.shape[-2], b.shape[-1]))

    def depth(self, right: Shape) -> Shape:
        return (right[-2],)

    def factors(self, out: Point, depth: Point, inputs: Sequence[Operand]) -> tuple[sc.Scalar, ...]:
        a, b = inputs
        left = broadcast_point((*out[:-1], *depth), a.shape)
        right = broadcast_point((*out[:-2], *depth, out[-1]), b.shape)
        return a.at(left), b.at(right)

    def _roles(self, result: Value) -> tuple[list[int], list[int]]:
        """Batch and row axes. An axis along which the right input repeats only adds rows."""
        right = result.inputs[1].shape
        batch = [axis for axis in range(result.ndim - 2) if right[axis] != 1]
        return batch, [axis for axis in range(result.ndim - 1) if axis not in batch]

    def as_matrices(self, result: Value) -> MatrixExtents:
        batch, rows = (product(result.shape[a] for a in axes) for axes in self._roles(result))
        return MatrixExtents(batch, rows, result.shape[-1])

    def point(self, result: Value, batch: Index, row: Index, column: Index) -> Point:
        placed: dict[int, Index] = {}
        for axes, position in zip(self._roles(result), (batch, row), strict=True):
            extents = [result.shape[axis] for axis in axes]
            placed.update(zip(axes, unflatten(position, extents), strict=True))
        return (*(placed[axis] for axis in range(result.ndim - 1)), column)

    def right_matrices(self, right: Array) -> Array:
        return right.reshape(-1, *right.shape[-2:])


def contraction_type(a: Tensor, b: Tensor, dtype: DType | None) -> DType:
    operands = common_type([a, b], NUMBERS)
    return operands if dtype is None else supported(dtype)


@op
def matmul(a: TensorLike, b: TensorLike, *, dtype: DType | None = None) -> Tensor:
    """As NumPy's. `dtype` gives the sum and the result a wider type than the operands."""
    a, b = as_tensor(a), as_tensor(b)
    dtype = contraction_type(a, b, dtype)
    if a.ndim == 0 or b.ndim == 0:
        raise ShapeError(f"operands need at least one axis, unlike {a!r} and {b!r}")
    inner = b.shape[-min(b.ndim, 2)]
    if not sizes.equal(a.shape[-1], inner):
        clash = f"{sizes.describe(a.shape[-1])} and {sizes.describe(inner)}"
        hint = "; they match if b is transposed" if sizes.equal(a.shape[-1], b.shape[-1]) else ""
        raise ShapeError(f"inner sizes {clash} differ, for a: {a!r} and b: {b!r}{hint}")
    if b.ndim == 1:
        return squeeze(matmul(a, expand_dims(b, 1), dtype=dtype), -1)
    if a.ndim == 1:
        return squeeze(matmul(expand_dims(a, 0), b, dtype=dtype), -2)
    if a.shape[-1] == 1 and b.shape[-2] == 1:
        # With nothing to sum it is no matrix product, and no precision narrows it. Rotary
        # embeddings make their angles this way.
        return a.astype(dtype) * b.astype(dtype)
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    a, b = (reshape(x, aligned_shape(x.shape[:-2], batch) + x.shape[-2:]) for x in (a, b))
    return apply(Matmul(dtype), a, b)


@op
def linear(x: TensorLike, weight: TensorLike, bias: TensorLike | None = None) -> Tensor:
    """`x @ weight.T + bias`, with the weight as PyTorch stores it."""
    result = matmul(x, swapaxes(weight, -1, -2))
    return result if bias is None else result + bias
