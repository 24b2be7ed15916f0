"""Attention and rotary embeddings."""

from __future__ import annotations

from jitnn import ops
from jitnn.frontends.onnx.registry import operator
from jitnn.ops import Tensor


@operator("Attention")
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float | None = None,
    is_causal: int = 0,
    softcap: float = 0,
    qk_matmul_output_mode: int = 0,
) -> Tensor:
    return ops.attention(q, k, v, mask, scale=scale, causal=bool(is_causal))
