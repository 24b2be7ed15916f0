"""Traces a model as one graph, which works unless it has loops or its data decides something."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

from jitnn.compiler.stages import StageBuilder
from jitnn.frontends.base import Model
from jitnn.ir import sizes
from jitnn.ir.calls import Call, Signature
from jitnn.ir.errors import InputError, ShapeError
from jitnn.ir.graph import TensorType
from jitnn.ir.index import Symbol
from jitnn.ir.plan import Stage
from jitnn.ir.sizes import Guard, SizeScope, equal_symbols
from jitnn.ir.terms import substitute
from jitnn.ops import Tensor
from jitnn.ops.builder import Graph, apply, constant
from jitnn.ops.dynamic import user_code
from jitnn.ops.leaves import Input
from jitnn.ops.loops import Loop, Results, always_holds
from jitnn.support.recent import Recent

_MAX_SKETCHES = 16
_GUESSES = (64, 3, 1)
"""Values for the dynamic sizes, to validate a model with before any call."""

Aliases = Mapping[Symbol, Symbol]
"""Symbols that the model needs to be equal, each with the one that stands for it."""


class _Trace(NamedTuple):
    """A simplified graph. It serves several stages, whose tile choices differ."""

    graph: Graph
    outputs: list[Tensor]
    guards: list[Guard]


class Sketch(NamedTuple):
    """What the model itself does at some sizes, before any pass or tile adds guards of its own."""

    outputs: Sequence[Tensor]
    guards: list[Guard]


class _NeedsStages(BaseException):
    """Ends a trace that has met control flow. A model's own code must not catch it."""


def _refuse(*_: Any) -> NoReturn:
    raise _NeedsStages


def apply_model(model: Model, call: Call, aliases: Aliases) -> Sequence[Tensor]:
    return model.trace(
        {
            name: apply(Input(TensorType(dtype, substitute(shape, aliases)), position))
            for position, (name, (dtype, shape)) in enumerate(call.signature)
        }
    )


class WholeTracer:
    def __init__(self, model: Model, builder: StageBuilder) -> None:
        self.model, self.builder = model, builder
        self._traces: Recent[Signature, _Trace] = Recent(4)
        self._sketches: Recent[Signature, list[Sketch]] = Recent(4)

    @user_code(False)
    def stage(self, call: Call) -> Stage | Aliases:
        """If the model needs several stages, this gives the aliases that it has found so far."""
        scope = SizeScope(call.symbols, call.names)
        with scope.active():
            trace = self._traces.get(call.signature)
            if trace is None or not scope.values.satisfy(trace.guards):
                try:
                    trace = self._trace(call, scope, _refuse)
                except ShapeError as error:
                    error.guards = list(scope.guards)
                    raise
                except _NeedsStages:
                    return equal_symbols(scope.guards)
            scope.guards = dict.fromkeys(trace.guards)
            with trace.graph.active():
                return self.builder.stage(trace.outputs, scope)

    @user_code(False)
    def validate(self, call: Call) -> None:
        """Raise any error that the model would give whatever its dynamic sizes are."""
        failure = None
        for guess in _GUESSES:
            scope = SizeScope([guess] * len(call.symbols), call.names)
            try:
                with scope.active():
                    self._trace(call, scope, _imitation)
            except (_NeedsStages, InputError):  # The model may refuse the guessed sizes.
                return
            except ShapeError as error:
                if not error.at_any_size:
                    return
                failure = failure or error
            else:
                return
        assert failure is not None
        raise failure

    @user_code(False)
    def sketch(self, call: Call) -> Sketch | None:
        """Builds nothing. None if the model's sizes or branches depend on its data."""
        scope, graph = SizeScope(call.symbols, call.names), Graph(_refuse)
        known = self._sketches.get(call.signature, [])
        if found := next((x for x in known if scope.values.satisfy(x.guards)), None):
            return found
        graph.repeat = _imitation
        try:
            with scope.active(), graph.active():
                found = Sketch(apply_model(self.model, call, {}), list(scope.guards))
        except _NeedsStages:
            return None
        self._sketches[call.signature] = [found, *known[:_MAX_SKETCHES]]
        return found

    def _trace(self, call: Call, scope: SizeScope, on_loop: Callable[[Loop], Results]) -> _Trace:
        loops: list[Loop] = []

        def repeat(loop: Loop) -> Results:
            loops.append(loop)
            return on_loop(loop)

        graph = Graph(_refuse, optional_kernels=self.builder.generator.optional_kernels)
        graph.repeat = repeat if self.builder.keeps_loops else None
        with graph.active():
            outputs = apply_model(self.model, call, {})
            if loops:
                raise _NeedsStages
            if aliases := equal_symbols(scope.guards):
                # Patterns match sizes by their form, so trace again with one name for each.
                outputs = apply_model(self.model, call, aliases)
            outputs = self.builder.simplified(outputs)
        graph.live_values, graph.repeat = tuple, None
        trace = self._traces[call.signature] = _Trace(graph, outputs, list(scope.guards))
        return trace


def _imitation(loop: Loop) -> Results:
    """Results of the right types from one trip, if its body leaves the types as they are."""
    trip = replace(loop, most=1).unrolled(constant(0))
    assert trip is not None
    pairs = zip(trip.state, loop.state, strict=True)
    steady = all(isinstance(x, Tensor) and sizes.same_shape(x.shape, y.shape) for x, y in pairs)
    if loop.most is None or not (steady and always_holds(trip.goes_on)):
        raise _NeedsStages
    shapes = [(x.dtype, x.shape) for x in trip.state]
    shapes += [(x.dtype, (loop.most, *x.shape[1:])) for x in trip.rows]
    unknown = [apply(Input(TensorType(*kind), -1)) for kind in shapes]
    return unknown[: len(loop.state)], unknown[len(loop.state) :]
