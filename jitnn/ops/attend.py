"""Attention as one op, so that its score matrix need never be stored; and its heads and masks."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from jitnn.ir import scalar as sc
from jitnn.ir import sizes
from jitnn.ir.dtypes import BOOL, F32, FLOATS, HALVES, DType, compute_type
from jitnn.ir.errors import ShapeError
from jitnn.ir.graph import Op, Operand, Point, TensorType, Value
from jitnn.ir.index import Size
from jitnn.ir.kernel import ACCUMULATOR, ZeroedRows
from jitnn.ir.terms import substitute
from jitnn.ops import elementwise as ew
from jitnn.ops.builder import apply, as_tensor, op
from jitnn.ops.creation import arange
from jitnn.ops.padding import repeat
from jitnn.ops.products import matmul
from jitnn.ops.reductions import max as reduce_max
from jitnn.ops.reductions import softmax
from jitnn.ops.rules import aligned_shape, broadcast_shape, common_type
from jitnn.ops.tensor import Tensor, TensorLike
from jitnn.ops.views import broadcast_to, reshape


def score_input(position: int, dtype: DType) -> sc.Hole:
    """Stands in a score formula for the input that follows the values by `position`."""
    return sc.Hole(f"score{position}", compute_type(dtype))


@dataclass(frozen=True)
class Attention(Op):
    """`softmax(score(queries @ keys.mT)) @ values`.

    Queries, keys and values share their batch axes. Any further inputs, such as masks and biases,
    broadcast to the scores.
    """

    costly: ClassVar[bool] = True

    dtype: DType
    score: sc.Scalar
    """A float32 formula of `ACCUMULATOR`, the query-key product, and of `score_input`s."""
    zeroed_rows: ZeroedRows

    def result(self, inputs: Sequence[Value]) -> TensorType:
        return TensorType(self.dtype, (*inputs[0].shape[:-1], inputs[2].shape[-1]))

    def score_at(self, point: Point, inputs: Sequence[Operand]) -> sc.Scalar:
        extras = {score_input(i, x.dtype): x.broadcast_to(point) for i, x in enumerate(inputs[3:])}
        return substitute(self.score, extras)

    def element(self, out: Point, inputs: Sequence[Operand]) -> sc.Scalar:
        queries, keys, values = inputs[:3]
        batch, row, length = out[:-2], out[:-1], keys.shape[-2:-1]

        def score(key: Point) -> sc.Scalar:
            def term(depth: Point) -> sc.Scalar:
                return queries.at(row + depth) * keys.at(batch + key + depth)

            dot = sc.reduce_over("add", keys.shape[-1:], row + key, term)
            return substitute(self.score_at(row + key, inputs), {ACCUMULATOR: dot})

        peak = sc.reduce_over("max", length, row, score)
        total = sc.reduce_over("add", length, row, lambda key: sc.call("exp", score(key) - peak))

        def weighted(key: Point) -> sc.Scalar:
            weight = sc.call("exp", score(key) - peak) / total
            if self.zeroed_rows is ZeroedRows.HIDDEN:
                weight = sc.select(sc.call("eq", peak, -math.inf), 0, weight)
            elif self.zeroed_rows is ZeroedRows.NAN:
                weight = sc.select(sc.call("ne", weight, weight), 0, weight)
            return weight * values.at(batch + key + out[-1:])

        return sc.reduce_over("add", length, out, weighted)


def fits_one_kernel(keys: Value, values: Value) -> bool:
    return keys.dtype in HALVES | {F32} and 0 not in (*keys.shape[-2:], values.shape[-1])


def masked_softmax(scores: Tensor, axis: int = -1) -> Tensor:
    """A row that is wholly -inf gives zeros. One that holds a NaN still gives NaN."""
    if 0 in scores.shape:
        return scores
    return ew.where(reduce_max(scores, axis, True) == -math.inf, 0, softmax(scores, axis))


def join_masks(a: Tensor | None, b: Tensor) -> Tensor:
    """Each is true where a key may be seen, or is added to the scores. `a` may be the scores."""
    if a is None:
        return b
    if a.dtype == BOOL:
        return a & b if b.dtype == BOOL else join_masks(b, a)
    return ew.where(b, a, -math.inf) if b.dtype == BOOL else a + b.astype(a.dtype)


def key_distances(queries: Size, keys: Size, offset: Tensor | Size) -> Tensor:
    """How far each key lies after each query, where the first query is at `offset`."""
    return arange(keys) - (arange(queries)[:, None] + offset)


def causal_mask(distances: Tensor, window: int | None) -> Tensor:
    """A query sees at most `window` keys, its own included."""
    return distances <= 0 if window is None else (distances <= 0) & (distances > -window)


def split_heads(x: Tensor, heads: int) -> Tensor:
    """From [batch, length, heads * size] to [batch, heads, length, size]."""
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def join_heads(x: Tensor) -> Tensor:
    batch, heads, length, size = x.shape
    return x.swapaxes(1, 2).reshape(batch, length, heads * size)


def for_each_query_head(x: Tensor, queries: Tensor) -> Tensor:
    """Keys or values of which each head serves a group of the queries' heads."""
    if x.shape[-3] == 0 or not sizes.equal(queries.shape[-3] % x.shape[-3], 0):
        raise ShapeError(f"the heads of {x!r} must divide those of the queries, {queries!r}")
    return repeat(x, queries.shape[-3] // x.shape[-3], -3)


def _scale_for(queries: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(max(sizes.fixed(queries.shape[-1]), 1)) if scale is None else scale


def attention_scores(queries: Tensor, keys: Tensor, scale: float | None = None) -> Tensor:
    """The whole matrix, in at least float32."""
    return matmul(queries, keys.mT, dtype=compute_type(queries.dtype)) * _scale_for(queries, scale)


@op
def attention(
    queries: TensorLike,
    keys: TensorLike,
    values: TensorLike,
    mask: TensorLike | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
) -> Tensor:
    """Over [..., length, head size]. The scale defaults to 1 / sqrt(head size).

    A bool mask is true where a key may be seen, and a float mask is added to the scores. With
    `causal`, query i sees keys 0 to i. A query that may see no key gives zeros.
    """
    q, k, v = as_tensor(queries), as_tensor(keys), as_tensor(values)
    dtype = common_type([q, k, v], FLOATS)
    if min(q.ndim, k.ndim, v.ndim) < 2 or not sizes.same_shape(
        (q.shape[-1], k.shape[-2]), (k.shape[-1], v.shape[-2])
    ):
        rule = "keys need the queries' head size and the values' length"
        raise ShapeError(f"{rule}, unlike queries {q!r}, keys {k!r} and values {v!r}")
    batch = broadcast_shape(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    q, k, v = (broadcast_to(x, batch + x.shape[-2:]) for x in (q, k, v))
    shape = (*q.shape[:-1], k.shape[-2])
    masks = [] if mask is None else [as_tensor(mask)]
    if causal:
        masks.append(arange(shape[-1]) <= reshape(arange(shape[-2]), (-1, 1)))
    for x in masks:
        common_type([x], FLOATS | {BOOL})
        broadcast_to(x, shape)
    if not fits_one_kernel(k, v):
        scores = functools.reduce(join_masks, masks, attention_scores(q, k, scale))
        weights = masked_softmax(scores) if masks else softmax(scores)
        return matmul(weights.astype(dtype), v)
    score = ACCUMULATOR * _scale_for(q, scale)
    for position, x in enumerate(masks):
        entry = score_input(position, x.dtype)
        hidden = x.dtype == BOOL
        score = sc.select(entry, score, -math.inf) if hidden else score + sc.cast(entry, F32)
    aligned = [reshape(x, aligned_shape(x.shape, shape)) for x in masks]
    zeroed = ZeroedRows.HIDDEN if masks else ZeroedRows.NONE
    return apply(Attention(dtype, score, zeroed), q, k, v, *aligned)
