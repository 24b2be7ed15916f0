"""Operands, the operations between them, and the rules that any such graph keeps."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError
from typing import Any, NamedTuple

from jitnn import ops
from jitnn.frontends.ordering import run_order
from jitnn.ir import sizes
from jitnn.ir.dtypes import F32, Array, DType
from jitnn.ir.errors import ModelError, ShapeError
from jitnn.ops import Tensor
from jitnn.ops.quantized import dequantize, quantize
from jitnn.ops.views import along_axis

Dimensions = tuple[int | None, ...] | None
"""None is an unknown size, or an unknown rank."""


class Quantization(NamedTuple):
    """real = (stored - zero) * scale, with one entry, or one for each index along `axis`."""

    scales: tuple[float, ...]
    zeros: tuple[int, ...]
    axis: int = 0
    limits: tuple[int, int] | None = None
    """Of the stored integers, where they use fewer bits than their type has."""

    def real(self, stored: Tensor) -> Tensor:
        scales, zeros = (self._spread(given, stored) for given in (self.scales, self.zeros))
        return dequantize(stored, scales, zeros)

    def stored(self, real: Tensor, dtype: DType) -> Tensor:
        steps = real.astype(F32) * (1 / self._spread(self.scales, real))
        result = quantize(steps, self._spread(self.zeros, real), dtype)
        return result if self.limits is None else ops.clip(result, *self.limits)

    def _spread(self, entries: Sequence[float], x: Tensor) -> Tensor:
        if len(set(entries)) == 1:
            return ops.constant(entries[0], F32)
        if self.axis >= x.ndim or not sizes.equal(x.shape[self.axis], len(entries)):
            raise ShapeError(f"{len(entries)} scales do not suit axis {self.axis} of {x!r}")
        return along_axis(ops.constant(entries, F32), self.axis, x.ndim)


@dataclass
class Operand:
    dtype: DType
    shape: Dimensions
    quantization: Quantization | None = None
    name: str = ""
    value: Array | Graph | None = None
    omitted: bool = False
    is_number: bool = False
    """Whether mappings take it as a Python number."""
    least_rank: int = 0
    """NNAPI and NNRt give the shape [1] to a result that would have none."""


def shapes_agree(first: Dimensions, second: Dimensions) -> bool:
    if first is None or second is None:
        return True
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(a is None or b is None or a == b for a, b in pairs)


def describe(shape: Dimensions) -> str:
    listed = ["..."] if shape is None else ["?" if size is None else str(size) for size in shape]
    return f"[{', '.join(listed)}]"


Argument = int | tuple[int | None, ...]
"""An operand's index, or several that the mapping takes as a list."""


@dataclass(frozen=True)
class Operation:
    name: str
    mapping: Callable[..., Any]
    arguments: Mapping[str, Argument]
    outputs: tuple[int, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    optional: frozenset[int] = frozenset()
    """The operands that it can do without."""
    refusal: str = ""
    """What it needs that is not supported."""

    @property
    def inputs(self) -> Iterator[int]:
        for argument in self.arguments.values():
            listed = argument if isinstance(argument, tuple) else [argument]
            yield from (index for index in listed if index is not None)


class State(NamedTuple):
    """What a model carries from one call to the next."""

    name: str
    before: int
    """An operand, whose value is the state's first."""
    after: int


@dataclass(eq=False)
class Graph:
    operands: list[Operand] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    states: Sequence[State] = ()
    name: str = ""
    """If it has one, no other graph of its model has the same."""

    def run_order(self) -> list[int]:
        """The order in which operations were added, except that each follows those it reads."""
        given = {i for i, x in enumerate(self.operands) if x.value is not None or x.omitted}
        given |= set(self.inputs)
        writers: dict[int, int] = {}
        for number, operation in enumerate(self.operations):
            for index in operation.outputs:
                if index in given or index in writers:
                    place = f"{operation.name} (operation {number})"
                    raise ModelError(f"{place} writes operand {index}, which has a source already")
                writers[index] = number
        for index in set(self.outputs) - given - writers.keys():
            raise ModelError(f"no operation writes the model's output, operand {index}")
        awaited = [self._sources(number, given, writers) for number in range(len(self.operations))]
        try:
            return run_order(awaited)
        except CycleError as error:
            raise ModelError(f"operations {sorted({*error.args[1]})} form a cycle") from None

    def _sources(self, number: int, given: set[int], writers: Mapping[int, int]) -> set[int]:
        operation = self.operations[number]
        for index in operation.inputs:
            lacking = self.operands[index].omitted and index not in operation.optional
            if lacking or not (index in given or index in writers):
                place = f"{operation.name} (operation {number})"
                raise ModelError(f"{place} needs operand {index}, which has no value")
        return {writers[index] for index in operation.inputs if index in writers}
