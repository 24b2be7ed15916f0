"""Loops. A short one is unrolled. Any other has its body planned once, and run many times."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jitnn.ir import deadline, sizes
from jitnn.ir.errors import DeadlineError, ShapeError, UnsupportedError
from jitnn.ir.index import Size
from jitnn.ops.builder import constant, current_graph, holding, known, source_operation
from jitnn.ops.creation import zeros
from jitnn.ops.tensor import Tensor
from jitnn.ops.unrolling import row_at, stack_rows

SHORT, SHORT_LAYER = 32, 128
"""The longest fixed counts that are unrolled by choice. A recurrent layer's step is quick to plan,
and costs less than a trip's visit to the host."""
MAX_UNROLLED = 10_000

Results = tuple[list[Any], list[Tensor]]
"""The last state, and each of the trips' rows stacked along a new first axis."""


class Trip(NamedTuple):
    goes_on: Tensor | None
    """One boolean. Without it, only the count ends the loop."""
    state: Sequence[Any]
    rows: Sequence[Tensor] = ()


class Operands(NamedTuple):
    """What a body only hands on stays outside of the state, so that weights stay constants."""

    values: Sequence[Any]
    changing: Sequence[int]

    @property
    def invariants(self) -> list[Any]:
        return [x for position, x in enumerate(self.values) if position not in self.changing]

    def state_in(self, values: Sequence[Any]) -> list[Any]:
        return [values[position] for position in self.changing]

    def updated(self, state: Sequence[Any]) -> list[Any]:
        changed = dict(zip(self.changing, state, strict=True))
        return [changed.get(position, x) for position, x in enumerate(self.values)]


@dataclass(frozen=True)
class Loop:
    """Makes at least one trip. The state may change its shape, but a row may not."""

    body: Callable[[Tensor, Sequence[Any], Sequence[Tensor]], Trip]
    """Takes the trip's number, the state and a row of each scanned tensor."""
    state: Sequence[Any]
    """Anything but tensors among them needs unrolling."""
    most: Size | None = None
    scanned: Sequence[Tensor] = ()
    reads: Sequence[Any] = ()
    """What else the body uses, so that it is computed once. Lists among them need unrolling."""
    name: tuple[str, str] = ("loop", "of the model")
    """Its kind and place, as a source operation."""
    has_call_timeout: bool = False
    """Whether `deadline.LOOP_TIMEOUT` holds too, besides the engine's `loop_timeout`."""
    late: type[DeadlineError] = DeadlineError
    is_counted: bool = False
    """Whether every trip gives the same condition, so that one trip shows what all will cost."""

    def own_work(self) -> AbstractContextManager[None]:
        return source_operation(*self.name)

    def unrolled(self, first: Tensor, *, may_read_data: bool = True) -> Trip | None:
        """The trips as one, with the last one's condition. None if data would have to be read."""
        state, rows = list(self.state), list[Sequence[Tensor]]()
        with holding(lambda: [state, rows]):
            while True:
                deadline.check()
                current_graph().before_unrolled_trip()
                with self.own_work():
                    require_unrollable(len(rows) + 1)
                    given = first + len(rows), state, [row_at(x, len(rows)) for x in self.scanned]
                goes_on, state[:], row = self._traced_trip(given, len(rows))
                rows.append(row)
                if self.most is not None and sizes.at_most(self.most, len(rows)):
                    break
                if goes_on is not None and goes_on.needs_kernel and not may_read_data:
                    return None
                if goes_on is not None and not known(goes_on).item():
                    break
        with self.own_work():
            return Trip(goes_on, state, [*map(stack_rows, zip(*rows, strict=True))])

    def _traced_trip(self, given: tuple[Any, ...], done: int) -> Trip:
        """Refuses at once a loop, or a nest of them, that is certain to grow too large."""
        if not self.is_counted or self.most is None:
            return self.body(*given)
        graph, left = current_graph(), min(sizes.current(self.most), MAX_UNROLLED) - done
        before, outer = graph.operations, graph.repeats
        graph.repeats *= left
        try:
            trip = self.body(*given)
        finally:
            graph.repeats = outer
        if always_holds(trip.goes_on):
            with self.own_work():
                require_unrollable(self.most)
                graph.count_operations(0, (graph.operations - before) * (left * outer - 1))
        return trip


def require_unrollable(count: Size) -> None:
    if sizes.less(MAX_UNROLLED, count):
        rule = f"it must be unrolled here, so it may run at most {MAX_UNROLLED:,} times"
        raise UnsupportedError(f"{rule}, not {sizes.describe(count)}")


def always_holds(condition: Tensor | None) -> bool:
    return condition is None or (condition.is_constant and bool(known(condition).item()))


def run(loop: Loop, short: int = SHORT) -> Results:
    repeat, recorder = current_graph().repeat, current_graph().recorder
    plain = all(isinstance(x, Tensor) for x in loop.state)
    if not plain or any(isinstance(x, list) for x in loop.reads):
        repeat = recorder = None
    if recorder and (recorded := recorder.repeat(loop, short)):
        return recorded
    if repeat is None or (isinstance(loop.most, int) and loop.most <= short):
        whole = loop.unrolled(constant(0), may_read_data=repeat is None)
        if whole is not None:
            return list(whole.state), list(whole.rows)
    assert repeat is not None
    return repeat(loop)


def scan(
    step: Callable[[Sequence[Tensor], Sequence[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]],
    state: Sequence[Tensor],
    scanned: Sequence[Tensor],
    reads: Sequence[Any] = (),
) -> Results:
    """A recurrent layer.

    `step` takes the state and a row of each scanned tensor, and gives a state and rows.
    """

    def body(_: Tensor, state: Sequence[Tensor], rows: Sequence[Tensor]) -> Trip:
        return Trip(None, *step(state, rows))

    return run_over(Loop(body, state, scanned=scanned, reads=reads), SHORT_LAYER)


def run_over(loop: Loop, short: int = SHORT) -> Results:
    """One trip for each row of the scanned tensors, which may have none."""
    with loop.own_work():
        length = loop.scanned[0].shape[0]
        if any(not sizes.equal(x.shape[0], length) for x in loop.scanned):
            raise ShapeError(f"the scanned inputs must have one length, unlike {loop.scanned}")
    if length != 0:
        return run(replace(loop, most=length, is_counted=True), short)
    blanks = [zeros(x.shape[1:], x.dtype) for x in loop.scanned]
    rows = loop.body(constant(0), loop.state, blanks).rows
    return list(loop.state), [zeros((0, *row.shape), row.dtype) for row in rows]
