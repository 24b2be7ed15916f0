"""Operators on complex tensors, in real arithmetic."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

from jitnn import ops
from jitnn.frontends.torch.operators import arithmetic, indexing, layers, reductions, shapes
from jitnn.frontends.torch.registry import COMPLEX_OPERATORS, OPERATORS, Result, operator
from jitnn.frontends.torch.values import Complex, Operand, converted
from jitnn.ir.dtypes import BOOL, F64, DType, compute_type
from jitnn.ops import Tensor, special, views
from jitnn.ops.fourier import complex_product

Number = Complex | Operand | complex

complex_operator = functools.partial(operator, table=COMPLEX_OPERATORS)


def _part(x: Any, name: str) -> Any:
    """The "real" or "imag" part of a tensor, a number, or each in a list."""
    if isinstance(x, list):
        return [_part(member, name) for member in x]
    if isinstance(x, Complex | complex) or x is None:
        return getattr(x, name, None)
    if name == "real":
        return x
    return ops.zeros(x.shape, x.dtype) if isinstance(x, Tensor) else 0


def _as_complex(x: Number, dtype: DType) -> Complex:
    return Complex(*[converted(_part(x, name), compute_type(dtype)) for name in ("real", "imag")])


def _joined(real: Any, imag: Any) -> Any:
    return list(map(_joined, real, imag)) if isinstance(real, list) else Complex(real, imag)


def _by_parts(functions: Sequence[Callable[..., Any]], *values: str) -> None:
    """For real mappings that serve each part alone. They name the parameters that hold values."""
    for name, mapping in OPERATORS.items():
        if mapping.function not in functions:
            continue

        def by_parts(*args: Any, _mapping: Any = mapping, **named: Any) -> Any:
            def apply(part: str) -> Any:
                bound = inspect.signature(_mapping.function).bind(*args, **named)
                for value in bound.arguments.keys() & values:
                    bound.arguments[value] = _part(bound.arguments[value], part)
                return _mapping.call(*bound.args, **bound.kwargs)

            return _joined(apply("real"), apply("imag"))

        by_parts.__signature__ = inspect.signature(mapping.function)  # type: ignore[attr-defined]
        COMPLEX_OPERATORS[name] = dataclasses.replace(mapping, function=by_parts, needs_axis=False)


def _named(names: str) -> list[Callable[..., Any]]:
    return [OPERATORS[name].function for name in names.split()]


_by_parts(
    [
        *(shapes.reshape, shapes.reshape_to_result, shapes.flatten, shapes.expand, shapes.repeat),
        *(shapes.broadcast_in_dim, shapes.permute, shapes.transpose, shapes.reverse_axes),
        *(shapes.slice_, shapes.select, views.flip, shapes.split, shapes.split_with_sizes),
        *(shapes.unbind, shapes.cat, shapes.stack, shapes.pad, shapes.overwrite, shapes.zeros),
        *(shapes.slice_scatter, shapes.select_scatter, shapes.full, shapes.scalar_tensor),
        *(indexing.index, indexing.index_select, indexing.gather, indexing.embedding),
        *(indexing.index_put, indexing.scatter_add, indexing.index_copy, indexing.take),
        *(indexing.index_fill, indexing.put, indexing.as_strided, indexing.as_strided_scatter),
        *(indexing.masked_select, indexing.masked_scatter, indexing.unfold, indexing.overlap_add),
        *(indexing.diagonal, indexing.diagonal_scatter, arithmetic.where, arithmetic.masked_fill),
        *_named("neg sum prims.sum mean cumsum"),
    ],
    *("x", "a", "b", "table", "part", "parts", "source", "value", "values", "fill_value"),
)


@complex_operator(shapes.SAME_VALUES, ignores=("*",), aliases=True)
def same_values(x: Number, *, result: Result) -> Any:
    if result.dtype == BOOL:
        return not_equal(x, 0)
    return Complex(_part(x, "real"), _part(x, "imag"))


@complex_operator(shapes.ONES, ignores=("*",))
def ones(*, result: Result) -> Complex:
    return Complex(shapes.ones(result=result), shapes.zeros(result=result))


@complex_operator("view_as_complex view_as_complex_copy")
def from_pairs(pairs: Tensor) -> Complex:
    return Complex.from_pairs(pairs)


@complex_operator("view_as_real view_as_real_copy")
def as_pairs(z: Complex, *, result: Result) -> Tensor:
    return z.as_pairs(result.dtype)


@complex_operator("view.dtype prims.view_of_dtype")
def reinterpret(x: Complex | Tensor, *, result: Result) -> Complex | Tensor:
    x = x.as_pairs(x.real.dtype) if isinstance(x, Complex) else x
    if not result.fake.is_complex():
        return shapes.reinterpreted(x, result.dtype, result.shape)
    return Complex.from_pairs(shapes.reinterpreted(x, result.dtype, (*result.shape, 2)))


complex_operator("real prims.real")(lambda z: z.real)
complex_operator("imag prims.imag")(lambda z: z.imag)
complex_operator("complex")(lambda real, imag: Complex(real, imag))
complex_operator("angle")(lambda z: ops.atan2(z.imag, z.real))
complex_operator("isnan")(lambda z: ops.isnan(z.real) | ops.isnan(z.imag))
complex_operator("isfinite prims.isfinite")(
    lambda z: special.is_finite(z.real) & special.is_finite(z.imag)
)


@complex_operator("conj _conj conj_physical _conj_physical prims.conj prims.conj_physical")
def conjugate(z: Complex) -> Complex:
    return Complex(z.real, -z.imag)


@complex_operator("abs prims.abs")
def magnitude(z: Complex) -> Tensor:
    return special.hypot(*_as_complex(z, z.real.dtype))


@complex_operator("polar")
def polar(radius: Tensor, angle: Tensor) -> Complex:
    return Complex(radius * ops.cos(angle), radius * ops.sin(angle))


@complex_operator("ne prims.ne")
def not_equal(a: Number, b: Number) -> Tensor:
    differs = OPERATORS["ne"].function
    real, imag = (differs(_part(a, name), _part(b, name)) for name in ("real", "imag"))
    return ops.bitwise_or(real, imag)


complex_operator("eq prims.eq")(lambda a, b: ~not_equal(a, b))


@complex_operator("mul prims.mul")
def multiply(a: Number, b: Number, *, result: Result) -> Complex:
    x, y = _as_complex(a, result.dtype), _as_complex(b, result.dtype)
    if not isinstance(a, Complex | complex):
        return Complex(x.real * y.real, x.real * y.imag)
    if not isinstance(b, Complex | complex):
        return Complex(x.real * y.real, x.imag * y.real)
    return _times(x, y)


def _times(
    a: Complex, b: Complex, product: Callable[[Tensor, Tensor], Tensor] = ops.multiply
) -> Complex:
    return Complex(*complex_product((a.real, a.imag), (b.real, b.imag), product))


@complex_operator("add prims.add")
def add(a: Number, b: Number, alpha: Number = 1, *, result: Result) -> Complex:
    scaled = b if alpha == 1 else multiply(b, alpha, result=result)
    return Complex(*map(ops.add, _as_complex(a, result.dtype), _as_complex(scaled, result.dtype)))


@complex_operator("sub prims.sub")
def subtract(a: Number, b: Number, alpha: Any = 1, *, result: Result) -> Complex:
    return add(a, b, -alpha, result=result)


@complex_operator("rsub")
def subtract_from(a: Number, b: Number, alpha: Number = 1, *, result: Result) -> Complex:
    return subtract(b, a, alpha, result=result)


def _over(a: Complex, b: Complex) -> Complex:
    """The divisor is scaled to about 1 first, so that its square cannot overflow."""
    scale = ops.maximum(abs(b.real), abs(b.imag))
    unit = Complex(b.real / scale, -b.imag / scale)
    norm = b.real * unit.real - b.imag * unit.imag
    quotients = zip(a, _times(a, unit), strict=True)
    return Complex(*[ops.where(scale == 0, own / scale, part / norm) for own, part in quotients])


@complex_operator("div prims.div", ignores=("rounding_mode",))
def divide(a: Number, b: Number, *, result: Result) -> Complex:
    x, y = _as_complex(a, result.dtype), _as_complex(b, result.dtype)
    if isinstance(b, Complex | complex):
        return _over(x, y)
    return Complex(x.real / y.real, x.imag / y.real)


def _exp(z: Complex) -> Complex:
    real, imag = polar(ops.exp(z.real), z.imag)
    return Complex(real, ops.where(z.imag == 0, z.imag, imag))


def _expm1(z: Complex) -> Complex:
    real = ops.expm1(z.real) * ops.cos(z.imag) - 2 * ops.square(ops.sin(z.imag / 2))
    return Complex(real, _exp(z).imag)


def _log(z: Complex, base: float = math.e) -> Complex:
    radius = ops.log(magnitude(z))
    return Complex(radius / math.log(base), ops.atan2(z.imag, z.real) / math.log(base))


def _sqrt(z: Complex) -> Complex:
    larger = ops.sqrt(magnitude(z) / 2 + abs(z.real) / 2)
    smaller = ops.where(larger == 0, 0, abs(z.imag) / (2 * larger))
    real, imag = ops.where(z.real < 0, smaller, larger), ops.where(z.real < 0, larger, smaller)
    return Complex(real, special.copy_sign(imag, z.imag))


def _log1p(z: Complex) -> Complex:
    real, imag = _log(Complex(z.real + 1, z.imag))
    near_one = ops.log1p(z.real * (z.real + 2) + z.imag * z.imag) / 2
    return Complex(ops.where(magnitude(z) < 0.5, near_one, real), imag)


def _reciprocal(z: Complex) -> Complex:
    return _over(_as_complex(1, z.real.dtype), z)


def _sign(z: Complex) -> Complex:
    radius = magnitude(z)
    return Complex(*[ops.where(radius == 0, 0, part / radius) for part in z])


def _sinh(z: Complex) -> Complex:
    return Complex(ops.sinh(z.real) * ops.cos(z.imag), ops.cosh(z.real) * ops.sin(z.imag))


def _cosh(z: Complex) -> Complex:
    return Complex(ops.cosh(z.real) * ops.cos(z.imag), ops.sinh(z.real) * ops.sin(z.imag))


def _tanh(z: Complex) -> Complex:
    """By the addition theorem, which does not overflow."""
    slope, turn = ops.tanh(z.real), ops.tan(z.imag)
    return _over(Complex(slope, turn), Complex(ops.constant(1, slope.dtype), slope * turn))


def _turned(z: Complex) -> Complex:
    return Complex(-z.imag, z.real)


def _turned_back(z: Complex) -> Complex:
    return Complex(z.imag, -z.real)


def _unary(name: str, function: Callable[[Complex], Complex]) -> None:
    @complex_operator(f"{name} prims.{name}")
    def unary(z: Complex, *, result: Result) -> Complex:
        return function(_as_complex(z, result.dtype))


_FUNCTIONS: dict[str, Callable[[Complex], Complex]] = {
    "exp": _exp,
    "exp2": lambda z: _exp(Complex(*[part * math.log(2) for part in z])),
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "log2": lambda z: _log(z, 2),
    "log10": lambda z: _log(z, 10),
    "sqrt": _sqrt,
    "rsqrt": lambda z: _reciprocal(_sqrt(z)),
    "reciprocal": _reciprocal,
    "sgn": _sign,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": lambda z: _turned_back(_sinh(_turned(z))),
    "cos": lambda z: _cosh(_turned(z)),
    "tan": lambda z: _turned_back(_tanh(_turned(z))),
}
for _name, _function in _FUNCTIONS.items():
    _unary(_name, _function)


@complex_operator("pow prims.pow")
def power(base: Number, exponent: Number, *, result: Result) -> Complex:
    z, w = _as_complex(base, result.dtype), _as_complex(exponent, result.dtype)
    if isinstance(exponent, int | float) and exponent in (1, 2, 3):
        return functools.reduce(_times, [z] * int(exponent))
    # The exponential magnifies the rounding of its argument.
    real, imag = _exp(_times(_as_complex(w, F64), _log(_as_complex(z, F64))))
    is_one = ~not_equal(w, 0)
    is_zero = ~not_equal(z, 0) & (w.real > 0)
    real = ops.where(is_one, 1, ops.where(is_zero, 0, real))
    return Complex(real, ops.where(is_one | is_zero, 0, imag))


@complex_operator("matmul mm.default bmm.default mv dot")
def matmul(a: Complex, b: Complex, *, result: Result) -> Complex:
    return _times(_as_complex(a, result.dtype), _as_complex(b, result.dtype), ops.matmul)


@complex_operator("convolution _convolution", ignores=("*",))
def convolution(
    x: Complex,
    weight: Complex,
    bias: Complex | None,
    *,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> Complex:
    window = (stride, padding, dilation, transposed, output_padding, groups)
    total = _times(x, weight, lambda a, b: layers.convolution(a, b, None, *window))
    if bias is None:
        return total
    shape = (-1, *[1] * (x.real.ndim - 2))
    return Complex(total.real + bias.real.reshape(shape), total.imag + bias.imag.reshape(shape))


@complex_operator("prims.var", ignores=("output_dtype",))
def variance(z: Complex, dims: reductions.Dims, correction: float | None) -> Tensor:
    return ops.add(*[reductions.var_listed(part, dims, correction) for part in z])
