"""Turns kernel groups into loop kernels over slots of memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from jitnn.ir import scalar as sc
from jitnn.ir import sizes
from jitnn.ir.dtypes import FLOAT8S, HALVES, Array, DType
from jitnn.ir.graph import Point, broadcast_point, topological
from jitnn.ir.index import Index, Var, flatten, free_variables, product, unflatten
from jitnn.ir.kernel import (
    ACCUMULATOR,
    CHUNK,
    AttentionKernel,
    ChunkStore,
    Kernel,
    MapKernel,
    MatmulKernel,
    RowKernel,
    SerialKernel,
    Store,
    WeightLayout,
    accumulator_for,
)
from jitnn.ir.names import result_name, suffixed
from jitnn.ir.plan import Role, Slot, Step
from jitnn.ir.terms import substitute, walk
from jitnn.ops import Tensor
from jitnn.ops.attend import Attention
from jitnn.ops.barriers import Barrier
from jitnn.ops.builder import contents
from jitnn.ops.elementwise import Cast
from jitnn.ops.indexing import Sequential
from jitnn.ops.native import Native
from jitnn.ops.products import Contraction, Matmul
from jitnn.ops.state import Append
from jitnn.ops.statistics import ChunkSums
from jitnn.ops.views import (
    ROW_MAJOR,
    Bijection,
    Concat,
    Copy,
    Pad,
    Slice,
    Transpose,
    View,
    replaced,
)
from jitnn.ops.windows import Conv, Unfold
from jitnn.passes import layout
from jitnn.passes.coded_weights import coded_element
from jitnn.passes.groups import Group, Kind, Partition
from jitnn.passes.index_ranges import within_int64
from jitnn.passes.inlining import KernelBuilder, Memory, Reader, renumbered
from jitnn.passes.layout import Order, Storage
from jitnn.passes.reasons import named
from jitnn.passes.storage_rules import MIN_CHANNELS

_SHORT_ROW = 16
"""A sum of up to this many elements is left to one thread."""


@dataclass
class Lowering:
    partition: Partition
    weight_layout: Callable[[DType, int, int, int], WeightLayout]
    precision: str | None

    def run(self, outputs: Sequence[Tensor]) -> list[Step]:
        """The outputs are distinct, computed values."""
        self.memory = Memory()
        self.outputs = {value: position for position, value in enumerate(outputs)}
        return [step for group in self.partition.groups for step in self._lower(group)]

    def _lower(self, group: Group) -> list[Step]:
        if group.kind is Kind.SERIAL:
            return self._serial(group)
        builder = KernelBuilder(self.memory)
        build = {Kind.MATMUL: self._matmul, Kind.ATTENTION: self._attention}
        return [self._step(group, builder, build.get(group.kind, self._loops)(group, builder))]

    def _step(self, group: Group, builder: KernelBuilder, kernel: Kernel) -> Step:
        slots = {buffer: slot for slot, buffer in builder.buffers.items()}
        inlined = (value for value in builder.inlined if not isinstance(value.op, Barrier))
        values = sorted({*inlined, *group.members}, key=lambda value: value.serial)
        origins = sorted({o for value in values for o in value.origins}, key=lambda o: o.order)
        kernel = within_int64(kernel, str(origins[-1]) if origins else group.anchor.op.name)
        used = kernel.buffers
        computing = [value for value in group.members if not isinstance(value.op, View)]
        names = dict.fromkeys(value.op.name for value in computing)
        refusals = dict.fromkeys(
            f"{named(value)}: {reason}"
            for value, reason in group.refusals
            if value is group.anchor or not any(value is member for member in group.members)
        )
        kernel = substitute(kernel, moved) if (moved := renumbered(used)) else kernel
        name = "_".join(["k", *list(names)[:5]] if names else ["k", "copy"])
        own = [slots[buffer] for buffer in used]
        return Step(name, kernel, own, origins, [*refusals], at_barrier=group.at_barrier)

    # Storage

    def _convolution_order(self, value: Tensor) -> Order | None:
        """The order that makes it channels-last for a convolution that reads it through views."""
        for reader in self.partition.readers[value]:
            if reader.inputs[0] is not value:
                continue
            if isinstance(reader.op, Conv):
                is_narrow = isinstance(value.shape[1], int) and value.shape[1] < MIN_CHANNELS
                suits = isinstance(value.op, Copy) or not is_narrow
                return layout.channels_last(value.ndim) if suits else None
            shows = isinstance(reader.op, Pad | Unfold | Slice | Transpose | Barrier)
            if shows and (order := self._convolution_order(reader)):
                axes = reader.op.axes if isinstance(reader.op, Transpose) else range(value.ndim)
                return tuple(axes[axis] for axis in order)
        return None

    def _ordered(self, value: Tensor, order: Order) -> Storage:
        position = self.outputs.get(value)
        role = Role.TEMPORARY if position is None else Role.OUTPUT
        order = order if position is None else layout.row_major(value.ndim)
        slot = Slot(role, value.dtype, value.size, position, name=_name_of(value))
        return Storage(slot, layout.offset_in(order, value.shape))

    def _demanded_storage(self, value: Tensor, builder: KernelBuilder) -> Storage | None:
        """The storage of a value whose readers dictate it."""
        whole = self.partition.concats.get(value)
        if whole is not None:
            return self._part_storage(value, whole, builder)
        order = (
            layout.row_major(value.ndim)
            if value in self.outputs or value.op == ROW_MAJOR
            else self._convolution_order(value)
        )
        return None if order is None else self._ordered(value, order)

    def _part_storage(self, part: Tensor, whole: Tensor, builder: KernelBuilder) -> Storage:
        op = whole.op
        if isinstance(op, Append):
            return Storage(self.memory.state(op), partial(op.offset, builder.operands(whole)[1]))
        assert isinstance(op, Concat)
        if whole not in self.memory:
            is_image = self._comes_channels_last(part, builder)
            order = (layout.channels_last if is_image else layout.row_major)(whole.ndim)
            demanded = self._demanded_storage(whole, builder)
            self.memory[whole] = demanded or self._ordered(whole, order)
        start = dict(zip(whole.inputs, op.starts(whole.inputs), strict=False))[part]
        (slot, offset), axis = self.memory[whole], op.axis
        return Storage(slot, lambda point: offset(replaced(point, axis, point[axis] + start)))

    def _comes_channels_last(self, value: Tensor, builder: KernelBuilder) -> bool:
        group, point, _ = self.partition.members[value]
        if isinstance(group.anchor.op, Conv):
            return group.anchor.ndim == value.ndim
        if value.ndim < 3 or point != group.point or not isinstance(point[1], Var):
            return False
        return _following(_offsets([builder.computed[value]]), point)[-1] == 1

    def _storage_in_loop_order(self, value: Tensor, order: Order) -> tuple[Storage, Index]:
        """Also the offset that the kernel writes to, which spares a trip through the views."""
        members = self.partition.members
        views: list[tuple[Bijection, Tensor]] = []
        base = value
        while (earlier := members[base].follows) is not None:
            if isinstance(base.op, Bijection):
                views.append((base.op, earlier))
            base = earlier
        base_offset = layout.offset_in(order, base.shape)

        def offset(point: Point) -> Index:
            for view, shown in views:
                point = view.source(point, shown.shape)
            return base_offset(point)

        slot = Slot(Role.TEMPORARY, value.dtype, value.size, name=_name_of(value))
        return Storage(slot, offset), base_offset(members[base].point)

    def _epilogue(
        self, group: Group, builder: KernelBuilder, order: Order | None
    ) -> tuple[tuple[Store, ...], Order]:
        """Compute the members and store them. By default, the loops follow memory."""
        members = self.partition.members
        for value in group.members:
            if value not in builder.computed:
                element = value.op.element(members[value].point, builder.operands(value))
                builder.computed[value] = element
        demanded = {
            value: (storage, storage.offset(members[value].point))
            for value in group.stored
            if (storage := self._demanded_storage(value, builder))
        }
        if order is None:
            order = self._loop_order(group, builder, [offset for _, offset in demanded.values()])
        stores = []
        for value in group.stored:
            storage, offset = demanded.get(value) or self._storage_in_loop_order(value, order)
            self.memory[value] = storage
            stores.append(builder.store(storage.slot, offset, builder.computed[value]))
        return (*stores, *(self._chunk_store(value, builder) for value in group.sums)), order

    def _chunk_store(self, value: Tensor, builder: KernelBuilder) -> Store:
        assert isinstance(value.op, ChunkSums)
        (x,) = value.inputs
        *row, column = self.partition.members[x].point
        slot, offset = self.memory[value] = self._ordered(value, layout.row_major(value.ndim))
        term = value.op.term(builder.computed[x])
        return ChunkStore(builder.buffer(slot), offset((*row, column // CHUNK)), term)

    def _loop_order(self, group: Group, builder: KernelBuilder, written: list[Index]) -> Order:
        if isinstance(group.anchor.op, Transpose) and not written:
            return layout.row_major(len(group.shape))
        read = _offsets([builder.computed[value] for value in group.stored])
        reads_more = group.row_axes or group.kind is Kind.WINDOW
        return _following(read + written if reads_more else written + read, group.point)

    # The kinds of kernel

    def _loops(self, group: Group, builder: KernelBuilder) -> Kernel:
        stores, order = self._epilogue(group, builder, None)
        outer = layout.variables(group.point, (a for a in order if a not in group.row_axes))
        inner = layout.variables(group.point, (a for a in order if a in group.row_axes))
        return _loop_kernel(stores, outer, inner)

    def _matmul(self, group: Group, builder: KernelBuilder) -> Kernel:
        value, op = group.anchor, group.anchor.op
        assert isinstance(op, Contraction)
        weights, depths = value.inputs[1], op.depth(value.inputs[1].shape)
        extents = (*op.as_matrices(value), product(depths))
        b, m, n, k = map(Var, ("batch", "row", "column", "depth"), extents)
        loops = (b, m, n, k)
        batch, row, column, depth = (_index(var) for var in loops)
        out = op.point(value, batch, row, column)
        factors = op.factors(out, unflatten(depth, depths), builder.operands(value))
        left, right = (sc.cast(factor, weights.dtype) for factor in factors)
        coded = None
        if weights.is_constant and isinstance(op, Matmul):
            coded = coded_element(weights, depth, column, builder, self.weight_layout)
        if packed := weights.is_constant and coded is None:
            right = self._packed_weight(op, weights, loops, builder)
        right = right if coded is None else coded
        builder.computed[value] = accumulator_for(weights.dtype)
        order = layout.channels_last if isinstance(op, Conv) else layout.row_major
        stores = _placed(self._epilogue(group, builder, order(value.ndim))[0], group.point, out)
        tf32 = bool(self.precision) if weights.dtype in FLOAT8S else self.precision == "tf32"
        return MatmulKernel(*loops, left, right, stores, depths[-1], packed, tf32)

    def _packed_weight(
        self, op: Contraction, weights: Tensor, loops: tuple[Var, ...], builder: KernelBuilder
    ) -> sc.Scalar:
        batch, _, column, depth = loops
        batches, columns, depths = (sizes.fixed(var.extent) for var in (batch, column, depth))

        def matrices() -> Array:
            return op.right_matrices(contents(weights))

        channels = sizes.fixed(op.depth(weights.shape)[-1])
        usual = self.weight_layout(weights.dtype, columns, depths, channels)
        wanted = layout.packed_layout(usual, matrices)
        shape, group = layout.packed_shape(batches, depths, columns, wanted), wanted.group
        dtype = _unwidened_type(weights) if wanted.widens and isinstance(op, Matmul) else None
        dtype = weights.dtype if dtype is None else dtype
        slot = Slot(
            Role.WEIGHT,
            dtype,
            product(shape),
            (weights.fingerprint, op.name, shape, wanted),
            lambda: layout.packed(matrices().astype(dtype, copy=False), shape, wanted),
            weights,
        )
        n, k, panel = _index(column), _index(depth), wanted.panel
        point = _index(batch), n // panel, k // group, n % panel, k % group
        offset = flatten(point, (*shape[:2], shape[2] // group, panel, group))
        return sc.load(builder.buffer(slot), offset)

    def _attention(self, group: Group, builder: KernelBuilder) -> Kernel:
        value, op = group.anchor, group.anchor.op
        assert isinstance(op, Attention)
        operands = builder.operands(value)
        queries, keys, values = operands[:3]
        *heads, rows, channels = value.shape
        length, head_size = keys.shape[-2:]
        extents = (product(heads), rows, length, sizes.fixed(head_size), sizes.fixed(channels))
        b, i, j, d, c = map(Var, ("batch", "row", "key", "depth", "channel"), extents)
        loops = (b, i, j, d, c)
        batch, row, key, depth, channel = (_index(var) for var in loops)
        head = unflatten(batch, heads)
        loaded = (
            sc.cast(queries.at((*head, row, depth)), queries.dtype),
            sc.cast(keys.at((*head, key, depth)), keys.dtype),
            sc.cast(values.at((*head, key, channel)), values.dtype),
        )
        score = op.score_at((*head, row, key), operands)
        # Laid out like the queries, the heads of a token lie side by side for the next matmul.
        point = (*group.point[:-1], 0)
        order = _following(_offsets([queries.at(point)]), point)
        order = (*(axis for axis in order if axis != value.ndim - 1), value.ndim - 1)
        builder.computed[value] = ACCUMULATOR
        stores = self._epilogue(group, builder, order)[0]
        stores = _placed(stores, group.point, (*head, row, channel))
        tf32 = self.precision == "tf32"
        return AttentionKernel(*loops, *loaded, score, stores, op.zeroed_rows, tf32)

    def _serial(self, group: Group) -> list[Step]:
        value, op = group.anchor, group.anchor.op
        assert isinstance(op, Sequential)
        slot, offset = self.memory[value] = self._ordered(value, layout.row_major(value.ndim))
        launches = []
        if op.starts_as_copy:
            copier = KernelBuilder(self.memory)
            start = copier.operands(value)[0].broadcast_to(group.point)
            axes = layout.variables(group.point, range(value.ndim))
            copy = _loop_kernel((copier.store(slot, offset(group.point), start),), axes, ())
            launches.append(self._step(group, copier, copy))

        builder = KernelBuilder(self.memory)
        if isinstance(op, Native):
            own = op.kernel(
                builder.operands(value), lambda at, x: builder.store(slot, offset(at), x)
            )
            return [self._step(group, builder, own)]
        shape, independent = op.domain(value.inputs)
        point = broadcast_point([Var(f"i{axis}", size) for axis, size in enumerate(shape)], shape)
        state = Reader(builder, value, value, ())
        target, element = op.step(point, state, builder.operands(value))
        lanes = layout.variables(point, sorted(independent))
        steps = layout.variables(point, (a for a in range(len(shape)) if a not in independent))
        kernel = SerialKernel(lanes, steps, (builder.store(slot, offset(target), element),))
        return [*launches, self._step(group, builder, kernel)]


def _name_of(value: Tensor) -> str:
    """A view, or a copy that a pass has made, goes by the name of what it shows."""
    while value.inputs and (isinstance(value.op, View) or not value.origins):
        if not value.inputs[0].inputs:
            break
        value = value.inputs[0]
    name = result_name(value.origins) if value.origins else ""
    return suffixed(name, "sums") if isinstance(value.op, ChunkSums) else name


def _unwidened_type(weights: Tensor) -> DType | None:
    """The 16-bit type that all of a constant's elements were cast from, if there is one."""
    moved = topological([weights], lambda x: isinstance(x.op, View | Concat))
    sources = [x for x in moved if not isinstance(x.op, View | Concat)]
    types = {x.inputs[0].dtype if type(x.op) is Cast else x.dtype for x in sources}
    return types.pop() if len(types) == 1 and types <= HALVES else None


def _index(var: Var) -> Index:
    return 0 if var.extent == 1 else var


def _offsets(elements: Sequence[sc.Scalar]) -> list[Index]:
    return [term.offset for term in walk(elements) if isinstance(term, sc.Load)]


def _following(offsets: Sequence[Index], point: Point) -> Order:
    """The order that suits the first of the accesses that depend on the most loops."""
    loops = free_variables(point)
    main = max(offsets, key=lambda offset: len(free_variables([offset]) & loops), default=0)
    return layout.order_of(main, point)


@lru_cache(1024)
def _placed(stores: tuple[Store, ...], point: Point, values: Point) -> tuple[Store, ...]:
    moves: dict[Any, Index] = dict(zip(point, values, strict=True))
    moves.pop(0, None)
    return substitute(stores, moves)


@lru_cache(1024)
def _loop_kernel(
    stores: tuple[Store, ...], outer: tuple[Var, ...], inner: tuple[Var, ...]
) -> Kernel:
    stores, outer = layout.coalesce(stores, outer, "i")
    if not inner:
        return MapKernel(outer, stores)
    stores, inner = layout.coalesce(stores, inner, "j")
    once = tuple(store for store in stores if free_variables([store.offset]).isdisjoint(inner))
    length = product(var.extent for var in inner)
    if len(once) == len(stores) and isinstance(length, int) and length <= _SHORT_ROW:
        return MapKernel(outer, stores)
    return RowKernel(outer, inner, once, tuple(store for store in stores if store not in once))
