"""The schedules of the kernels that go through a row in the order of its keys."""

from __future__ import annotations

from jitnn.codegen.cpu.analysis import cost, task_count
from jitnn.codegen.cpu.bitonic import Sorter, tags
from jitnn.codegen.cpu.builder import Value, all_of, any_lane
from jitnn.codegen.cpu.frame import Frame
from jitnn.codegen.cpu.loops import shared_points
from jitnn.codegen.cpu.memory import read, write
from jitnn.codegen.cpu.point import Point
from jitnn.ir import sizes
from jitnn.ir.index import Size
from jitnn.ir.kernel import LONGEST_SORT, MOST_BOXES, POSITION, SortKernel, SuppressionKernel

_SORTING_COST = 150
"""Of a vector of keys, in a row of a few hundred."""
_VISITING_COST = 800
"""Of a vector's worth of boxes that are kept."""
_USUAL_BOXES = 1 << 15
_GROWTH_BITS = 2
"""When the best candidates do not fill a row, four times as many are sorted."""


def _tags(point: Point, kernel: SortKernel) -> Value:
    keys = point.value(kernel.key).spread(point.frame.machine.lanes)
    return tags(keys, point.indices(kernel.place, "i64"))


def sort_kernel(frame: Frame, kernel: SortKernel) -> Size:
    lanes, length = frame.machine.lanes, kernel.place.extent
    sorter = Sorter(frame, length if isinstance(length, int) else LONGEST_SORT)
    for row in shared_points(frame, [kernel.row], [1]):
        for at in row.sweep(kernel.place, lanes):
            sorter.put(at.index(kernel.place), _tags(at, kernel))
        sorter.sort(row.index(length), row.index(kernel.rank.extent))
        for at in row.sweep(kernel.rank, lanes):
            at.given({POSITION: sorter.positions(at.index(kernel.rank), lanes)}).store(
                kernel.stores
            )
    return task_count(kernel.row.extent * length * (cost([kernel.key]) + _SORTING_COST), lanes)


class Suppression:
    def __init__(self, frame: Frame, kernel: SuppressionKernel) -> None:
        self.frame, self.kernel, self.lanes = frame, kernel, frame.machine.lanes
        boxes, limit = kernel.place.extent, kernel.rank.extent
        if not isinstance(boxes, int):
            boxes = _USUAL_BOXES if sizes.at_most(boxes, _USUAL_BOXES) else MOST_BOXES
        room = (limit if isinstance(limit, int) else boxes) + self.lanes
        self.sorter = Sorter(frame, boxes)
        self.kept_features = [frame.scratch(room) for _ in kernel.features]

    def emit(self) -> Size:
        f, kernel = self.frame.function, self.kernel
        for row in shared_points(self.frame, [kernel.row], [1]):
            count, limit = self._collect(row), row.index(kernel.rank.extent)
            state = [f.constant(0), f.constant(0)]
            with f.loop(0, MOST_BOXES.bit_length() + 1, _GROWTH_BITS, state) as shift:  # noqa: SIM117
                with f.when((state[0] < limit) & (state[1] < count), state):
                    ready = self.sorter.sort(count, f.lift(limit + limit // 4) << shift)
                    kept = state[:1]
                    with f.loop(state[1], ready, 1, kept) as turn, f.when(kept[0] < limit, kept):
                        self._visit(row, self.sorter.positions(turn), kept)
                    state[:] = kept[0], ready
            for at in row.sweep(kernel.rank, self.lanes, state[0], aligned=False):
                at.given({POSITION: f.constant(-1, "i32")}).store(kernel.stores)
        work = kernel.place.extent * cost([kernel.candidate]) + kernel.rank.extent * _VISITING_COST
        return task_count(kernel.row.extent * work, self.lanes)

    def _collect(self, row: Point) -> Value:
        """Gives the sorter the row's candidates, and counts them."""
        f, count = row.function, [row.function.constant(0)]
        for at in row.sweep(self.kernel.place, self.lanes, values=count):
            tests = [at.value(self.kernel.candidate).spread(self.lanes), at.mask]
            chosen = all_of(x for x in tests if x is not None)
            with f.when(any_lane(chosen), count):
                here = at.at({self.kernel.place: f.pin(at.index(self.kernel.place))})
                tagged = _tags(here, self.kernel)
                bits = f.emit(f"i{self.lanes}", 1, f"bitcast {chosen} to i{self.lanes}")
                bits = bits.convert("zext", "i64")
                for lane in range(self.lanes):  # The next tag overwrites one that is not chosen.
                    self.sorter.put(count[0], tagged.lane(lane))
                    count[0] += bits >> lane & 1
        return count[0]

    def _visit(self, row: Point, position: Value, kept: list[Value]) -> None:
        """Keeps a candidate, and counts it, unless it clashes with one that is kept."""
        f, kernel = row.function, self.kernel
        box = row.at({kernel.place: position.resize("i64")})
        own = {x: box.value(x) for x in kernel.features}
        clashes = [f.constant(0, "i1", self.lanes)]
        with f.loop(0, kept[0], self.lanes, clashes) as first:
            others = (read(x.offset(first), "float", self.lanes) for x in self.kept_features)
            known = own | dict(zip(kernel.kept_features, others, strict=True))
            clashes[0] |= box.given(known).value(kernel.clashes)
        with f.when(~any_lane(clashes[0]), kept):
            for address, x in zip(self.kept_features, kernel.features, strict=True):
                # Copies of the last box fill the last vector, which then needs no mask.
                write(address.offset(kept[0]), own[x].spread(self.lanes))
            row.at({kernel.rank: kept[0]}).given({POSITION: position}).store(kernel.stores)
            kept[0] += 1
