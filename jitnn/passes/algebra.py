"""Reads floating-point arithmetic by its meaning, so that matchers need not list spellings."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from jitnn.ops import Tensor
from jitnn.ops.builder import uniform_value
from jitnn.ops.elementwise import Elementwise

_MAX_DEPTH = 5


def function_of(value: Tensor) -> str | None:
    return value.op.function if isinstance(value.op, Elementwise) else None


def number(value: Tensor) -> float | None:
    """The value of a finite scalar constant."""
    fill = uniform_value(value)
    return fill if fill is not None and math.isfinite(fill) else None


@dataclass
class Product:
    """`scale` times each factor raised to its power."""

    scale: float = 1.0
    powers: dict[Tensor, float] = field(default_factory=dict)
    exact: bool = True
    """False once a factor has met its inverse, or a root its square: NaN would be lost."""

    def include(self, value: Tensor, power: float, depth: int) -> None:
        constant, function, operands = number(value), function_of(value), value.inputs
        inverts = function == "div" and number(operands[0]) is not None
        if constant is not None and 1e-30 < abs(constant) < 1e30:
            self.scale *= constant**power
        elif function in ("mul", "div") and (depth > 0 or (inverts and depth == 0)):
            self.include(operands[0], power, depth - 1)
            self.include(operands[1], power if function == "mul" else -power, depth - 1)
        elif function == "sqrt":
            self._raise(operands[0], power / 2)
        elif function == "pow" and number(operands[1]) in (-1, -0.5, 0.5, 2, 3):
            self._raise(operands[0], power * uniform_value(operands[1]))
        else:
            self._raise(value, power)

    def _raise(self, value: Tensor, power: float) -> None:
        earlier = self.powers.get(value, 0)
        self.exact &= earlier == 0 or (earlier * power > 0 and earlier % 1 == power % 1 == 0)
        self.powers[value] = earlier + power

    def only(self) -> tuple[Tensor, float] | None:
        """The one factor and its power, if there is just one."""
        return next(iter(self.powers.items())) if len(self.powers) == 1 and self.exact else None


def as_product(value: Tensor, depth: int = _MAX_DEPTH) -> Product:
    """Of a float value, opening `depth` levels of multiplication."""
    product = Product()
    product.include(value, 1, depth)
    return product


def as_polynomial(value: Tensor, x: Tensor, depth: int = _MAX_DEPTH + 1) -> dict[int, float] | None:
    """The coefficients by power, if `value` is a polynomial in x."""
    if value is x:
        return {1: 1.0}
    if (constant := number(value)) is not None:
        return {0: constant}
    function = function_of(value)
    if function not in ("add", "mul", "div", "pow") or not depth:
        return None
    a, b = (as_polynomial(operand, x, depth - 1) for operand in value.inputs)
    if a is None or b is None:
        return None
    if function == "add":
        return {power: a.get(power, 0) + b.get(power, 0) for power in a | b}
    if function == "mul":
        return _times(a, b)
    if b.keys() != {0} or b[0] == 0:
        return None
    if function == "div":
        return _times(a, {0: 1 / b[0]})
    return _times(a, a) if b[0] == 2 else _times(a, _times(a, a)) if b[0] == 3 else None


def _times(a: dict[int, float], b: dict[int, float]) -> dict[int, float]:
    result: dict[int, float] = {}
    for i, left in a.items():
        for j, right in b.items():
            result[i + j] = result.get(i + j, 0) + left * right
    return result


def plus_constant(value: Tensor) -> tuple[Tensor, float]:
    """`value` as a tensor and a number that is added to it."""
    if function_of(value) == "add":
        for tensor, other in (value.inputs, value.inputs[::-1]):
            if (constant := number(other)) is not None:
                return tensor, constant
    return value, 0.0
