"""`Engine.explain`: what each kernel does, why fusion stopped there, and where memory goes."""

from __future__ import annotations

import html
import os
from dataclasses import dataclass
from typing import Any

from jitnn.ir.sizes import SizeValues
from jitnn.passes.layout import Role, Slot
from jitnn.reports.base import Report, Table, listed
from jitnn.reports.costs import cost_of, loop_extents
from jitnn.reports.page import page
from jitnn.runtime.budget import BudgetPlacement
from jitnn.runtime.files import output_file
from jitnn.runtime.plan import Plan, PlannedKernel, Stage
from jitnn.runtime.scheduler import Scheduler
from jitnn.text import amount


@dataclass(frozen=True)
class BufferFacts:
    role: str
    dtype: str
    elements: int
    written: bool
    bytes_moved: int


@dataclass(frozen=True)
class KernelFacts:
    name: str
    ops: list[str]
    nodes: list[str]
    loops: dict[str, list[int]]
    buffers: list[BufferFacts]
    bytes_moved: int
    flops: int
    blocks: int
    threads: int
    shared_bytes: int
    after: list[int]
    """The launches whose results it reads."""
    refusals: list[str]
    source: str

    @property
    def shape(self) -> str:
        loops = {name: sizes for name, sizes in self.loops.items() if sizes != [1]}
        return ", ".join(f"{name} {'x'.join(map(str, sizes))}" for name, sizes in loops.items())


@dataclass(frozen=True)
class Temporary:
    offset: int
    bytes: int
    first: int
    last: int
    """Launches, inclusive."""


@dataclass(frozen=True)
class MemoryFacts:
    weight_bytes: int
    streamed_weight_bytes: int
    """Of the weights, those that stay on the host for lack of room, and are copied in each call."""
    spilled_tensors: int
    arena_bytes: int
    peak_live_bytes: int
    temporaries: list[Temporary]


@dataclass(frozen=True, repr=False)
class Explanation(Report):
    device: str
    operations: int
    """Those of the model that are left to do at run time."""
    kernels: list[KernelFacts]
    memory: MemoryFacts

    def summary(self) -> list[tuple[str, str]]:
        kernels, memory = self.kernels, self.memory
        distinct = len({kernel.source for kernel in kernels})
        rows = [
            ("launches", f"{len(kernels)} ({distinct} distinct), for {self.operations} operations"),
            ("bytes moved", amount(sum(kernel.bytes_moved for kernel in kernels), "B")),
            ("arithmetic", amount(sum(kernel.flops for kernel in kernels), "FLOP")),
            ("weights", amount(memory.weight_bytes, "B")),
            ("arena", f"{amount(memory.arena_bytes, 'B')}, {len(memory.temporaries)} temporaries"),
            ("most alive at once", amount(memory.peak_live_bytes, "B")),
        ]
        if memory.streamed_weight_bytes or memory.spilled_tensors:
            weights = amount(memory.streamed_weight_bytes, "B")
            rows.append(("on the host", f"{weights} of weights, {memory.spilled_tensors} tensors"))
        return rows

    def tables(self) -> list[Table]:
        numbered = list(enumerate(self.kernels))
        kernels = [
            (n, k.name, listed(k.ops), k.shape, amount(k.bytes_moved, "B"), amount(k.flops, ""))
            for n, k in numbered
        ]
        refusals = [(n, refusal) for n, kernel in numbered for refusal in kernel.refusals]
        return [
            Table("Kernels", (">#", "kernel", "operations", "shape", ">bytes", ">FLOPs"), kernels),
            *([Table("Why fusion stopped", (">#", "reason"), refusals)] if refusals else []),
            Table(f"Plan for {self.device}", ("", ""), self.summary()),
        ]

    def to_dict(self) -> dict[str, Any]:
        """A kernel's source is a position in "sources", since repeated layers share theirs."""
        data, sources = super().to_dict(), dict[str, int]()
        for kernel, facts in zip(data["kernels"], self.kernels, strict=True):
            kernel["source"] = sources.setdefault(facts.source, len(sources))
            kernel["shape"] = facts.shape
        return data | {"sources": list(sources)}

    def to_html(self) -> str:
        """One self-contained page."""
        return page(self.to_dict() | {"summary": self.summary()})

    def save(self, path: str | os.PathLike[str]) -> None:
        with output_file(path) as file:
            file.write(self.to_html().encode())

    def _repr_html_(self) -> str:
        frame = 'sandbox="allow-scripts" style="width: 100%; height: 720px; border: 0"'
        return f'<iframe {frame} srcdoc="{html.escape(self.to_html())}"></iframe>'


def explain(plan: Plan, scheduler: Scheduler) -> Explanation:
    size_of, writers = SizeValues(plan.symbols), dict[Slot, list[int]]()
    kernels = [_facts(kernel, n, size_of, writers) for n, kernel in enumerate(plan.kernels)]
    operations = {origin for kernel in plan.kernels for origin in kernel.step.origins}
    memory = _memory(plan, size_of, scheduler)
    return Explanation(scheduler.device.name, len(operations), kernels, memory)


def _facts(
    kernel: PlannedKernel, number: int, size_of: SizeValues, writers: dict[Slot, list[int]]
) -> KernelFacts:
    cost, program = cost_of(kernel.loops, size_of), kernel.program
    buffers, after = [], set[int]()
    uses = zip(kernel.step.slots, kernel.loops.buffers, cost.bytes_by_buffer, strict=True)
    for slot, buffer, moved in uses:
        if slot.role is Role.FAULT:
            continue
        if written := buffer in kernel.loops.written:
            writers.setdefault(slot, []).append(number)
        else:
            after.update(writers.get(slot, ()))
        count = size_of(slot.count)
        buffers.append(BufferFacts(slot.role.value, slot.dtype.name, count, written, moved))
    return KernelFacts(
        name=kernel.name,
        ops=list(kernel.ops),
        nodes=list(kernel.nodes),
        loops=loop_extents(kernel.loops, size_of),
        buffers=buffers,
        bytes_moved=cost.bytes,
        flops=cost.flops,
        blocks=size_of(program.blocks),
        threads=program.threads,
        shared_bytes=size_of(program.shared_bytes),
        after=sorted(after - {number}),
        refusals=list(kernel.refusals),
        source=kernel.source,
    )


def _memory(plan: Plan, size_of: SizeValues, scheduler: Scheduler) -> MemoryFacts:
    temporaries: list[Temporary] = []
    weights, streamed = dict[object, int](), dict[object, int]()
    spilled = launches = arena_bytes = 0
    for stage in plan.stages:
        size, own = _temporaries(stage, size_of, launches)
        temporaries += own
        arena_bytes, launches = max(arena_bytes, size), launches + len(stage.kernels)
        sizes = {slot: size_of(slot.bytes) for slot in stage.slots[Role.WEIGHT]}
        weights |= {slot.key: size for slot, size in sizes.items()}
        if scheduler.is_streaming:
            placement = scheduler.placement(stage, plan.symbols, False)
            assert isinstance(placement, BudgetPlacement)
            streamed |= {s.key: size for s, size in sizes.items() if s not in placement.resident}
            spilled += placement.thrift.spilled
    alive = [0] * launches
    for temporary in temporaries:
        for launch in range(temporary.first, temporary.last + 1):
            alive[launch] += temporary.bytes
    held, copied = sum(weights.values()), sum(streamed.values())
    return MemoryFacts(held, copied, spilled, arena_bytes, max(alive, default=0), temporaries)


def _temporaries(stage: Stage, size_of: SizeValues, start: int) -> tuple[int, list[Temporary]]:
    slots = stage.slots[Role.TEMPORARY]
    sizes = [size_of(slot.bytes) for slot in slots]
    offsets, total = stage.arena.assign(sizes)
    return total, [
        Temporary(offset, size, *(start + launch for launch in stage.lifetimes[slot]))
        for slot, offset, size in zip(slots, offsets, sizes, strict=True)
    ]
