"""NumPy's functions that give a view of an array, or change one."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from jitnn import ops
from jitnn.frontends.numpy.arrays import (
    ON_ARRAYS,
    TracedArray,
    implements,
    new_arrays,
    tensors_in,
    writable,
)
from jitnn.frontends.numpy.indexing import ALL
from jitnn.frontends.numpy.promotion import array, promoted
from jitnn.frontends.numpy.storage import Storage, View
from jitnn.ir import sizes
from jitnn.ir.dtypes import BOOL, I64
from jitnn.ir.errors import ShapeError, UnsupportedError
from jitnn.ops import Tensor, rearranging
from jitnn.ops.builder import supported
from jitnn.ops.dynamic import as_seen, user_code
from jitnn.ops.rules import axes_of, axis_of, broadcast_shape

on_arrays = functools.partial(implements, table=ON_ARRAYS)


def traced(x: Any) -> TracedArray:
    if isinstance(x, TracedArray):
        return x
    return TracedArray(Storage(x if isinstance(x, np.ndarray) else array(tensors_in(x))))


def along(axis: int, item: Any) -> tuple[Any, ...]:
    return (*[ALL] * axis, item)


def _reshaped(a: TracedArray, read: Callable[[Tensor], Tensor]) -> TracedArray:
    old, new = a.tensor.shape, read(a.tensor).shape
    view = View(read, lambda whole, part: ops.reshape(part, whole.shape), keeps_contiguous=True)
    if _only_splits(old, new):
        return a.viewed(view)
    if a.is_contiguous:
        a.storage.is_reshaped = True
        return a.viewed(view)
    return _view_or_copy(a, read)


def _only_splits(old: tuple[Any, ...], new: tuple[Any, ...]) -> bool:
    """Then NumPy gives a view, whatever the layout."""
    ends = [1, *itertools.accumulate(new, lambda a, b: a * b)]
    return all(end in ends for end in itertools.accumulate(old, lambda a, b: a * b))


def _view_or_copy(a: TracedArray, read: Callable[[Tensor], Tensor]) -> TracedArray:
    result = a.copied(read, is_row_major=False)
    result.storage.may_share(a.storage)
    return result


@on_arrays(np.reshape)
def reshape(a: TracedArray, shape: Any, order: str = "C") -> TracedArray:
    shape = tensors_in(shape)
    if order == "F":
        backwards = tuple(shape)[::-1] if isinstance(shape, tuple | list) else shape
        return transpose(reshape(transpose(a), backwards))  # type: ignore[no-any-return]
    if order != "C":
        raise UnsupportedError(f"the order must be 'C' or 'F', not {order!r}")
    return _reshaped(a, lambda x: ops.reshape(x, shape))


@on_arrays(np.ravel)
def ravel(a: TracedArray, order: str = "C") -> Any:
    if order == "C" and not a.is_contiguous:  # Unlike a reshape, this copies a strided vector.
        return _view_or_copy(a, lambda x: ops.reshape(x, x.size))
    a.storage.is_reshaped = True
    return reshape(a, a.tensor.size, order)


@on_arrays(np.squeeze)
def squeeze(a: TracedArray, axis: Any = None) -> TracedArray:
    return _reshaped(a, lambda x: ops.squeeze(x, axis))


@on_arrays(np.expand_dims)
def expand_dims(a: TracedArray, axis: Any) -> TracedArray:
    return _reshaped(a, lambda x: ops.expand_dims(x, axis))


ON_ARRAYS[np.atleast_1d] = lambda a: a if a.ndim else a[None]
ON_ARRAYS[np.atleast_2d] = lambda a: a[(None,) * (2 - a.ndim)] if a.ndim < 2 else a


@on_arrays(np.transpose)
def transpose(a: TracedArray, axes: Any = None) -> TracedArray:
    order = list(reversed(range(a.ndim)) if axes is None else axes_of(axes, a.ndim))
    back, is_same = np.argsort(order).tolist(), order == sorted(order)
    read = functools.partial(ops.transpose, axes=order)
    return a.viewed(View(read, lambda _, part: ops.transpose(part, back), is_same, is_same))


@on_arrays(np.swapaxes)
def swapaxes(a: TracedArray, axis1: int, axis2: int) -> Any:
    first, second = axis_of(axis1, a.ndim), axis_of(axis2, a.ndim)
    return transpose(a, [{first: second, second: first}.get(n, n) for n in range(a.ndim)])


ON_ARRAYS[np.matrix_transpose] = lambda x: swapaxes(x, -1, -2)


@on_arrays(np.moveaxis)
def moveaxis(a: TracedArray, source: Any, destination: Any) -> Any:
    sources, places = axes_of(source, a.ndim), axes_of(destination, a.ndim)
    if len(sources) != len(places):
        raise ShapeError(f"the axes {source} and {destination} must be equally many")
    moved = dict(zip(places, sources, strict=True))
    rest = (n for n in range(a.ndim) if n not in sources)
    return transpose(a, [moved[n] if n in moved else next(rest) for n in range(a.ndim)])


@on_arrays(np.flip)
def flip(m: TracedArray, axis: Any = None) -> TracedArray:
    axes = axes_of(axis, m.ndim)
    return m[tuple(slice(None, None, -1) if n in axes else ALL for n in range(m.ndim))]


ON_ARRAYS[np.flipud] = lambda m: flip(m, 0)
ON_ARRAYS[np.fliplr] = lambda m: flip(m, 1)


@on_arrays(np.rot90)
def rot90(m: TracedArray, k: int = 1, axes: tuple[int, int] = (0, 1)) -> TracedArray:
    for _ in range(k % 4):
        m = swapaxes(flip(m, axes[1]), *axes)
    return m


@on_arrays(np.array_split)
def array_split(ary: TracedArray, indices_or_sections: Any, axis: int = 0) -> list[TracedArray]:
    axis, cuts = axis_of(axis, ary.ndim), tensors_in(indices_or_sections)
    if isinstance(cuts, int | np.integer):
        each, spare = ary.shape[axis] // int(cuts), ary.shape[axis] % int(cuts)
        cuts = [n * each + sizes.minimum(n, spare) for n in range(1, cuts)]
    return [ary[along(axis, slice(*ends))] for ends in itertools.pairwise([0, *cuts, None])]


@on_arrays(np.split)
def split(ary: TracedArray, indices_or_sections: Any, axis: int = 0) -> Any:
    count, size = indices_or_sections, ary.shape[axis_of(axis, ary.ndim)]
    if isinstance(count, int | np.integer) and not sizes.equal(size % int(count), 0):
        raise ShapeError(f"axis {axis} of {ary!r} does not split into {count} equal pieces")
    return array_split(ary, count, axis)


ON_ARRAYS[np.hsplit] = lambda ary, parts: split(ary, parts, min(ary.ndim - 1, 1))
ON_ARRAYS[np.vsplit] = lambda ary, parts: split(ary, parts, 0)


@on_arrays(np.broadcast_to)
def broadcast_to(array: TracedArray, shape: Any) -> TracedArray:
    return array.viewed(View(functools.partial(ops.broadcast_to, shape=tensors_in(shape)), None))


@on_arrays(np.broadcast_arrays)
def broadcast_arrays(*args: Any) -> tuple[TracedArray, ...]:
    shape = broadcast_shape(*[traced(x).shape for x in args])
    return tuple(broadcast_to(traced(x), shape) for x in args)


@on_arrays(np.diagonal)
def diagonal(a: TracedArray, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    read = functools.partial(rearranging.diagonal, offset=offset)
    return moveaxis(a, (axis1, axis2), (-2, -1)).viewed(View(read, None))


@on_arrays(np.diag)
def diag(v: TracedArray, k: int = 0) -> Any:
    if v.ndim != 1:
        return diagonal(v, k)
    at = ops.arange(v.shape[0])
    square = ops.where(at[:, None] == at, v.tensor, array(0, v.dtype))
    return new_arrays(ops.pad(square, [(max(-k, 0), max(k, 0)), (max(k, 0), max(-k, 0))]))


@on_arrays(np.trace)
def trace(
    a: TracedArray, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None
) -> Any:
    return np.sum(diagonal(a, offset, axis1, axis2), -1, dtype)


@on_arrays(np.lib.stride_tricks.sliding_window_view)
def sliding_window_view(x: TracedArray, window_shape: Any, axis: Any = None) -> TracedArray:
    widths = np.atleast_1d(window_shape).tolist()
    axes = range(x.ndim) if axis is None else [axis_of(a, x.ndim) for a in np.atleast_1d(axis)]
    if len(widths) != len(axes):
        raise ShapeError(f"the window {widths} needs a width for each of the axes {list(axes)}")

    def read(x: Tensor) -> Tensor:
        for a, width in zip(axes, widths, strict=True):
            if not width > 0 or sizes.less(x.shape[a], width):
                raise ShapeError(f"a window of {width} does not fit axis {a} of {x!r}")
            x = ops.moveaxis(rearranging.sliding_windows(x, a, width), a + 1, -1)
        return x

    return x.viewed(View(read, None, keeps_order=False))


@on_arrays(np.einsum)
def einsum(subscripts: Any, *operands: Any, dtype: Any = None, optimize: Any = False) -> Any:
    if not isinstance(subscripts, str):
        raise UnsupportedError("the subscripts must be a string, such as 'ij,jk->ik'")
    tensors = [array(x, dtype) for x in promoted(*map(array, tensors_in(operands)))]
    if tensors[0].dtype == BOOL:
        tensor = ops.einsum(subscripts, *[x.astype(I64) for x in tensors]) != 0
    else:
        tensor = ops.einsum(subscripts, *tensors)
    result = new_arrays(tensor, is_row_major=False)
    if len(operands) == 1:  # With nothing to sum, NumPy gives a view.
        result.storage.may_share(operands[0].storage)
    return result


@on_arrays(np.astype)
def astype(x: TracedArray, dtype: Any, *, copy: bool = True) -> TracedArray:
    if not copy and x.dtype == supported(dtype):
        return x
    storage = Storage(ops.cast(x.tensor, dtype), is_row_major=x.is_in_order)
    return TracedArray(storage, is_scalar=x.is_scalar)


ON_ARRAYS[np.copy] = lambda a, order="K": a[...].copy(
    "C" if a.is_in_order and order == "K" else order
)
ON_ARRAYS[np.real] = lambda val: val
ON_ARRAYS[np.ndim] = lambda a: a.ndim
ON_ARRAYS[np.result_type] = lambda *xs: np.result_type(
    *[x.dtype if isinstance(x, Tensor) else x for x in xs]
)


@on_arrays(np.shape)
def shape(a: TracedArray) -> Any:
    found = a.tensor.shape
    with user_code(True):
        return as_seen(found)


@on_arrays(np.size)
def size(a: TracedArray, axis: int | None = None) -> Any:
    return functools.reduce(lambda a, b: a * b, shape(a), 1) if axis is None else shape(a)[axis]


@on_arrays(np.copyto)
def copyto(dst: Any, src: Any, *, where: Any = True) -> None:
    writable(dst)[...] = src if where is True else np.where(where, src, dst)


@on_arrays(np.fill_diagonal)
def fill_diagonal(a: TracedArray, val: Any) -> None:
    if a.ndim != 2:
        raise UnsupportedError(f"the array must be a matrix, unlike {a!r}")
    (rows, columns), value = a.tensor.shape, array(tensors_in(val), a.dtype)
    if value.ndim:
        value = ops.take(value.reshape(-1), ops.arange(columns) % value.size)
    a.assign(ops.where(ops.arange(rows)[:, None] == ops.arange(columns), value, a.tensor))
