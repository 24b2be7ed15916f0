"""NNAPI's operand types, and what each allows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import IntEnum
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from jitnn.frontends.operations.graph import Operand, Quantization, describe, shapes_agree
from jitnn.frontends.operations.status import NNAPI
from jitnn.ir import dtypes

MOST_BYTES = 2**32 - 1


class OperandType(IntEnum):
    FLOAT32 = 0
    INT32 = 1
    UINT32 = 2
    TENSOR_FLOAT32 = 3
    TENSOR_INT32 = 4
    TENSOR_QUANT8_ASYMM = 5
    BOOL = 6
    TENSOR_QUANT16_SYMM = 7
    TENSOR_FLOAT16 = 8
    TENSOR_BOOL8 = 9
    FLOAT16 = 10
    TENSOR_QUANT8_SYMM_PER_CHANNEL = 11
    TENSOR_QUANT16_ASYMM = 12
    TENSOR_QUANT8_SYMM = 13
    TENSOR_QUANT8_ASYMM_SIGNED = 14
    SUBGRAPH = 15
    MODEL = 15

    @property
    def is_tensor(self) -> bool:
        return self.name.startswith("TENSOR_")

    @property
    def dtype(self) -> dtypes.DType:
        name = self.name.removeprefix("TENSOR_")
        return _STORAGE[name] if name in _STORAGE else np.dtype(name.lower())


_STORAGE = {
    "QUANT8_ASYMM": dtypes.U8,
    "QUANT8_ASYMM_SIGNED": dtypes.I8,
    "QUANT8_SYMM": dtypes.I8,
    "QUANT8_SYMM_PER_CHANNEL": dtypes.I8,
    "QUANT16_ASYMM": dtypes.U16,
    "QUANT16_SYMM": dtypes.I16,
    "BOOL8": dtypes.BOOL,
    "SUBGRAPH": dtypes.U8,
}


class Declared(NamedTuple):
    type: OperandType
    scale: float
    """A TENSOR_INT32 bias has one too, though it is no quantised type."""
    operand: Operand

    def is_compatible(self, other: Declared) -> bool:
        same = self[:2] == other[:2] and self.operand.quantization == other.operand.quantization
        return same and shapes_agree(self.operand.shape, other.operand.shape)

    def __str__(self) -> str:
        quantization = self.operand.quantization
        zero = quantization.zeros[0] if quantization else 0
        scaled = f" with scale {self.scale:g} and zero point {zero}" if self.scale else ""
        return f"{self.type.name}{describe(self.operand.shape)}{scaled}"


def _scale(kind: OperandType, given: Any, positive: bool) -> float:
    fits = isinstance(given, Real) and 0 <= float(given) <= float(np.finfo(np.float32).max)
    rule = f"{kind.name} needs a {'positive' if positive else 'finite, non-negative'} scale"
    NNAPI.require(fits and (np.float32(given) > 0 or not positive), f"{rule}, not {given!r}")
    return float(np.float32(given))


def declare(
    kind: OperandType,
    dims: Sequence[int],
    scale: float,
    zero_point: int,
    channel_scales: Sequence[float] | None,
    channel_dim: int | None,
) -> Declared:
    sizes, name = NNAPI.integers("dims", dims, 0, MOST_BYTES), kind.name
    NNAPI.require(kind.is_tensor or not sizes, f"{name} has no dimensions, unlike {dims}")
    length = math.prod(sizes) * kind.dtype.itemsize
    NNAPI.require(
        length <= MOST_BYTES, f"an operand's size must fit 32 bits, unlike {length} bytes"
    )
    per_channel = kind is OperandType.TENSOR_QUANT8_SYMM_PER_CHANNEL
    scaled = "QUANT" in name and not per_channel
    scale = _scale(kind, scale, scaled)
    may_scale = scaled or kind is OperandType.TENSOR_INT32
    NNAPI.require(may_scale or not scale, f"{name} needs a scale of 0, not {scale}")
    least, most = map(int, dtypes.value_range(kind.dtype) if "ASYMM" in name else (0, 0))
    zero = NNAPI.integer(f"the zero point of {name}", zero_point, least, most)
    quantization = Quantization((scale,), (zero,)) if scaled else None
    if per_channel:
        axis = NNAPI.integer("channel_dim", channel_dim, 0, len(sizes) - 1)
        listed = np.array([] if channel_scales is None else channel_scales, object).flat
        scales = tuple(_scale(kind, entry, True) for entry in listed)
        rule = f"channel_scales needs {sizes[axis]} entries, one for each index of dimension {axis}"
        NNAPI.require(len(scales) == sizes[axis] > 0, f"{rule}, not {len(scales)}")
        quantization = Quantization(scales, (0,), axis)
    else:
        NNAPI.require(channel_scales is None, f"{name} takes no channel_scales")
    shape = None if kind.is_tensor and not sizes else tuple(size or None for size in sizes)
    operand = Operand(
        kind.dtype, shape, quantization, is_number=not kind.is_tensor, least_rank=kind.is_tensor
    )
    return Declared(kind, scale, operand)
