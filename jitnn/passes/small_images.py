"""Pools or filters a small row-major input with its channels last."""

from __future__ import annotations

from jitnn.ops import Tensor
from jitnn.ops.barriers import stored_channels_last
from jitnn.ops.builder import apply
from jitnn.ops.leaves import Input
from jitnn.ops.views import Copy
from jitnn.ops.windows import Conv, Pool
from jitnn.passes.rewrite import Uses
from jitnn.passes.storage_rules import MIN_CHANNELS, uses_matrix_kernel

_SHORT_ROW, _MANY_CHANNELS = 24, 48


def _in_groups(op: Conv, image: Tensor, weights: Tensor) -> Tensor | None:
    """A group has too few filters to pay for gathering its windows, however small the image."""
    if op.groups == 1 or not isinstance(image.op, Input) or op.window.taps == op.window.strides:
        return None
    is_deep = isinstance(image.shape[1], int) and image.shape[1] >= MIN_CHANNELS
    return apply(op, apply(Copy(), image), weights) if is_deep else None


def across_channels(value: Tensor, uses: Uses) -> Tensor | None:
    """Along a short row, a CPU's vectors are part empty, and every tap needs a mask."""
    op = value.op
    if isinstance(op, Conv) and uses_matrix_kernel(value):
        return _in_groups(op, *value.inputs)
    if not isinstance(op, Conv | Pool):
        return None
    image, *weights = value.inputs
    channels, width = image.shape[1], image.shape[-1]
    if not (isinstance(image.op, Input) and isinstance(channels, int) and isinstance(width, int)):
        return None
    if channels < _MANY_CHANNELS or width > _SHORT_ROW or not any(op.window.before):
        return None
    return stored_channels_last(apply(op, stored_channels_last(image), *weights))
