"""ONNX Runtime's attention operators."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from jitnn import ops
from jitnn.frontends.onnx.interpreter import Interpreter
from jitnn.frontends.onnx.operators.attention import (
    appended,
    as_heads,
    attend,
    rotary_embedding,
    rotated,
)
from jitnn.frontends.onnx.operators.microsoft_fused import biased, microsoft
from jitnn.frontends.onnx.operators.microsoft_quantized import matmul_integer_to_float
from jitnn.frontends.onnx.types import one_size
from jitnn.ir import sizes
from jitnn.ir.dtypes import I64, compute_type
from jitnn.ir.errors import ShapeError, UnsupportedError
from jitnn.ir.index import Size
from jitnn.ops import Tensor
from jitnn.ops.attend import (
    causal_mask,
    join_heads,
    join_masks,
    key_distances,
)
from jitnn.ops.rules import at_least, of_least_rank, of_rank
from jitnn.ops.views import pad_axis

_HIDDEN_SCORE = -10000.0


def _visible_keys(mask: Tensor, batch: Size, keys: Size) -> Tensor:
    """From lengths, from ends and then starts, or from a 1 for each key or query and key."""
    if mask.ndim in (2, 3):
        return ops.expand_dims(mask > 0, range(1, 5 - mask.ndim))
    has_starts = mask.ndim == 1 and sizes.equal(mask.shape[0], 2 * batch)
    if mask.ndim != 1 or not (has_starts or sizes.equal(mask.shape[0], batch)):
        raise UnsupportedError(f"a mask of {mask!r} is not supported")
    bounds, key = mask.astype(I64).reshape(-1, batch, 1, 1, 1), ops.arange(keys)
    return (key < bounds[0]) & (key >= bounds[1]) if has_starts else key < bounds[0]


def _padded_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    padding: Tensor | None,
    bias: Tensor | None,
    *,
    mask_filter_value: float = _HIDDEN_SCORE,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Tensor:
    mask, queries, keys = bias, q.shape[2], k.shape[2]
    if padding is not None:
        hidden = ops.constant(mask_filter_value, compute_type(q.dtype))
        mask = join_masks(mask, ops.where(_visible_keys(padding, q.shape[0], keys), 0, hidden))
    if unidirectional:
        mask = join_masks(mask, key_distances(queries, keys, keys - queries) <= 0)
    return join_heads(attend(q, k, v, mask, scale or None))


def _projected_attention(
    projected: Tensor,
    padding: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    *,
    mask_filter_value: float = _HIDDEN_SCORE,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, ...]:
    q, k, v = (as_heads(x, num_heads) for x in ops.split(projected, qkv_hidden_sizes or 3, -1))
    if past is not None:
        k, v = appended(past[0], k), appended(past[1], v)
    result = _padded_attention(
        q,
        k,
        v,
        padding,
        bias,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )
    return (result, ops.stack([k, v])) if k.shape == v.shape else (result,)


_with_projection = partial(
    microsoft,
    forwards=_projected_attention,
    ignores=["rotary_embedding_dim"],
    do_rotary=[0],
    past_present_share_buffer=[0],
)


@_with_projection("Attention")
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    padding: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    return _projected_attention(
        biased(x @ weights, bias), padding, past, attention_bias, **attributes
    )


@_with_projection("QAttention")
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    padding: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    projected = matmul_integer_to_float(
        x, weights, x_scale, weight_scale, x_zero, weight_zero, bias
    )
    return _projected_attention(projected, padding, past, None, **attributes)


@microsoft("MultiHeadAttention", forwards=_padded_attention)
def multi_head_attention(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    bias: Tensor | None = None,
    padding: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_keys: Tensor | None = None,
    past_values: Tensor | None = None,
    *,
    num_heads: int,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    parts = []
    for x in (q, k, v):
        if x is not None and x.ndim == 5:
            parts += [part.swapaxes(1, 2) for part in ops.moveaxis(x, 3, 0)]
        elif x is not None:
            parts.append(as_heads(x, num_heads))
    if len(parts) != 3:
        raise ShapeError(f"its inputs hold {len(parts)} of queries, keys and values, not all three")
    if bias is not None:
        # Keys and values that come split into heads have had their bias already.
        biases = ops.split(bias, [num_heads * part.shape[3] for part in parts])
        for number in range(1 if k is not None and k.ndim == 4 else 3):
            parts[number] += biases[number].reshape(num_heads, 1, -1)
    q, k, v = parts
    k, v = appended(past_keys, k), appended(past_values, v)
    return _padded_attention(q, k, v, padding, attention_bias, **attributes), k, v


def _cached(past: Tensor | None, new: Tensor, positions: Tensor, length: Size) -> Tensor:
    """The cache, at least `length` long, with each row's new entries after its old ones."""
    if past is None:
        return new
    of_rank("the cache", past, 4)
    grown = pad_axis(past, 2, 0, sizes.maximum(length - past.shape[2], 0))
    places = ops.arange(grown.shape[2]) - positions[:, :1]
    inside = ops.clip(places, 0, new.shape[2] - 1)[:, None, :, None]
    placed = ops.take_along_axis(new, ops.broadcast_to(inside, grown.shape), 2)
    return ops.where(places[:, None, :, None] == inside, placed, grown)


@microsoft(
    "GroupQueryAttention",
    causal=[1],
    k_quant_type=["NONE"],
    qk_output=[0],
    sliding_window_cache=[0],
    smooth_softmax=[-1, 0],
    v_quant_type=["NONE"],
)
def group_query_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_keys: Tensor | None,
    past_values: Tensor | None,
    last_positions: Tensor,
    total_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    interpreter: Interpreter,
    do_rotary: int = 0,
    kv_num_heads: int,
    local_window_size: int = -1,
    num_heads: int,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    softcap: float = 0.0,
) -> tuple[Tensor, ...]:
    if k is None or v is None:
        heads = [num_heads, kv_num_heads, kv_num_heads]
        q, k, v = ops.split(as_heads(q, sum(heads)), heads, 1)
    q, k, v = as_heads(q, num_heads), as_heads(k, kv_num_heads), as_heads(v, kv_num_heads)
    count, total = q.shape[2], one_size(total_length)
    starts = last_positions.astype(I64).reshape(-1, 1) + 1 - count
    # A first prompt that is padded on the right starts at 0, however short it is.
    positions = (starts if interpreter.left_padded else ops.maximum(starts, 0)) + ops.arange(count)
    if do_rotary and cos is not None and sin is not None:
        turns = ops.maximum(positions, 0) if position_ids is None else position_ids
        cos, sin = ops.take(cos, turns), ops.take(sin, turns)
        q, k = (rotated(x, cos, sin, rotary_interleaved) for x in (q, k))
    if interpreter.left_padded:
        k, v = appended(past_keys, k), appended(past_values, v)
        ahead = key_distances(count, total, total - count)
        # Padding sees only itself, and nothing else sees it.
        is_token = ops.arange(total) >= total - count - starts[:, None, None]
        attention_bias = join_masks(attention_bias, is_token | (ahead == 0))
    else:
        k, v = _cached(past_keys, k, positions, total), _cached(past_values, v, positions, total)
        ahead = key_distances(count, total, positions[:, None, None, :1])
    mask = causal_mask(ahead, None if local_window_size < 0 else local_window_size)
    mask = join_masks(attention_bias, mask)
    result = attend(q, k[:, :, :total], v[:, :, :total], mask, scale or None, softcap)
    return join_heads(result), k, v


@microsoft("RotaryEmbedding", is_packed_batching=[0], scale=[1.0])
def rotary(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    of_least_rank("the input", x, 3)
    at_least("the number of angles", 1, of_rank("the cosines", cos, 2).shape[1])
    if positions.ndim < 2:
        positions = positions.reshape(1, 1) + ops.arange(x.shape[-2])
    return rotary_embedding(
        x,
        cos,
        sin,
        positions,
        interleaved=interleaved,
        num_heads=num_heads or sizes.fixed(x.shape[-1] // (2 * cos.shape[-1])),
        rotary_embedding_dim=rotary_embedding_dim,
    )
