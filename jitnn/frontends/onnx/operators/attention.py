"""Attention and rotary embeddings."""

from __future__ import annotations

import math
from collections.abc import Sequence

from jitnn import ops
from jitnn.frontends.onnx.registry import operator
from jitnn.ir import sizes
from jitnn.ir.dtypes import BOOL, FLOATS
from jitnn.ir.errors import ShapeError
from jitnn.ir.index import Size
from jitnn.ops import Tensor
from jitnn.ops.attend import (
    attention_scores,
    for_each_query_head,
    join_heads,
    join_masks,
    key_distances,
    masked_softmax,
    split_heads,
)
from jitnn.ops.rules import of_least_rank
from jitnn.ops.views import pad_axis


def as_heads(x: Tensor, heads: int | None) -> Tensor:
    """[batch, length, hidden] as [batch, heads, length, head size], which passes unchanged."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or heads is None or heads < 1:
        raise ShapeError(f"{x!r} needs four axes, or three and a number of heads, not {heads}")
    return split_heads(x, heads)


def appended(past: Tensor | None, new: Tensor) -> Tensor:
    return new if past is None else ops.concat([past, new], 2)


def score_stages(
    q: Tensor, k: Tensor, mask: Tensor | None, scale: float | None, softcap: float = 0
) -> list[Tensor]:
    """The scaled products, then capped, then masked, and then as probabilities."""
    products = attention_scores(q, for_each_query_head(k, q), scale)
    capped = ops.tanh(products / softcap) * softcap if softcap else products
    masked = capped if mask is None else join_masks(capped, mask)
    return [products, capped, masked, masked_softmax(masked)]


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
    softcap: float = 0,
) -> Tensor:
    """Over [batch, heads, length, head size], where groups of queries may share a head of keys."""
    v = for_each_query_head(v, q).astype(q.dtype)
    if softcap:
        return score_stages(q, k, mask, scale, softcap)[-1].astype(v.dtype) @ v
    return ops.attention(q, for_each_query_head(k, q), v, mask, scale=scale)


@operator("Attention", ignores=["softmax_precision"], qk_matmul_output_mode=range(4))
def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    past_keys: Tensor | None = None,
    past_values: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float,
    outputs: Sequence[bool],
) -> tuple[Tensor, ...]:
    q = as_heads(queries, q_num_heads)
    k = appended(past_keys, as_heads(keys, kv_num_heads))
    v = appended(past_values, as_heads(values, kv_num_heads))
    total = k.shape[2]
    if mask is not None:
        mask = mask if mask.dtype in FLOATS | {BOOL} else mask.astype(q.dtype)
        if mask.ndim and sizes.less(mask.shape[-1], total):
            hidden = False if mask.dtype == BOOL else -math.inf
            mask = pad_axis(mask, -1, 0, total - mask.shape[-1], hidden)
    offset: Tensor | Size = 0 if past_keys is None else past_keys.shape[2]
    if lengths is not None:
        lengths = lengths.reshape(-1, 1, 1, 1)
        mask, offset = join_masks(mask, ops.arange(total) < lengths), lengths - q.shape[2]
    if is_causal or right_window_size >= 0:
        reach = 0 if is_causal else right_window_size
        mask = join_masks(mask, key_distances(q.shape[2], total, offset) <= reach)
    if left_window_size >= 0:
        mask = join_masks(mask, key_distances(q.shape[2], total, offset) >= -left_window_size)
    result = attend(q, k, v, mask, scale, softcap)
    results = (result if queries.ndim == 4 else join_heads(result), k, v)
    if not any(outputs[3:]):
        return results
    return *results, score_stages(q, k, mask, scale, softcap)[qk_matmul_output_mode].astype(q.dtype)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """x is [batch, heads, length, head size], and the angles are [batch, length, pairs]."""
    cos, sin = (ops.expand_dims(of_least_rank("the angles", y, 2), -3) for y in (cos, sin))
    return ops.rotary_embedding(x, cos, sin, interleaved=bool(interleaved))


@operator("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int,
    num_heads: int | None = None,
    rotary_embedding_dim: int,
) -> Tensor:
    heads = as_heads(x, num_heads)
    pairs = (rotary_embedding_dim or heads.shape[-1]) // 2
    cos, sin = (
        (y if positions is None else ops.take(y, positions))[..., :pairs] for y in (cos, sin)
    )
    result = rotated(heads, cos, sin, interleaved)
    return result if x.ndim == 4 else join_heads(result)
