"""Attention, and the fused layers that `torch.nn`'s transformers call for inference."""

from __future__ import annotations

from functools import partial

from jitnn import ops
from jitnn.frontends.torch.operators.layers import is_inference, linear
from jitnn.frontends.torch.registry import operator
from jitnn.ir import sizes
from jitnn.ir.dtypes import BOOL
from jitnn.ops import Tensor
from jitnn.ops.attend import (
    attention_scores,
    for_each_query_head,
    join_heads,
    join_masks,
    split_heads,
)

_KEY_PADDING = 1
"""The `mask_type` of a mask that is [batch, keys]."""


@operator(
    "scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu "
    "_scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention "
    "_scaled_dot_product_cudnn_attention",
    when=is_inference,
    first_only=True,
    ignores=("dropout_p", "enable_gqa", "compute_log_sumexp", "return_debug_mask"),
)
def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    is_causal: bool,
    scale: float | None,
    attn_mask: Tensor | None = None,
    attn_bias: Tensor | None = None,
) -> Tensor:
    def for_each_head(x: Tensor) -> Tensor:
        if min(x.ndim, queries.ndim) < 3 or not sizes.less(1, x.shape[-3]):
            return x
        return for_each_query_head(x, queries) if sizes.less(x.shape[-3], queries.shape[-3]) else x

    mask = attn_bias if attn_mask is None else attn_mask
    keys, values = for_each_head(keys), for_each_head(values)
    return ops.attention(queries, keys, values, mask, scale=scale, causal=is_causal)


@operator("_native_multi_head_attention", ignores=("embed_dim", "need_weights"))
def multi_head_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    num_head: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None,
    mask_type: int | None,
    average_attn_weights: bool = False,
) -> list[Tensor]:
    """A mask hides the keys where it is not zero."""
    parts = zip(
        (queries, keys, values), ops.split(qkv_weight, 3), ops.split(qkv_bias, 3), strict=True
    )
    q, k, v = (split_heads(linear(*part), num_head) for part in parts)
    seen = None if mask is None else ~mask.astype(BOOL)
    seen = seen[:, None, None] if seen is not None and mask_type == _KEY_PADDING else seen
    mixed, scores = join_heads(ops.attention(q, k, v, seen)), attention_scores(q, k)
    weights = ops.softmax(scores if seen is None else join_masks(scores, seen))
    weights = weights.mean(1) if average_attn_weights else weights
    return [linear(mixed, proj_weight, proj_bias), weights]


@operator("_transformer_encoder_layer_fwd")
def encoder_layer(
    x: Tensor,
    _width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    epsilon: float,
    first_scale: Tensor,
    first_shift: Tensor,
    second_scale: Tensor,
    second_shift: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None,
    mask_type: int | None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        return multi_head_attention(
            *(x, x, x),
            num_head=heads,
            qkv_weight=qkv_weight,
            qkv_bias=qkv_bias,
            proj_weight=proj_weight,
            proj_bias=proj_bias,
            mask=mask,
            mask_type=mask_type,
        )[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = linear(x, up_weight, up_bias)
        return linear(ops.gelu(hidden) if use_gelu else ops.relu(hidden), down_weight, down_bias)

    for layer, scale, shift in (
        (attend, first_scale, first_shift),
        (feed_forward, second_scale, second_shift),
    ):
        norm = partial(ops.layer_norm, weight=scale, bias=shift, epsilon=epsilon)
        x = x + layer(norm(x)) if norm_first else norm(x + layer(x))
    return x
