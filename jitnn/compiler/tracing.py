"""Traces a model with control flow, and cuts it into stages where data decides what follows.

A trace starts at the model's inputs, follows the stages that exist up to a choice that has none for
the current sizes, and adds one. It then asks its guide which choice is needed next, and carries on
if that lies ahead.

Each side of the first branch on a way has its own copy of all that follows, which fuses with the
side and needs no copy of its results. The sides of any later branch join again, so that a chain of
branches costs no more than twice its length.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from jitnn.compiler.forecast import Guide, Place
from jitnn.compiler.in_place import update_in_place
from jitnn.compiler.stages import StageBuilder
from jitnn.ir import sizes
from jitnn.ir.dtypes import BOOL, I64, Array
from jitnn.ir.errors import ShapeError, UnsupportedError
from jitnn.ir.graph import TensorType, topological
from jitnn.ir.index import Size, Symbol
from jitnn.ir.plan import (
    Branch,
    Carried,
    Choice,
    Edge,
    Join,
    LoopStart,
    ReadSizes,
    Stage,
    TripEnd,
)
from jitnn.ir.sizes import Guard, SizeScope, SizeValues
from jitnn.ir.terms import walk
from jitnn.ops import Tensor
from jitnn.ops.builder import Graph, apply
from jitnn.ops.dynamic import user_code
from jitnn.ops.elementwise import cast
from jitnn.ops.leaves import Input, TripNumber
from jitnn.ops.loops import Loop, Results, always_holds
from jitnn.ops.views import Slice
from jitnn.passes.rewrite import attributed_to, replace

_BATCHES = (16, 4)
"""On a GPU, a small body that only counts also gets stages that make this many trips at once."""
_SMALL_BODY = 12
"""In launches."""
_MOST_SPECULATIVE_TRIPS = 256
"""That a trace unrolls for places that no call may come to. More wait for a call that does."""


class Diverted(BaseException):
    """Ends a trace that its guide has left. A model's own code must not catch it."""


@dataclasses.dataclass
class _Frame:
    """The model's own graph, that of one trip of a loop, or a side of a branch in either."""

    graph: Graph
    registers: int
    """How many are in use."""
    carried: dict[Tensor, Tensor]
    """Values that earlier stages have left in registers, and the inputs that stand for them."""
    answers: dict[tuple[int, bool], Array]

    def inner(self, graph: Graph, registers: int) -> _Frame:
        return _Frame(graph, registers, dict(self.carried), dict(self.answers))


class StagedTrace:
    def __init__(
        self, builder: StageBuilder, wanted: Choice, guide: Guide, names: Sequence[str]
    ) -> None:
        self._builder, self._guide = builder, guide
        self._way, self._depth = wanted.way(), 0
        self._scope = SizeScope(guide.symbols, names)
        self._speculative_trips = 0
        self.built: list[Place] = []
        """Where it has added stages."""

    @property
    def guards(self) -> list[Guard]:
        """Those of the stage that it is building."""
        return list(self._scope.guards)

    @user_code(False)
    def run(
        self,
        apply_model: Callable[[Mapping[Symbol, Symbol]], Sequence[Tensor]],
        input_count: int,
        aliases: Mapping[Symbol, Symbol],
    ) -> None:
        """`aliases` serve if the first stage is new. Otherwise it has its own."""
        first = self._existing()
        self._aliases = aliases if first is None else first.aliases
        self._frame = _Frame(self._graph(0), input_count, {}, {})
        with self._scope.active(), self._frame.graph.active():
            for symbol, alias in self._aliases.items():
                sizes.equal(symbol, alias)
            try:
                self._publish(self._new_stage(apply_model(self._aliases)))
            except ShapeError as error:
                passed = (x.after[1] for x in self._way[: self._depth + 1] if x.after)
                error.guards = [*(g for stage in passed for g in stage.guards), *self._scope.guards]
                raise

    def _graph(self, first_serial: int) -> Graph:
        graph = Graph(self._read, first_serial, self._builder.generator.optional_kernels)
        graph.branch = self._branch
        graph.repeat = self._repeat if self._builder.keeps_loops else None
        graph.before_unrolled_trip = self._count_trip
        return graph

    def _count_trip(self) -> None:
        self._speculative_trips += self._guide.is_speculating and self._existing() is None
        if self._speculative_trips > _MOST_SPECULATIVE_TRIPS:
            raise UnsupportedError("the loop is too long to unroll ahead of a call")

    # The way through the plan

    @property
    def _choice(self) -> Choice:
        return self._way[self._depth]

    def _existing(self) -> Stage | None:
        ahead = self._way[self._depth + 1 : self._depth + 2]
        return ahead[0].after[1] if ahead and ahead[0].after else None

    def _new_stage(self, outputs: Sequence[Tensor]) -> Stage:
        simplified = self._builder.simplified(replace(outputs, self._frame.carried))
        stage = self._builder.stage(simplified, self._scope)
        stage.registers = range(self._frame.registers, self._frame.registers + len(outputs))
        stage.aliases = self._aliases
        return stage

    def _publish(self, stage: Stage) -> None:
        assert self._scope.values.satisfy(stage.guards)  # Or the call would ask for it for ever.
        self._builder.publish(self._choice, stage)
        self.built.append(Place(self._choice, self._scope.values.symbols))

    def _go_past(self, stage: Stage) -> Choice:
        self._scope.guards.clear()
        if self._existing() is None:
            missing, here = self._guide.advance(), self._way[: self._depth + 1]
            self._way = [] if missing is None else missing.way()
            if self._way[: len(here)] != here or self._existing() is not stage:
                raise Diverted
            self._scope.values = SizeValues(self._guide.symbols)
        self._depth += 1
        return self._choice

    def _inputs(self, types: Sequence[Tensor | TensorType], first: int) -> list[Tensor]:
        numbered = enumerate(types, first)
        return [apply(Input(TensorType(x.dtype, x.shape), register)) for register, x in numbered]

    def _worth_carrying(self, wanted: Sequence[Tensor], also: Sequence[Tensor]) -> list[Tensor]:
        """What is computed on the way to the wanted values, and is needed again afterwards."""
        is_new = partial(_is_new, carried=self._frame.carried)
        computed = set(filter(is_new, topological(wanted, is_new)))
        live = [*self._frame.graph.live_values(), *also]
        reached = topological(live, lambda value: is_new(value) and value not in computed)
        return [value for value in reached if value in computed]

    def _carry(self, values: Sequence[Tensor], first: int) -> None:
        self._frame.carried.update(zip(values, self._inputs(values, first), strict=True))

    # Branches and sizes

    def _cut(self, value: Tensor, as_sizes: bool, rejoins: bool = False) -> Stage:
        """The stage that ends with the value that decides."""
        frame = self._frame
        # Otherwise a side and what follows the join could both compute the same value.
        live = frame.graph.live_values() if rejoins else ()
        kept = self._worth_carrying([value, *live], ())
        if (stage := self._existing()) is None:
            with attributed_to(value.origins):
                probe = cast(value, I64) if as_sizes else value
            stage = self._new_stage([probe, *kept])
            place = self._choice, stage
            stage.exit = ReadSizes(place) if as_sizes else Branch(place, rejoins)
            self._publish(stage)
        self._carry(kept, frame.registers + 1)
        frame.registers += 1 + len(kept)
        return stage

    def _read(self, value: Tensor, as_sizes: bool) -> Array:
        frame = self._frame
        if (value.serial, as_sizes) in frame.answers:
            return frame.answers[value.serial, as_sizes]
        shape, stage = tuple(map(sizes.fixed, value.shape)), self._cut(value, as_sizes)
        symbols = map(Symbol, range(self._choice.symbol_count, 1 << 62))
        answer = self._go_past(stage).answer
        if as_sizes:
            found = np.array([next(symbols) if x is None else x for x in answer], object)
        else:
            found = np.frombuffer(answer, value.dtype)
        return frame.answers.setdefault((value.serial, as_sizes), found.reshape(shape))

    def _branch(self, condition: Tensor, side: Callable[[bool], Sequence[Any]]) -> Sequence[Any]:
        with attributed_to(condition.origins):
            condition = cast(condition, BOOL)
        frame, key = self._frame, (condition.serial, False)
        passed = (x.after[1].exit for x in self._way[: self._depth + 1] if x.after)
        if key in frame.answers or not any(isinstance(x, Branch) for x in passed):
            return side(self._read(condition, False).item())
        stage, depth = self._cut(condition, False, rejoins=True), self._depth
        branch = stage.exit
        assert isinstance(branch, Branch)
        while not (choice := self._go_past(stage)).is_after:
            self._frame = frame.inner(frame.graph, frame.registers)
            holds = np.frombuffer(choice.answer, BOOL).reshape((1,) * condition.ndim)
            self._frame.answers[key], roll_back = holds, frame.graph.checkpoint()
            results = side(holds.item())
            branch.rejoins &= _are_tensors(results)
            if not branch.rejoins:
                return results
            self._join(branch, results)
            roll_back()
            self._frame, self._depth, self._way = frame, depth, self._way[: depth + 1]
        first, frame.registers = frame.registers, frame.registers + len(choice.answer.types)
        return self._inputs(choice.answer.types, first)

    def _join(self, branch: Branch, results: Sequence[Tensor]) -> None:
        stage, outer = self._new_stage(results), branch.place[0].symbol_count
        fresh = _FreshSymbols(outer, outer)
        types = tuple(map(fresh.generalised, stage.outputs, stage.outputs))
        target = branch.successor(Carried(types, True), len(fresh))
        stage.exit = Join(branch, Edge(target, tuple(fresh)))
        self._publish(stage)

    # Loops

    def _repeat(self, loop: Loop) -> Results:
        frame = self._frame
        reads = [*loop.scanned, *(x for x in loop.reads if isinstance(x, Tensor))]
        kept = self._worth_carrying([*loop.state, *reads], reads)
        first = frame.registers + len(kept)
        state = range(first, first + len(loop.state))
        if (stage := self._existing()) is None:
            stage = self._new_stage([*kept, *loop.state])
            limits = not loop.scanned, loop.has_call_timeout, loop.late
            place = self._choice, stage
            stage.exit = LoopStart(place, " ".join(loop.name), loop.most, state, *limits)
            self._publish(stage)
        assert isinstance(stage.exit, LoopStart)
        self._carry(kept, frame.registers)
        depth = self._depth
        while not (answer := self._go_past(stage).answer).is_after:
            graph = self._graph(frame.graph.next_serial())
            graph.origins = frame.graph.origins
            self._frame = frame.inner(graph, state.stop)
            with graph.active():
                self._trip(loop, stage.exit, answer.types)
            self._frame, self._depth, self._way = frame, depth, self._way[: depth + 1]
        frame.registers = first + len(answer.types)
        results = self._inputs(answer.types, first)
        return results[: len(state)], results[len(state) :]

    def _trip(self, loop: Loop, start: LoopStart, types: Sequence[TensorType]) -> None:
        first = self._choice
        stage = self._last_stage_of_trips(loop, start, types, 1)
        end = stage.exit
        assert isinstance(end, TripEnd)
        # A state that doubles with each trip would double a batch's code too.
        is_steady = self._choice is first and end.repeats(first) and not end.has_condition
        if not self._builder.settings.is_gpu:
            stage = update_in_place(stage)
        elif is_steady and loop.most is not None and len(stage.kernels) <= _SMALL_BODY:
            for trips in _BATCHES:
                if not isinstance(loop.most, int) or trips <= loop.most:
                    end.batches.append(self._last_stage_of_trips(loop, start, types, trips))
                    self._builder.prepare(end.batches[-1], False)
        self._publish(stage)

    def _last_stage_of_trips(
        self, loop: Loop, start: LoopStart, types: Sequence[TensorType], trips: int
    ) -> Stage:
        state, done = self._inputs(types, start.state.start), start.trip - 1
        with loop.own_work():
            number = apply(TripNumber(TensorType(I64, ()), done))
            scanned = [apply(Slice(0, done, 1, trips), x) for x in loop.scanned]
        made = dataclasses.replace(loop, state=state, most=trips, scanned=scanned).unrolled(number)
        assert made is not None
        with loop.own_work():
            goes_on = [] if always_holds(made.goes_on) else [made.goes_on]
            condition = [x.reshape(()) for x in goes_on if x is not None]
            state = list(map(_spelled_like, made.state, state))
        stage = self._new_stage([*condition, *state, *made.rows])

        following = start.trip + trips
        fresh = _FreshSymbols(start.trip.number, start.trip.number + 1)
        after = stage.outputs[len(condition) :]
        again = tuple(map(fresh.generalised, types, after))
        next_trip = start.successor(Carried(again, False), 1 + len(fresh))
        length = following - 1 if condition or loop.most is None else loop.most
        stacked = [TensorType(x.dtype, (length, *x.shape[1:])) for x in after[len(types) :]]
        last = _FreshSymbols(start.trip.number, start.trip.number)
        results = (*map(last.generalised, types, after), *map(last.generalised, stacked, stacked))
        afterwards = start.successor(Carried(results, True), len(last))
        edges = Edge(next_trip, (following, *fresh)), Edge(afterwards, tuple(last))
        stage.exit = TripEnd(start, trips, bool(condition), *edges)
        return stage


class _FreshSymbols(dict[Size, Symbol]):
    """Stand for sizes that change from trip to trip, or that only one side of a branch knows."""

    def __init__(self, from_outside: int, first: int) -> None:
        self._from_outside, self._first = from_outside, first

    def generalised(self, before: TensorType, after: TensorType) -> TensorType:
        """An axis keeps its size if that is unchanged, and depends only on earlier symbols."""
        same_rank = len(before.shape) == len(after.shape)
        shape = list(after.shape)
        for axis, size in enumerate(shape):
            own = any(
                isinstance(x, Symbol) and x.number >= self._from_outside for x in walk([size])
            )
            if size != 0 and (own or not same_rank or before.shape[axis] != size):
                shape[axis] = self.setdefault(size, Symbol(self._first + len(self)))
        return TensorType(after.dtype, tuple(shape))


def _spelled_like(new: object, old: Tensor) -> Tensor:
    if not isinstance(new, Tensor):
        raise ShapeError(f"its body must give a tensor for the state {old!r}")
    return new.reshape(old.shape) if sizes.same_shape(new.shape, old.shape) else new


def _are_tensors(results: object) -> bool:
    return isinstance(results, list | tuple) and all(isinstance(x, Tensor) for x in results)


def _is_new(value: Tensor, carried: Mapping[Tensor, Tensor]) -> bool:
    return value.needs_kernel and bool(value.inputs) and value not in carried
