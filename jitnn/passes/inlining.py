"""Turns values into scalar expressions over one kernel's buffers."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from jitnn.ir import scalar as sc
from jitnn.ir.dtypes import F16, F32, I64, compute_type
from jitnn.ir.faults import Fault, IndexFault, OverflowFault, RuleFault
from jitnn.ir.graph import Operand, Point, Table
from jitnn.ir.index import Index, Size, never_negative, product
from jitnn.ir.kernel import Store
from jitnn.ir.plan import Role, Slot
from jitnn.ops import Tensor
from jitnn.ops.builder import SMALL, contents, uniform_value
from jitnn.ops.elementwise import Pointwise
from jitnn.ops.leaves import Constant, Input, Ramp
from jitnn.ops.state import Paged
from jitnn.ops.views import View
from jitnn.passes.layout import Storage, offset_in, row_major

_MAX_STEP = 1 << 16


def _as_ramp(value: Tensor) -> tuple[int, list[int]] | None:
    """The first element and each axis's step, for a small constant of evenly spaced integers."""
    if (
        not isinstance(value.op, Constant)
        or value.dtype != I64
        or not 2 < value.op.array.size <= SMALL
    ):
        return None
    array = value.op.array
    if not -_MAX_STEP <= array.min() <= array.max() <= _MAX_STEP:
        return None
    first = int(array.flat[0])
    steps = [int(array.take(min(n - 1, 1), a).flat[0]) - first for a, n in enumerate(array.shape)]
    is_even = np.array_equal(array, first + np.tensordot(steps, np.indices(array.shape), 1))
    return (first, steps) if is_even and any(steps) else None


def _is_positional(value: Tensor, depth: int = 6) -> bool:
    """A constant such as a causal mask, which is quicker to work out than to load."""
    if isinstance(value.op, Ramp) or _as_ramp(value):
        return True
    simple = isinstance(value.op, Pointwise) and value.op.cost == 1
    if not depth or not (isinstance(value.op, View) or simple):
        return False
    varying = [x for x in value.inputs if uniform_value(x) is None]
    return bool(varying) and all(_is_positional(x, depth - 1) for x in varying)


def _is_within(positions: Tensor, extent: Size) -> bool:
    """Whether they are constant, and none counts from the end or lies beyond it."""
    if not positions.is_constant or 0 in positions.shape:
        return False
    array = contents(positions)
    return bool(array.min() >= 0) and never_negative(extent - 1 - int(array.max()))


class Memory(dict[Tensor, Storage]):
    """Where each stored value of a plan lies. Inputs and constants get their place on demand."""

    def __init__(self) -> None:
        self.faults: dict[Fault, Slot] = {}
        self._states: dict[str, Slot] = {}

    def state(self, op: Paged) -> Slot:
        zeros, count = partial(np.zeros, op.capacity, op.dtype), product(op.capacity)
        slot = Slot(
            Role.WEIGHT, op.dtype, count, (op.key, op.capacity), zeros, is_state=True, name=op.key
        )
        return self._states.setdefault(op.key, slot)

    def holds(self, value: Tensor) -> bool:
        if value in self or isinstance(value.op, Input | Table):
            return True
        return value.is_constant and 0 not in value.shape and not _is_positional(value)

    def __missing__(self, value: Tensor) -> Storage:
        if isinstance(value.op, Input):
            slot = Slot(Role.INPUT, value.dtype, value.size, value.op.position)
        elif isinstance(value.op, Table) and not value.is_constant:
            slot = Slot(Role.TABLE, value.dtype, value.size, value.op)
        else:
            make = partial(contents, value)
            slot = Slot(Role.WEIGHT, value.dtype, value.size, value.fingerprint, make, value)
        self[value] = Storage(slot, offset_in(row_major(value.ndim), value.shape))
        return self[value]


class KernelBuilder:
    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.buffers: dict[Slot, sc.Buffer] = {}
        self.computed: dict[Tensor, sc.Scalar] = {}
        """The members of the kernel's group, each at its one point."""
        self.inlined: dict[Tensor, None] = {}
        self._elements: dict[tuple[int, Point, sc.Conditions], sc.Scalar] = {}

    def buffer(self, slot: Slot) -> sc.Buffer:
        kind = sc.ConstantBuffer if slot.role is Role.WEIGHT and not slot.is_state else sc.Buffer
        return self.buffers.setdefault(slot, kind(len(self.buffers), slot.dtype, slot.count))

    def fault(self, fault: Fault) -> sc.Buffer:
        return self.buffer(self.memory.faults.setdefault(fault, Slot(Role.FAULT, I64, 1, fault)))

    def operands(self, value: Tensor, when: sc.Conditions = ()) -> list[Operand]:
        return [Reader(self, x, value, when) for x in value.inputs]

    def store(self, slot: Slot, offset: Index, element: sc.Scalar) -> Store:
        return Store(self.buffer(slot), offset, sc.cast(element, slot.dtype))

    def element(self, value: Tensor, point: Point, when: sc.Conditions) -> sc.Scalar:
        if value in self.computed:
            return self.computed[value]
        key = (value.serial, point, when)
        if key not in self._elements:
            self._elements[key] = self._load_or_inline(value, point, when)
        return self._elements[key]

    def _load_or_inline(self, value: Tensor, point: Point, when: sc.Conditions) -> sc.Scalar:
        dtype, fill, needed = (
            compute_type(value.dtype),
            uniform_value(value),
            sc.open_conditions(when),
        )
        if needed is None or fill is not None:
            return sc.const(0 if fill is None else fill, dtype)
        if self.memory.holds(value):
            slot, offset = self.memory[value]
            return sc.cast(sc.load(self.buffer(slot), offset(point), needed), dtype)
        if isinstance(op := value.op, Paged):
            place = op.offset(self.operands(value, needed)[-1], point)
            return sc.cast(sc.load(self.buffer(self.memory.state(op)), place, needed), dtype)
        if ramp := _as_ramp(value):
            return sc.index_value(sum(map(operator.mul, point, ramp[1]), ramp[0]))
        self.inlined[value] = None
        return value.op.element(point, self.operands(value, needed))


class Reader(Operand):
    """`value` as an operand of `reader`, which is itself needed only `when`."""

    def __init__(
        self, builder: KernelBuilder, value: Tensor, reader: Tensor, when: sc.Conditions
    ) -> None:
        super().__init__(value)
        self.builder, self.value, self.reader, self.when = builder, value, reader, when

    def at(self, point: Sequence[Index], when: sc.Conditions = ()) -> sc.Scalar:
        return self.builder.element(self.value, tuple(point), self.when + when)

    def position(self, point: Sequence[Index], extent: Size) -> Index:
        position = sc.cast(self.at(point), I64)
        if isinstance(position, sc.Const | sc.IndexValue):
            index = sc.lookup(position, extent)
            if never_negative(index) and never_negative(extent - 1 - index):
                return index
        if _is_within(self.value, extent):
            return sc.lookup(position, extent)
        fault = self.builder.fault(IndexFault(self._operation, extent))
        return sc.lookup(sc.Checked(position, extent, fault, self.when), extent)

    def required(self, holds: sc.Scalar, rule: str) -> sc.Scalar:
        fault = self.builder.fault(RuleFault(self._operation, rule))
        return sc.Checked(sc.cast(sc.call("not", holds), I64), 1, fault, self.when)

    @property
    def _operation(self) -> str:
        return str(self.reader.origins[0]) if self.reader.origins else self.reader.op.name

    def narrowed(self, element: sc.Scalar, operation: str) -> sc.Scalar:
        if isinstance(element, sc.Cast) and element.operand.dtype == F16:
            return element
        return sc.cast(sc.Narrowed(element, self.builder.fault(OverflowFault(operation))), F32)


def renumbered(used: Sequence[sc.Buffer]) -> Mapping[sc.Buffer, sc.Buffer]:
    """Closes the gaps that buffers leave when simplification drops them."""
    moved = {b: b.moved_to(position) for position, b in enumerate(used)}
    return {old: new for old, new in moved.items() if old is not new}
