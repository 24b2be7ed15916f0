"""Finds the stages that serve a call, and builds them when no earlier call's guards hold."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jitnn.frontends.base import Model
from jitnn.ir.dtypes import Array
from jitnn.ir.errors import InputError, ShapeError
from jitnn.ir.graph import Shape, TensorType, topological
from jitnn.ir.index import Symbol
from jitnn.ir.kernel import Generator
from jitnn.ir.sizes import Guard, SizeScope, SizeValues, equal_symbols
from jitnn.ir.terms import substitute
from jitnn.ops import Tensor
from jitnn.ops.builder import Graph, apply
from jitnn.ops.leaves import Input
from jitnn.ops.state import Append
from jitnn.passes import pipeline
from jitnn.passes.rewrite import replace
from jitnn.runtime.division import divided
from jitnn.runtime.plan import PlannedKernel, Stage
from jitnn.runtime.recent import Recent

_MAX_SIGNATURES = 256
_MAX_SUCCESSORS = 64
_GUESSES = (64, 3, 1)
"""Values for the dynamic sizes, to validate a model with before any call."""

Signature = tuple[tuple[str, TensorType], ...]
"""The inputs of a call by name, with a `Symbol` for each dynamic size."""
RunStage = Callable[[Stage, Sequence[int], Sequence[Any]], Sequence[Array]]
Tune = Callable[[list[PlannedKernel], SizeValues], list[PlannedKernel]]
"""Gives the same launches with better programs, for a call of these sizes."""


class Call(NamedTuple):
    signature: Signature
    symbols: tuple[int, ...]
    names: tuple[str, ...]
    """The symbols' names."""


class Route(NamedTuple):
    """The stages of one call. All but the last have run."""

    stages: list[Stage]
    symbols: list[int]
    inputs: list[Any]
    """The call's inputs, and then what the earlier stages left for the later."""


class _Trace(NamedTuple):
    """A simplified graph with no probes. It serves several stages, whose tile choices differ."""

    graph: Graph
    outputs: list[Tensor]
    guards: list[Guard]


class _NeedsData(Exception):
    """Tracing cannot go on without a call's data."""


@dataclass
class Planner:
    model: Model
    generator: Generator
    settings: pipeline.Settings
    prepare: Callable[[Stage], None]
    run: RunStage
    tune: Tune | None = None

    def __post_init__(self) -> None:
        self.calls: Recent[Call, None] = Recent(_MAX_SIGNATURES)
        """Those that needed a new plan. A saved engine is made to serve them."""
        self._lock = threading.RLock()
        self._stages: Recent[Signature, list[Stage]] = Recent(_MAX_SIGNATURES)
        self._traces: Recent[Signature, _Trace] = Recent(4)

    def route(self, call: Call, inputs: Sequence[Any] | None) -> Route | None:
        """Without `inputs`, gives None for a model whose sizes depend on data."""
        route = self._follow(call, inputs)
        if route is None:
            first = _accepting(self._stages.get(call.signature, []), call.symbols)
            if inputs is None and first is not None and first.probe_gives_sizes is not None:
                return None
            with self._lock:
                route = self._follow(call, inputs) or self._build(call, inputs)
        return route

    def validate(self, call: Call) -> None:
        """Raise any error that the model would give whatever its dynamic sizes are."""
        failure = None
        for guess in _GUESSES:
            scope = SizeScope([guess] * len(call.symbols), call.names)
            try:
                with scope.active():
                    self._trace(call, scope, _refuse_data)
            except (_NeedsData, InputError):  # The model may refuse the guessed sizes.
                return
            except ShapeError as error:
                if not error.at_any_size:
                    return
                failure = failure or error
            else:
                return
        assert failure is not None
        raise failure

    def _follow(self, call: Call, inputs: Sequence[Any] | None) -> Route | None:
        route = Route([], list(call.symbols), list(inputs or ()))
        candidates = self._stages.get(call.signature, [])
        while (stage := _accepting(candidates, route.symbols)) is not None:
            route.stages.append(stage)
            if stage.probe_gives_sizes is None:
                return route
            if inputs is None:
                return None
            candidates = stage.successors.get(self._probe(stage, route)[0], [])
        return None

    def _probe(self, stage: Stage, route: Route) -> tuple[Hashable, Array]:
        """Run a stage. Gives what chooses its successor, and the probe as tracing sees it."""
        probe, *carried = self.run(stage, route.symbols, route.inputs)
        route.inputs.extend(carried)
        if not stage.probe_gives_sizes:
            return (probe.shape, probe.tobytes()), probe
        entries = probe.astype(object)
        for position, size in enumerate(probe.flat):
            if size >= 1:
                entries.flat[position] = Symbol(len(route.symbols))
                route.symbols.append(int(size))
        return tuple(entries.flat), entries

    def _trace(self, call: Call, scope: SizeScope, read: Callable[[Tensor, bool], Array]) -> _Trace:
        graph = Graph(read)
        with graph.active():
            outputs = self._apply_model(call)
            if aliases := equal_symbols(scope.guards):
                # Patterns match sizes by their form, so trace again with one name for each.
                outputs = self._apply_model(call, aliases)
            outputs = pipeline.simplify(outputs, self.settings)
        graph.read_data, graph.live_values = _refuse_data, tuple
        trace = self._traces[call.signature] = _Trace(graph, outputs, list(scope.guards))
        return trace

    def _apply_model(
        self, call: Call, aliases: Mapping[Symbol, Symbol] | None = None
    ) -> Sequence[Tensor]:
        inputs = {}
        for position, (name, (dtype, shape)) in enumerate(call.signature):
            inputs[name] = apply(
                Input(TensorType(dtype, substitute(shape, aliases or {})), position)
            )
        return self.model.trace(inputs)

    def _build(self, call: Call, inputs: Sequence[Any] | None) -> Route | None:
        route = Route([], list(call.symbols), list(inputs or ()))
        scope = SizeScope(route.symbols, call.names)
        candidates = self._stages.get(call.signature, [])
        self._stages[call.signature], self.calls[call] = candidates, None
        with scope.active():
            trace = self._traces.get(call.signature)
            if trace is None or not scope.values.satisfy(trace.guards):
                scope.guards.clear()
                try:
                    trace = self._trace(call, scope, _refuse_data)
                except ShapeError as error:
                    error.guards = list(scope.guards)
                    raise
                except _NeedsData:
                    return (
                        None if inputs is None else self._build_in_stages(call, route, candidates)
                    )
            scope.guards = dict.fromkeys(trace.guards)
            with trace.graph.active():
                candidates.append(self._stage(trace.outputs, scope))
        route.stages.append(candidates[-1])
        return route

    def _build_in_stages(self, call: Call, route: Route, candidates: list[Stage]) -> Route:
        """Trace the model while running it, up to each value whose contents the trace asks for."""
        scope = SizeScope(route.symbols, call.names)
        carried: dict[Tensor, Tensor] = {}
        answers: dict[tuple[int, bool], Array] = {}

        def stage_for(outputs: Sequence[Tensor], probe_gives_sizes: bool | None) -> Stage:
            stage = _accepting(candidates, route.symbols)
            if stage is None:
                simplified = pipeline.simplify(replace(outputs, carried), self.settings)
                stage = self._stage(simplified, scope)
                stage.probe_gives_sizes = probe_gives_sizes
                stage.successors = Recent(_MAX_SUCCESSORS)
                candidates.append(stage)
            scope.guards.clear()
            route.stages.append(stage)
            return stage

        def read(probe: Tensor, as_sizes: bool) -> Array:
            nonlocal candidates
            if (probe.serial, as_sizes) not in answers:
                kept = _worth_carrying(probe, graph.live_values(), carried)
                stage = stage_for([probe, *kept], as_sizes)
                for position, value in enumerate(kept, len(route.inputs)):
                    carried[value] = apply(Input(TensorType(value.dtype, value.shape), position))
                choice, answers[probe.serial, as_sizes] = self._probe(stage, route)
                candidates = stage.successors[choice] = stage.successors.get(choice, [])
            return answers[probe.serial, as_sizes]

        graph = Graph(read)
        with scope.active(), graph.active():
            stage_for(self._apply_model(call), None)
        return route

    def _stage(self, outputs: Sequence[Tensor], scope: SizeScope) -> Stage:
        steps = divided(pipeline.lower(outputs, self.generator, self.settings), self.generator)
        programs = dict.fromkeys((step.kernel, step.name) for step in steps)
        generated = {key: self.generator.generate(*key) for key in programs}
        kernels = [PlannedKernel(step, generated[step.kernel, step.name]) for step in steps]
        if self.tune is not None:
            kernels = self.tune(kernels, scope.values)
        returned = [TensorType(x.dtype, x.shape) for x in outputs if not isinstance(x.op, Append)]
        stage = Stage(kernels, returned, list(scope.guards))
        self.prepare(stage)
        return stage


def _refuse_data(value: Tensor, as_sizes: bool) -> Array:
    raise _NeedsData


def _accepting(stages: Sequence[Stage], symbols: Sequence[int]) -> Stage | None:
    values = SizeValues(symbols)
    return next((stage for stage in stages if values.satisfy(stage.guards)), None)


def _worth_carrying(
    probe: Tensor, live: Sequence[Tensor], carried: Mapping[Tensor, Tensor]
) -> list[Tensor]:
    """What is computed on the way to the probe, and is needed again afterwards."""

    def is_new(value: Tensor) -> bool:
        return value.needs_kernel and bool(value.inputs) and value not in carried

    computed = set(filter(is_new, topological([probe], is_new)))
    reached = topological(live, lambda value: is_new(value) and value not in computed)
    return sorted((value for value in reached if value in computed), key=lambda v: v.serial)


def symbolic_call(
    inputs: Sequence[tuple[str, np.dtype[Any], Sequence[int], Sequence[int | str]]],
) -> Call:
    """From each input's name, type, shape and declared shape.

    Sizes share a symbol if they have the same name and value. An empty axis is static.
    """
    symbols: dict[tuple[str, int], Symbol] = {}

    def symbolic(shape: Sequence[int], declared: Sequence[int | str]) -> Shape:
        return tuple(
            symbols.setdefault((name, size), Symbol(len(symbols)))
            if isinstance(name, str) and size
            else size
            for size, name in zip(shape, declared, strict=True)
        )

    signature = tuple(
        (name, TensorType(dtype, symbolic(shape, declared)))
        for name, dtype, shape, declared in inputs
    )
    return Call(signature, tuple(size for _, size in symbols), tuple(name for name, _ in symbols))
