"""NumPy's functions that combine elements: reductions, statistics and sorts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jitnn import ops
from jitnn.frontends.numpy import ufuncs
from jitnn.frontends.numpy.arrays import ON_TENSORS, implements
from jitnn.frontends.numpy.promotion import array, inexact, promoted
from jitnn.ir import sizes
from jitnn.ir.dtypes import BOOL, F64, FLOATS, I64, compute_type
from jitnn.ir.errors import ShapeError, UnsupportedError
from jitnn.ir.index import product
from jitnn.ops import Tensor
from jitnn.ops.builder import known_sizes
from jitnn.ops.checks import require
from jitnn.ops.rules import axes_of, axis_of, of_rank
from jitnn.ops.views import along_axis

Rule = Callable[..., Any]


def flat_if_none(x: Any, axis: int | None) -> tuple[Tensor, int]:
    x = array(x)
    return (ops.reshape(x, x.size), 0) if axis is None else (x, axis_of(axis, x.ndim))


def _total(ufunc: np.ufunc) -> Rule:
    def rule(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        *,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Tensor:
        return ufuncs.reduce(ufunc, a, axis, dtype, keepdims=keepdims, initial=initial, where=where)

    return rule


def _extreme(ufunc: np.ufunc) -> Rule:
    def rule(
        a: Any, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Tensor:
        return ufuncs.reduce(ufunc, a, axis, keepdims=keepdims, initial=initial, where=where)

    return rule


def _running(ufunc: np.ufunc) -> Rule:
    return lambda a, axis=None, dtype=None: ufuncs.accumulate(ufunc, *flat_if_none(a, axis), dtype)


def _position(find: Rule) -> Rule:
    def rule(a: Tensor, axis: int | None = None, *, keepdims: bool = False) -> Any:
        found = find(*flat_if_none(a, axis), keepdims and axis is not None)
        return ops.reshape(found, [1] * a.ndim) if keepdims and axis is None else found

    return rule


total, largest, least = _total(np.add), _extreme(np.maximum), _extreme(np.minimum)
ON_TENSORS |= {
    np.sum: total,
    np.prod: _total(np.multiply),
    np.max: largest,
    np.amax: largest,
    np.min: least,
    np.amin: least,
    np.any: _extreme(np.logical_or),
    np.all: _extreme(np.logical_and),
    np.cumsum: _running(np.add),
    np.cumprod: _running(np.multiply),
    np.argmax: _position(ops.argmax),
    np.argmin: _position(ops.argmin),
}


@implements(np.ptp)
def ptp(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Any:
    return largest(a, axis, keepdims=keepdims) - least(a, axis, keepdims=keepdims)


@implements(np.count_nonzero)
def count_nonzero(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return ops.sum(a.astype(BOOL), axis, keepdims)


def _count(x: Tensor, axis: Any, keepdims: bool, where: Any) -> Tensor:
    if where is True:
        return array(product(x.shape[a] for a in axes_of(axis, x.ndim)), x.dtype)
    return ops.sum(ops.broadcast_to(array(where), x.shape), axis, keepdims).astype(x.dtype)


def wide(x: Tensor) -> Tensor:
    return x.astype(compute_type(x.dtype))


def _averaged(a: Any, dtype: Any) -> Tensor:
    if dtype is not None and np.dtype(dtype) not in FLOATS:
        raise UnsupportedError(f"dtype must be a float type, not {np.dtype(dtype)}")
    return inexact(array(a, dtype))


@implements(np.mean)
def mean(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True
) -> Any:
    x = _averaged(a, dtype)
    if where is True:
        return ops.mean(x, axis, keepdims)
    summed = total(wide(x), axis, keepdims=keepdims, where=where)
    return (summed / _count(wide(x), axis, keepdims, where)).astype(x.dtype)


@implements(np.var)
def var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: Any = True,
) -> Any:
    exact = wide(x := _averaged(a, dtype))
    squares = ops.square(exact - mean(exact, axis, keepdims=True, where=where))
    if ddof == 0:
        return mean(squares, axis, keepdims=keepdims, where=where).astype(x.dtype)
    freedom = ops.maximum(_count(exact, axis, keepdims, where) - ddof, 0)
    return (total(squares, axis, keepdims=keepdims, where=where) / freedom).astype(x.dtype)


def _after(rule: Rule, finish: Rule) -> Rule:
    return functools.wraps(rule)(lambda *args, **named: finish(rule(*args, **named)))


def _skipping_nan(rule: Rule) -> Rule:
    @functools.wraps(rule)
    def skipping(a: Tensor, *args: Any, where: Any = True, **named: Any) -> Any:
        return rule(a, *args, where=(a == a) & array(where), **named)

    return skipping


def _nan_extreme(rule: Rule, neutral: float) -> Rule:
    def extreme(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Any:
        if a.dtype not in FLOATS:
            return rule(a, axis, keepdims=keepdims)
        found = rule(ops.where(a == a, a, neutral), axis, keepdims=keepdims)
        return ops.where(ops.any(a == a, axis, keepdims), found, math.nan)

    return extreme


ON_TENSORS |= {
    np.std: _after(var, ops.sqrt),
    np.nansum: _skipping_nan(total),
    np.nanmean: _skipping_nan(mean),
    np.nanvar: _skipping_nan(var),
    np.nanstd: _after(_skipping_nan(var), ops.sqrt),
    np.nanmax: _nan_extreme(largest, -math.inf),
    np.nanmin: _nan_extreme(least, math.inf),
}


@implements(np.average)
def average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return mean(a, axis, keepdims=keepdims)
    x, weights = promoted(inexact(a), array(weights))
    if not sizes.same_shape(x.shape, weights.shape):
        if not isinstance(axis, int) or not sizes.same_shape(weights.shape, [x.shape[axis]]):
            raise ShapeError(f"the weights {weights!r} must match {x!r}, or else its one axis")
        weights = along_axis(weights, axis, x.ndim)
    scale = ops.sum(ops.broadcast_to(weights, x.shape), axis, keepdims)
    result = ops.sum(x * weights, axis, keepdims) / scale
    return require(result, scale != 0, "the weights of an average must not sum to zero")


# Order


@implements(np.sort)
def sort(a: Tensor, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Tensor:
    return ops.sort(*flat_if_none(a, axis))


@implements(np.argsort)
def argsort(a: Tensor, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Tensor:
    return ops.argsort(*flat_if_none(a, axis))


def _of_sorted(pick: Rule, a: Tensor, axis: Any, keepdims: bool) -> Tensor:
    """`pick` gets rows in order. A NaN, which sorts last, makes the row's result NaN."""
    axes = axes_of(axis, a.ndim)
    kept = [n for n in range(a.ndim) if n not in axes]
    count = product(a.shape[n] for n in axes)
    rows = ops.transpose(a, [*kept, *axes]).reshape(*[a.shape[n] for n in kept], count)
    rows = inexact(ops.sort(rows))
    picked = ops.where(ops.isnan(rows[..., -1]), math.nan, pick(rows, count))
    return ops.expand_dims(picked, axes) if keepdims else picked


@implements(np.median)
def median(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    def middle(rows: Tensor, count: int) -> Tensor:
        return ops.mean(rows[..., (count - 1) // 2 : count // 2 + 1], -1)

    return _of_sorted(middle, a, axis, keepdims)


@implements(np.quantile)
def quantile(a: Tensor, q: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    if isinstance(q, Tensor) or np.ndim(q) > 1:
        raise UnsupportedError("q must be a number or a list of them, and not traced")
    dtype = np.quantile(np.zeros(1, a.dtype), q).dtype

    def at(fraction: float, rows: Tensor, count: int) -> Tensor:
        place = array(count - 1, F64) * fraction
        ends = (ops.floor(place).astype(I64), ops.ceil(place).astype(I64))
        (low, high), rest = (ops.take(rows, n, -1).astype(dtype) for n in ends), place % 1
        up, down = ((high - low) * part.astype(dtype) for part in (rest, 1 - rest))
        return ops.where(rest < 0.5, low + up, high - down)

    each = [_of_sorted(functools.partial(at, x), a, axis, keepdims) for x in np.ravel(q).tolist()]
    return ops.stack(each) if np.ndim(q) else each[0]


@implements(np.percentile)
def percentile(a: Tensor, q: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    fraction = q / 100 if isinstance(q, Tensor | int | float) else np.divide(q, 100)
    return quantile(a, fraction, axis, keepdims=keepdims)


@implements(np.searchsorted)
def searchsorted(a: Any, v: Any, side: str = "left") -> Tensor:
    if side not in ("left", "right"):
        raise ShapeError(f"the side must be 'left' or 'right', not {side!r}")
    a, v = promoted(of_rank("the sorted array", array(a), 1), array(v))
    length, found = a.size, ops.zeros(v.shape, I64)
    for bit in reversed(range(sizes.bucket(length, [(1 << n) - 1 for n in range(64)]))):
        trial = found + (1 << bit)
        entry = ops.take(a, ops.minimum(trial, length) - 1)
        # NaN comes last.
        before = (
            (entry < v) | (v != v) & (entry == entry) if side == "left" else (entry <= v) | (v != v)
        )
        found = ops.where(before & (trial <= length), trial, found)
    return found


@implements(np.bincount)
def bincount(x: Any, weights: Any = None, minlength: int = 0) -> Tensor:
    x = of_rank("the input", array(x), 1)
    if x.dtype in FLOATS:
        raise ShapeError(f"the input must hold integers, unlike {x!r}")
    x = require(x.astype(I64), x.astype(I64) >= 0, "bincount's input must not be negative")
    (length,) = known_sizes(largest(x + 1, initial=minlength))
    amounts = array(1) if weights is None else array(weights, F64)
    return ops.put_along_axis(ops.zeros(length, amounts.dtype), x, amounts, 0, "add")
