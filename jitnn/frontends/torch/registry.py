"""The table of ATen operators.

A mapping serves every overload of a name whose arguments it can take. Its positional parameters
get the schema's first arguments, with the defaults filled in, and its keyword-only ones get later
arguments by name. It may also ask for `result`: the type and shape that torch says it must give.
Torch's own decompositions serve every other operator.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from jitnn.frontends.torch.symbols import Symbols
from jitnn.frontends.torch.values import element_type
from jitnn.ir.dtypes import DType
from jitnn.ir.graph import Shape

F = TypeVar("F", bound=Callable[..., Any])
Arguments = Mapping[str, Any]

_NO_EFFECT_ON_VALUES = frozenset(
    {"copy", "device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory"}
)
"""The result is cast to the type that torch gives it, so `dtype` is among them."""


@dataclass(frozen=True)
class Result:
    fake: Any
    first_operand: Any
    """Its fake, if it is a tensor."""
    symbols: Symbols

    @property
    def dtype(self) -> DType:
        return element_type(self.fake)

    @property
    def shape(self) -> Shape:
        return tuple(map(self.symbols.of, self.fake.shape))


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    ignores: Collection[str] = ()
    """Arguments that make no difference to the result. "*" is all that it does not take."""
    when: Callable[[Arguments], bool] = lambda _: True
    """Whether it applies, from the arguments by name. Tensors among them are fake."""
    first_only: bool = False
    """Whether it gives only the first of the operator's results."""
    needs_axis: bool = False
    """Whether a tensor with no axes must be given one, which torch lets `dim` name."""
    aliases: bool = False
    """Whether torch may return the first argument itself, whatever the schema says."""

    def takes(self, name: str) -> bool:
        return name in inspect.signature(self.function).parameters

    def bind(self, arguments: Arguments) -> tuple[list[Any], dict[str, Any]] | None:
        parameters = inspect.signature(self.function).parameters.values()
        positional = [p for p in parameters if p.kind != p.KEYWORD_ONLY]
        keywords = {p.name for p in parameters if p.kind == p.KEYWORD_ONLY}
        leading = [name for name in arguments if name not in keywords | _NO_EFFECT_ON_VALUES]
        leading, rest = leading[: len(positional)], leading[len(positional) :]
        if any(p.default is p.empty for p in positional[len(leading) :]):
            return None
        if "*" not in self.ignores and any(name not in self.ignores for name in rest):
            return None
        named = {name: arguments[name] for name in keywords & arguments.keys()}
        return [arguments[name] for name in leading], named


OPERATORS: dict[str, Operator] = {}
"""By name, with or without an overload. Those of the "prims" namespace have that in front."""


def operator(names: str, **traits: Any) -> Callable[[F], F]:
    """`names` are separated by spaces."""

    def register(function: F) -> F:
        for name in names.split():
            assert name not in OPERATORS, name
            OPERATORS[name] = Operator(function, **traits)
        return function

    return register


def operator_for(overload: Any) -> Operator | None:
    name = str(overload).removeprefix("aten.")
    return OPERATORS.get(name) or OPERATORS.get(name.rpartition(".")[0])
