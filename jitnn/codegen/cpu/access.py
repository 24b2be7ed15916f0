"""A `Load` or `Store` at a point, by the cheapest instructions that its stride allows."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from jitnn.codegen.cpu import memory
from jitnn.codegen.cpu.analysis import has_lookup, narrowest, run_pattern
from jitnn.codegen.cpu.arithmetic import stored_element
from jitnn.codegen.cpu.builder import Value, all_of, any_lane, join_lanes, least, select
from jitnn.ir.dtypes import BOOL
from jitnn.ir.kernel import Store
from jitnn.ir.scalar import Const, Holds, Load, Select
from jitnn.ir.terms import Term

if TYPE_CHECKING:
    from jitnn.codegen.cpu.point import Point


def is_padded_load(term: Term) -> bool:
    """Whether it is a load with a constant in place of its zero, as in max pooling."""
    if not isinstance(term, Select) or not isinstance(term.if_false, Const) or term.dtype == BOOL:
        return False
    test, x = term.condition, term.if_true
    return type(test) is Holds and type(x) is Load and set(x.when) == set(test.conditions)


def padded_load(point: Point, term: Select) -> Value:
    """Where all lanes agree, choosing an address costs less than choosing a vector.

    A row of one vector also chooses by the other conditions, whose masks then never change.
    """
    x, fill = term.if_true, point.value(term.if_false)
    assert isinstance(x, Load)
    if (lanes := point.lanes) and lanes.width <= memory.FILLED_LANES and x not in point.known:
        step, varying = point.step(x.offset), point.signs(x.when)[1]
        is_short = lanes.active == lanes.var.extent and 2 * lanes.width <= memory.FILLED_LANES
        if (step == 1 and not varying) or (step in (1, 2) and is_short):
            loaded = load(point, x, memory.filled(fill))
            return select(all_of(varying) < 0, loaded, fill) if varying else loaded
    return select(point.value(term.condition), point.value(x), fill)


def load(point: Point, term: Load, padding: Value | None = None) -> Value:
    element, changes = stored_element(term.dtype), term.buffer in point.frame.written
    step, (uniform, varying) = point.step(term.offset), point.signs(term.when)

    def start() -> Value:
        address = point.address(term.buffer, term.offset)
        if not uniform:
            return address
        outside = memory.zeros(point.function) if padding is None else padding
        return select(all_of(uniform), address, outside)

    if point.lanes is None or (step == 0 and not varying):
        return memory.read(start(), element, 1, changes)
    width, active = point.lanes.width, point.lanes.active
    masks = varying + point.in_range
    if step == 2:
        return _alternate(start(), element, width, all_of(masks) if masks else None, changes)
    if step is not None and isinstance(active, int) and not varying:
        if step == 1 or (step == -1 and not uniform):
            lowest = start().offset(0 if step == 1 else 1 - active, element)
            vector = memory.read(lowest, element, active, changes)
            if active == 1 or (step == 1 and active == width):
                return vector
            order = range(active) if step == 1 else reversed(range(active))
            return vector.shuffle([*order, *[active] * (width - active)], vector.like(0))
        apart = select(all_of(uniform), point.index(step), 0) if uniform else point.index(step)
        scalars = [
            memory.read(start().offset(apart * n, element), element, 1, changes)
            for n in range(active)
        ]
        return join_lanes(scalars + scalars[-1:] * (width - active), width)
    if step == 1:
        return memory.read_masked(start(), element, all_of(masks) < 0, changes)
    if step is None and isinstance(active, int) and point.lanes.aligned and not varying:
        picks = run_pattern(term.offset, point.lanes.var, width)[:active]
        if any(picks):
            vector = memory.read(start(), element, max(picks) + 1, changes)
            return vector.shuffle([*picks, *[0] * (width - active)])
    # Lanes that are off read the first element, which spares a branch for each lane.
    offsets = point.indices(term.offset, narrowest(term.buffer.size)).spread(width)
    if tests := uniform + ([all_of(masks) < 0] if masks else []):
        offsets = select(all_of(tests), offsets, 0)
    loaded = _gather(point, term, offsets, near=step is None and not masks)
    return select(all_of(tests), loaded, 0) if term.when else loaded


def _alternate(start: Value, element: str, width: int, signs: Value | None, changes: bool) -> Value:
    """Every other element, from two vectors that overlap by one so as to end with the last."""
    halves = []
    for shift in (0, width - 1):
        address = start.offset(shift, element)
        if signs is None:
            halves.append(memory.read(address, element, width, changes))
        else:
            picks = [width if (shift + n) % 2 else (shift + n) // 2 for n in range(width)]
            wanted = signs.shuffle(picks, signs.like(0)) < 0
            halves.append(memory.read_masked(address, element, wanted, changes))
    return halves[0].shuffle([2 * n + (2 * n >= width) for n in range(width)], halves[1])


def _gather(point: Point, term: Load, offsets: Value, near: bool) -> Value:
    """Offsets that may be `near` each other, as in a resize, are tried as a shuffle of one load."""
    f, element, width = point.function, stored_element(term.dtype), offsets.lanes
    base, changes = point.frame.addresses[term.buffer], term.buffer in point.frame.written

    def each(at: Value) -> Value:
        addresses = [base.offset(at.lane(n).resize("i64", False), element) for n in range(width)]
        return join_lanes([memory.read(x, element, 1, changes) for x in addresses], width)

    if changes or not near or term.dtype.itemsize != 4 or width != point.frame.machine.lanes:
        return each(offsets)
    result = [f.constant(0, element, width)]
    with f.inside(offsets.scope):
        last = point.index(term.buffer.size) - width
        start = f.lift(least(offsets.lane(0).resize("i64"), last))
        picks = offsets - start.resize(offsets.element)
        far = any_lane(picks.binary("icmp uge", width))
        if (too_small := last < 0) is not False:
            far |= too_small
        with f.when(far, result):
            result[0] = each(f.pin(offsets))
        with f.when(~far, result):
            window = memory.read(base.offset(start, element), element, width)
            picks = f.pin(picks).resize("i32")
            result[0] = join_lanes([window.lane(picks.lane(n)) for n in range(width)], width)
    return result[0]


def fetch(point: Point, term: Load | Store) -> None:
    """Prefetches a vector, if it is one or more whole cache lines."""
    if point.lanes and point.step(term.offset) == 1 and not has_lookup(term.offset):
        for line in range(point.lanes.width * term.buffer.dtype.itemsize // memory.LINE_BYTES):
            address = point.address(term.buffer, term.offset)
            memory.prefetch(address.offset(line * memory.LINE_BYTES, "i8"))


def store(point: Point, stores: Iterable[Store]) -> None:
    """Evaluates every value and offset, and then writes."""
    prepared = [(s, point.value(s.value), _destination(point, s)) for s in stores]
    for one, value, address in prepared:
        value = value.resize("i8", signed=False) if value.element == "i1" else value
        if point.lanes is None:
            memory.write(address, value)
            continue
        value, active = value.spread(point.lanes.width), point.lanes.active
        step = point.step(one.offset)
        if step is None or not isinstance(active, int):
            everywhere = point.function.constant(1, "i1", value.lanes)
            memory.write_masked(address, value, everywhere if point.mask is None else point.mask)
        elif step == 1:
            memory.write(address, value.part(0, active))
        else:
            for n in range(active):
                memory.write(address.offset(point.index(step) * n, value.element), value.lane(n))


def _destination(point: Point, one: Store) -> Value:
    """The first lane's address, or where that is not enough, every lane's."""
    step, lanes = point.step(one.offset), point.lanes
    if lanes is None or step == 1 or (step is not None and isinstance(lanes.active, int)):
        return point.address(one.buffer, one.offset)
    offsets = point.indices(one.offset, "i64").spread(lanes.width)
    return point.frame.addresses[one.buffer].offset(offsets, stored_element(one.buffer.dtype))
