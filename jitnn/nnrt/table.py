"""NNRt's operations in the order of their codes.

`frontends/operations/slots.py` explains the notation. `T` has the type of the first such input,
which is among the operation's `types`. Inputs `P` may differ, and an output `P` has the type that
they are promoted to. The other codes are in `model._TYPES`.

A parameter's default, here or in its mapping, is the one that OpenHarmony's header states, or else
the one that its operation builder starts from.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any, NamedTuple

from jitnn import ops
from jitnn.frontends.operations.mappings import arithmetic, detection, layers, movement
from jitnn.nnrt import adapters
from jitnn.ops import rearranging, reductions

Function = Callable[..., Any]


class Signature(NamedTuple):
    mapping: Function
    types: str
    inputs: str
    outputs: str
    defaults: Mapping[str, Any]
    """An `nchw` here is the layout of an input 0 whose format does not say."""


def _op(
    mapping: Function, types: str, inputs: str, outputs: str = ":T", **defaults: Any
) -> Signature:
    return Signature(mapping, types, inputs, outputs, defaults)


def _unary(function: Function, types: str = "F") -> Signature:
    return _op(arithmetic.unary, types, "x:T", function=function)


def _binary(function: Function) -> Signature:
    return _op(arithmetic.binary, "N", "a:T b:T", function=function)


def _mixed(function: Function, output: str = ":P") -> Signature:
    return _op(adapters.mixed, "X", "a:P b:P", output, function=function)


def _comparison(function: Function) -> Signature:
    return _mixed(function, ":B")


def _logical(function: Function, count: int = 2) -> Signature:
    return _op(adapters.logical, "X", f"parts:X*{count}", ":B", function=function)


def _reduction(function: Function, types: str = "N", output: str = ":T") -> Signature:
    return _op(adapters.reduce, types, "x:T07 axes:I01", output, function=function)


def _filter(mapping: Function, **defaults: Any) -> Signature:
    return _op(mapping, "F", "x:T4 weight:F4 bias:A1", ":T4", nchw=False, **defaults)


def _pool(function: Function) -> Signature:
    return _op(adapters.pool, "F", "x:T4", ":T4", function=function, nchw=False)


_SELECT = _op(arithmetic.select_rows, "X", "condition:B a:T b:T")
TABLE: dict[str, Signature] = {
    "ADD": _op(adapters.mixed, "X", "a:T b:T", function=ops.add),
    "AVG_POOL": _pool(ops.average_pool),
    "BATCH_NORM": _op(adapters.batch_norm, "F", "x:T28 statistics:F1*4", nchw=False),
    "BATCH_TO_SPACE_ND": _op(movement.batch_to_space, "X", "x:T4", ":T4", nchw=False),
    "BIAS_ADD": _binary(ops.add)._replace(inputs="a:T25 b:T"),
    "CAST": _op(adapters.cast, "X", "x:T type:I01", ":X"),
    "CONCAT": _op(movement.concat, "X", "parts:T+", axis=0),
    "CONV2D": _filter(adapters.conv),
    "CONV2D_TRANSPOSE": _filter(adapters.transpose_conv),
    "DEPTHWISE_CONV2D_NATIVE": _filter(adapters.conv, groups=None),
    "DIV": _mixed(ops.divide),
    "ELTWISE": _op(adapters.eltwise, "N", "a:T b:T"),
    "EXPAND_DIMS": _op(movement.expand_dims, "X", "x:T axis:I01"),
    "FILL": _op(movement.fill, "X", "value:T01 shape:I1"),
    "FULL_CONNECTION": _op(adapters.full_connection, "F", "x:T weight:F2 [bias:A1"),
    "GATHER": _op(movement.gather, "X", "x:T indices:I axis:I01"),
    "HSWISH": _unary(arithmetic.hard_swish),
    "LESS_EQUAL": _comparison(ops.less_equal),
    "MATMUL": _op(layers.matmul, "N", "a:T b:T"),
    "MAXIMUM": _mixed(ops.maximum),
    "MAX_POOL": _pool(ops.max_pool),
    "MUL": _binary(ops.multiply),
    "ONE_HOT": _op(movement.one_hot, "X", "indices:I depth:I01 on:T01 off:T01"),
    "PAD": _op(adapters.pad, "X", "x:T pads:I12"),
    "POW": _op(adapters.power, "X", "a:P b:P", ":P"),
    "SCALE": _op(adapters.scale, "F", "x:T gain:F offset:F"),
    "SHAPE": _op(movement.shape_of, "X", "x:T", ":I1"),
    "SIGMOID": _unary(ops.sigmoid),
    "SLICE": _op(movement.window, "X", "x:T begin:I1 size:I1"),
    "SOFTMAX": _op(arithmetic.softmax, "F", "x:T"),
    "SPACE_TO_BATCH_ND": _op(movement.space_to_batch, "X", "x:T4", ":T4", pads=[0] * 4, nchw=True),
    "SPLIT": _op(movement.split, "X", "x:T", ":T+", axis=0),
    "SQRT": _unary(ops.sqrt),
    "SQUARED_DIFFERENCE": _mixed(arithmetic.squared_difference),
    "SQUEEZE": _op(movement.squeeze, "X", "x:T"),
    "STACK": _op(movement.stack, "X", "parts:T+", axis=0),
    "STRIDED_SLICE": _op(movement.strided_slice, "X", "x:T begin:I1 end:I1 strides:I1"),
    "SUB": _mixed(ops.subtract),
    "TANH": _unary(ops.tanh),
    "TILE": _op(adapters.tile, "X", "x:T multiples:I1"),
    "TRANSPOSE": _op(movement.transpose, "X", "x:T order:I1"),
    "REDUCE_MEAN": _reduction(reductions.truncated_mean),
    "RESIZE_BILINEAR": _op(adapters.resize, "F", "x:T4", ":T4", nchw=False),
    "RSQRT": _unary(ops.rsqrt),
    "RESHAPE": _op(movement.reshape, "X", "x:T shape:I1"),
    "PRELU": _op(adapters.prelu, "F", "x:T slopes:F1", nchw=False),
    "RELU": _unary(ops.relu, "N"),
    "RELU6": _op(arithmetic.activate, "N", "x:T", act=arithmetic.RELU6),
    "LAYER_NORM": _op(adapters.layer_norm, "F", "x:T gamma:F beta:F"),
    "REDUCE_PROD": _reduction(ops.prod),
    "REDUCE_ALL": _reduction(ops.all, "B"),
    "QUANT_DTYPE_CAST": _op(adapters.requantize, "F", "x:T", ":F"),
    "TOP_K": _op(adapters.top_k, "N", "x:T k:I01", ":T :I"),
    "ARG_MAX": _op(adapters.arg_max, "N", "x:T", ":N"),
    "UNSQUEEZE": _op(movement.expand_dims, "X", "x:T", axis=0),
    "GELU": _op(arithmetic.gelu, "F", "x:T"),
    "UNSTACK": _op(movement.unstack, "X", "x:T", ":T+", axis=0),
    "ABS": _unary(ops.abs, "N"),
    "ERF": _unary(ops.erf),
    "EXP": _op(adapters.exp, "F", "x:T"),
    "LESS": _comparison(ops.less),
    "SELECT": _SELECT,
    "SQUARE": _unary(ops.square, "N"),
    "FLATTEN": _op(rearranging.flatten, "X", "x:T", ":T2", axis=1),
    "DEPTH_TO_SPACE": _op(adapters.depth_to_space, "X", "x:T4", ":T4", nchw=False),
    "RANGE": _op(adapters.arange, "N", "x:T", ":N1"),
    "INSTANCE_NORM": _op(
        arithmetic.instance_norm, "F", "x:T38 gamma:F1 beta:F1", epsilon=0.0, nchw=True
    ),
    "CONSTANT_OF_SHAPE": _op(movement.fill, "I", "shape:T1", ":X", value=0),
    "BROADCAST_TO": _op(movement.broadcast_to, "X", "x:T"),
    "EQUAL": _comparison(ops.equal),
    "GREATER": _comparison(ops.greater),
    "NOT_EQUAL": _comparison(ops.not_equal),
    "GREATER_EQUAL": _comparison(ops.greater_equal),
    "LEAKY_RELU": _op(ops.leaky_relu, "F", "x:T", slope=0.0),
    "LSTM": _op(
        adapters.lstm, "F", "x:T3 weights:T3*2 weights:T2 states:T3*2 [projection:T3", ":T3*3"
    ),
    "CLIP": _op(ops.clip, "N", "x:T", low=0, high=0),
    "ALL": _reduction(ops.all, "X", ":B"),
    "ASSERT": _op(adapters.assertion, "B", "condition:T data:X+"),
    "COS": _unary(ops.cos),
    "LOG": _unary(ops.log),
    "LOGICAL_AND": _logical(ops.bitwise_and),
    "LOGICAL_NOT": _logical(ops.bitwise_not, 1),
    "MOD": _mixed(ops.fmod),
    "NEG": _unary(ops.negative, "N"),
    "RECIPROCAL": _unary(ops.reciprocal),
    "SIN": _unary(ops.sin),
    "WHERE": _SELECT._replace(mapping=arithmetic.select),
    "SPARSE_TO_DENSE": _op(movement.sparse_to_dense, "N", "indices:I2 values:T01 shape:I12"),
    "LOGICAL_OR": _logical(ops.bitwise_or),
    "CEIL": _unary(ops.ceil),
    "CROP": _op(adapters.crop, "X", "x:T shape:I1"),
    "DETECTION_POST_PROCESS": _op(
        detection.ssd_detections,
        "F",
        "deltas:T3 scores:F3 anchors:F2",
        ":F3 :N2 :F2 :N1",
        classes_per_box=1,
        least_score=0.0,
        iou=0.0,
    ),
    "FLOOR": _unary(ops.floor),
    "L2_NORMALIZE": _op(adapters.l2_normalize, "F", "x:T"),
    "LOG_SOFTMAX": _op(arithmetic.softmax, "F", "x:T", log=True, axis=0),
    "LRN": _op(
        adapters.local_response, "F", "x:T4", ":T4", radius=0, bias=1, alpha=1, beta=0.5, nchw=False
    ),
    "MINIMUM": _mixed(ops.minimum),
    "RANK": _op(movement.rank, "X", "x:T", ":I01"),
    "REDUCE_MAX": _reduction(ops.max),
    "REDUCE_MIN": _reduction(ops.min),
    "REDUCE_SUM": _reduction(ops.sum),
    "ROUND": _unary(ops.round),
    "SCATTER_ND": _op(movement.scatter_nd, "N", "indices:I28 updates:T shape:I1"),
    "SPACE_TO_DEPTH": _op(movement.space_to_depth, "X", "x:T4", ":T4", nchw=False),
    "SWISH": _unary(ops.silu),
    "REDUCE_L2": _reduction(reductions.norm, "F"),
    "HARD_SIGMOID": _unary(arithmetic.hard_sigmoid),
    "GATHER_ND": _op(movement.gather_nd, "X", "x:T indices:I"),
}

OperationType = IntEnum("OperationType", list(TABLE), module=__name__)  # type: ignore[misc]
