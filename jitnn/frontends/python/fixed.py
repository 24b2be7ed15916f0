"""Traces a function again and again, as it was the first time."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from jitnn.frontends.function import Outputs
from jitnn.frontends.numpy.namespace import for_copy, for_open_sizes
from jitnn.frontends.numpy.running import PlainArrayError, run
from jitnn.frontends.python.snapshot import Snapshot
from jitnn.ir import sizes
from jitnn.ir.dtypes import Array
from jitnn.ir.errors import ModelError
from jitnn.ir.graph import topological
from jitnn.ir.index import Symbol
from jitnn.ir.kernel import Kernel
from jitnn.ir.terms import walk
from jitnn.ops import Tensor
from jitnn.ops.builder import Graph, apply, current_graph
from jitnn.ops.leaves import Constant
from jitnn.ops.loops import Loop, Results

Invocation = Callable[..., Any]
"""Calls a function. It is given the traced arrays, the function, and then its settings."""


class _Outline(NamedTuple):
    """Equal for two traces that compute the same."""

    names: list[str]
    steps: list[tuple[Any, ...]]
    results: list[int]


class _FirstTrace(NamedTuple):
    invoke: Invocation
    inputs: Sequence[Tensor]
    symbols: list[int]
    answers: list[Array]
    """To its questions about the call's data."""
    loops: list[Results] | None
    """The results of those that the plan ran. None if it unrolled them all."""
    optional_kernels: frozenset[type[Kernel]]
    outline: _Outline


class FixedFunction:
    """Only the first trace runs the user's own objects. Each later one runs fresh copies of them.

    A function can also read what has no copy, such as a file or the clock. So before a later trace
    a copy repeats the first, and must give the same graph.
    """

    def __init__(self, function: Callable[..., Any], *settings: Any) -> None:
        self._originals = (function, *settings)
        self._name = getattr(function, "__name__", type(function).__name__)
        self._home = str(getattr(inspect.unwrap(function), "__module__", ""))
        self._snapshots: list[Snapshot] = []
        self._first: _FirstTrace | None = None
        self._swap: Callable[[Any], Any] | None = None

    def copy(self) -> Sequence[Any]:
        """The function and its settings as they were traced, to be run and changed freely."""
        return tuple(self._snapshots[0].restored(logs=False))

    def trace(self, invoke: Invocation, inputs: Sequence[Tensor]) -> Outputs:
        if current_graph().recorder is None:
            return self._trace_or_swap(invoke, inputs)
        # A recording tries sizes that no call has had, which must not change how later calls go.
        return copy.copy(self)._trace_to_store(invoke, inputs)

    def _trace_to_store(self, invoke: Invocation, inputs: Sequence[Tensor]) -> Outputs:
        """If it can, with stand-ins for `len` and the like, which would tie it to one size."""
        self._snapshots = self._snapshots or [Snapshot(self._originals, self._home)]
        has_copy = self._first is None or self._faithful_copy(self._first) is not self._originals
        if has_copy and self._swap is None:
            subject = self._snapshots[0].restored(logs=False, swap=for_open_sizes)
            with suppress(Exception):  # Whatever is the function's own, it raises again below.
                return _outputs(invoke, inputs, subject, False)
        return self._trace_or_swap(invoke, inputs)

    def _trace_or_swap(self, invoke: Invocation, inputs: Sequence[Tensor]) -> Outputs:
        with _noting_reads() as (_, answers):
            try:
                return self._trace(invoke, inputs)
            except PlainArrayError:
                if self._swap is not None:
                    raise
        # As for `np.zeros(n)[:] = x`. From now on, a copy runs whose arrays are all traced ones.
        self._swap, self._first, self._snapshots = for_copy, None, self._snapshots[-1:]
        subject = self._snapshots[0].restored(logs=False, swap=for_copy)
        with _noting_reads(answers):  # The plan must not be cut twice at one place.
            return self._record(invoke, inputs, subject)

    def _trace(self, invoke: Invocation, inputs: Sequence[Tensor]) -> Outputs:
        if not self._snapshots:
            return self._trace_originals(invoke, inputs)
        if self._first is None:
            return self._record(invoke, inputs, self._snapshots[0].restored(swap=self._swap))
        return _outputs(invoke, inputs, self._faithful_copy(self._first), bool(self._swap))

    def _trace_originals(self, invoke: Invocation, inputs: Sequence[Tensor]) -> Outputs:
        """One that draws from a generator repeats from the state before. One that makes its
        weights when it is first called repeats from the state after."""
        before = Snapshot(self._originals, self._home)
        try:
            return self._record(invoke, inputs, self._originals)
        finally:
            after = Snapshot(self._originals, self._home, before)
            self._snapshots = [after] if after.matches(before) else [after, before]

    def _record(
        self, invoke: Invocation, inputs: Sequence[Tensor], subject: Sequence[Any]
    ) -> Outputs:
        with _noting_reads() as (probes, answers), _noting_loops(probes) as loops:
            outputs = _outputs(invoke, inputs, subject, bool(self._swap))
        outline = _outline(inputs, outputs, probes)
        results = [x for state, rows in loops or () for x in (*state, *rows)]
        symbols = _symbols([*inputs, *results], answers)
        optional = current_graph().optional_kernels
        self._first = _FirstTrace(invoke, inputs, symbols, answers, loops, optional, outline)
        return outputs

    def _faithful_copy(self, first: _FirstTrace) -> Sequence[Any]:
        snapshots, cause = self._snapshots, None
        for snapshot in snapshots:
            try:
                if _repeats(
                    first, snapshot.restored(logs=False, swap=self._swap), bool(self._swap)
                ):
                    self._snapshots = [snapshot]
                    return tuple(snapshot.restored(swap=self._swap))
            except Exception as error:  # The first trace raised none.
                cause = error
        # Not every object works as a copy. While nothing has changed, the originals serve too.
        latest = snapshots[0]
        if Snapshot(self._originals, self._home, latest).matches(latest):
            try:
                if not self._swap and _repeats(first, self._originals, False):
                    return self._originals
            except Exception as error:
                cause = error
        raise ModelError(
            f"{self._name} must be traced again, but no longer computes what it did when it was "
            "compiled. It reads something that has changed and cannot be copied, such as a file, "
            "the environment or unseeded random numbers: read that outside it, or compile it again"
        ) from cause


def _by_position(arrays: Sequence[Any], function: Callable[..., Any]) -> Any:
    return function(*arrays)


@dataclass(frozen=True)
class FixedCall:
    function: FixedFunction
    invoke: Invocation = _by_position

    def __call__(self, *inputs: Tensor) -> Outputs:
        return self.function.trace(self.invoke, inputs)

    def untraced(self) -> Callable[..., Any]:
        """For NumPy's own arrays."""
        subject = self.function.copy()
        return lambda *arrays: self.invoke(arrays, *subject)


@contextmanager
def _noting_reads(earlier: Sequence[Array] = ()) -> Iterator[tuple[list[Tensor], list[Array]]]:
    """Lists the questions about the call's data, and their answers, of which some may be known."""
    graph, probes, answers = current_graph(), list[Tensor](), list[Array]()
    read_data, known = graph.read_data, dict[tuple[Tensor, bool], Array]()

    def noting(probe: Tensor, as_sizes: bool) -> Array:
        if len(answers) < len(earlier):
            known[probe, as_sizes] = earlier[len(answers)]
        probes.append(probe)
        answer = known.get((probe, as_sizes))
        answers.append(read_data(probe, as_sizes) if answer is None else answer)
        return answers[-1]

    # A branch is such a question too, since one way through the code must be there to repeat.
    graph.read_data, graph.branch, branch = noting, None, graph.branch
    try:
        yield probes, answers
    finally:
        graph.read_data, graph.branch = read_data, branch


@contextmanager
def _noting_loops(probes: list[Tensor]) -> Iterator[list[Results] | None]:
    """Lists the results of the loops that the plan runs. Their operands count as questions."""
    graph, results = current_graph(), list[Results]()
    repeat = graph.repeat

    def noting(loop: Loop) -> Results:
        assert repeat is not None
        probes.extend(_operands(loop))
        results.append(repeat(loop))
        return results[-1]

    graph.repeat = None if repeat is None else noting
    try:
        yield None if repeat is None else results
    finally:
        graph.repeat = repeat


def _operands(loop: Loop) -> list[Tensor]:
    return [x for x in (*loop.state, *loop.scanned, *loop.reads) if isinstance(x, Tensor)]


def _outputs(
    invoke: Invocation, inputs: Sequence[Tensor], subject: Sequence[Any], swapped: bool
) -> Outputs:
    return run(lambda arrays: invoke(arrays, *subject), inputs, swapped)


def _repeats(first: _FirstTrace, subject: Sequence[Any], swapped: bool) -> bool:
    probes, answers, loops = list[Tensor](), iter(first.answers), iter(first.loops or ())

    def answer(probe: Tensor, as_sizes: bool) -> Array:
        probes.append(probe)
        return next(answers)

    def repeat(loop: Loop) -> Results:
        probes.extend(_operands(loop))
        state, rows = ([apply(x.op) for x in each] for each in next(loops))
        return state, rows

    first_serial = 1 + max((x.serial for x in first.inputs), default=0)
    graph = Graph(answer, first_serial, first.optional_kernels)
    graph.repeat = None if first.loops is None else repeat
    with sizes.SizeScope(first.symbols).active(), graph.active():
        return (
            _outline(first.inputs, _outputs(first.invoke, first.inputs, subject, swapped), probes)
            == first.outline
        )


def _outline(inputs: Sequence[Tensor], outputs: Outputs, probes: Sequence[Tensor]) -> _Outline:
    results = [*outputs.tensors.values(), *probes]
    # Within one graph, all empty tensors of a type are the same value.
    positions = {x: n for n, x in enumerate(inputs) if 0 not in x.shape}
    steps = []
    for x in topological(results, lambda x: x not in positions):
        if x not in positions:
            op = x.fingerprint if isinstance(x.op, Constant) else x.op
            steps.append((op, *map(positions.get, x.inputs)))
            positions[x] = len(inputs) + len(steps)
    return _Outline(list(outputs.tensors), steps, [positions[x] for x in results])


def _symbols(inputs: Sequence[Tensor], answers: Sequence[Array]) -> list[int]:
    """The present values of the dynamic sizes that a trace can know of."""
    known = [x.shape for x in topological(inputs)]
    known += [tuple(answer.flat) for answer in answers if answer.dtype == object]
    count = max((term.number + 1 for term in walk(known) if isinstance(term, Symbol)), default=0)
    return [sizes.current(Symbol(number)) for number in range(count)]
