"""Operators that combine the elements along axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from jitnn import ops
from jitnn.frontends.torch.registry import Result, operator
from jitnn.frontends.torch.values import converted
from jitnn.ir import sizes
from jitnn.ir.dtypes import BOOL, U8, compute_type
from jitnn.ir.index import product
from jitnn.ops import Tensor, special
from jitnn.ops.attend import masked_softmax
from jitnn.ops.creation import coordinates
from jitnn.ops.indexing import cumulative
from jitnn.ops.rules import axes_of
from jitnn.ops.views import pad_axis

Dims = int | Sequence[int] | None


def _axes(x: Tensor, dim: Dims) -> tuple[int, ...]:
    """An empty list is every axis, too."""
    return axes_of(None if dim == [] or dim == () else dim, x.ndim)


def _reduction(name: str, function: Callable[[Tensor, Sequence[int], bool], Tensor]) -> None:
    @operator(name, needs_axis=True)
    def reduce(x: Tensor, dim: Dims = None, keepdim: bool = False, *, result: Result) -> Tensor:
        return function(x.astype(result.dtype), _axes(x, dim), keepdim)

    @operator(f"prims.{name}", ignores=("output_dtype",))
    def reduce_listed(x: Tensor, dims: Dims, *, result: Result) -> Tensor:
        return function(x.astype(result.dtype), axes_of(dims, x.ndim), False)


_reduction("sum", ops.sum)
_reduction("prod", lambda x, *rest: (ops.all if x.dtype == BOOL else ops.prod)(x, *rest))
_reduction("mean", ops.mean)
_reduction("amax", ops.max)
_reduction("amin", ops.min)
_reduction("logsumexp", ops.logsumexp)


def _logical(name: str) -> None:
    @operator(f"{name} _is_{name}_true", needs_axis=True)
    def reduce(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        result: Tensor = getattr(ops, name)(x, dim, keepdim)
        return result


def _extreme(name: str) -> None:
    extreme, position = getattr(ops, name), getattr(ops, f"arg{name}")

    @operator(f"arg{name}", needs_axis=True)
    def where_extreme(x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
        x = x.astype(U8) if x.dtype == BOOL else x
        found: Tensor = position(x.reshape(x.size), 0) if dim is None else position(x, dim, keepdim)
        return found.reshape((1,) * x.ndim) if dim is None and keepdim else found

    @operator(f"{name}.dim", needs_axis=True)
    def along(x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
        return [extreme(x, dim, keepdim), where_extreme(x, dim, keepdim)]

    @operator(f"cum{name}", needs_axis=True)
    def so_far(x: Tensor, dim: int) -> list[Tensor]:
        running = cumulative(name, x, dim)
        places = ops.where((x == running) | ops.isnan(x), coordinates(x.shape, dim), 0)
        return [running, cumulative("max", places, dim)]

    operator(f"{name}.default")(lambda x: extreme(x))


_logical("any")
_logical("all")
_extreme("max")
_extreme("min")


def _variance_and_mean(
    x: Tensor, axes: Sequence[int], correction: float | None, keepdim: bool
) -> list[Tensor]:
    x = x.astype(compute_type(x.dtype))
    count = converted(product(x.shape[axis] for axis in axes), x.dtype)
    freedom = ops.maximum(count - (1 if correction is None else correction), 0)
    squares = ops.square(x - x.mean(axes, True)).sum(axes, keepdim)
    return [squares / freedom, x.mean(axes, keepdim)]


@operator("var_mean.correction", needs_axis=True)
def var_mean(x: Tensor, dim: Dims, correction: float | None, keepdim: bool) -> list[Tensor]:
    return _variance_and_mean(x, _axes(x, dim), correction, keepdim)


@operator("var.correction", needs_axis=True)
def var(x: Tensor, dim: Dims, correction: float | None, keepdim: bool) -> Tensor:
    return var_mean(x, dim, correction, keepdim)[0]


@operator("prims.var", ignores=("output_dtype",))
def var_listed(x: Tensor, dims: Dims, correction: float | None) -> Tensor:
    return _variance_and_mean(x, axes_of(dims, x.ndim), correction, False)[0]


@operator("softmax.int _softmax", needs_axis=True, ignores=("half_to_float",))
def softmax(x: Tensor, dim: int, *, result: Result) -> Tensor:
    return ops.softmax(x.astype(result.dtype), dim)


@operator("_safe_softmax", needs_axis=True)
def softmax_of_masked(x: Tensor, dim: int, *, result: Result) -> Tensor:
    return masked_softmax(x.astype(result.dtype), dim)


@operator("log_softmax.int _log_softmax", needs_axis=True, ignores=("half_to_float",))
def log_softmax(x: Tensor, dim: int, *, result: Result) -> Tensor:
    return ops.log_softmax(x.astype(result.dtype), dim)


def _scan(name: str, function: str) -> None:
    @operator(name, needs_axis=True)
    def scan(x: Tensor, dim: int, *, result: Result) -> Tensor:
        return cumulative(function, x.astype(result.dtype), dim)


_scan("cumsum", "add")
_scan("cumprod", "mul")


@operator("logcumsumexp _logcumsumexp", needs_axis=True)
def running_logsumexp(x: Tensor, dim: int) -> Tensor:
    """Each round doubles the span that an element covers."""
    total, span = ops.moveaxis(x.astype(compute_type(x.dtype)), dim, -1), 1
    while sizes.less(span, x.shape[dim]):
        earlier = pad_axis(total, -1, span, -span, -math.inf)
        total, span = special.log_add_exp(total, earlier), 2 * span
    return ops.moveaxis(total, -1, dim)
