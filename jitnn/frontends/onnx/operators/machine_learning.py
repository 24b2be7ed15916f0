"""The preprocessing steps and linear models of `ai.onnx.ml`, as scikit-learn's exporter writes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from jitnn import ops
from jitnn.frontends.onnx.registry import MACHINE_LEARNING, operator
from jitnn.ir import sizes
from jitnn.ir.dtypes import F32, FLOATS, I64, DType
from jitnn.ir.errors import ShapeError
from jitnn.ops import Tensor, reductions
from jitnn.ops.rules import of_least_rank

_TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "NONE": lambda scores: scores,
    "LOGISTIC": ops.sigmoid,
    "SOFTMAX": ops.softmax,
}


def _for_features(name: str, x: Tensor, entries: Sequence[float], dtype: DType) -> Tensor:
    features = of_least_rank("the input", x, 1).shape[-1]
    if len(entries) != 1 and not sizes.equal(features, len(entries)):
        raise ShapeError(
            f"{name} needs one entry, or one for each feature of {x!r}, not {len(entries)}"
        )
    return ops.constant(entries, dtype)


def _rows(x: Tensor) -> Tensor:
    if x.ndim not in (1, 2):
        raise ShapeError(f"the input must be one row of features or several, unlike {x!r}")
    return (x if x.ndim == 2 else x[None]).astype(F32)


@operator("Scaler", domain=MACHINE_LEARNING)
def scaler(x: Tensor, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Tensor:
    x = x if x.dtype in FLOATS else x.astype(F32)
    centred = x - _for_features("offset", x, offset, x.dtype)
    return (centred * _for_features("scale", x, scale, x.dtype)).astype(F32)


@operator("Normalizer", domain=MACHINE_LEARNING, norm=("MAX", "L1", "L2"))
def normalizer(x: Tensor, *, norm: str) -> Tensor:
    rows = _rows(x)
    size = rows.max(1, True) if norm == "MAX" else reductions.norm(rows, 1, True, int(norm[1]))
    return (rows / ops.where(size == 0, 1, size)).reshape(x.shape)


@operator("Binarizer", domain=MACHINE_LEARNING)
def binarizer(x: Tensor, *, threshold: float) -> Tensor:
    return ((x if x.dtype in FLOATS else x.astype(F32)) > threshold).astype(x.dtype)


@operator("Imputer", domain=MACHINE_LEARNING)
def imputer(
    x: Tensor,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float,
    replaced_value_int64: int,
) -> Tensor:
    if x.dtype in FLOATS:
        is_missing = ops.isnan(x) if np.isnan(replaced_value_float) else x == replaced_value_float
    else:
        is_missing = x == replaced_value_int64
    values = imputed_value_floats if x.dtype in FLOATS else imputed_value_int64s
    return ops.where(is_missing, _for_features("the list of imputed values", x, values, x.dtype), x)


@operator("ArrayFeatureExtractor", domain=MACHINE_LEARNING)
def extract_features(x: Tensor, positions: Tensor) -> Tensor:
    x = of_least_rank("the input", x, 1)
    return ops.take(x[None] if x.ndim == 1 else x, positions.reshape(positions.size), -1)


def _linear(
    x: Tensor, coefficients: Sequence[float], intercepts: Sequence[float], targets: int
) -> Tensor:
    rows = _rows(x)
    if targets < 1 or not sizes.equal(rows.shape[1] * targets, len(coefficients)):
        raise ShapeError(f"{len(coefficients)} coefficients do not give {targets} scores for {x!r}")
    scores = rows @ ops.constant(coefficients, F32).reshape(targets, -1).T
    return scores + _for_features("intercepts", scores, intercepts, F32) if intercepts else scores


@operator("LinearRegressor", domain=MACHINE_LEARNING, post_transform=("NONE",))
def linear_regressor(
    x: Tensor, *, coefficients: Sequence[float], intercepts: Sequence[float] = (), targets: int
) -> Tensor:
    return _linear(x, coefficients, intercepts, targets)


@operator(
    "LinearClassifier",
    domain=MACHINE_LEARNING,
    ignores=["multi_class"],
    classlabels_strings=(),
    post_transform=_TRANSFORMS,
)
def linear_classifier(
    x: Tensor,
    *,
    classlabels_ints: Sequence[int],
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    post_transform: str,
) -> tuple[Tensor, Tensor]:
    labels = ops.constant(classlabels_ints, I64)
    scores = _linear(x, coefficients, intercepts, len(classlabels_ints))
    return ops.take(labels, ops.argmax(scores, 1)), _TRANSFORMS[post_transform](scores)
