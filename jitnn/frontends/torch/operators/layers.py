"""Products, convolutions and norms."""

from __future__ import annotations

from collections.abc import Sequence
from string import ascii_letters
from typing import Any

import numpy as np

from jitnn import ops
from jitnn.frontends.torch.operators.pooling import per_axis
from jitnn.frontends.torch.registry import Arguments, Result, operator
from jitnn.frontends.torch.values import Operand, converted
from jitnn.ir import sizes
from jitnn.ir.dtypes import I64, compute_type
from jitnn.ir.index import Size
from jitnn.ops import Tensor
from jitnn.ops.quantized import integer_matmul
from jitnn.ops.reductions import norm
from jitnn.ops.rules import axes_of
from jitnn.ops.sampling import grid_sample
from jitnn.ops.summation import einsum
from jitnn.ops.transposed import conv_transpose
from jitnn.ops.views import Reshape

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


@operator("addbmm")
def addbmm(bias: Tensor, a: Tensor, b: Tensor, beta: Operand, alpha: Operand) -> Tensor:
    depth = b.shape[0] * b.shape[1]
    rows = a.swapaxes(0, 1).reshape(a.shape[1], depth)
    return addmm(bias, rows, b.reshape(depth, b.shape[2]), beta, alpha)


@operator("_int_mm")
def integer_mm(a: Tensor, b: Tensor) -> Tensor:
    return integer_matmul(a, b, None, None)


@operator("bilinear")
def bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result = einsum("...i,oij,...j->...o", a, weight, b)
    return result if bias is None else result + bias


@operator("_trilinear", ignores=("unroll_dim",))
def trilinear(
    a: Tensor, b: Tensor, c: Tensor, a_lacks: Ints, b_lacks: Ints, c_lacks: Ints, summed: Ints
) -> Tensor:
    """What `torch.compile` makes of `bilinear`."""
    rank = a.ndim + len(a_lacks)

    def without(axes: Ints) -> str:
        return "".join(ascii_letters[n] for n in range(rank) if n not in axes_of(axes, rank))

    operands = ",".join(map(without, (a_lacks, b_lacks, c_lacks)))
    return einsum(f"{operands}->{without(summed)}", a, b, c)


def _groups_rows(arguments: Arguments) -> bool:
    rows, weights, ends, *_ = arguments.values()
    return (rows.ndim, weights.ndim) == (2, 3) and ends is not None


@operator("_grouped_mm transformers.grouped_mm_fallback", when=_groups_rows, ignores=("out_dtype",))
def grouped_matmul(
    rows: Tensor, weights: Tensor, ends: Tensor, bias: Tensor | None = None
) -> Tensor:
    """The experts of a mixture: each run of rows has a matrix of its own."""
    passed = ends.astype(I64) <= ops.arange(rows.shape[0])[:, None]
    group = ops.minimum(passed.sum(-1), weights.shape[0] - 1)
    wide = compute_type(rows.dtype)
    result = (rows.astype(wide)[:, None, :] * weights.mT[group].astype(wide)).sum(-1)
    return result if bias is None else result + bias[group].astype(wide)


@operator("_cdist_forward", ignores=("compute_mode",))
def distances(a: Tensor, b: Tensor, p: float) -> Tensor:
    gaps = a[..., :, None, :] - b[..., None, :, :]
    # Unlike a norm of order 0, this count keeps NaN.
    return abs(ops.sign(gaps)).sum(-1) if p == 0 else norm(gaps, -1, p=p)


@operator("_pdist_forward")
def distances_of_pairs(x: Tensor, p: float) -> Tensor:
    """The upper triangle, row by row."""
    count = x.shape[0]
    rows, places = ops.arange(count), ops.arange(count * (count - 1) // 2)
    ends = (rows + 1) * (2 * count - 2 - rows) // 2
    first = (ends <= places[:, None]).sum(-1)
    second = places - ends[first] + count
    return distances(x[first][:, None], x[second][:, None], p).reshape(places.shape)


@operator("einsum", ignores=("path",), aliases=True)
def contract(equation: str, operands: Sequence[Tensor], *, result: Result) -> Tensor:
    return einsum(equation, *[x.astype(result.dtype) for x in operands])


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
        per_axis(given, weight.ndim - 2) for given in (strides, padding, dilations, extra)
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


@operator("conv_tbc")
def time_major_conv(x: Tensor, weight: Tensor, bias: Tensor, padding: int) -> Tensor:
    return conv(x.transpose(1, 2, 0), weight.T, bias, [1], [padding], [1], 1).transpose(2, 0, 1)


@operator("grid_sampler grid_sampler_2d grid_sampler_3d")
def sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    modes, paddings = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
    return grid_sample(
        x, grid, mode=modes[mode], padding=paddings[padding], align_corners=align_corners
    )


def _in_type_of(x: Tensor, *parameters: Tensor | None) -> list[Tensor | None]:
    return [None if y is None else y.astype(x.dtype) for y in parameters]


@operator("layer_norm native_layer_norm", first_only=True, ignores=("cudnn_enable",))
def layer_norm(
    x: Tensor, shape: Sequence[Size], weight: Tensor | None, bias: Tensor | None, epsilon: float
) -> Tensor:
    return ops.layer_norm(
        x, *_in_type_of(x, weight, bias), axis=range(-len(shape), 0), epsilon=epsilon
    )


@operator("rms_norm _fused_rms_norm", first_only=True)
def rms_norm(
    x: Tensor, shape: Sequence[Size], weight: Tensor | None, epsilon: float | None
) -> Tensor:
    epsilon = float(np.finfo(compute_type(x.dtype)).eps) if epsilon is None else epsilon
    return ops.rms_norm(x, *_in_type_of(x, weight), axis=range(-len(shape), 0), epsilon=epsilon)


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
    return ops.group_norm(x, num_groups or group, *_in_type_of(x, weight, bias), epsilon=eps)


def is_inference(arguments: Arguments) -> bool:
    dropping = arguments.get("dropout_p") or (
        arguments.get("p") and arguments["train"] is not False
    )
    return not dropping and not arguments.get("training")


@operator(
    "batch_norm native_batch_norm cudnn_batch_norm _native_batch_norm_legit_no_training "
    "_batch_norm_no_update",
    when=is_inference,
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


def _keeps_its_statistics(arguments: Arguments) -> bool:
    return arguments["running_mean"] is None or not arguments["use_input_stats"]


@operator("instance_norm", when=_keeps_its_statistics, ignores=("*",))
def instance_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    from_input: bool,
    *,
    eps: float,
) -> Tensor:
    if from_input:
        return group_norm(x, weight=weight, bias=bias, eps=eps, group=sizes.fixed(x.shape[1]))
    return batch_norm(x, weight, bias, mean, variance, eps=eps)


@operator(
    "dropout feature_dropout alpha_dropout feature_alpha_dropout native_dropout",
    when=is_inference,
    first_only=True,
    ignores=("*",),
    aliases=True,
)
def dropout(x: Tensor) -> Tensor:
    return x
