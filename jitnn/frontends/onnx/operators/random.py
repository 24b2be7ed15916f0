"""Random numbers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jitnn import ops
from jitnn.frontends.onnx.registry import operator
from jitnn.frontends.onnx.types import one_number, scalar
from jitnn.ir.dtypes import BOOL, F32, U32, U64, DType
from jitnn.ir.index import Size
from jitnn.ops import Tensor, random
from jitnn.ops.builder import current_graph


def _key(seed: float | None) -> Tensor:
    """Each use gets a stream of its own, as each trip of a loop needs."""
    bits = 0 if seed is None else int(np.float32(seed).view(U32))
    return ops.constant(bits << 32 | current_graph().next_serial(), U64)


@operator("RandomUniform")
def uniform(
    *, shape: Sequence[Size], dtype: DType, high: float, low: float, seed: float | None = None
) -> Tensor:
    return (random.uniform(_key(seed), shape) * (high - low) + low).astype(dtype)


@operator("RandomUniformLike")
def uniform_like(
    x: Tensor, *, dtype: DType | None = None, high: float, low: float, seed: float | None = None
) -> Tensor:
    return uniform(shape=x.shape, dtype=dtype or x.dtype, high=high, low=low, seed=seed)


@operator("RandomNormal")
def normal(
    *, shape: Sequence[Size], dtype: DType, mean: float, scale: float, seed: float | None = None
) -> Tensor:
    return (random.normal(_key(seed), shape) * scale + mean).astype(dtype)


@operator("RandomNormalLike")
def normal_like(
    x: Tensor, *, dtype: DType | None = None, mean: float, scale: float, seed: float | None = None
) -> Tensor:
    return normal(shape=x.shape, dtype=dtype or x.dtype, mean=mean, scale=scale, seed=seed)


@operator("Bernoulli")
def bernoulli(x: Tensor, *, dtype: DType | None = None, seed: float | None = None) -> Tensor:
    return (random.uniform(_key(seed), x.shape) < x.astype(F32)).astype(dtype or x.dtype)


@operator("Multinomial")
def multinomial(
    logits: Tensor, *, dtype: DType, sample_size: int, seed: float | None = None
) -> Tensor:
    """The largest of the logits plus Gumbel noise is a draw from their softmax."""
    rows, classes = logits.shape
    noise = -ops.log(-ops.log(random.uniform(_key(seed), (rows, sample_size, classes))))
    return ops.argmax(logits.astype(F32)[:, None] + noise, -1).astype(dtype)


@operator("Dropout")
def dropout(
    x: Tensor,
    ratio: Tensor | float | None = None,
    training_mode: Tensor | None = None,
    *,
    seed: int | None = None,
    opset: int,
) -> tuple[Tensor, Tensor]:
    if training_mode is None or not one_number(training_mode):
        return x, ops.ones(x.shape, BOOL if opset >= 10 else x.dtype)
    dropped = scalar(ops.cast(0.5 if ratio is None else ratio, F32))
    kept = random.uniform(_key(seed), x.shape) >= dropped
    return ops.where(kept, x / (1 - dropped).astype(x.dtype), 0), kept
