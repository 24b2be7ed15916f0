"""An engine's plans, one for each signature, which it extends as calls bring new sizes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

from jitnn.compiler.forecast import Forecast, Guide, Place
from jitnn.compiler.plan_cache import PlanCache
from jitnn.ir.calls import Call, Signature
from jitnn.ir.errors import DeadlineError
from jitnn.ir.index import Symbol
from jitnn.ir.locks import TaskLock
from jitnn.ir.plan import Choice, Prepare, Stage
from jitnn.support.garbage import collecting_rarely
from jitnn.support.progress import progress
from jitnn.support.recent import Recent

if TYPE_CHECKING:
    from jitnn.compiler.tracing import StagedTrace
    from jitnn.compiler.whole import Sketch, WholeTracer

_MAX_SIGNATURES = 256
_MAX_LAUNCHES = 50_000
"""In one plan with control flow. One that branches on values that never repeat starts anew."""


@dataclass
class Planner:
    """Tracing, the passes and the generators are imported only once there is something to build."""

    make_tracer: Callable[[Planner], WholeTracer]
    open_store: Callable[[Planner], PlanCache | None]
    prepare: Prepare
    keep_wide: frozenset[str]
    keeps_loops: bool = True

    def __post_init__(self) -> None:
        self.calls: Recent[Call, None] = Recent(_MAX_SIGNATURES)
        """Those that needed a new plan. A saved engine is made to serve them."""
        self.plans: Recent[Signature, Choice] = Recent(_MAX_SIGNATURES)
        self.store = self.open_store(self)
        self._lock = TaskLock()
        self._aliases: Recent[Call, Mapping[Symbol, Symbol]] = Recent(_MAX_SIGNATURES)
        """Of calls that are known to need several stages."""
        self._foreseen: Recent[Call, None] = Recent(_MAX_SIGNATURES)

    @cached_property
    def tracer(self) -> WholeTracer:
        return self.make_tracer(self)

    @cached_property
    def unrolling(self) -> Planner:
        """A twin whose loops stay within a stage."""
        return dataclasses.replace(self, keeps_loops=False)

    @property
    def is_planning_here(self) -> bool:
        return self._lock.is_held_here

    def entry(self, call: Call) -> Choice:
        """The start of the call's plan."""
        if (entry := self.plans.get(call.signature)) is None:
            entry = self.plans[call.signature] = Choice(len(call.symbols))
        return entry

    def single_stage(self, call: Call) -> Stage | None:
        """The stage that does the whole call, built if need be. None if it takes several."""
        stage = self.entry(call).pick(call.symbols)
        if stage is None and call not in self._aliases:
            with self._lock.entered_once(), progress("planning"):
                stage = self.entry(call).pick(call.symbols) or self._first_stage(call)
        return stage if stage and stage.exit is None else None

    @collecting_rarely()
    def _first_stage(self, call: Call) -> Stage | None:
        self.calls[call], entry = None, self.entry(call)
        if self.store and (restored := self.store.restore(call, entry, self.prepare)):
            return restored
        built = self.tracer.stage(call)
        if not isinstance(built, Stage):
            self._aliases[call] = built
            return None
        self.tracer.builder.publish(entry, built)
        if self.store:
            self.store.store_soon(call, entry, built)
        return built

    def complete(self, call: Call) -> None:
        """Builds the plan for the call's sizes, unless it has done so lately."""
        if call not in self._foreseen:
            self.forecast(call)
            self._foreseen[call] = None

    def forecast(self, call: Call, reached: Sequence[Place] = ()) -> Forecast:
        """Builds every stage that the call's sizes allow, from its start and from `reached` on."""
        self.single_stage(call)
        return self._build_from(call, [Place(self.entry(call), call.symbols, True), *reached])

    def extend(self, call: Call, choice: Choice, guide: Guide) -> None:
        """Builds what follows `choice`, for sizes that only a running call could tell."""
        with self._adding(call, choice, guide) as trace:
            if trace is None:
                return
            self._run(trace, call)
        self._build_from(call, trace.built)

    def _build_from(self, call: Call, starts: Sequence[Place]) -> Forecast:
        forecast = Forecast(starts)
        while (choice := forecast.advance()) is not None:
            with self._adding(call, choice, forecast) as trace:
                if trace is None:
                    continue
                try:
                    self._run(trace, call)
                except Exception as error:  # Of any kind, since a model's own code may raise it.
                    if not forecast.is_speculating or isinstance(error, DeadlineError):
                        raise
                    forecast.give_up(trace.guards)
        return forecast

    @contextmanager
    def _adding(self, call: Call, choice: Choice, guide: Guide) -> Iterator[StagedTrace | None]:
        """Gives None if another thread has added the stage meanwhile."""
        from jitnn.compiler.tracing import StagedTrace

        with self._lock.entered_once(), progress("planning"):
            if choice.pick(guide.symbols) is not None:
                yield None
                return
            self.calls[call] = None
            yield StagedTrace(self.tracer.builder, choice, guide, call.names)
            entry = choice.way()[0]
            if sum(len(stage.kernels) + 1 for stage in entry.reachable()) > _MAX_LAUNCHES:
                self.plans.pop(call.signature, None)
            elif self.store and (first := entry.pick(call.symbols)):
                self.store.store_soon(call, entry, first)

    @collecting_rarely()
    def _run(self, trace: StagedTrace, call: Call) -> None:
        from jitnn.compiler.tracing import Diverted
        from jitnn.compiler.whole import apply_model

        with suppress(Diverted):
            model = partial(apply_model, self.tracer.model, call)
            trace.run(model, len(call.signature), self._aliases.get(call, {}))

    def validate(self, call: Call) -> None:
        if self.store and self.store.is_validated(call):
            return
        with progress("validating the model"):
            self.tracer.validate(call)
        if self.store:
            self.store.note_validated(call)

    def sketch(self, call: Call) -> Sketch | None:
        with self._lock.entered_once():
            return self.tracer.sketch(call)
