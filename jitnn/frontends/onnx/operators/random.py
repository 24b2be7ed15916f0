"""Random numbers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from jitnn import ops
from jitnn.frontends.onnx.interpreter import Interpreter
from jitnn.frontends.onnx.registry import operator
from jitnn.frontends.onnx.types import one_number, scalar
from jitnn.ir.dtypes import BOOL, F32, DType
from jitnn.ir.index import Size
from jitnn.ops import Tensor, random


def _key(*, seed: float = 0.0, interpreter: Interpreter) -> Tensor:
    return random.mixed(interpreter.seed) ^ interpreter.stream(np.float32(seed).tobytes())


_drawing = partial(operator, forwards=_key)


@_drawing("RandomUniform")
def uniform(
    *, shape: Sequence[Size], dtype: DType, high: float, low: float, **source: Any
) -> Tensor:
    return (random.uniform(_key(**source), shape) * (high - low) + low).astype(dtype)


@_drawing("RandomUniformLike")
def uniform_like(
    x: Tensor, *, dtype: DType | None = None, high: float, low: float, **source: Any
) -> Tensor:
    return uniform(
        shape=x.shape, dtype=x.dtype if dtype is None else dtype, high=high, low=low, **source
    )


@_drawing("RandomNormal")
def normal(
    *, shape: Sequence[Size], dtype: DType, mean: float, scale: float, **source: Any
) -> Tensor:
    return (random.normal(_key(**source), shape) * scale + mean).astype(dtype)


@_drawing("RandomNormalLike")
def normal_like(
    x: Tensor, *, dtype: DType | None = None, mean: float, scale: float, **source: Any
) -> Tensor:
    return normal(
        shape=x.shape, dtype=x.dtype if dtype is None else dtype, mean=mean, scale=scale, **source
    )


@_drawing("Bernoulli")
def bernoulli(x: Tensor, *, dtype: DType | None = None, **source: Any) -> Tensor:
    drawn = random.uniform(_key(**source), x.shape) < x.astype(F32)
    return drawn.astype(x.dtype if dtype is None else dtype)


@_drawing("Multinomial")
def multinomial(logits: Tensor, *, dtype: DType, sample_size: int, **source: Any) -> Tensor:
    return random.categorical(_key(**source), logits, sample_size).astype(dtype)


@_drawing("Dropout")
def dropout(
    x: Tensor,
    ratio: Tensor | float | None = None,
    training_mode: Tensor | None = None,
    *,
    opset: int,
    **source: Any,
) -> tuple[Tensor, Tensor]:
    if training_mode is None or not one_number(training_mode):
        return x, ops.ones(x.shape, BOOL if opset >= 10 else x.dtype)
    dropped = scalar(ops.cast(0.5 if ratio is None else ratio, F32))
    kept = random.uniform(_key(**source), x.shape) >= dropped
    return ops.where(kept, x / (1 - dropped).astype(x.dtype), 0), kept
