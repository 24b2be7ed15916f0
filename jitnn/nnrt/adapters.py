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
    channels_first,
    counted,
    in_layout,
    int_list,
    of_shape,
    one_int,
    takes_stored,
)
from jitnn.frontends.operations.graph import Operand
from jitnn.frontends.operations.mappings import arithmetic, layers, movement, recurrent
from jitnn.interop.lifecycle.memory import element_type
from jitnn.ir import sizes
from jitnn.ir.dtypes import BOOL, F32, F64, FLOATS, U8, DType
from jitnn.ir.errors import InputError, ShapeError
from jitnn.ops import Tensor
from jitnn.ops.builder import known
from jitnn.ops.recurrent import stacked_layers
from jitnn.ops.rules import axis_of
from jitnn.ops.views import along_axis

Function = Callable[..., Tensor]


def _sliding(
    layer: Function,
    strides: Sequence[int] = (1, 1),
    dilation: Sequence[int] = (1, 1),
    pad: Sequence[int] = (0, 0, 0, 0),
    pad_mode: int | None = None,
    **rest: Any,
) -> Tensor:
    if pad_mode is not None:
        rest["scheme"] = (layers.SAME, layers.VALID)[pad_mode]
    else:
        rest |= {"pad_h": pad[:2], "pad_w": pad[2:]}
    steps = {"stride_h": strides[0], "stride_w": strides[1]}
    return layer(dilation_h=dilation[0], dilation_w=dilation[1], **steps, **rest)


def conv(**given: Any) -> Tensor:
    return _sliding(layers.conv, **given)


def transpose_conv(extra: Sequence[int] = (0,), **given: Any) -> Tensor:
    """One amount of output padding serves both axes."""
    return _sliding(layers.transpose_conv, extra=(extra[0], extra[-1]), **given)


def pool(
    x: Tensor,
    nchw: bool,
    kernel_size: Sequence[int] = (1, 1),
    round_mode: int = 0,
    whole: bool = False,
    **rest: Any,
) -> Tensor:
    height, width = channels_first(x, nchw).shape[2:] if whole else kernel_size
    rest |= {"size_h": height, "size_w": width, "round_up": bool(round_mode)}
    return _sliding(layers.pool, x=x, nchw=nchw, **rest)


def batch_norm(
    x: Tensor, statistics: Sequence[Tensor], nchw: bool, epsilon: float = 1e-4
) -> Tensor:
    gain, offset, mean, variance = statistics
    first = channels_first(x, nchw, x.ndim)
    return in_layout(ops.batch_norm(first, mean, variance, gain, offset, epsilon=epsilon), nchw)


def prelu(x: Tensor, slopes: Tensor, nchw: bool) -> Tensor:
    return ops.leaky_relu(x, along_axis(slopes, 1 if nchw else -1, x.ndim))


def scale(x: Tensor, gain: Tensor, offset: Tensor, axis: int = 0, act: int = 0) -> Tensor:
    gain, offset = (along_axis(y, axis, x.ndim) for y in (gain, offset))
    return arithmetic.activate(x * gain + offset, act)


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


def l2_normalize(x: Tensor, axis: Ints = (), epsilon: float = 1e-6, act: int = 0) -> Tensor:
    """Over all axes, unless some are given. Its epsilon bounds the sum of the squares."""
    axes = int_list(axis) or range(x.ndim)
    return arithmetic.l2_normalize(x, axes, act, math.sqrt(max(epsilon, 0)))


def local_response(x: Tensor, nchw: bool, **rest: Any) -> Tensor:
    return arithmetic.local_response(x, axis=1 if nchw else -1, **rest)


@takes_stored
def requantize(x: Stored, outputs: Sequence[Operand], axis: int | None = None) -> Tensor:
    """`axis` is that of the channels, in whichever tensor has a scale for each."""
    source, target = x.quantization, outputs[0].quantization
    if axis is not None:
        along = axis_of(axis, x.tensor.ndim)
        source, target = (q and q._replace(axis=along) for q in (source, target))
    real = Stored(x.tensor, source).real()
    return real if target is None else target.stored(real, outputs[0].dtype)


@takes_stored
def cast(x: Stored, type: Stored, outputs: Sequence[Operand]) -> Tensor:
    if (wanted := element_type(one_int(type.tensor))) != outputs[0].dtype:
        raise ShapeError(f"input 1 asks for {wanted}, but the output is {outputs[0].dtype}")
    return arithmetic.cast(x, outputs)


def promoted_type(a: DType, b: DType) -> DType:
    """A float takes any integer in, as in MindSpore."""
    dtype: DType = np.result_type(*([each for each in (a, b) if each in FLOATS] or (a, b)))
    return dtype


def mixed(a: Tensor, b: Tensor, function: Function, act: int = 0) -> Tensor:
    """Two bools are computed as bytes."""
    dtype = U8 if a.dtype == b.dtype == BOOL else promoted_type(a.dtype, b.dtype)
    return arithmetic.binary(a.astype(dtype), b.astype(dtype), function, act)


def eltwise(a: Tensor, b: Tensor, mode: int = 0) -> Tensor:
    return (ops.multiply, ops.add, ops.maximum)[mode](a, b)


def logical(parts: Sequence[Tensor], function: Function) -> Tensor:
    return function(*(x.astype(BOOL) for x in parts))


def exp(x: Tensor, base: float = -1, scale: float = 1, shift: float = 0) -> Tensor:
    if not (base > 0 or base == -1):
        raise ShapeError(f"the base must be positive, or -1 for e, not {base}")
    return ops.exp((x * scale + shift) * (1 if base == -1 else math.log(base)))


def power(a: Tensor, b: Tensor, scale: float = 1, shift: float = 0) -> Tensor:
    if (scale, shift) != (1, 0):
        a = (a if a.dtype in FLOATS else a.astype(F32)) * scale + shift
    return mixed(a, b, ops.power)


def full_connection(
    x: Tensor,
    bias: Tensor | None = None,
    has_bias: bool = True,
    axis: int | None = None,
    use_axis: bool | None = None,
    **rest: Any,
) -> Tensor:
    if axis is not None and use_axis is False:
        raise ShapeError(f"USE_AXIS is false, so there can be no AXIS, unlike {axis}")
    keep_rank = bool(use_axis) or axis is not None
    rows = x.reshape(*x.shape[: axis_of(axis or 0, x.ndim)], -1) if keep_rank else x
    bias = bias if has_bias else None
    return layers.fully_connected(rows, bias=bias, keep_rank=keep_rank, **rest)


def pad(x: Tensor, pads: Ints, value: float = 0, mode: int = 0) -> Tensor:
    """The modes are constant, reflect and symmetric."""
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


def depth_to_space(x: Tensor, nchw: bool, block: int, mode: int = 0) -> Tensor:
    return movement.depth_to_space(x, block, nchw, ("DCR", "CRD")[mode])


def arange(x: Tensor, limit: float = 0, start: float = 0, delta: float = 1) -> Tensor:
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
    if coeff in (0, 1):
        return arithmetic.reduce(x, axes, function, keep_dims)
    real = x if x.dtype in FLOATS else x.astype(F64)
    return arithmetic.reduce(real, axes, function, keep_dims) * coeff


def resize(
    x: Tensor,
    nchw: bool,
    new_height: int,
    new_width: int,
    preserve_aspect_ratio: bool = False,
    mode: int = 0,
) -> Tensor:
    """The modes are asymmetric, aligned corners and half pixel.

    Leaving out the pixels beyond an edge gives the same result as repeating the last.
    """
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


def assertion(condition: Tensor, data: Sequence[Tensor] = (), summarize: int = 0) -> Tensor:
    if not known(ops.all(condition)):
        shown = [np.ravel(known(x))[:summarize].tolist() for x in data]
        raise InputError(f"the condition is false, with the data {shown}")
    return ops.all(condition)


def _gates(joined: Tensor) -> list[Tensor]:
    input_gate, output_gate, forget_gate, cell = ops.split(joined, 4)
    return [input_gate, forget_gate, cell, output_gate]


def _with_zoneout(layer: recurrent.Layer, shares: Sequence[float]) -> recurrent.Layer:
    """Each state keeps a share of its last value. The output, a new first state, does not."""

    def step(projected: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        fresh = layer.step(projected, states[1:])
        mixes = zip(states[1:], fresh, shares, strict=True)
        return [
            fresh[0],
            *(old * kept + new * (1 - kept) if kept else new for old, new, kept in mixes),
        ]

    return layer._replace(step=step, states=[layer.states[0], *layer.states])


def lstm(
    x: Tensor,
    weights: Sequence[Tensor],
    states: Sequence[Tensor],
    projection: Tensor | None = None,
    bidirectional: bool = False,
    has_bias: bool = False,
    num_layers: int = 1,
    zoneout_cell: float = 0,
    zoneout_hidden: float = 0,
    proj_size: int = 0,
) -> list[Tensor]:
    """The header gives neither the order of the gates nor weights for a projection. Both are as in
    MindSpore Lite: input, output, forget, cell; and one more input."""
    cells, units = (1 + bidirectional) * num_layers, states[1].shape[2]
    if projection is not None:
        of_shape("the projection", projection, (cells, proj_size or states[0].shape[2], units))
    elif proj_size:
        raise ShapeError(f"a PROJ_SIZE of {proj_size} needs the projection's weights as input 6")
    of_shape("the hidden weights", weights[1], (cells, 4 * units, states[0].shape[2]))

    def run(number: int, x: Tensor, backward: bool) -> list[Tensor]:
        w, r, b = (tensor[number] for tensor in weights)
        bias = b.reshape(2, -1).sum(0) if has_bias else ops.zeros(4 * units, x.dtype)
        gates = [*_gates(w), *_gates(r), *[None] * 3, *_gates(bias)]
        cell = [*gates, None if projection is None else projection[number], None]
        layer = recurrent.lstm_layer(cell, [state[number] for state in states])
        y, _, *last = _with_zoneout(layer, (zoneout_hidden, zoneout_cell)).run(x, backward=backward)
        return [y, *last]

    return stacked_layers(run, x, num_layers, bidirectional)
