"""NumPy's rules for types. NumPy itself decides them, and this applies its answers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from jitnn import ops
from jitnn.ir.dtypes import BF16, BOOL, F16, F64, FLOATS, I64, DType
from jitnn.ir.errors import ShapeError
from jitnn.ir.index import Expr
from jitnn.ops import Tensor
from jitnn.ops.builder import as_tensor, supported
from jitnn.ops.dynamic import members


def is_weak(x: Any) -> bool:
    """Python's numbers and sizes take the type of the other operand."""
    return type(x) in (int, float) or isinstance(x, Expr)


def array(x: Any, dtype: Any = None) -> Tensor:
    """As `numpy.asarray`."""
    if isinstance(x, list | tuple) and list(members(x, Tensor)):
        x = ops.stack(promoted(*map(array, x)))
    elif is_weak(x):
        own = F64 if type(x) is float else I64
        wanted = own if dtype is None else supported(dtype)
        if wanted == BOOL:
            return as_tensor(x, own).astype(BOOL)
        return as_tensor(int(x) if own == F64 and wanted.kind in "iu" else x, wanted)
    elif not isinstance(x, Tensor):
        if isinstance(x, np.ma.MaskedArray | np.matrix):
            raise ShapeError(f"an operand must be a plain array, not a {type(x).__name__}")
        x = ops.constant(x)
    return x if dtype is None else ops.cast(x, dtype)


def _kinds(operands: Sequence[Any]) -> tuple[list[Any], DType]:
    """Each one's type, with float16 standing for bfloat16; and what float16 then means."""
    kinds = [(float if type(x) is float else int) if is_weak(x) else x.dtype for x in operands]
    types = [kind for kind in kinds if isinstance(kind, np.dtype)]
    if BF16 in types and F16 not in types:
        return [F16 if isinstance(k, np.dtype) and k == BF16 else k for k in kinds], BF16
    return kinds, F16


def _typed(operands: Sequence[Any]) -> list[Any]:
    return [x if is_weak(x) else array(x) for x in operands]


def promoted(*operands: Any) -> list[Tensor]:
    """In the type of `numpy.result_type`."""
    kinds, half = _kinds(typed := _typed(operands))
    common = np.result_type(*[kind if isinstance(kind, np.dtype) else kind() for kind in kinds])
    return [array(x, half if common == F16 else common) for x in typed]


def for_ufunc(ufunc: np.ufunc, operands: Sequence[Any], dtype: Any = None) -> list[Tensor]:
    """In the types of the loop that NumPy would choose."""
    kinds, half = _kinds(typed := _typed(operands))
    named: Any = {} if dtype is None else {"signature": (*[None] * ufunc.nin, np.dtype(dtype))}
    try:
        loop = ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout), **named)
    except TypeError as error:
        raise ShapeError(str(error)) from None
    return [array(x, half if kind == F16 else kind) for x, kind in zip(typed, loop, strict=False)]


def inexact(x: Any) -> Tensor:
    """Integers and bools become float64, as for a mean."""
    tensor = array(x)
    return tensor if tensor.dtype in FLOATS else ops.cast(tensor, F64)


def require_castable(x: Tensor, dtype: DType) -> None:
    """The rule for `out=` and the in-place operators."""
    if dtype not in FLOATS and not np.can_cast(x.dtype, dtype, "same_kind"):
        raise ShapeError(f"a result of {x.dtype} cannot be stored in {dtype}: use astype")
