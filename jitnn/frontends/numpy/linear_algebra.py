"""NumPy's products of arrays, and `numpy.linalg`."""

from __future__ import annotations

import math
import string
from typing import Any

import numpy as np

from jitnn import ops
from jitnn.frontends.numpy import ufuncs
from jitnn.frontends.numpy.arrays import ON_TENSORS, implements
from jitnn.frontends.numpy.promotion import array, inexact, promoted
from jitnn.frontends.numpy.reductions import flat_if_none, wide
from jitnn.ir import sizes
from jitnn.ir.dtypes import F64
from jitnn.ir.errors import ShapeError, UnsupportedError
from jitnn.ops import Tensor, linear_algebra, reductions
from jitnn.ops.checks import require
from jitnn.ops.rearranging import sliding_windows
from jitnn.ops.rules import axes_of, of_least_rank, of_rank


@implements(np.linalg.norm)
def norm(x: Tensor, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = inexact(x)
    axes = axes_of(axis, x.ndim)
    if ord is None or (ord, len(axes)) == ("fro", 2):
        result = reductions.norm(wide(x), axes, keepdims)
    elif len(axes) == 1 and not isinstance(ord, str):
        result = reductions.norm(wide(x), axes, keepdims, ord)
    elif len(axes) == 2 and ord in (1, -1, math.inf, -math.inf):
        sums = reductions.norm(wide(x), axes[abs(ord) != 1], True, 1)
        result = (ops.max if ord > 0 else ops.min)(sums, axes, keepdims)
    else:
        raise UnsupportedError(f"a norm of order {ord!r} over {len(axes)} axes is not supported")
    return result.astype(x.dtype)


@implements(np.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Tensor:
    a, b = promoted(array(a), array(b))
    left, right = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    left, right = axes_of(left, a.ndim), axes_of(right, b.ndim)
    if not sizes.same_shape([a.shape[n] for n in left], [b.shape[n] for n in right]):
        raise ShapeError(f"axes {list(left)} of {a!r} do not match axes {list(right)} of {b!r}")
    ours, theirs = list(string.ascii_lowercase[: a.ndim]), list(string.ascii_uppercase[: b.ndim])
    for own, other in zip(left, right, strict=True):
        theirs[other] = ours[own]
    kept = [x for x in ours + theirs if (x in ours) != (x in theirs)]
    return ops.einsum(f"{''.join(ours)},{''.join(theirs)}->{''.join(kept)}", a, b)


@implements(np.dot)
def dot(a: Any, b: Any) -> Any:
    a, b = promoted(array(a), array(b))
    if not (a.ndim and b.ndim):
        return ufuncs.call(np.multiply, a, b)
    return ufuncs.matmul(a, b) if b.ndim <= 2 else tensordot(a, b, (-1, -2))


@implements(np.inner)
def inner(a: Any, b: Any) -> Any:
    return tensordot(a, b, (-1, -1)) if array(a).ndim and array(b).ndim else dot(a, b)


def _flat(x: Any) -> Tensor:
    return flat_if_none(x, None)[0]


ON_TENSORS[np.vdot] = lambda a, b: dot(_flat(a), _flat(b))
ON_TENSORS[np.outer] = lambda a, b: ufuncs.outer(np.multiply, _flat(a), _flat(b))


@implements(np.cross)
def cross(a: Any, b: Any, *, axis: int = -1) -> Tensor:
    a, b = (ops.moveaxis(x, axis, -1) for x in promoted(a, b))
    if not (sizes.equal(a.shape[-1], 3) and sizes.equal(b.shape[-1], 3)):
        raise UnsupportedError(f"the vectors must have three entries, unlike {a!r} and {b!r}")
    parts = [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return ops.stack(parts, axis)


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: str = "valid") -> Tensor:
    a, v = (of_rank("each operand", x, 1) for x in promoted(a, v))
    if sizes.less(a.size, v.size):
        return correlate(v, a, mode)[::-1]  # type: ignore[no-any-return]
    width = sizes.fixed(v.size)
    margins = {"valid": (0, 0), "same": (width // 2, (width - 1) // 2), "full": (width - 1,) * 2}
    if mode not in margins:
        raise ShapeError(f"the mode must be one of {list(margins)}, not {mode!r}")
    return ops.sum(sliding_windows(ops.pad(a, [margins[mode]]), 0, width) * v, 1)


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: str = "full") -> Any:
    a, v = promoted(a, v)
    a, v = (v, a) if sizes.less(a.size, v.size) else (a, v)
    return correlate(a, v[::-1], mode)


@implements(np.cov)
def cov(m: Tensor, *, rowvar: bool = True, bias: bool = False, ddof: int | None = None) -> Tensor:
    x = of_rank("the input", m[None] if m.ndim == 1 else m if rowvar else m.T, 2).astype(F64)
    centred = x - ops.mean(x, 1, True)
    freedom = sizes.maximum(x.shape[1] - (int(not bias) if ddof is None else ddof), 0)
    return ops.squeeze(centred @ centred.T / freedom)


@implements(np.linalg.solve)
def solve(a: Any, b: Any) -> Tensor:
    a, b = promoted(inexact(a), inexact(b))
    x, pivots = linear_algebra.solve(a, b[:, None] if b.ndim == 1 else b)
    x = require(x, ops.all(pivots != 0), "the matrix must not be singular")
    return x[..., 0] if b.ndim == 1 else x


@implements(np.linalg.inv)
def inv(a: Tensor) -> Any:
    at = ops.arange(of_least_rank("the matrix", a, 2).shape[-1])
    return solve(a, (at[:, None] == at).astype(inexact(a).dtype))


ON_TENSORS[np.linalg.det] = lambda a: ops.prod(linear_algebra.signed_pivots(inexact(a)), -1)
