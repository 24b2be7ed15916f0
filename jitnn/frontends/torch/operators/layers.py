"""Products, convolutions, pooling, norms and attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from jitnn import ops
from jitnn.frontends.torch.registry import Arguments, Result, operator
from jitnn.frontends.torch.values import Operand, converted
from jitnn.ir import sizes
from jitnn.ir.dtypes import compute_type
from jitnn.ir.index import Size
from jitnn.ops import Tensor
from jitnn.ops.einsum import einsum
from jitnn.ops.padding import repeat
from jitnn.ops.sampling import grid_sample
from jitnn.ops.transposed import conv_transpose
from jitnn.ops.views import Reshape
from jitnn.ops.windows import padding_for_partial_window, pool, window_for

Ints = Sequence[int]


@operator("linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result = x @ weight.T
    return result if bias is None else result + bias.astype(result.dtype)


@operator("matmul bmm.default mv dot")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def _unflattened(rows: Tensor) -> Tensor:
    """Torch folds a layer's batch axes into rows around a product, which would hinder fusion."""
    if isinstance(rows.op, Reshape) and rows.inputs[0].ndim > 2:
        return rows.inputs[0] if rows.inputs[0].shape[-1] == rows.shape[-1] else rows
    return rows


@operator("mm.default")
def mm(a: Tensor, b: Tensor) -> Tensor:
    return (_unflattened(a) @ b).reshape(a.shape[0], b.shape[1])


@operator("addmm.default")
def addmm(bias: Tensor, a: Tensor, b: Tensor, beta: Operand, alpha: Operand) -> Tensor:
    result = (_unflattened(a) if bias.ndim < 2 else a) @ b
    result = result if alpha == 1 else result * converted(alpha, result.dtype)
    if beta != 0:
        result += bias if beta == 1 else bias * converted(beta, bias.dtype)
    return result.reshape(a.shape[0], b.shape[1])


@operator("einsum", ignores=("path",), aliases=True)
def contract(equation: str, operands: Sequence[Tensor], *, result: Result) -> Tensor:
    return einsum(equation, *[x.astype(result.dtype) for x in operands])


def _per_axis(given: Sequence[Any], rank: int) -> list[Any]:
    """One entry stands for every axis."""
    return list(given) * rank if len(given) == 1 else list(given)


@operator("convolution _convolution", ignores=("*",))
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strides: Ints,
    padding: Sequence[Size],
    dilations: Ints,
    transposed: bool,
    extra: Ints,
    groups: int,
) -> Tensor:
    strides, padding, dilations, extra = (
        _per_axis(given, weight.ndim - 2) for given in (strides, padding, dilations, extra)
    )
    window: dict[str, Any] = {"strides": strides, "dilations": dilations, "groups": groups}
    if not transposed:
        return ops.conv(x, weight, bias, padding=padding, **window)
    cuts = [(amount, amount - more) for amount, more in zip(padding, extra, strict=True)]
    return conv_transpose(x, weight, bias, padding=cuts, **window)


@operator("conv1d.default conv2d.default conv3d.default")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strides: Ints,
    padding: Ints,
    dilations: Ints,
    groups: int,
) -> Tensor:
    images = x if x.ndim == weight.ndim else x[None]
    result = convolution(images, weight, bias, strides, padding, dilations, False, [0], groups)
    return result if images is x else result[0]


def _pool_window(
    x: Tensor, rank: int, taps: Ints, strides: Ints, padding: Ints, gaps: Ints, ceil_mode: bool
) -> tuple[Tensor, dict[str, Any]]:
    """x with a batch axis, and the arguments for pooling it."""
    images = x if x.ndim == rank + 2 else x[None]
    given = (_per_axis(listed, rank) for listed in (taps, strides or taps, padding, gaps))
    window = window_for(images, *given)
    pairs = list(zip(window.before, window.after, strict=True))
    if ceil_mode:
        axes = zip(
            images.shape[2:], window.taps, window.strides, window.dilations, pairs, strict=True
        )
        pairs = [
            padding_for_partial_window(size, step, (count - 1) * gap + 1, pair)
            for size, count, step, gap, pair in axes
        ]
    named = {"size": window.taps, "strides": window.strides, "dilations": window.dilations}
    return images, {**named, "padding": pairs}


def _pooling(rank: int) -> None:
    @operator(f"max_pool{rank}d max_pool{rank}d_with_indices", first_only=True)
    def max_pool(
        x: Tensor, taps: Ints, strides: Ints, padding: Ints, gaps: Ints, ceil_mode: bool
    ) -> Tensor:
        images, window = _pool_window(x, rank, taps, strides, padding, gaps, ceil_mode)
        result = ops.max_pool(images, **window)
        return result if images is x else result[0]

    @operator(f"avg_pool{rank}d")
    def average_pool(
        x: Tensor,
        taps: Ints,
        strides: Ints,
        padding: Ints,
        ceil_mode: bool,
        count_padding: bool,
        divisor: int | None = None,
    ) -> Tensor:
        images, window = _pool_window(x, rank, taps, strides, padding, [1], ceil_mode)
        if divisor is not None:
            total = pool("add", images.astype(compute_type(x.dtype)), **window)
            result = ops.divide(total, divisor)
        else:
            if count_padding:
                # What ceil_mode adds beyond the padding is never counted.
                amounts = _per_axis(padding, rank)
                images = ops.pad(images, [(0, 0), (0, 0), *[(n, n) for n in amounts]])
                pairs = zip(window["padding"], amounts, strict=True)
                window["padding"] = [(0, after - n) for (_, after), n in pairs]
            result = ops.average_pool(images, **window)
        return result if x.ndim == rank + 2 else result[0]

    @operator(f"adaptive_avg_pool{rank}d _adaptive_avg_pool{rank}d")
    def adaptive_average_pool(x: Tensor, counts: Sequence[Size]) -> Tensor:
        axes = range(x.ndim - rank, x.ndim)
        if all(count == 1 for count in counts):
            return x.mean(axes, True)
        for axis, count in zip(axes, _per_axis(counts, rank), strict=True):
            x = _bin_means(ops.moveaxis(x.astype(compute_type(x.dtype)), axis, -1), count)
            x = ops.moveaxis(x, -1, axis)
        return x


def _bin_means(x: Tensor, count: Size) -> Tensor:
    """The means of `count` bins along the last axis, which overlap unless they divide it."""
    size = x.shape[-1]
    if count == 0 or sizes.equal(size % count, 0):
        return x.reshape(*x.shape[:-1], count, size // (count or 1)).mean(-1)
    bins = ops.arange(count)[:, None]
    starts, ends = bins * size // count, ((bins + 1) * size + (count - 1)) // count
    positions = starts + ops.arange(size // count + 2)
    inside = ops.where(positions < ends, ops.take(x, ops.minimum(positions, size - 1), -1), 0)
    return inside.sum(-1) / (ends - starts)[:, 0].astype(x.dtype)


for _rank in (1, 2, 3):
    _pooling(_rank)


@operator("grid_sampler grid_sampler_2d grid_sampler_3d")
def sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    modes, paddings = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
    return grid_sample(
        x, grid, mode=modes[mode], padding=paddings[padding], align_corners=align_corners
    )


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight.astype(x.dtype)
    return x if bias is None else x + bias.astype(x.dtype)


@operator("layer_norm native_layer_norm", first_only=True, ignores=("cudnn_enable",))
def layer_norm(
    x: Tensor, shape: Sequence[Size], weight: Tensor | None, bias: Tensor | None, epsilon: float
) -> Tensor:
    return _affine(ops.layer_norm(x, axis=range(-len(shape), 0), epsilon=epsilon), weight, bias)


@operator("rms_norm _fused_rms_norm", first_only=True)
def rms_norm(
    x: Tensor, shape: Sequence[Size], weight: Tensor | None, epsilon: float | None
) -> Tensor:
    epsilon = float(np.finfo(compute_type(x.dtype)).eps) if epsilon is None else epsilon
    return _affine(ops.rms_norm(x, axis=range(-len(shape), 0), epsilon=epsilon), weight, None)


@operator("group_norm native_group_norm", first_only=True, ignores=("*",))
def group_norm(
    x: Tensor,
    *,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    num_groups: int = 0,
    group: int = 0,
) -> Tensor:
    groups = num_groups or group
    grouped = x.reshape(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])
    normal = ops.layer_norm(grouped, axis=range(2, grouped.ndim), epsilon=eps).reshape(x.shape)
    shape = (x.shape[1], *[1] * (x.ndim - 2))
    return _affine(normal, *[None if v is None else v.reshape(shape) for v in (weight, bias)])


def _is_inference(arguments: Arguments) -> bool:
    dropping = arguments.get("dropout_p") or (
        arguments.get("p") and arguments["train"] is not False
    )
    return not dropping and not arguments.get("training")


@operator(
    "batch_norm native_batch_norm cudnn_batch_norm _native_batch_norm_legit_no_training "
    "_batch_norm_no_update",
    when=_is_inference,
    first_only=True,
    ignores=("*",),
)
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    *,
    eps: float = 0,
    epsilon: float = 0,
) -> Tensor:
    scale, shift = 1 if weight is None else weight, 0 if bias is None else bias
    return ops.batch_norm(x, mean, variance, scale, shift, epsilon=eps or epsilon)


@operator(
    "dropout feature_dropout alpha_dropout feature_alpha_dropout native_dropout",
    when=_is_inference,
    first_only=True,
    ignores=("*",),
    aliases=True,
)
def dropout(x: Tensor) -> Tensor:
    return x


@operator(
    "scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu "
    "_scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention "
    "_scaled_dot_product_cudnn_attention",
    when=_is_inference,
    first_only=True,
    ignores=("dropout_p", "enable_gqa", "compute_log_sumexp", "return_debug_mask"),
)
def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    is_causal: bool,
    scale: float | None,
    attn_mask: Tensor | None = None,
    attn_bias: Tensor | None = None,
) -> Tensor:
    def for_each_head(x: Tensor) -> Tensor:
        if min(x.ndim, queries.ndim) < 3 or not sizes.less(1, x.shape[-3]):
            return x
        heads = queries.shape[-3]
        return repeat(x, heads // x.shape[-3], -3) if sizes.less(x.shape[-3], heads) else x

    mask = attn_bias if attn_mask is None else attn_mask
    keys, values = for_each_head(keys), for_each_head(values)
    return ops.attention(queries, keys, values, mask, scale=scale, causal=is_causal)
