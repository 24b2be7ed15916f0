"""Operators that sort, or whose result's size depends on the data."""

from __future__ import annotations

from jitnn import ops
from jitnn.frontends.onnx.registry import operator
from jitnn.frontends.onnx.types import one_size
from jitnn.ops import Tensor, sequences, sorting


@operator("TopK", ignores=["sorted"])
def top_k(x: Tensor, k: Tensor | int, *, axis: int, largest: int = 1) -> tuple[Tensor, Tensor]:
    return sorting.top_k(x, one_size(k), axis, largest=bool(largest))


@operator("NonZero")
def nonzero(x: Tensor) -> Tensor:
    return ops.nonzero(x)


@operator("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    source = x.reshape(x.size) if axis is None else x
    return ops.take(source, ops.flatnonzero(condition), axis or 0)


@operator("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int) -> tuple[Tensor, ...]:
    group = sorting.equal_rows if sorted else sequences.by_first_occurrence
    return sequences.unique(x, axis, group)
