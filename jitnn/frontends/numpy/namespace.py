"""A stand-in for the `numpy` module, whose new arrays are traced ones.

NumPy's protocols pass a call on only if it has a traced argument, which `np.zeros(3)` lacks. A copy
of a function that writes into such an array gets this module, and NumPy's own stays as it is.
A copy that is traced to be saved gets one that differs only where it is given a dynamic size.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import numpy as np

from jitnn import ops
from jitnn.frontends.numpy.arrays import (
    TracedArray,
    arrays_in,
    call,
    is_traceable,
    operation,
    tensors_in,
    traced_copy,
)
from jitnn.frontends.numpy.promotion import array
from jitnn.frontends.numpy.storage import TRACE, Storage
from jitnn.ir import dtypes
from jitnn.ops.dynamic import DynamicSize, mapped

_MAKERS = (
    "arange copy empty_like eye full_like identity linspace meshgrid ones_like tile tri zeros_like"
)


def _making(function: Callable[..., Any]) -> Callable[..., Any]:
    def make(*args: Any, **named: Any) -> Any:
        made = function(*args, **named)
        with operation(function.__name__):
            return mapped(traced_copy, made)

    return make


def _full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Any:
    if dtype is not None and np.dtype(dtype) not in dtypes.ALL:
        return np.full(shape, fill_value, dtype, "C" if order == "C" else "F")
    with operation("full"):
        tensor = ops.broadcast_to(array(tensors_in(fill_value), dtype), tensors_in(shape))
        return TracedArray(Storage(tensor, is_row_major=order == "C"))


def _filled_with(value: int) -> Callable[..., Any]:
    return lambda shape, dtype=None, order="C": _full(shape, value, np.dtype(dtype), order)


def _array(object: Any, dtype: Any = None, *, copy: bool | None = True, ndmin: int = 0) -> Any:
    with operation("array"):
        if isinstance(object, TracedArray):
            whole = object[...] if object.is_scalar else object
            made = whole.astype(whole.dtype if dtype is None else dtype, copy=bool(copy))
        elif arrays_in(object):
            made = TracedArray(Storage(array(tensors_in(object), dtype)))
        elif (made := np.array(object, dtype, copy=copy)) is object:
            made = for_copy(made)
        else:
            made = traced_copy(made)
        return made[(None,) * (ndmin - made.ndim)] if ndmin > made.ndim else made


def _asarray(a: Any, dtype: Any = None) -> Any:
    return _array(a, dtype, copy=None)


def _ascontiguousarray(a: Any, dtype: Any = None) -> Any:
    made = _array(a, dtype, copy=None, ndmin=1)
    if not isinstance(made, TracedArray):
        return np.ascontiguousarray(made)
    return np.ravel(made).reshape(made.shape)


def _take(a: Any, *args: Any, **named: Any) -> Any:
    """NumPy does not ask the indices."""
    return call(np.take, a, *args, **named)


def _arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    with operation("arange"):
        positions = ops.arange(*tensors_in((start, stop, step)))
        return TracedArray(Storage(positions.astype(dtypes.I64 if dtype is None else dtype)))


def _diagonals(name: str, compare: Callable[..., Any]) -> Callable[..., Any]:
    def make(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
        rows, columns, offset = tensors_in((N, N if M is None else M, k))
        with operation(name):
            chosen = compare(ops.arange(columns), ops.arange(rows)[:, None] + offset)
            return TracedArray(Storage(chosen.astype(np.dtype(dtype))))

    return make


def _length(x: Any) -> Any:
    return x.shape[0] if isinstance(x, TracedArray) and x.ndim else len(x)


_OF_SIZES: dict[str, Callable[..., Any]] = {
    "zeros": _filled_with(0),
    "empty": _filled_with(0),
    "ones": _filled_with(1),
    "full": _full,
    "arange": _arange,
    "eye": _diagonals("eye", ops.equal),
    "identity": lambda n, dtype=None: _OF_SIZES["eye"](n, dtype=dtype),
    "tri": _diagonals("tri", ops.less_equal),
}


def _if_dynamic(name: str, otherwise: Callable[..., Any]) -> Callable[..., Any]:
    def make(*args: Any, **named: Any) -> Any:
        given: list[Any] = []
        mapped(given.append, (args, named))
        is_whole = name != "arange" or not any(isinstance(x, float | np.floating) for x in given)
        if not (is_whole and any(isinstance(x, DynamicSize) for x in given)):
            return otherwise(*args, **named)
        TRACE.get().has_open_arrays = True
        return _OF_SIZES[name](*args, **named)

    return make


def _stand_ins(functions: Mapping[str, Callable[..., Any]]) -> dict[int, Any]:
    """By the identity of what each replaces."""
    module = ModuleType("numpy")
    vars(module).update(functions, __getattr__=functools.partial(getattr, np))
    named = {id(getattr(np, name)): function for name, function in functions.items()}
    return {id(np): module, id(len): _length} | named


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **_OF_SIZES,
    **{name: _making(getattr(np, name)) for name in _MAKERS.split()},
    "array": _array,
    "asarray": _asarray,
    "asanyarray": _asarray,
    "take": _take,
    "ascontiguousarray": _ascontiguousarray,
}
_STAND_INS = _stand_ins(_FUNCTIONS | {x: _if_dynamic(x, _FUNCTIONS[x]) for x in _OF_SIZES})
_OPEN_STAND_INS = _stand_ins({name: _if_dynamic(name, getattr(np, name)) for name in _OF_SIZES})


def for_copy(x: Any) -> Any:
    """What the copy of a function has in place of something that the function refers to."""
    if is_traceable(x):
        return TracedArray(Storage(x, is_row_major=x.flags.c_contiguous))
    return _STAND_INS.get(id(x), x)


def for_open_sizes(x: Any) -> Any:
    """Likewise, for a copy whose only new traced arrays are those of a dynamic size."""
    return _OPEN_STAND_INS.get(id(x), x)
