"""Reductions along axes, and softmax."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from jitnn import ops
from jitnn.frontends.onnx.registry import operator
from jitnn.frontends.onnx.types import Ints, int_list
from jitnn.ir.dtypes import F64, FLOATS, compute_type
from jitnn.ir.index import product
from jitnn.ops import Tensor
from jitnn.ops.creation import coordinates
from jitnn.ops.reductions import norm, truncated_mean
from jitnn.ops.rules import axes_of, axis_of

Reducer = Callable[[Tensor, Sequence[int], bool], Tensor]


def _in_floats(reduce: Reducer) -> Reducer:
    """Intermediate results of halves and integers are kept wide."""

    def widened(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
        wide = compute_type(x.dtype) if x.dtype in FLOATS else F64
        return reduce(x.astype(wide), axes, keepdims).astype(x.dtype)

    return widened


_REDUCERS: dict[str, Reducer] = {
    "ReduceL1": partial(norm, p=1),
    "ReduceL2": _in_floats(norm),
    "ReduceLogSum": _in_floats(lambda x, *how: ops.log(ops.sum(x, *how))),
    "ReduceLogSumExp": _in_floats(ops.logsumexp),
    "ReduceMax": ops.max,
    "ReduceMean": truncated_mean,
    "ReduceMin": ops.min,
    "ReduceProd": ops.prod,
    "ReduceSum": ops.sum,
    "ReduceSumSquare": lambda x, *how: ops.sum(x * x, *how),
}


def _reduction(reduce: Reducer) -> Callable[..., Tensor]:
    def mapping(
        x: Tensor, axes: Ints | None = None, *, keepdims: int, noop_with_empty_axes: int = 0
    ) -> Tensor:
        listed = [] if axes is None else int_list(axes)
        chosen = listed if listed or noop_with_empty_axes else None
        return reduce(x, axes_of(chosen, x.ndim), bool(keepdims))

    return mapping


for _name, _reducer in _REDUCERS.items():
    operator(_name)(_reduction(_reducer))


@operator("ArgMax")
def arg_max(x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
    return ops.argmax(x, axis, bool(keepdims), last=bool(select_last_index))


@operator("ArgMin")
def arg_min(x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
    return ops.argmin(x, axis, bool(keepdims), last=bool(select_last_index))


def _row_axes(x: Tensor, axis: int, opset: int) -> range:
    """Before opset 13, a row spans every axis from `axis` on."""
    first = axis_of(axis, x.ndim)
    return range(first, x.ndim if opset < 13 else first + 1)


@operator("Softmax")
def softmax(x: Tensor, *, axis: int, opset: int) -> Tensor:
    return ops.softmax(x, _row_axes(x, axis, opset))


@operator("LogSoftmax")
def log_softmax(x: Tensor, *, axis: int, opset: int) -> Tensor:
    return ops.log_softmax(x, _row_axes(x, axis, opset))


@operator("Hardmax")
def hardmax(x: Tensor, *, axis: int, opset: int) -> Tensor:
    axes = _row_axes(x, axis, opset)
    length = product(x.shape[a] for a in axes)
    rows = x.reshape(*x.shape[: axes.start], length, *x.shape[axes.stop :])
    chosen = coordinates(rows.shape, axes.start) == ops.argmax(rows, axes.start, True)
    return chosen.astype(x.dtype).reshape(x.shape)
