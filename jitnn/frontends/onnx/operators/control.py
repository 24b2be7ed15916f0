"""Branches and loops. They are unrolled while tracing: the plan is cut where data decides."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx

from jitnn import ops
from jitnn.frontends.onnx.graph import Body
from jitnn.frontends.onnx.interpreter import Interpreter
from jitnn.frontends.onnx.registry import Takes, operator
from jitnn.frontends.onnx.types import Traced, element_type, one_number, one_size
from jitnn.ir import sizes
from jitnn.ir.errors import ShapeError, UnsupportedError
from jitnn.ir.index import Size
from jitnn.ops import Tensor
from jitnn.ops.rules import axis_of
from jitnn.ops.unrolling import row_at, stack_rows

MAX_TRIPS = 10_000


def check_trips(count: Size) -> None:
    if sizes.less(MAX_TRIPS, count):
        raise UnsupportedError(
            f"a loop may run at most {MAX_TRIPS:,} times, not {sizes.describe(count)}"
        )


def trip_count(count: Size) -> int:
    """The number of times to unroll, to which the plan is then tied."""
    check_trips(count)
    return sizes.fixed(count)


@operator("If", takes=Takes.ANYTHING)
def branch(
    condition: Tensor, *, then_branch: Body, else_branch: Body, interpreter: Interpreter
) -> tuple[Traced, ...]:
    with interpreter.own_work():
        chosen = then_branch if one_number(condition) else else_branch
    return tuple(interpreter.call(chosen, []))


def _stacked(rows: Sequence[Sequence[Any]], column: int, declared: onnx.TypeProto) -> Tensor:
    """One output of every trip. With no trips, only the declared type says what it would be."""
    if rows:
        return stack_rows([row[column] for row in rows])
    tensor = declared.tensor_type
    shape = [max(dim.dim_value, 0) for dim in tensor.shape.dim]
    return ops.zeros([0, *shape], element_type(tensor.elem_type))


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
    state: list[Any] = [ops.constant(True) if condition is None else condition, *initial]
    rows: list[list[Traced]] = []
    with interpreter.holding([state, rows]):
        while most is None or sizes.less(len(rows), most):
            with interpreter.own_work():
                if not one_number(state[0]):
                    break
                check_trips(len(rows) + 1)
            results = interpreter.call(body, [ops.constant(len(rows)), *state])
            rows.append(results[len(state) :])
            # A counted loop with no condition of its own ignores its body's.
            first = int(condition is None and limit is not None)
            state[first:] = results[first : len(state)]
    with interpreter.own_work():
        gathered = enumerate(body.output_types[len(state) :])
        return *state[1:], *(_stacked(rows, column, declared) for column, declared in gathered)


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
        return listed[position] if listed else 0

    with interpreter.own_work():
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
        trips = trip_count(scanned[0].shape[0])
        if any(not sizes.equal(x.shape[0], trips) for x in scanned):
            raise ShapeError(f"the scanned inputs must have one length, unlike {scanned}")
        slices = [[row_at(x, trip) for x in scanned] for trip in range(trips)]
    rows: list[list[Traced]] = []
    with interpreter.holding([state, rows]):
        for arguments in slices:
            results = interpreter.call(body, [*state, *arguments])
            rows.append(results[len(state) :])
            state[:] = results[: len(state)]
    with interpreter.own_work():
        for i, declared in enumerate(body.output_types[len(state) :]):
            stacked = _stacked(rows[:: -1 if entry(scan_output_directions, i) else 1], i, declared)
            state.append(
                ops.moveaxis(stacked, 0, axis_of(entry(scan_output_axes, i), stacked.ndim))
            )
    return tuple(state)


@operator("Scan", takes=Takes.ANYTHING, forwards=_scan)
def scan(
    *inputs: Tensor, directions: Sequence[int] = (), opset: int, **attributes: Any
) -> tuple[Tensor, ...]:
    if opset >= 9:
        return _scan(*inputs, **attributes)
    # Opset 8 scans each row of a batch by itself.
    with attributes["interpreter"].own_work():
        if inputs[0] is not None:
            raise UnsupportedError("its sequence_lens input is not supported")
        rows = [[x[row] for x in inputs[1:]] for row in range(trip_count(inputs[1].shape[0]))]
    results = [_scan(*row, scan_input_directions=directions, **attributes) for row in rows]
    with attributes["interpreter"].own_work():
        return tuple(map(ops.stack, zip(*results, strict=True)))


@operator("SequenceMap", takes=Takes.ANYTHING)
def sequence_map(
    sequence: list[Traced], *others: Traced, body: Body, interpreter: Interpreter
) -> tuple[Traced, ...]:
    with interpreter.own_work():
        columns = [x if isinstance(x, list) else [x] * len(sequence) for x in others]
        calls = list(zip(sequence, *columns, strict=True))
    rows: list[list[Traced]] = []
    with interpreter.holding(rows):
        rows.extend(interpreter.call(body, arguments) for arguments in calls)
    return tuple([row[column] for row in rows] for column in range(len(body.outputs)))
