"""Branches and loops. The plan is cut where data decides."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx

from jitnn import ops
from jitnn.frontends.onnx.graph import Body
from jitnn.frontends.onnx.interpreter import Interpreter
from jitnn.frontends.onnx.operators.shapes import identity
from jitnn.frontends.onnx.registry import Operator, Takes, operator
from jitnn.frontends.onnx.types import Traced, element_type, one_number, one_size, scalar
from jitnn.ir import sizes
from jitnn.ir.dtypes import BOOL
from jitnn.ir.errors import ShapeError, UnsupportedError
from jitnn.ir.index import Size
from jitnn.ops import Tensor, branches, loops
from jitnn.ops.builder import holding, source_operation


def trip_count(count: Size) -> int:
    """The number of times to unroll, to which the plan is then tied."""
    loops.require_unrollable(count)
    return sizes.fixed(count)


@operator("If", takes=Takes.ANYTHING)
def branch(
    condition: Tensor, *, then_branch: Body, else_branch: Body, interpreter: Interpreter
) -> tuple[Traced, ...]:
    then, otherwise = (partial(interpreter.call, body, []) for body in (then_branch, else_branch))
    return tuple(branches.branch(condition, then, otherwise, interpreter.place))


def _no_rows(declared: onnx.TypeProto) -> Tensor:
    """With no trips, the declared type says what a row would be."""
    tensor = declared.tensor_type
    shape = [max(dim.dim_value, 0) for dim in tensor.shape.dim]
    return ops.zeros([0, *shape], element_type(tensor.elem_type))


def _divided(results: list[Any], count: int) -> tuple[list[Any], list[Tensor]]:
    """A body's results as its state and its rows."""
    if len(results) < count or not all(isinstance(x, Tensor) for x in results[count:]):
        raise ShapeError(f"its body must give {count} values, and after those only tensors")
    return results[:count], results[count:]


def _has_fixed_condition(body: Body) -> bool:
    """Whether the condition that a body gives depends on neither the trip nor the state."""
    varying = {*body.inputs[:1], *body.inputs[2:]}
    for node in body.nodes:
        if not varying.isdisjoint(node.reads):
            varying.update(node.outputs)
    return varying.isdisjoint(body.outputs[:1])


def _operands(body: Body, initial: Sequence[Traced]) -> loops.Operands:
    """Converters pass a recurrent layer's weights from each trip to the next."""
    sources: dict[str, str] = {}
    for node in body.nodes:
        if isinstance(node.action, Operator) and node.action.function is identity:
            sources[node.outputs[0]] = sources.get(node.inputs[0], node.inputs[0])
    passed = enumerate(zip(body.inputs[2:], body.outputs[1:], initial, strict=False))
    same = {
        n for n, (old, new, x) in passed if sources.get(new, new) == old and isinstance(x, Tensor)
    }
    return loops.Operands(initial, [n for n in range(len(initial)) if n not in same])


@operator("Loop", takes=Takes.ANYTHING)
def loop(
    limit: Tensor | None = None,
    condition: Tensor | None = None,
    *initial: Traced,
    body: Body,
    interpreter: Interpreter,
) -> tuple[Traced, ...]:
    with interpreter.own_work():
        most = None if limit is None else one_size(limit)
        runs = most is None or sizes.less(0, most)
        runs = runs and (condition is None or bool(one_number(condition)))
        declared = body.output_types[1 + len(initial) :]
        if not runs and all(x.tensor_type.elem_type for x in declared):
            return *initial, *map(_no_rows, declared)
    closure, place = interpreter.closure(body), interpreter.place
    # A counted loop with no condition of its own ignores its body's.
    only_counts = condition is None and limit is not None
    true = np.ones((1,) * (0 if condition is None else condition.ndim), bool)
    operands = _operands(body, initial)
    first = operands.state_in(initial)

    def trip(number: Tensor, state: Sequence[Any], _: Sequence[Tensor]) -> loops.Trip:
        results = closure.call(number, [number, ops.constant(true), *operands.updated(state)])
        with source_operation(*place):
            (goes_on, *state), rows = _divided(results, 1 + len(initial))
            state = operands.state_in(state)
            if only_counts:
                return loops.Trip(None, state, rows)
            if not isinstance(goes_on, Tensor):
                raise ShapeError("its body's condition must be a tensor")
            return loops.Trip(scalar(goes_on).astype(BOOL), state, rows)

    if not runs:
        rows = trip(ops.constant(0), first, ()).rows
        return *initial, *(ops.zeros((0, *row.shape), row.dtype) for row in rows)
    is_counted = only_counts or _has_fixed_condition(body)
    reads = [*closure.reads, *operands.invariants]
    whole = loops.Loop(trip, first, most, reads=reads, name=place, is_counted=is_counted)
    state, stacked = loops.run(whole)
    return *operands.updated(state), *stacked


def _check_tensors(inputs: Sequence[Any], least_rank: int) -> None:
    if not inputs or not all(isinstance(x, Tensor) and x.ndim >= least_rank for x in inputs):
        raise ShapeError(f"its inputs must be tensors of rank {least_rank} or more")


def _scan(
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    interpreter: Interpreter,
) -> tuple[Tensor, ...]:
    def entry(listed: Sequence[int], position: int) -> int:
        if 0 < len(listed) <= position:
            raise ShapeError(f"the axes or directions {listed} have no entry {position}")
        return listed[position] if listed else 0

    with interpreter.own_work():
        _check_tensors(inputs, 0)
        if not 1 <= num_scan_inputs <= len(inputs):
            raise ShapeError(
                f"num_scan_inputs must be from 1 to {len(inputs)}, not {num_scan_inputs}"
            )
        state: list[Any] = list(inputs[:-num_scan_inputs])
        scanned = [
            ops.moveaxis(x, entry(scan_input_axes, i), 0)[
                :: -1 if entry(scan_input_directions, i) else 1
            ]
            for i, x in enumerate(inputs[-num_scan_inputs:])
        ]
    closure, place = interpreter.closure(body), interpreter.place

    def trip(number: Tensor, state: Sequence[Any], rows: Sequence[Tensor]) -> loops.Trip:
        results = closure.call(number, [*state, *rows])
        with source_operation(*place):
            return loops.Trip(None, *_divided(results, len(state)))

    state, outputs = loops.run_over(loops.Loop(trip, state, None, scanned, closure.reads, place))
    with interpreter.own_work():
        for i, stacked in enumerate(outputs):
            ordered = stacked[:: -1 if entry(scan_output_directions, i) else 1]
            state.append(ops.moveaxis(ordered, 0, entry(scan_output_axes, i)))
    return tuple(state)


@operator("Scan", takes=Takes.ANYTHING, forwards=_scan)
def scan(
    *inputs: Tensor | None, directions: Sequence[int] = (), opset: int, **attributes: Any
) -> tuple[Tensor, ...]:
    tensors: Sequence[Any] = inputs
    if opset >= 9:
        return _scan(*tensors, **attributes)
    # Opset 8 scans each row of a batch by itself.
    interpreter = attributes.pop("interpreter")
    with interpreter.own_work():
        if inputs[0] is not None:
            raise UnsupportedError("its sequence_lens input is not supported")
        _check_tensors(inputs[1:], 1)
        rows = [[x[row] for x in tensors[1:]] for row in range(trip_count(tensors[1].shape[0]))]
    attributes["scan_input_directions"] = directions
    results = [
        _scan(*row, interpreter=interpreter.repeated(number), **attributes)
        for number, row in enumerate(rows)
    ]
    with interpreter.own_work():
        return tuple(map(ops.stack, zip(*results, strict=True)))


@operator("SequenceMap", takes=Takes.ANYTHING)
def sequence_map(
    sequence: list[Traced], *others: Traced, body: Body, interpreter: Interpreter
) -> tuple[Traced, ...]:
    with interpreter.own_work():
        columns = [x if isinstance(x, list) else [x] * len(sequence) for x in others]
        if any(len(column) != len(sequence) for column in columns):
            raise ShapeError("its sequences must have one length")
        calls = list(zip(sequence, *columns, strict=True))
    rows: list[list[Traced]] = []
    with holding(lambda: rows):
        rows.extend(interpreter.repeated(n).call(body, x) for n, x in enumerate(calls))
    return tuple([row[column] for row in rows] for column in range(len(body.outputs)))
