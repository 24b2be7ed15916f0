"""Normalisations."""

from __future__ import annotations

from collections.abc import Sequence

from jitnn import ops
from jitnn.frontends.onnx.registry import operator
from jitnn.ir.dtypes import F32, compute_type
from jitnn.ops import Tensor
from jitnn.ops.builder import uniform_value
from jitnn.ops.reductions import norm
from jitnn.ops.rules import at_least, axis_of, of_least_rank
from jitnn.ops.views import Broadcast
from jitnn.ops.windows import local_response_norm


def _trailing_axes(x: Tensor, axis: int) -> range:
    return range(axis_of(axis, x.ndim), x.ndim)


def _unless_ones(scale: Tensor, x: Tensor) -> Tensor | None:
    """ONNX's norms must have a scale, so one that has none is written with ones."""
    repeated = scale.inputs[0] if isinstance(scale.op, Broadcast) else scale
    return None if scale.shape == x.shape[-1:] and uniform_value(repeated) == 1 else scale


def moments(x: Tensor, axes: Sequence[int], keepdims: bool) -> tuple[Tensor, Tensor]:
    """The mean and the variance, in at least float32."""
    wide = x.astype(compute_type(x.dtype))
    deviation = wide - wide.mean(axes, True)
    return wide.mean(axes, keepdims), (deviation * deviation).mean(axes, keepdims)


@operator("LayerNormalization", ignores=["stash_type"])
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    outputs: Sequence[bool],
) -> tuple[Tensor, ...]:
    axes = _trailing_axes(x, axis)
    result = ops.layer_norm(x, _unless_ones(scale, x), bias, axis=axes, epsilon=epsilon)
    if not any(outputs[1:]):
        return (result,)
    mean, variance = moments(x, axes, True)
    return result, mean.astype(F32), ops.rsqrt(variance + epsilon).astype(F32)


@operator("RMSNormalization", "SimplifiedLayerNormalization", ignores=["stash_type"])
def rms_normalization(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5) -> Tensor:
    normal = ops.rms_norm(x, axis=_trailing_axes(x, axis), epsilon=epsilon)
    normal = normal.astype(scale.dtype)
    return normal if _unless_ones(scale, x) is None else normal * scale


@operator("InstanceNormalization")
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    channels = of_least_rank("the input", x, 2).shape[1]
    return ops.group_norm(x, channels, scale, bias, epsilon=epsilon)


@operator("GroupNormalization", ignores=["stash_type"])
def group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float, opset: int
) -> Tensor:
    if opset < 21:  # There is one scale and one bias for each group.
        at_least("num_groups", 1, num_groups)
        members = of_least_rank("the input", x, 2).shape[1] // num_groups
        scale, bias = (
            ops.broadcast_to(y.reshape(-1, 1), (num_groups, members)) for y in (scale, bias)
        )
    return ops.group_norm(x, num_groups, scale, bias, epsilon=epsilon)


@operator("BatchNormalization", ignores=["spatial"])
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
) -> tuple[Tensor, ...]:
    if not training_mode:
        return (ops.batch_norm(x, mean, variance, scale, bias, epsilon=epsilon),)
    current = moments(x, [0, *range(2, x.ndim)], False)
    running = [
        old * momentum + new.astype(old.dtype) * (1 - momentum)
        for old, new in zip((mean, variance), current, strict=True)
    ]
    return ops.batch_norm(x, *current, scale, bias, epsilon=epsilon), *running


@operator("LpNormalization", p=(1, 2))
def lp_normalization(x: Tensor, *, axis: int, p: int) -> Tensor:
    wide = x.astype(compute_type(x.dtype))
    size = norm(wide, axis, True, p)
    return ops.where(size == 0, 0, wide / size).astype(x.dtype)


@operator("LRN")
def local_response(x: Tensor, *, alpha: float, beta: float, bias: float, size: int) -> Tensor:
    at_least("size", 1, size)
    return local_response_norm(x, size, alpha / size, beta, bias)
