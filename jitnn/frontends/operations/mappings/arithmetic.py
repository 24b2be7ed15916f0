"""Elementwise operations, reductions and normalisations."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from jitnn import ops
from jitnn.frontends.operations.arguments import (
    Ints,
    Stored,
    channels_first,
    chosen,
    in_layout,
    int_list,
    moves,
    one_int,
    takes_stored,
)
from jitnn.frontends.operations.graph import Operand
from jitnn.ir.dtypes import BOOL, FLOATS, I32, U8, U64
from jitnn.ir.errors import ShapeError
from jitnn.ops import Tensor, random
from jitnn.ops.reductions import norm
from jitnn.ops.rules import at_least, axis_of
from jitnn.ops.windows import local_response_norm

Unary = Callable[[Tensor], Tensor]
RELU, RELU1, RELU6, TANH, SIGMOID = 1, 2, 3, 4, 6
_FUSED: dict[int, Unary] = {
    0: lambda x: x,
    RELU: ops.relu,
    RELU1: lambda x: ops.clip(x, -1, 1),
    RELU6: lambda x: ops.clip(x, 0, 6),
    TANH: ops.tanh,
    SIGMOID: ops.sigmoid,
}
_L2_EPSILON = 1e-6


def activate(x: Tensor, act: int) -> Tensor:
    """By the codes that NNAPI and TFLite share."""
    return chosen("the activation", _FUSED, act)(x)


def unary(x: Tensor, function: Unary) -> Tensor:
    return function(x)


def binary(a: Tensor, b: Tensor, function: Callable[..., Tensor], act: int = 0) -> Tensor:
    return activate(function(a, b), act)


def compare(a: Tensor, b: Tensor, function: Callable[..., Tensor]) -> Tensor:
    return function(*(x.astype(U8) if x.dtype == BOOL else x for x in (a, b)))


def divide_down(a: Tensor, b: Tensor) -> Tensor:
    return ops.divide(a, b) if a.dtype in FLOATS else ops.floor_divide(a, b)


def squared_difference(a: Tensor, b: Tensor) -> Tensor:
    return ops.square(a - b)


def hard_sigmoid(x: Tensor) -> Tensor:
    return ops.clip(x + 3, 0, 6) / 6


def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x)


def gelu(x: Tensor, approximate: bool = False) -> Tensor:
    return ops.gelu(x, "tanh" if approximate else "none")


def select(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return ops.where(condition, a, b)


def select_rows(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """A vector of conditions picks along the first axis."""
    return ops.where(condition.reshape(*condition.shape, *[1] * (a.ndim - condition.ndim)), a, b)


@takes_stored
def cast(x: Stored, outputs: Sequence[Operand], saturate: bool = False) -> Tensor:
    """Of the stored numbers, whatever their scale."""
    narrows = saturate and (x.tensor.dtype, outputs[0].dtype) == (I32, U8)
    return (ops.clip(x.tensor, 0, 255) if narrows else x.tensor).astype(outputs[0].dtype)


def softmax(x: Tensor, beta: float = 1, axis: int = -1, log: bool = False) -> Tensor:
    return (ops.log_softmax if log else ops.softmax)(x if beta == 1 else x * beta, axis)


def l2_normalize(x: Tensor, axis: Ints = -1, act: int = 0, epsilon: float = _L2_EPSILON) -> Tensor:
    return activate(x / ops.maximum(norm(x, int_list(axis), True), epsilon), act)


def local_response(
    x: Tensor, radius: int, bias: float, alpha: float, beta: float, axis: int = -1
) -> Tensor:
    at_least("the radius", 0, radius)
    second = ops.moveaxis(x, axis, 0)[None]
    return ops.moveaxis(local_response_norm(second, 2 * radius + 1, alpha, beta, bias)[0], 0, axis)


def instance_norm(
    x: Tensor, gamma: Tensor | float, beta: Tensor | float, epsilon: float, nchw: bool = False
) -> Tensor:
    first = channels_first(x, nchw, x.ndim)
    return in_layout(ops.group_norm(first, first.shape[1], gamma, beta, epsilon=epsilon), nchw)


def reduce(x: Tensor, axes: Ints, function: Callable[..., Tensor], keep: int = 0) -> Tensor:
    """Axes may repeat."""
    return function(x, sorted({axis_of(axis, x.ndim) for axis in int_list(axes)}), keep > 0)


def arg_extreme(x: Tensor, axis: Ints, function: Callable[..., Tensor]) -> Tensor:
    return function(x, one_int(axis))


@moves
def top_k(x: Tensor, k: Ints, axis: int = -1) -> tuple[Tensor, Tensor]:
    at_least("k", 1, one_int(k))
    return ops.top_k(x, one_int(k), axis)


def multinomial(x: Tensor, samples: int, seeds: Tensor) -> Tensor:
    """The draws follow from the seeds."""
    if x.ndim != 2 or seeds.size != 2:
        raise ShapeError(f"it needs a matrix of logits and two seeds, not {x!r} and {seeds!r}")
    first, second = seeds.astype(U64).reshape(2)
    return random.categorical(random.mixed(first) + second, x, samples)
