"""Rewrites that move work into constants: their products, batch norms and merged projections."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from jitnn import ops
from jitnn.ir import sizes
from jitnn.ir.dtypes import F32, F64, FLOATS, Array
from jitnn.ir.graph import readers_of, schedule, topological
from jitnn.ops import Tensor
from jitnn.ops.builder import apply, contents
from jitnn.ops.products import Matmul
from jitnn.ops.views import View
from jitnn.ops.windows import Conv
from jitnn.passes.algebra import function_of
from jitnn.passes.rewrite import Rule, Uses, attributed_to, rebuild
from jitnn.passes.storage_rules import uses_matrix_kernel

FLOAT16_SCALES = 2.0**-4, 2.0**10
"""Factors that leave ordinary weights clear of float16's subnormal numbers and its overflow."""
_FLOAT32_SCALES = 2.0**-48, 2.0**48
_MOST_MATMULS, _MOST_OPERAND_ELEMENTS = 8, 1 << 23
"""Behind one constant. Each constant that a kernel reads is worked out from the start."""


@dataclass(frozen=True)
class _ConstantMatmul(Matmul):
    costly: ClassVar[bool] = False

    def fold(self, arrays: Sequence[Array], shape: tuple[int, ...]) -> Array:
        """In float64, so that the order in which a BLAS adds does not show."""
        product: Array = np.matmul(*(x.astype(F64) for x in arrays))
        return product.astype(self.dtype)


def fold_matmul(value: Tensor, uses: Uses) -> Tensor | None:
    """Such as a projection of position embeddings, or a low-rank update of a weight."""
    if type(value.op) is not Matmul or value.dtype not in FLOATS:
        return None
    if not all(x.is_constant for x in value.inputs):
        return None
    folded = apply(_ConstantMatmul(value.dtype), *value.inputs)
    matmuls = [x for x in topological([folded]) if isinstance(x.op, _ConstantMatmul)]
    elements = sum(sizes.fixed(operand.size) for x in matmuls for operand in x.inputs)
    is_quick = len(matmuls) <= _MOST_MATMULS and elements <= _MOST_OPERAND_ELEMENTS
    return folded if folded.is_constant and is_quick else None


def with_constant(value: Tensor, axis: int) -> tuple[Tensor, Tensor] | None:
    """The operands of a binary op whose constant varies only along `axis`, constant last."""
    commutes = function_of(value) in ("add", "mul")
    for x, constant in (value.inputs, value.inputs[::-1]) if commutes else (value.inputs,):
        along = all(size == 1 for a, size in enumerate(constant.shape) if a != axis % value.ndim)
        if constant.is_constant and along and x.shape == value.shape:
            return x, constant
    return None


def _convolution_under(x: Tensor, uses: Uses) -> tuple[Tensor, Tensor | None, Tensor | None] | None:
    """x as `convolution * gain + bias`, either of which may be missing."""
    constants: list[Tensor | None] = []
    for function in ("add", "mul"):
        operands = with_constant(x, 1) if function_of(x) == function else None
        if uses.shared(x):
            return None
        x, constant = operands or (x, None)
        constants.append(constant)
    if not isinstance(x.op, Conv) or uses.shared(x) or not x.inputs[1].is_constant:
        return None
    return x, constants[1], constants[0]


def _is_within(scale: Tensor, limits: tuple[float, float]) -> bool:
    size = abs(contents(scale))
    return bool(((size == 0) | ((limits[0] <= size) & (size <= limits[1]))).all())


def fold_into_convolution(precision: str | None) -> Rule:
    """Scales and shifts for each channel become one scale and one bias.

    The scale goes into the weights, unless it could take them out of their type's range.
    """
    harmless = FLOAT16_SCALES if precision == "float16" else _FLOAT32_SCALES

    def fold(value: Tensor, uses: Uses) -> Tensor | None:
        function = function_of(value)
        is_affine = function in ("add", "sub", "mul", "div") and value.dtype in (F32, F64)
        operands = with_constant(value, 1) if is_affine and value.ndim >= 3 else None
        parts = operands and _convolution_under(operands[0], uses)
        if not operands or not parts:
            return None
        constant, (conv, gain, bias) = operands[1], parts
        if function in ("add", "sub"):
            shift = constant if function == "add" else -constant
            scaled = conv if gain is None else conv * gain
            return scaled + (shift if bias is None else bias + shift)
        image, weights = conv.inputs
        scale = constant if function == "mul" else 1 / constant
        factors = [scale] if gain is None else [scale, gain]
        if weights.dtype != value.dtype or not all(_is_within(x, _FLOAT32_SCALES) for x in factors):
            return None
        total = scale if gain is None else scale * gain
        if _is_within(total, harmless):
            scaled = apply(conv.op, image, weights * ops.reshape(total, -1))
        else:
            scaled = conv * total
        return scaled if bias is None else scaled + bias * scale

    return fold


class _Projection(NamedTuple):
    product: Tensor
    bias: Tensor | None
    result: Tensor


def merge_projections(outputs: Sequence[Tensor]) -> list[Tensor]:
    """One matmul for siblings such as Q, K and V, whose results are only read through views.

    A sibling with more of an epilogue than a bias stays apart, since merging would unfuse that.
    """
    values = schedule(outputs)
    readers, delivered = readers_of(values), set(outputs)
    siblings: dict[tuple[int, object], list[_Projection]] = {}
    for value in values:
        if not (isinstance(value.op, Matmul) and uses_matrix_kernel(value)):
            continue
        left, weights = value.inputs
        if not weights.is_constant or any(size != 1 for size in weights.shape[:-2]):
            continue
        projection = _Projection(value, None, value)
        if value not in delivered and len(readers[value]) == 1:
            (reader,) = readers[value]
            if function_of(reader) == "add" and (biased := with_constant(reader, -1)):
                projection = _Projection(value, biased[1], reader)
        result = projection.result
        if result not in delivered and all(isinstance(r.op, View) for r in readers[result]):
            siblings.setdefault((left.serial, value.op), []).append(projection)
    groups = {p.result: group for group in siblings.values() if len(group) > 1 for p in group}
    merged: dict[Tensor, Tensor] = {}

    def piece(value: Tensor, rebuilt: Mapping[Tensor, Tensor]) -> Tensor | None:
        if value in groups and value not in merged:
            left = groups[value][0].product.inputs[0]
            merged.update(_merged(groups[value], rebuilt.get(left, left)))
        return merged.get(value)

    return rebuild(outputs, piece)


def _merged(group: Sequence[_Projection], left: Tensor) -> dict[Tensor, Tensor]:
    origins = {o for p in group for o in p.product.origins + p.result.origins}
    widths = [p.product.shape[-1] for p in group]
    with attributed_to(tuple(sorted(origins, key=lambda origin: origin.order))):
        weights = ops.concat([p.product.inputs[1] for p in group], -1)
        whole = apply(group[0].product.op, left, weights)
        if any(p.bias is not None for p in group):
            # Adding -0.0 changes nothing, not even the sign of a zero.
            fills = [-0.0 if p.bias is None else ops.reshape(p.bias, -1) for p in group]
            whole += ops.concat([*map(ops.full, widths, fills, itertools.repeat(whole.dtype))])
    with attributed_to(()):
        return dict(zip([p.result for p in group], ops.split(whole, widths, -1), strict=True))
