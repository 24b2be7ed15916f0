"""Goes along every way through a plan that a call's sizes allow, whatever its data may be.

A way ends at a size that only the data can tell. What follows is compiled for that size's value,
as a model is for the dynamic sizes of its inputs.
"""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from jitnn.ir.dtypes import BOOL
from jitnn.ir.index import Symbol, product
from jitnn.ir.plan import Branch, Choice, Join, LoopStart, Stage, TripEnd, Visit
from jitnn.ir.sizes import Guard, SizeValues
from jitnn.ir.terms import walk

_MOST_COPIES = 4
"""Of one part of the model, after ways that cannot join. Any more wait for a call to need them."""
_MOST_VISITS = 2
"""To one choice, with other sizes: a loop's first trip often differs from all that follow."""
_KEPT_REFUSALS = 256


class Guide(Protocol):
    """Goes through a plan for one call: a forecast, or the runtime with the call's data."""

    @property
    def symbols(self) -> Sequence[int]: ...

    @property
    def is_speculating(self) -> bool:
        """Whether it is at a place that the call may never come to."""

    def advance(self) -> Choice | None:
        """The next choice that has no stage for the call's sizes, if it meets one."""


class Place(NamedTuple):
    choice: Choice
    symbols: Sequence[int]
    is_certain: bool = False
    """Whether every call with these sizes comes here."""


class Forecast:
    def __init__(self, starts: Iterable[Place]) -> None:
        self._pending: list[tuple[int, bool, int, Place]] = []
        self._arrivals = itertools.count()
        self._seen: defaultdict[Choice, set[tuple[int, ...]]] = defaultdict(set)
        self.certain: list[Visit] = []
        self.visits: dict[Stage, Visit] = {}
        """The first to each stage on any way."""
        self.guards: list[Guard] = []
        """Sizes that satisfy these have the same stages, and the same refusals."""
        for start in starts:
            self._expect(start)

    @property
    def place(self) -> Place:
        """That of the choice which `advance` gave."""
        return self._pending[0][-1]

    @property
    def symbols(self) -> Sequence[int]:
        return self.place.symbols

    @property
    def is_speculating(self) -> bool:
        return not self.place.is_certain

    @property
    def is_decided(self) -> bool:
        """Whether the sizes alone tell the call's way, which is then `certain`."""
        return bool(self.certain) and self.certain[-1].stage.exit is None

    def advance(self) -> Choice | None:
        while self._pending:
            choice, symbols, is_certain = place = self.place
            if stage := choice.pick(symbols):
                heapq.heappop(self._pending)
                self._pass(place, stage)
                continue
            refusal = next(filter(SizeValues(symbols).satisfy, choice.refusals), None)
            if is_certain or refusal is None:
                return choice
            heapq.heappop(self._pending)
            self.guards += refusal
        return None

    def give_up(self, guards: Sequence[Guard]) -> None:
        """No stage can be built at this place, nor for other sizes that satisfy the guards."""
        refusals = heapq.heappop(self._pending)[-1].choice.refusals
        refusals[:] = [*refusals[1 - _KEPT_REFUSALS :], list(guards)]
        self.guards += guards

    def _expect(self, place: Place) -> None:
        choice, symbols, seen = place.choice, tuple(place.symbols), self._seen[place.choice]
        if not place.is_certain:
            is_new = symbols not in seen and len(seen) < _MOST_VISITS
            if not (is_new and choice.copies() <= _MOST_COPIES):
                return
        seen.add(symbols)
        # Sides and bodies come before what follows them, so that one trace builds them all.
        order = -len(choice.way()), choice.is_after, next(self._arrivals)
        heapq.heappush(self._pending, (*order, place))

    def _pass(self, place: Place, stage: Stage) -> None:
        _, symbols, is_certain = place
        visit = Visit(stage, symbols)
        self.visits.setdefault(stage, visit)
        self.certain += [visit] * is_certain
        self.guards += stage.guards
        match stage.exit:
            case Branch() as branch:
                dtype, shape = stage.outputs[0]
                if dtype == BOOL and SizeValues(symbols)(product(shape)) == 1:
                    self._expect(Place(branch.successor(b"\1"), symbols))
                    self._expect(Place(branch.successor(b"\0"), symbols))
            case Join(branch, (target, sizes)):
                outer = symbols[: branch.place[0].symbol_count]
                self._expect(Place(target, [*outer, *map(SizeValues(symbols), sizes)]))
            case LoopStart() as start:
                self._expect(Place(start.first_trip, [*symbols, 1], is_certain))
            case TripEnd() as end:
                self._end_trip(end, place)

    def _end_trip(self, end: TripEnd, place: Place) -> None:
        loop, size_of = end.loop, SizeValues(place.symbols)
        outer, trip = place.symbols[: loop.trip.number], size_of(loop.trip)
        is_last = loop.most is not None and size_of(loop.most) <= trip
        only_counts = loop.most is not None and not end.has_condition
        is_certain = place.is_certain and only_counts and end.repeats(place.choice)
        sizes = end.done.sizes
        varies = any(isinstance(x, Symbol) and x.number >= len(outer) for x in walk(sizes))
        may_end = end.has_condition or is_last or end.again.target in place.choice.way()
        if is_certain and loop.most is not None:
            at_last = SizeValues([*outer, size_of(loop.most)])
            self._expect(Place(end.done.target, [*outer, *map(at_last, sizes)], True))
        elif may_end and not varies:
            self._expect(Place(end.done.target, [*outer, *map(size_of, sizes)]))
        if trip == 1 and not is_last:
            self._expect(Place(end.again.target, [*outer, *map(size_of, end.again.sizes)]))
