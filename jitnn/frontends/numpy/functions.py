"""NumPy's functions that make, join, shift and choose."""

from __future__ import annotations

import functools
from typing import Any

import ml_dtypes
import numpy as np

from jitnn import ops
from jitnn.frontends.numpy import indexing, ufuncs
from jitnn.frontends.numpy.arrays import ON_ARRAYS, ON_TENSORS, computed, implements
from jitnn.frontends.numpy.promotion import array, inexact, is_weak, promoted
from jitnn.frontends.numpy.reductions import flat_if_none, searchsorted
from jitnn.ir import sizes
from jitnn.ir.dtypes import BOOL, F64, FLOATS, INTEGERS, value_range
from jitnn.ir.errors import ShapeError, UnsupportedError
from jitnn.ops import Tensor, padding, rearranging
from jitnn.ops.rules import as_shape, at_least, axes_of, axis_of, broadcast_shape
from jitnn.ops.views import with_least_rank


@implements(np.full_like)
def full_like(a: Tensor, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Tensor:
    fill = array(fill_value, a.dtype if dtype is None else dtype)
    return ops.broadcast_to(fill, a.shape if shape is None else shape)


def _filled_with(value: int) -> Any:
    return lambda a, dtype=None, *, shape=None: full_like(a, value, dtype, shape=shape)


ON_TENSORS |= {np.zeros_like: _filled_with(0), np.empty_like: _filled_with(0)}
ON_TENSORS[np.ones_like] = _filled_with(1)


# Choosing


@implements(np.where)
def where(condition: Any, *choices: Any) -> Any:
    if not choices:
        return tuple(indexing.nonzero(condition))
    if len(choices) != 2:
        raise ShapeError("give both of the choices, or neither")
    return ops.where(array(condition, BOOL), *promoted(*choices))


ON_TENSORS[np.nonzero] = lambda a: where(a)
ON_TENSORS[np.flatnonzero] = lambda a: ops.flatnonzero(a)
ON_TENSORS[np.argwhere] = lambda a: ops.nonzero(a).T


@implements(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Tensor:
    result, *choices = promoted(default, *choicelist)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = ops.where(array(condition), choice, result)
    return result


@implements(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    x, low, high = array(a), min if a_min is None else a_min, max if a_max is None else a_max
    if x.dtype in INTEGERS:  # A bound that the type cannot hold is no bound.
        least, most = value_range(x.dtype)
        low = None if type(low) is int and low <= least else low
        high = None if type(high) is int and high >= most else high
    x, *bounds = promoted(x, *[bound for bound in (low, high) if bound is not None])
    return ops.clip(x, None if low is None else bounds[0], None if high is None else bounds[-1])


@implements(np.round, np.around)
def round_(a: Tensor, decimals: int = 0) -> Tensor:
    if decimals >= 0 and a.dtype in INTEGERS:
        return a
    x, scale = inexact(a), 10.0 ** abs(decimals)
    if decimals == 0:
        return ops.round(x)
    rounded = ops.round(x * scale) / scale if decimals > 0 else ops.round(x / scale) * scale
    return rounded.astype(a.dtype)


@implements(np.nan_to_num)
def nan_to_num(x: Tensor, *, nan: float = 0, posinf: Any = None, neginf: Any = None) -> Tensor:
    if x.dtype not in FLOATS:
        return x
    most = float(ml_dtypes.finfo(x.dtype).max)
    ends = (
        array(most if posinf is None else posinf, x.dtype),
        array(-most if neginf is None else neginf, x.dtype),
    )
    return ops.where(
        x != x, array(nan, x.dtype), ops.where(ops.isinf(x), ops.where(x > 0, *ends), x)
    )


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Tensor:
    a, b = promoted(a, float(b) if type(b) is int else b if is_weak(b) else inexact(b))
    close = (abs(a - b) <= abs(b) * rtol + atol) & (abs(b) < np.inf) | (a == b)
    return close | (a != a) & (b != b) if equal_nan else close  # type: ignore[no-any-return]


ON_TENSORS[np.allclose] = functools.wraps(isclose)(lambda *a, **k: ops.all(isclose(*a, **k)))


@implements(np.take)
def take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Tensor:
    (x, axis), at = flat_if_none(a, axis), array(indices)
    if mode != "raise":
        folding = {"clip": "edge", "wrap": "wrap"}[mode]
        at = padding.folded_positions(at.astype(np.int64), x.shape[axis], folding)
    return ops.take(x, at, axis)


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Tensor:
    (x, axis), at = flat_if_none(arr, axis), array(indices)
    if at.ndim != x.ndim:
        raise ShapeError(f"the indices must have the rank of {x!r}, unlike {at!r}")
    shape = list(broadcast_shape(*[(*t.shape[:axis], 1, *t.shape[axis + 1 :]) for t in (x, at)]))
    x, at = (
        ops.broadcast_to(t, [*shape[:axis], t.shape[axis], *shape[axis + 1 :]]) for t in (x, at)
    )
    return ops.take_along_axis(x, at, axis)


def _triangle(is_lower: bool) -> Any:
    def rule(m: Tensor, k: int = 0) -> Tensor:
        offsets = ops.arange(m.shape[-1]) - ops.arange(m.shape[-min(m.ndim, 2)])[:, None]
        return ops.where(offsets <= k if is_lower else offsets >= k, m, array(0, m.dtype))

    return rule


ON_TENSORS |= {np.tril: _triangle(True), np.triu: _triangle(False)}


# Joining


def _parts(arrays: Any, dtype: Any, rank: int = 0) -> list[Tensor]:
    return [with_least_rank(array(x, dtype), rank) for x in promoted(*map(array, arrays))]


@implements(np.concatenate)
def concatenate(arrays: Any, axis: int | None = 0, *, dtype: Any = None) -> Tensor:
    return ops.concat([flat_if_none(x, axis)[0] for x in _parts(arrays, dtype)], axis or 0)


@implements(np.hstack)
def hstack(tup: Any, *, dtype: Any = None) -> Tensor:
    parts = _parts(tup, dtype, 1)
    return ops.concat(parts, min(parts[0].ndim - 1, 1))


ON_TENSORS |= {
    np.stack: lambda arrays, axis=0, *, dtype=None: ops.stack(_parts(arrays, dtype), axis),
    np.vstack: lambda tup, *, dtype=None: ops.concat(_parts(tup, dtype, 2)),
    np.dstack: lambda tup: ops.concat(
        [x[..., None] if x.ndim < 3 else x for x in _parts(tup, None, 2)], 2
    ),
    np.column_stack: lambda tup: ops.concat(
        [x[:, None] if x.ndim < 2 else x for x in _parts(tup, None, 1)], 1
    ),
    np.append: lambda arr, values, axis=None: concatenate([arr, values], axis),
}


@implements(np.tile)
def tile(A: Any, reps: Any) -> Tensor:
    counts = as_shape(reps)
    (x,) = _parts([A], None, len(counts))
    return rearranging.tile(x, (1,) * (x.ndim - len(counts)) + counts)


@implements(np.repeat)
def repeat(a: Tensor, repeats: Any, axis: int | None = None) -> Tensor:
    x, axis = flat_if_none(a, axis)
    if isinstance(repeats, Tensor):
        raise UnsupportedError("the repeats cannot be a traced array")
    if is_weak(repeats) or isinstance(repeats, np.integer):
        return ops.repeat(x, as_shape(repeats)[0], axis)
    return ops.take(x, np.repeat(np.arange(sizes.fixed(x.shape[axis])), repeats), axis)


@implements(np.meshgrid)
def meshgrid(*xi: Any, indexing: str = "xy", sparse: bool = False) -> tuple[Tensor, ...]:
    axes = list(range(len(xi)))
    if {"xy": True, "ij": False}[indexing]:
        axes[:2] = axes[:2][::-1]
    lines = [
        ops.reshape(array(x), [-1 if n == axis else 1 for n in range(len(xi))])
        for x, axis in zip(xi, axes, strict=True)
    ]
    shape = broadcast_shape(*[x.shape for x in lines])
    return tuple(x if sparse else ops.broadcast_to(x, shape) for x in lines)


@implements(np.pad)
def pad(
    array: Tensor, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0
) -> Tensor:
    amounts = np.broadcast_to(np.array(pad_width, object), (array.ndim, 2)).tolist()
    if any(sizes.less(n, 0) for pair in amounts for n in as_shape(pair)):
        raise ShapeError(f"the widths must not be negative, unlike {pad_width}")
    if mode in padding.MODES:
        return ops.pad_from_edges(array, amounts, mode)
    if mode != "constant":
        raise UnsupportedError(f"the mode must be 'constant' or in {padding.MODES}, not {mode!r}")
    fills = indexing.fitted(constant_values, array, (array.ndim, 2))
    if np.ndim(constant_values if not isinstance(constant_values, Tensor) else 0) == 0:
        return ops.pad(array, amounts, fills[0, 0])
    for axis, side in np.ndindex(array.ndim, 2):
        margins = [[0, 0] for _ in amounts]
        margins[axis][side] = amounts[axis][side]
        array = ops.pad(array, margins, fills[axis, side])
    return array


# Neighbours


@implements(np.roll)
def roll(a: Tensor, shift: Any, axis: Any = None) -> Tensor:
    if axis is None:
        return ops.reshape(roll(ops.reshape(a, a.size), shift, 0), a.shape)
    if isinstance(shift, Tensor):
        if shift.ndim or not isinstance(axis, int):
            raise UnsupportedError("a traced shift must be one number, for one axis")
        size = a.shape[axis_of(axis, a.ndim)]
        return ops.take(a, (ops.arange(size) - shift.astype(np.int64)) % size, axis)
    for amount, each in np.broadcast(np.array(shift, object), axis):
        if (size := a.shape[axis_of(each, a.ndim)]) != 0:
            (steps,) = as_shape(amount)
            is_short = sizes.at_most(-size, steps) and sizes.at_most(steps, size)
            cut = -steps if is_short else -steps % sizes.fixed(size)
            a = ops.concat([ops.slice(a, each, cut), ops.slice(a, each, None, cut)], each)
    return a


@implements(np.diff, table=ON_ARRAYS)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    """Of order 0, NumPy gives the array itself."""
    return a if n == 0 else computed(_differences, (a, n, axis, prepend, append), {})


def _differences(a: Any, n: int, axis: int, prepend: Any, append: Any) -> Tensor:
    x = array(a)
    axis = axis_of(axis, x.ndim)
    if n < 0:
        raise ShapeError(f"the order must not be negative, unlike {n}")
    edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    parts = [array(part) for part in (prepend, x, append) if part is not None]
    x = concatenate([part if part.ndim else ops.broadcast_to(part, edge) for part in parts], axis)
    for _ in range(n):
        later, earlier = ops.slice(x, axis, 1), ops.slice(x, axis, None, -1)
        x = later != earlier if x.dtype == BOOL else later - earlier
    return x


@implements(np.gradient)
def gradient(f: Tensor, *spacings: Any, axis: Any = None) -> Any:
    x, axes = inexact(f), axes_of(axis, f.ndim)
    steps = (spacings or (1,)) * (len(axes) if len(spacings) < 2 else 1)
    if len(steps) != len(axes) or any(array(step).ndim for step in steps):
        raise UnsupportedError("the spacing must be one number, or one for each axis")

    def slope(axis: int, step: Tensor) -> Tensor:
        at_least(f"the length of axis {axis}", 2, x.shape[axis])
        part = functools.partial(ops.slice, x, axis)
        inner = (part(2) - part(None, -2)) / (2 * step)
        first, last = (part(1, 2) - part(0, 1)) / step, (part(-1) - part(-2, -1)) / step
        return ops.concat([first, inner, last], axis)

    slopes = [slope(a, array(step, x.dtype)) for a, step in zip(axes, steps, strict=True)]
    return tuple(slopes) if len(slopes) > 1 else slopes[0]


@implements(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Tensor:
    x, xp, fp = (array(each, F64) for each in (x, xp, fp))
    if xp.ndim != 1 or not sizes.same_shape(xp.shape, fp.shape) or xp.size == 0:
        raise ShapeError(f"xp and fp must be vectors of one length, unlike {xp!r} and {fp!r}")
    low = ops.maximum(searchsorted(xp, x, "right") - 1, 0)
    high = ops.minimum(low + 1, xp.size - 1)
    between = (fp[high] - fp[low]) / (xp[high] - xp[low]) * (x - xp[low]) + fp[low]
    y = ops.where(x == xp[low], fp[low], between)
    y = ops.where(x < xp[0], fp[0] if left is None else array(left, F64), y)
    return ops.where(x > xp[-1], fp[-1] if right is None else array(right, F64), y)


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Any:
    result = full_like(array(x), 0)
    for coefficient in array(p):
        result = ufuncs.call(np.add, ufuncs.call(np.multiply, result, array(x)), coefficient)
    return result
