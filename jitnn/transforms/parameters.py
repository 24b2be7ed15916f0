"""The parameters of transforms: their rules, and those that differ from image to image."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from jitnn import ops
from jitnn.ir import sizes
from jitnn.ir.dtypes import F64, U64
from jitnn.ir.errors import InputError, OptionError
from jitnn.ir.graph import Origin
from jitnn.ir.index import Size
from jitnn.ops import Tensor, random
from jitnn.ops.builder import as_tensor, current_graph
from jitnn.passes.rewrite import attributed_to


class Interval(NamedTuple):
    low: float = -math.inf
    high: float = math.inf
    whole: bool = False
    above: bool = False
    """Whether `low` itself is left out."""

    def __str__(self) -> str:
        opening, closing = "[("[self.above or self.low == -math.inf], "])"[self.high == math.inf]
        kind = "an integer" if self.whole else "a number"
        return f"{kind} in {opening}{self.low}, {self.high}{closing}"

    def holds(self, x: Any) -> bool:
        is_number = isinstance(x, Integral if self.whole else Real) and math.isfinite(x)
        return bool(is_number and self.low <= x <= self.high and not (self.above and x == self.low))

    def holds_for(self, x: Tensor) -> Tensor:
        inside = (x > self.low if self.above else x >= self.low) & (x <= self.high) & ~ops.isinf(x)
        return inside & (ops.floor(x) == x) if self.whole else inside


POSITIVE = Interval(0, above=True)
COUNT = Interval(1, whole=True)
LEVEL = Interval(0, 255)


class Checked:
    """Validates its own fields."""

    def require(self, name: str, holds: bool, rule: str) -> None:
        if not holds:
            owner, value = type(self).__name__, getattr(self, name)
            raise OptionError(f"{owner}: {name} must be {rule}, not {value!r}")

    def check(self, name: str, interval: Interval, *lengths: int, varies: bool = False) -> None:
        """One value, or a sequence of one of `lengths`. If it `varies`, they may be `Varying`."""
        given = getattr(self, name)
        values = listed(given) if lengths else (given,)
        count = " or ".join(map(str, lengths))
        self.require(name, len(values) in (lengths or (1,)), f"of length {count}")
        ends = [
            end for x in values for end in (x.ends if varies and isinstance(x, Varying) else [x])
        ]
        self.require(name, all(map(interval.holds, ends)), str(interval))
        if isinstance(given, list | np.ndarray):  # A later change to it would go unchecked.
            object.__setattr__(self, name, values)


def listed(values: Any) -> tuple[Any, ...]:
    values = values.tolist() if isinstance(values, np.ndarray | np.generic) else values
    return tuple(values) if isinstance(values, list | tuple) else (values,)


def pair(values: Any) -> tuple[Any, Any]:
    """One value stands for both."""
    return listed(values)[0], listed(values)[-1]


class Varying(Checked):
    """A parameter with a value for each image."""

    @property
    def ends(self) -> tuple[Any, ...]:
        """The extreme values that are known before any call."""
        return ()


@dataclass(frozen=True)
class Given(Varying):
    """The values come with each call, as a float32 vector of this name."""

    name: str

    def __post_init__(self) -> None:
        usable = isinstance(self.name, str) and self.name not in ("", "seed")
        self.require("name", usable, "a name other than 'seed'")


@dataclass(frozen=True)
class Uniform(Varying):
    """Drawn evenly from a range. For an integer parameter, both ends are included."""

    low: float
    high: float
    seed: int = 0

    def __post_init__(self) -> None:
        self.check("low", Interval())
        self.check("high", Interval(self.low))
        self.check("seed", Interval(0, 2**32 - 1, whole=True))

    @property
    def ends(self) -> tuple[Any, ...]:
        return self.low, self.high


@dataclass(frozen=True)
class Chance(Varying):
    """1 with this probability, and otherwise 0."""

    probability: float = 0.5
    seed: int = 0

    def __post_init__(self) -> None:
        self.check("probability", Interval(0, 1))
        self.check("seed", Interval(0, 2**32 - 1, whole=True))

    @property
    def ends(self) -> tuple[Any, ...]:
        return 0, 1


Parameter = float | Varying


class Values:
    """Gives the parameters' values while one batch is traced."""

    def __init__(self, images: Size, seed: Any, given: Mapping[str, Any]) -> None:
        self._images, self._given = images, given
        self._seed = as_tensor(seed).astype(U64)
        self._draws = itertools.count()

    def of(self, parameter: Parameter, interval: Interval) -> Tensor:
        """float64, ready to broadcast to a batch of images."""
        if isinstance(parameter, Given):
            values = self._checked(parameter.name, interval)
        elif isinstance(parameter, Chance):
            values = self._draw(parameter.seed) < parameter.probability
        elif isinstance(parameter, Uniform):
            offsets = self._draw(parameter.seed) * (parameter.high - parameter.low + interval.whole)
            values = (ops.floor(offsets) if interval.whole else offsets) + parameter.low
        else:
            values = ops.constant(parameter, F64)
        return values.astype(F64).reshape(-1, 1, 1, 1)

    def _draw(self, seed: int) -> Tensor:
        stream = (next(self._draws) << 32) + int(seed)
        return random.uniform(random.mixed(self._seed) + stream, [self._images]).astype(F64)

    def _checked(self, name: str, interval: Interval) -> Tensor:
        values = as_tensor(self._given[name]).astype(F64)
        if values.ndim > 1 or not (
            sizes.equal(values.size, self._images) or sizes.equal(values.size, 1)
        ):
            raise InputError(f"{name!r} needs a value for each image, unlike {values!r}")
        return refusing_unless(interval.holds_for(values), values, f"{name!r} must be {interval}")


def refusing_unless(holds: Tensor, values: Tensor, rule: str) -> Tensor:
    """By an index that is out of range, since `checks.require` would cost one more launch here."""
    step, *_ = current_graph().origins or ()
    flat = ops.broadcast_to(values, holds.shape).reshape(-1)
    positions = ops.where(holds.reshape(-1), ops.arange(flat.size), flat.size + 1)
    with attributed_to((Origin(step.kind, f"(each {rule})", step.order),)):
        return ops.take(ops.pad(flat, [(0, 1)]), positions).reshape(holds.shape)
