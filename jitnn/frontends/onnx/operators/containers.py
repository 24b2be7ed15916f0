"""Sequences and optionals, which exist only while tracing."""

from __future__ import annotations

from jitnn import ops
from jitnn.frontends.onnx.operators.control import trip_count
from jitnn.frontends.onnx.registry import Takes, operator
from jitnn.frontends.onnx.types import Traced, one_int, one_size, size_list
from jitnn.ir import sizes
from jitnn.ir.errors import ShapeError
from jitnn.ir.index import ceil_div
from jitnn.ops import Tensor, rearranging
from jitnn.ops.rules import axis_of


def _position(sequence: list[Tensor], position: Tensor | int, spare: int = 0) -> int:
    index = one_int(position)
    if not -len(sequence) <= index < len(sequence) + spare:
        raise ShapeError(f"position {index} is out of range for a sequence of {len(sequence)}")
    return index + len(sequence) if index < 0 else index


@operator("SequenceConstruct", "SequenceEmpty", ignores=["dtype"])
def construct(*items: Tensor) -> list[Tensor]:
    return list(items)


@operator("SequenceAt", takes=Takes.ANYTHING)
def at(sequence: list[Tensor], position: Tensor) -> Tensor:
    return sequence[_position(sequence, position)]


@operator("SequenceInsert", takes=Takes.ANYTHING)
def insert(sequence: list[Tensor], item: Tensor, position: Tensor | None = None) -> list[Tensor]:
    index = len(sequence) if position is None else _position(sequence, position, 1)
    return [*sequence[:index], item, *sequence[index:]]


@operator("SequenceErase", takes=Takes.ANYTHING)
def erase(sequence: list[Tensor], position: Tensor | int = -1) -> list[Tensor]:
    index = _position(sequence, position)
    return sequence[:index] + sequence[index + 1 :]


@operator("SequenceLength", takes=Takes.ANYTHING)
def length(sequence: list[Tensor]) -> Tensor:
    return ops.constant(len(sequence))


@operator("ConcatFromSequence", takes=Takes.ANYTHING)
def concat_from_sequence(sequence: list[Tensor], *, axis: int, new_axis: int) -> Tensor:
    return ops.stack(sequence, axis) if new_axis else ops.concat(sequence, axis)


@operator("SplitToSequence")
def split_to_sequence(
    x: Tensor, split: Tensor | None = None, *, axis: int, keepdims: int
) -> list[Tensor]:
    if split is not None and split.ndim:
        return ops.split(x, size_list(split), axis)
    size, step = x.shape[axis_of(axis, x.ndim)], 1 if split is None else one_size(split)
    if sizes.less(step, 1):
        raise ShapeError(f"pieces must be at least 1 long, not {sizes.describe(step)}")
    count = trip_count(ceil_div(size, sizes.dimension(step)))
    pieces = rearranging.pieces(x, axis, step, count)
    return pieces if keepdims or split is not None else [ops.squeeze(x, axis) for x in pieces]


@operator("Optional", takes=Takes.ANYTHING, ignores=["type"])
def optional(element: Traced = None) -> Traced:
    return element


@operator("OptionalHasElement", takes=Takes.ANYTHING)
def has_element(element: Traced = None) -> Tensor:
    return ops.constant(element is not None)


@operator("OptionalGetElement", takes=Takes.ANYTHING)
def get_element(element: Traced) -> Traced:
    if element is None:
        raise ShapeError("the optional is empty")
    return element
