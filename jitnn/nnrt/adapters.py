"""Where NNRt's operations take their settings in another form than the shared mappings do."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitnn import ops
from jitnn.frontends.operations.arguments import (
    Ints,
    Stored,
    at_least,
    channels_first,
    chosen,
    counted,
    int_list,
    of_rank,
    of_shape,
    one_int,
    takes_stored,
)
from jitnn.frontends.operations.graph import Operand
from jitnn.frontends.operations.mappings import arithmetic, layers, movement, recurrent
from jitnn.ir import sizes
from jitnn.ir.dtypes import BOOL, F32, FLOATS
from jitnn.ir.errors import InputError, ShapeError, UnsupportedError
from jitnn.ir.index import product
from jitnn.lifecycle.memory import element_type
from jitnn.ops import Tensor
from jitnn.ops.builder import known
from jitnn.ops.rules import axis_of

Function = Callable[..., Tensor]


def sliding(
    layer: Function,
    strides: Sequence[int] = (1, 1),
    dilation: Sequence[int] = (1, 1),
    pad: Sequence[int] = (0, 0, 0, 0),
    pad_mode: int | None = None,
    **rest: Any,
) -> Tensor:
    if pad_mode is not None:
        rest["scheme"] = chosen("the padding mode", {0: layers.SAME, 1: layers.VALID}, pad_mode)
    else:
        rest |= {"pad_h": pad[:2], "pad_w": pad[2:]}
    steps = {"stride_h": strides[0], "stride_w": strides[1]}
    return layer(dilation_h=dilation[0], dilation_w=dilation[1], **steps, **rest)


def pool(
    x: Tensor,
    nchw: bool,
    kernel_size: Sequence[int] = (1, 1),
    round_mode: int = 0,
    whole: bool = False,
    **rest: Any,
) -> Tensor:
    height, width = channels_first(x, nchw).shape[2:] if whole else kernel_size
    round_up = chosen("the rounding mode", {0: False, 1: True}, round_mode)
    return sliding(
        layers.pool, x=x, size_h=height, size_w=width, round_up=round_up, nchw=nchw, **rest
    )


def _along(parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    """With its first axis under `axis` of x."""
    trailing = x.ndim - axis_of(axis, x.ndim) - parameter.ndim
    return parameter.reshape(*parameter.shape, *[1] * trailing)


def batch_norm(
    x: Tensor, statistics: Sequence[Tensor], nchw: bool, epsilon: float = 1e-4
) -> Tensor:
    gain, offset, mean, variance = (_along(p, x, 1 if nchw else -1) for p in statistics)
    return (x - mean) * (gain * ops.rsqrt(variance + epsilon)) + offset


def prelu(x: Tensor, slopes: Tensor, nchw: bool) -> Tensor:
    return ops.leaky_relu(x, _along(slopes, x, 1 if nchw else -1))


def scale(x: Tensor, gain: Tensor, offset: Tensor, axis: int = 0, act: int = 0) -> Tensor:
    return arithmetic.activate(x * _along(gain, x, axis) + _along(offset, x, axis), act)


def layer_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    begin_norm_axis: int = 1,
    epsilon: float = 1e-7,
    elementwise_affine: bool = True,
) -> Tensor:
    axes = range(axis_of(begin_norm_axis, x.ndim), x.ndim)
    return ops.layer_norm(x, *[gamma, beta] * elementwise_affine, axis=axes, epsilon=epsilon)


def l2_normalize(x: Tensor, axis: Ints = 0, epsilon: float = 1e-6, act: int = 0) -> Tensor:
    """Its epsilon bounds the sum of the squares."""
    return arithmetic.l2_normalize(x, axis, act, math.sqrt(max(epsilon, 0)))


def local_response(x: Tensor, nchw: bool, region: int = 0, **rest: Any) -> Tensor:
    chosen("the region", {0: "across channels"}, region)
    return arithmetic.local_response(x, axis=1 if nchw else -1, **rest)


@takes_stored
def cast(x: Stored, type: Stored, outputs: Sequence[Operand]) -> Tensor:
    if (wanted := element_type(one_int(type.tensor))) != outputs[0].dtype:
        raise ShapeError(f"input 1 asks for {wanted}, but the output is {outputs[0].dtype}")
    return arithmetic.cast(x, outputs)


def eltwise(a: Tensor, b: Tensor, mode: int = 0) -> Tensor:
    return chosen("the mode", {0: ops.multiply, 1: ops.add, 2: ops.maximum}, mode)(a, b)


def logical(parts: Sequence[Tensor], function: Function) -> Tensor:
    return function(*(x.astype(BOOL) for x in parts))


def exp(x: Tensor, base: float = -1, scale: float = 1, shift: float = 0) -> Tensor:
    if not (base > 0 or base == -1):
        raise ShapeError(f"the base must be positive, or -1 for e, not {base}")
    return ops.exp((x * scale + shift) * (1 if base == -1 else math.log(base)))


def power(a: Tensor, b: Tensor, scale: float = 1, shift: float = 0) -> Tensor:
    return (a * scale + shift) ** b


def flatten(x: Tensor, axis: int = 1) -> Tensor:
    cut = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return x.reshape(product(x.shape[:cut]), product(x.shape[cut:]))


def full_connection(
    x: Tensor, axis: int | None = None, use_axis: bool = True, **rest: Any
) -> Tensor:
    if axis is None or not use_axis:
        return layers.fully_connected(x, **rest)
    rows = x.reshape(*x.shape[: axis_of(axis, x.ndim)], -1)
    return layers.fully_connected(rows, keep_rank=True, **rest)


def pad(x: Tensor, pads: Ints, value: float = 0, mode: int = 0) -> Tensor:
    chosen("the padding mode", {0: "constant", 1: "reflect", 2: "symmetric"}, mode)
    return movement.mirror_pad(x, pads, mode - 1) if mode else movement.pad(x, pads, value)


def tile(x: Tensor, multiples: Ints, dims: Sequence[int] = ()) -> Tensor:
    if dims:
        listed = counted("multiples", int_list(multiples), len(dims))
        counts = {axis_of(axis, x.ndim): n for axis, n in zip(dims, listed, strict=True)}
        multiples = [counts.get(axis, 1) for axis in range(x.ndim)]
    return movement.tile(x, multiples)


def crop(x: Tensor, shape: Ints, axis: int = 0, offset: Sequence[int] = (0,)) -> Tensor:
    """The axes from `axis` on are cut to `shape`. A single offset serves them all."""
    first = axis_of(axis, x.ndim)
    axes, lengths = list(range(first, x.ndim)), counted("shape", int_list(shape), x.ndim)[first:]
    return movement.window(x, [*offset] * (len(axes) if len(offset) == 1 else 1), lengths, axes)


def depth_to_space(x: Tensor, nchw: bool, block: int = 2, mode: int = 0) -> Tensor:
    return movement.depth_to_space(x, block, nchw, chosen("the mode", {0: "DCR", 1: "CRD"}, mode))


def arange(x: Tensor, limit: float, start: float = 0, delta: float = 1) -> Tensor:
    """The input takes no part."""
    return movement.arange(start, limit, delta)


def reduce(
    x: Tensor,
    axes: Ints,
    function: Function,
    keep_dims: bool = False,
    reduce_to_end: bool = False,
    coeff: float = 0,
) -> Tensor:
    """A `coeff` of 0 is none."""
    if reduce_to_end:
        axes = range(axis_of(one_int(axes), x.ndim), x.ndim)
    y = arithmetic.reduce(x, axes, function, keep_dims)
    return y if coeff in (0, 1) else (y if y.dtype in FLOATS else y.astype(F32)) * coeff


def resize(
    x: Tensor,
    nchw: bool,
    new_height: int,
    new_width: int,
    preserve_aspect_ratio: bool = False,
    mode: int = 0,
) -> Tensor:
    """Leaving out the pixels beyond an edge gives the same result as repeating the last."""
    chosen("the mode", {0: "asymmetric", 1: "align corners", 2: "half pixel"}, mode)
    if preserve_aspect_ratio:
        height, width = map(sizes.fixed, channels_first(x, nchw).shape[2:])
        factor = min(new_height / height, new_width / width)
        new_height, new_width = round(height * factor), round(width * factor)
    return layers.resize_bilinear(x, new_height, new_width, nchw, mode == 1, mode == 2)


def top_k(x: Tensor, k: Ints, descending: bool = True, axis: int = -1) -> list[Tensor]:
    return [ops.slice(y, axis, step=1 if descending else -1) for y in arithmetic.top_k(x, k, axis)]


def arg_max(
    x: Tensor, axis: int = -1, keep_dims: bool = False, top_k: int = 1, out_max_value: bool = False
) -> Tensor:
    y = arithmetic.top_k(x, top_k, axis)[not out_max_value]
    return y if keep_dims or top_k > 1 else ops.squeeze(y, axis)


def assertion(condition: Tensor, data: Sequence[Tensor] = (), summarize: int = 3) -> Tensor:
    if not known(ops.all(condition)):
        shown = [np.ravel(known(x))[: max(summarize, 0)].tolist() for x in data]
        raise InputError(f"the condition is false, with the data {shown}")
    return ops.all(condition)


def lstm(
    x: Tensor,
    weights: Sequence[Tensor],
    states: Sequence[Tensor],
    bidirectional: bool = False,
    has_bias: bool = True,
    num_layers: int = 1,
    **unsupported: float,
) -> list[Tensor]:
    """The gates are in the order input, forget, cell, output."""
    for name in filter(unsupported.get, unsupported):
        raise UnsupportedError(f"{name} must be 0, not {unsupported[name]}")
    at_least("the number of layers", 1, num_layers)
    ways, units = 1 + bidirectional, of_rank("the hidden weights", weights[1], 3).shape[2]
    of_shape("the hidden weights", weights[1], (ways * num_layers, 4 * units, units))
    last_states = []
    for layer in range(num_layers):
        sequences = []
        for number in range(layer * ways, (layer + 1) * ways):
            w, r, b = (tensor[number] for tensor in weights)
            bias = b.reshape(2, -1).sum(0) if has_bias else ops.zeros(4 * units, x.dtype)
            cell = [*ops.split(w, 4), *ops.split(r, 4), *[None] * 3, *ops.split(bias, 4), None]
            steps = recurrent.lstm_layer(cell, [state[number] for state in states])
            y, *last = steps.run(x, backward=bool(number % ways))
            sequences.append(y)
            last_states.append(last)
        x = ops.concat(sequences, -1)
    return [x, *map(ops.stack, zip(*last_states, strict=True))]
