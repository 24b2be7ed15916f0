"""Operators that sort, search or group elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from jitnn import ops
from jitnn.frontends.torch.registry import operator
from jitnn.frontends.torch.values import Operand, converted, promoted_type
from jitnn.ir.dtypes import BOOL, U8
from jitnn.ir.index import Size
from jitnn.ops import Tensor, sequences, sorting
from jitnn.ops.creation import coordinates
from jitnn.ops.indexing import cumulative


@operator("topk", needs_axis=True, ignores=("sorted",))
def top_k(x: Tensor, k: Size, dim: int, largest: bool) -> Sequence[Tensor]:
    return sorting.top_k(x, k, dim, largest=largest)


@operator("sort.default sort.stable", needs_axis=True, ignores=("stable",))
def sort(x: Tensor, *, dim: int, descending: bool) -> Sequence[Tensor]:
    return top_k(x, x.shape[dim], dim, descending)


@operator("kthvalue", needs_axis=True)
def kth_value(x: Tensor, k: Size, dim: int, keepdim: bool) -> list[Tensor]:
    found = [ops.slice(part, dim, k - 1) for part in top_k(x, k, dim, False)]
    return found if keepdim else [ops.squeeze(part, dim) for part in found]


def _found_at(x: Tensor, position: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    found = [ops.take_along_axis(x, position, dim), position]
    return found if keepdim else [ops.squeeze(part, dim) for part in found]


@operator("median.dim", needs_axis=True)
def median_along(x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    """The lower of two middle values, or the first NaN."""
    gaps = ops.isnan(x).astype(U8)
    middle = kth_value(x, (x.shape[dim] + 1) // 2, dim, True)[1]
    position = ops.where(ops.any(gaps, dim, True), ops.argmax(gaps, dim, True), middle)
    return _found_at(x, position, dim, keepdim)


@operator("nanmedian.dim", needs_axis=True)
def median_of_numbers(x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    middle = ops.maximum((x == x).sum(dim, True) - 1, 0) // 2
    return _found_at(x, ops.take_along_axis(ops.argsort(x, dim), middle, dim), dim, keepdim)


operator("median.default")(lambda x: median_along(x.reshape(x.size), 0, False)[0])
operator("nanmedian.default")(lambda x: median_of_numbers(x.reshape(x.size), 0, False)[0])


@operator("mode", needs_axis=True)
def mode(x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    """The least of the commonest values, and the last place that has it."""
    ordered, order = top_k(x, x.shape[dim], dim, False)
    earlier = ops.concat([ops.slice(ordered, dim, 0, 1), ops.slice(ordered, dim, 0, -1)], dim)
    places = coordinates(x.shape, dim)
    starts = cumulative("max", ops.where(ordered != earlier, places, 0), dim)
    longest = ops.argmax(places - starts, dim, True)
    return _found_at(x, ops.take_along_axis(order, longest, dim), dim, keepdim)


@operator("searchsorted", ignores=("out_int32", "sorter"))
def searchsorted(edges: Tensor, x: Operand, *, right: bool, side: str | None = None) -> Tensor:
    """Counts the edges before each value, for which their order does not matter."""
    dtype = promoted_type(edges, x)
    dtype = U8 if dtype == BOOL else dtype
    edges = (edges if edges.ndim == 1 else ops.expand_dims(edges, -2)).astype(dtype)
    return sequences.bucketize(converted(x, dtype), edges, right=right or side == "right")


@operator("bucketize", ignores=("out_int32",))
def bucketize(x: Operand, edges: Tensor, *, right: bool) -> Tensor:
    return searchsorted(edges, x, right=right)


def _distinct(names: str, group: Callable[[Tensor], sorting.Groups]) -> None:
    @operator(names, ignores=("*",))
    def distinct(x: Tensor, *, dim: int | None = None) -> list[Tensor]:
        values, _, inverse, counts = sequences.unique(x, dim, group)
        return [values, inverse.reshape(x.shape) if dim is None else inverse, counts]


_distinct("_unique _unique2 unique_dim", lambda rows: sorting.equal_rows(rows, equal_nan=False))
_distinct("unique_consecutive unique_dim_consecutive", sorting.equal_runs)
