"""Evaluates ops from their definitions in NumPy, at compile time, to fold constants."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jitnn.ir import scalar as sc
from jitnn.ir import sizes
from jitnn.ir.dtypes import I64, Array, compute_type
from jitnn.ir.errors import ShapeError
from jitnn.ir.functions import FUNCTIONS, convert
from jitnn.ir.graph import Operand, Value
from jitnn.ir.index import Extent, FloorDiv, Index, Lookup, Size, Sum, Symbol, Var, flatten
from jitnn.ir.terms import Term, walk

MAX_STEPS = 1 << 27


class _ArrayOperand(Operand):
    def __init__(self, value: Value, position: int) -> None:
        super().__init__(value)
        self.buffer = sc.Buffer(position, value.dtype, value.size)

    def at(self, point: Sequence[Index], when: sc.Conditions = ()) -> sc.Scalar:
        if 0 in self.shape:
            return sc.const(0, compute_type(self.dtype))
        element = sc.load(self.buffer, flatten(point, self.shape), when)
        return sc.cast(element, compute_type(self.dtype))

    def position(self, point: Sequence[Index], extent: Size) -> Index:
        return Lookup(sc.Checked(sc.cast(self.at(point), I64), extent, self.buffer, ()), extent)


def _check_work(steps: int, given: int) -> None:
    if steps > max(MAX_STEPS, given):
        raise ShapeError(f"working out a constant may take at most 2^27 steps, not {steps}")


def evaluate(value: Value, arrays: Sequence[Array]) -> Array:
    """The contents of `value`, given those of its inputs."""
    shape = tuple(sizes.fixed(size) for size in value.shape)
    _check_work(math.prod(shape), sum(array.size for array in arrays))
    with np.errstate(all="ignore"):
        folded = value.op.fold(arrays, shape)
    if folded is not None:
        return np.asarray(folded)
    axes = tuple(Var(f"i{axis}", size) for axis, size in enumerate(shape))
    operands = [_ArrayOperand(x, position) for position, x in enumerate(value.inputs)]
    element = sc.cast(value.op.element(axes, operands), value.dtype)
    buffers = {x.buffer: array.reshape(-1) for x, array in zip(operands, arrays, strict=True)}
    return evaluate_scalar(element, buffers, axes)


def evaluate_scalar(root: sc.Scalar, given: Mapping[Any, Array], axes: Sequence[Var] = ()) -> Array:
    """`root` at every point of `axes`. `given` has the contents of its buffers and holes."""
    terms = walk([root], lambda term: term not in given)
    variables = list(dict.fromkeys([*axes, *(term for term in terms if isinstance(term, Var))]))
    extents = [sizes.fixed(var.extent) for var in variables]
    grids = {
        term.free.union(term.axes) if isinstance(term, sc.Reduce) else term.free for term in terms
    }
    largest = max(math.prod(sizes.fixed(var.extent) for var in grid) for grid in grids)
    _check_work(largest, sum(array.size for array in given.values()))
    known: dict[Any, Any] = dict(given)
    known.update(zip(variables, np.indices(extents, sparse=True), strict=True))
    with np.errstate(all="ignore"):
        for term in terms:
            if term not in known:
                known[term] = np.asarray(_evaluate_term(term, known, variables))
    if not variables:
        return np.asarray(known[root])
    shape = extents[: len(axes)]
    return np.broadcast_to(known[root], shape + [1] * (len(extents) - len(axes))).reshape(shape)


def _evaluate_term(term: Term, known: Mapping[Any, Any], variables: list[Var]) -> Any:
    def of(x: Any) -> Any:
        return known[x] if isinstance(x, Term) else np.asarray(x)

    def all_hold(conditions: sc.Conditions) -> Any:
        return math.prod([of(condition) >= 0 for condition in conditions], start=np.True_)

    match term:
        case Symbol() | Extent():
            return sizes.fixed(term)
        case Sum(items):
            return sum(math.prod(map(of, atoms), start=factor) for atoms, factor in items)
        case FloorDiv(dividend, divisor):
            return of(dividend) // of(divisor)
        case Lookup(inner) | sc.IndexValue(inner):
            return of(inner)
        case sc.Const(dtype, bits):
            return np.frombuffer(bits, dtype).reshape(())
        case sc.Holds(conditions):
            return all_hold(conditions)
        case sc.Load(buffer, offset, when):
            inside = all_hold(when)
            loaded = of(buffer)[np.where(inside, of(offset), 0)]
            return np.where(inside, loaded, np.zeros((), buffer.dtype))
        case sc.Checked(position, extent):
            positions, limit = of(position), of(extent)
            outside = positions[(positions < -limit) | (positions >= limit)]
            if outside.size:
                raise ShapeError(f"index {outside[0]} is out of range for an axis of size {limit}")
            return positions % limit
        case sc.Call(function, operands):
            return FUNCTIONS[function].numpy(*map(of, operands))
        case sc.Cast(operand, dtype):
            return convert(of(operand), dtype)
        case sc.Bitcast(operand, dtype):
            return of(operand).view(dtype)
        case sc.Select(condition, if_true, if_false):
            return np.where(of(condition), of(if_true), of(if_false))
        case sc.Reduce(function, axes, body):
            elements = np.broadcast_arrays(of(body), *map(of, axes))[0]
            along = tuple(variables.index(var) for var in axes)
            combine: Any = FUNCTIONS[function].numpy
            return combine.reduce(elements, along, dtype=body.dtype, keepdims=True)
    raise AssertionError(f"cannot evaluate {type(term).__name__}")
