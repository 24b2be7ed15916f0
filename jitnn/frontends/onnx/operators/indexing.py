"""Gathers, scatters and running totals."""

from __future__ import annotations

from collections.abc import Callable

from jitnn import ops
from jitnn.frontends.onnx.registry import Takes, operator
from jitnn.frontends.onnx.types import one_int
from jitnn.ir.dtypes import F64, FLOATS, I64, U64
from jitnn.ops import Tensor, rearranging, sequences
from jitnn.ops.creation import coordinates
from jitnn.ops.indexing import combiner_for
from jitnn.ops.rules import axis_of

_REDUCTIONS = ("none", "add", "mul", "min", "max", "mean")


@operator("Gather", takes=Takes.BITS)
def gather(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return ops.take(x, indices, axis)


@operator("GatherElements", takes=Takes.BITS)
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return ops.take_along_axis(x, indices, axis)


@operator("GatherND", takes=Takes.BITS)
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return rearranging.gather_nd(x, indices, batch_dims)


def _scattered(
    scatter: Callable[[Tensor, Tensor, str | None], Tensor],
    x: Tensor,
    updates: Tensor,
    reduction: str,
) -> Tensor:
    if reduction != "mean":
        combine = None if reduction == "none" else combiner_for(x.dtype, reduction)
        return scatter(x, updates, combine)
    wide = F64 if x.dtype in FLOATS else U64 if x.dtype == U64 else I64
    total = scatter(x.astype(wide), updates.astype(wide), "add")
    count = scatter(ops.ones(x.shape, wide), ops.ones(updates.shape, wide), "add")
    return (total / count if wide == F64 else total // count).astype(x.dtype)


@operator("ScatterND", takes=Takes.BITS, reduction=_REDUCTIONS)
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    return _scattered(
        lambda a, b, how: rearranging.scatter_nd(a, indices, b, how), x, updates, reduction
    )


@operator("ScatterElements", "Scatter", takes=Takes.BITS, reduction=_REDUCTIONS)
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str = "none"
) -> Tensor:
    return _scattered(
        lambda a, b, how: ops.put_along_axis(a, indices, b, axis, how), x, updates, reduction
    )


@operator("TensorScatter", takes=Takes.BITS, mode=("linear", "circular"))
def tensor_scatter(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int, mode: str
) -> Tensor:
    axis = axis_of(axis, cache.ndim)
    positions = coordinates(update.shape, axis)
    if starts is not None:
        positions += starts.reshape(-1, *[1] * (cache.ndim - 1))
    if mode == "circular":
        positions %= cache.shape[axis]
    return ops.put_along_axis(cache, ops.broadcast_to(positions, update.shape), update, axis)


@operator("ReverseSequence", batch_axis=(0, 1), time_axis=(0, 1))
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    return sequences.reverse_sequences(x, lengths, batch_axis, time_axis)


@operator("CumSum")
def cumsum(x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
    return sequences.running("add", x, one_int(axis), exclusive, reverse)


@operator("CumProd")
def cumprod(x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
    return sequences.running("mul", x, one_int(axis), exclusive, reverse)
