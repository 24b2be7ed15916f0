"""NumPy's indexing on tensors: what a key reads, and the tensor that assigning to it leaves."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from jitnn import ops
from jitnn.frontends.numpy.promotion import array
from jitnn.ir import sizes
from jitnn.ir.dtypes import BOOL, I64
from jitnn.ir.errors import ShapeError, UnsupportedError
from jitnn.ir.graph import Shape
from jitnn.ir.index import Expr, Size
from jitnn.ops import Tensor
from jitnn.ops.builder import contents
from jitnn.ops.compaction import unravel
from jitnn.ops.elementwise import elementwise
from jitnn.ops.indexing import Sources, are_adjacent, locate, scatter_at, take_at, without_ellipsis
from jitnn.ops.views import Concat, along_axis

ALL = slice(None)


def items_of(key: Any) -> list[Any]:
    """With lists and arrays as tensors."""
    return list(map(_item, key if isinstance(key, tuple) else (key,)))


def _item(item: Any) -> Any:
    if isinstance(item, slice):
        return slice(*map(_bound, (item.start, item.stop, item.step)))
    if item is None or item is ... or (_is_integer(item) and not isinstance(item, bool)):
        return int(item) if isinstance(item, np.integer) else item
    return array(item, I64 if isinstance(item, list) and not item else None)


def _bound(bound: Any) -> Any:
    if not isinstance(bound, Tensor):
        return bound
    if bound.needs_kernel:
        advice = "write x[start + np.arange(length)]"
        raise UnsupportedError(f"a slice's bounds cannot depend on the arrays' values: {advice}")
    return contents(bound).item()


def _is_integer(item: Any) -> bool:
    return isinstance(item, int | np.integer | Expr)


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype == BOOL


def is_position(item: Any) -> bool:
    return _is_integer(item) or (isinstance(item, Tensor) and not (item.ndim or _is_mask(item)))


def is_basic(items: list[Any]) -> bool:
    """Whether NumPy gives a view."""
    return not any(isinstance(item, Tensor) for item in items)


def keeps_contiguous(items: list[Any]) -> bool:
    """For basic items: whether they certainly take one run of a row-major array."""
    rest = [item for item in items if item is not None]
    while rest and _is_integer(rest[0]):
        rest.pop(0)
    if rest and isinstance(rest[0], slice) and rest[0].step in (None, 1):
        rest.pop(0)
    return all(item is ... or (isinstance(item, slice) and item == ALL) for item in rest)


def _expanded(x: Tensor, items: list[Any]) -> list[Any]:
    """With slices for `...` and for the axes that are left over."""
    used = sum(i.ndim if _is_mask(i) else i is not None and i is not ... for i in items)
    return without_ellipsis(x, items, used)


def read(x: Tensor, items: list[Any]) -> Tensor:
    if is_basic(items):
        return ops.getitem(x, tuple(items))
    gather = _gather(x, items)
    return take_at(ops.getitem(x, gather.basic), gather.sources, gather.positions, gather.shape)


def fitted(value: Any, like: Tensor, shape: Shape) -> Tensor:
    """An assigned value, which may have spare leading axes of size 1."""
    tensor = array(value, like.dtype)
    while tensor.ndim > len(shape) and tensor.shape[0] == 1:
        tensor = tensor[0]
    return ops.broadcast_to(tensor, shape)


def written(x: Tensor, items: list[Any], value: Any, combine: str | None = None) -> Tensor:
    """x after `x[items] = value`. With `combine`, each repeat of an index counts."""
    if is_basic(items):
        part = read(x, items)
        value = fitted(value, x, part.shape)
        if combine:
            value = elementwise(combine, part, value)
        return _with_region(x, [item for item in _expanded(x, items) if item is not None], value)
    value = array(value, x.dtype)
    if combine is None and (chosen := _selected(x, items, value)) is not None:
        return chosen
    gather = _gather(x, items)
    region, updates = ops.getitem(x, gather.basic), fitted(value, x, gather.shape)
    region = scatter_at(region, gather.sources, gather.positions, updates, combine)
    return written(x, list(gather.basic), region)


def _selected(x: Tensor, items: list[Any], value: Tensor) -> Tensor | None:
    """One value for all that a mask picks is a `where`, which needs no count of them."""
    items = _expanded(x, items)
    at, *others = [n for n, item in enumerate(items) if not isinstance(item, slice)]
    if others or not _is_mask(mask := items[at]):
        return None
    after = len(items) - at - 1
    if any(size != 1 for size in value.shape[: max(value.ndim - after, 0)]):
        return None
    basic = [*items[:at], *[ALL] * mask.ndim, *items[at + 1 :]]
    region = read(x, basic)
    _check_mask(mask, region, at)
    mask = ops.reshape(mask, mask.shape + (1,) * after)
    return written(x, basic, ops.where(mask, fitted(value, x, region.shape), region))


def _check_mask(mask: Tensor, x: Tensor, axis: int) -> None:
    if not sizes.same_shape(mask.shape, x.shape[axis : axis + mask.ndim]):
        raise ShapeError(f"the mask {mask!r} does not match {x!r} from axis {axis} on")


class _Gather(NamedTuple):
    basic: tuple[Any, ...]
    """The slices and new axes, which apply first."""
    sources: Sources
    positions: list[Tensor]
    shape: Shape


def _gather(x: Tensor, items: list[Any]) -> _Gather:
    places = [n for n, item in enumerate(items) if isinstance(item, Tensor) or _is_integer(item)]
    basic: list[Any] = []
    picks: dict[int, Tensor] = {}
    for item in _expanded(x, items):
        if item is None or isinstance(item, slice):
            basic.append(item)
            continue
        if _is_mask(item):
            _check_mask(item, x, sum(each is not None for each in basic))
        for positions in nonzero(item) if _is_mask(item) else [array(item)]:
            picks[len(basic)] = positions
            basic.append(None if _is_mask(item) and not item.ndim else ALL)
    region = ops.getitem(x, tuple(basic)).shape
    return _Gather(tuple(basic), *locate(region, picks, are_adjacent(places)))


def nonzero(x: Tensor) -> list[Tensor]:
    if x.is_constant:
        return list(map(ops.constant, np.nonzero(np.atleast_1d(contents(x)))))
    flat = ops.flatnonzero(x)
    return unravel(flat, x.shape) if x.ndim > 1 else [flat]


def _with_region(x: Tensor, items: list[Any], value: Tensor, axis: int = 0) -> Tensor:
    """`items` has an integer or a slice for each axis."""
    if axis == x.ndim or 0 in value.shape:
        return x if 0 in value.shape else ops.reshape(value, x.shape)
    item, size = items[axis], x.shape[axis]
    if not isinstance(item, slice):
        start = item + size if sizes.less(item, 0) else item
        item = slice(start, start + 1)
    step = sizes.fixed(1 if item.step is None else item.step)
    part = ops.slice(x, axis, item.start, item.stop, step)
    part, length = _with_region(part, items, value, axis + 1), part.shape[axis]
    first = _first(item.start, step, size)
    if step < 0:
        part, first, step = ops.slice(part, axis, step=-1), first + (length - 1) * step, -step
    end = first + (length - 1) * step + 1
    if step > 1 and length != 1:
        spread = ops.slice(ops.repeat(part, step, axis), axis, 0, end - first)
        hit = along_axis(ops.arange(end - first) % step == 0, axis, x.ndim)
        part = ops.where(hit, spread, ops.slice(x, axis, first, end))
    return ops.concat([*_pieces(x, axis, 0, first), part, *_pieces(x, axis, end, size)], axis)


def _first(start: Size | None, step: int, size: Size) -> Size:
    """The first position of a slice that is not empty."""
    if start is None:
        return 0 if step > 0 else size - 1
    start = int(start) if isinstance(start, np.integer) else start
    return (
        sizes.maximum(start + size, 0) if sizes.less(start, 0) else sizes.minimum(start, size - 1)
    )


def _pieces(x: Tensor, axis: int, start: Size, stop: Size) -> list[Tensor]:
    """A range of an axis. Earlier assignments are taken apart, so that a run of them stays flat."""
    if x.op != Concat(axis) or not all(isinstance(n, int) for n in (start, stop, x.shape[axis])):
        return [ops.slice(x, axis, start, stop)]
    pieces = []
    for part, begins in zip(x.inputs, Concat(axis).starts(x.inputs), strict=False):
        low, high = sizes.maximum(start - begins, 0), sizes.minimum(stop - begins, part.shape[axis])
        if sizes.less(low, high):
            pieces.append(ops.slice(part, axis, low, high))
    return pieces
