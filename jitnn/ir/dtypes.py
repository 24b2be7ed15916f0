"""Element types. They are NumPy's, with bfloat16 from ml_dtypes."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

DType = np.dtype[Any]
Array = np.ndarray[tuple[Any, ...], DType]
Number = bool | int | float

BOOL: DType = np.dtype(np.bool_)
I8: DType = np.dtype(np.int8)
I16: DType = np.dtype(np.int16)
I32: DType = np.dtype(np.int32)
I64: DType = np.dtype(np.int64)
U8: DType = np.dtype(np.uint8)
U16: DType = np.dtype(np.uint16)
U32: DType = np.dtype(np.uint32)
U64: DType = np.dtype(np.uint64)
F16: DType = np.dtype(np.float16)
BF16: DType = np.dtype(ml_dtypes.bfloat16)
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)
E4M3: DType = np.dtype(ml_dtypes.float8_e4m3fn)
E5M2: DType = np.dtype(ml_dtypes.float8_e5m2)

SIGNED = frozenset({I8, I16, I32, I64})
UNSIGNED = frozenset({U8, U16, U32, U64})
INTEGERS = SIGNED | UNSIGNED
HALVES = frozenset({F16, BF16})
FLOATS = HALVES | {F32, F64}
NUMBERS = INTEGERS | FLOATS
ALL = NUMBERS | {BOOL}
FLOAT8S = frozenset({E4M3, E5M2})
"""No op takes these. A pass gives them to the operands of products, for a GPU that has them."""


def compute_type(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` is done in: narrow floats are for storage only."""
    return F32 if dtype in HALVES or dtype in FLOAT8S else dtype


def covers(wide: DType, narrow: DType) -> bool:
    """Whether every value of `narrow` survives a cast to `wide`."""
    if wide == narrow or narrow == BOOL:
        return True
    if wide in FLOAT8S:
        return False
    if narrow in FLOATS or narrow in FLOAT8S:
        return wide in FLOATS and wide.itemsize > narrow.itemsize
    if wide in FLOATS:
        return bool(ml_dtypes.finfo(wide).nmant + 1 >= 8 * narrow.itemsize)
    return wide in INTEGERS and bool(np.can_cast(narrow, wide))


def value_range(dtype: DType) -> tuple[Number, Number]:
    """The least and greatest values, which for floats are infinite."""
    if dtype in FLOATS:
        return -np.inf, np.inf
    if dtype == BOOL:
        return False, True
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
