"""All that `explain` knows of one launch. By itself it shows those facts and its code."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass

from rich.console import RenderableType

from jitnn.ir.plan import Branch, Join, Plan, PlannedKernel, ReadSizes, Role, Slot, Stage
from jitnn.ir.sizes import SizeValues
from jitnn.ir.target import GpuTarget, Target
from jitnn.reports.base import Report, Table
from jitnn.reports.costs import cost_of, shape_text
from jitnn.reports.counters import KernelCounters
from jitnn.reports.registers import Registers
from jitnn.support.text import amount, printable


@dataclass(frozen=True)
class BufferFacts:
    role: str
    name: str | None
    """That of an input or an output of the model."""
    origin: str | None
    """The model's name for a weight, or for a result, one from the operation that computes it."""
    variable: str
    """What the generated source calls it."""
    dtype: str
    elements: int
    written: bool
    bytes_moved: int
    on_host: bool
    """Whether it lives on the host for lack of room, and is on the device only while needed."""


@dataclass(frozen=True, repr=False)
class KernelFacts(Report):
    name: str
    kind: str
    """Of its loops, such as "matmul", "attention", "row" or "map"."""
    ops: list[str]
    nodes: list[str]
    shape: str
    buffers: list[BufferFacts]
    bytes_moved: int
    flops: int
    blocks: int
    threads: int
    shared_bytes: int
    registers: int | None
    """For each thread of a CUDA C++ kernel."""
    spill_bytes: int | None
    stage: int
    after: list[int]
    """The launches whose results it reads."""
    refusals: list[str]
    language: str
    """"cuda", "python" or "llvm"."""
    pseudocode: str
    source: str
    is_edited: bool
    """Whether the source is the user's. The pseudocode and the work are still the model's."""
    counters: KernelCounters | None = None

    def summary(self) -> list[tuple[str, str]]:
        if self.language == "llvm":
            parts = f"in up to {self.blocks:,} parts" if self.blocks > 1 else "on one thread"
            launch = f"{parts}, {amount(self.shared_bytes, 'B')} of scratch"
        else:
            shared = amount(self.shared_bytes, "B")
            launch = f"{self.blocks:,} blocks of {self.threads} threads, {shared} shared"
        rows = [
            ("shape", self.shape or "one element"),
            ("work", f"{amount(self.flops, 'FLOP')}, {amount(self.bytes_moved, 'B')} moved"),
            ("launch", launch),
            *[("source", "edited with with_kernel")] * self.is_edited,
        ]
        if self.registers is not None:
            spills = amount(self.spill_bytes, "B") if self.spill_bytes else "none"
            rows.append(("registers", f"{self.registers} a thread, {spills} spilled"))
        return rows + (self.counters.summary() if self.counters else [])

    def tables(self) -> list[Table]:
        rows = [*self.summary(), ("operations", ", ".join(self.nodes))]
        return [Table(self.name, ("", ""), rows + [("stops at", why) for why in self.refusals])]

    def __rich_console__(self, *_: object) -> Iterator[RenderableType]:
        yield from (*self.tables(), "", highlighted(self.pseudocode, "python"), "")
        yield highlighted(self.source, self.language)

    def _repr_html_(self) -> str:
        import pygments.formatters
        import pygments.lexers

        box = "max-height: 480px; overflow: auto; padding: 8px; color: black"
        formatter = pygments.formatters.HtmlFormatter(noclasses=True, cssstyles=box)
        return super()._repr_html_() + "".join(
            pygments.highlight(text, pygments.lexers.get_lexer_by_name(language), formatter)
            for text, language in ((self.pseudocode, "python"), (self.source, self.language))
        )


def highlighted(text: str, language: str) -> RenderableType:
    from rich.syntax import Syntax

    lines = "\n".join(map(printable, text.rstrip().expandtabs().split("\n")))
    return Syntax(lines, language, theme="ansi_dark", word_wrap=True)


def language_of(kernel: PlannedKernel, target: Target) -> str:
    if not isinstance(target, GpuTarget):
        return "llvm"
    return "python" if kernel.program.language == "python" else "cuda"


class Describer:
    """Gives the facts of a plan's launches, in order."""

    def __init__(
        self, plan: Plan, target: Target, registers: Mapping[str, Registers], on_host: Set[Slot]
    ) -> None:
        self._plan, self._target, self._registers, self._on_host = plan, target, registers, on_host
        self._sizes = [SizeValues(visit.symbols) for visit in plan.visits]

    def __iter__(self) -> Iterator[KernelFacts]:
        number, kernels = 0, self._plan.kernels
        for stage in range(len(self._plan.stages)):
            writers: dict[Slot, list[int]] = {}
            for kernel in kernels[number : number + len(self._plan.stages[stage].kernels)]:
                uses = list(zip(kernel.step.slots, kernel.loops.buffers, strict=True))
                written = {slot for slot, buffer in uses if buffer in kernel.loops.written}
                after = {
                    n for slot, _ in uses if slot not in written for n in writers.get(slot, ())
                }
                for slot in written:
                    writers.setdefault(slot, []).append(number)
                yield self._facts(kernel, stage, written, sorted(after))
                number += 1

    def _facts(
        self, kernel: PlannedKernel, stage: int, written: Set[Slot], after: list[int]
    ) -> KernelFacts:
        size_of, program = self._sizes[stage], kernel.program
        cost = cost_of(kernel.loops, size_of)
        buffers = [
            self._buffer(slot, variable, stage, slot in written, moved)
            for slot, variable, moved in zip(
                kernel.step.slots, kernel.buffer_names, cost.bytes_by_buffer, strict=True
            )
            if slot.role is not Role.FAULT
        ]
        registers = self._registers.get(program.source, Registers())
        handed_over = any(buffer.role == _CARRIED and buffer.written for buffer in buffers)
        return KernelFacts(
            name=kernel.name,
            kind=type(kernel.loops).__name__.removesuffix("Kernel").lower(),
            ops=list(kernel.ops),
            nodes=list(kernel.nodes),
            shape=shape_text(kernel.loops, size_of),
            buffers=buffers,
            bytes_moved=cost.bytes,
            flops=cost.flops,
            blocks=size_of(program.blocks),
            threads=program.threads,
            shared_bytes=size_of(program.shared_bytes),
            registers=registers.per_thread,
            spill_bytes=registers.spill_bytes,
            stage=stage,
            after=after,
            refusals=[*kernel.refusals, *[_why_cut(self._plan.stages[stage])] * handed_over],
            language=language_of(kernel, self._target),
            pseudocode=kernel.pseudocode,
            source=kernel.source,
            is_edited=program.edit_of is not None,
        )

    def _buffer(
        self, slot: Slot, variable: str, stage: int, written: bool, moved: int
    ) -> BufferFacts:
        role, name = slot.role.value, None
        if slot.role in (Role.INPUT, Role.OUTPUT):
            name = self._plan.interface_name(slot, stage)
            role = _CARRIED if name is None else role
        count, on_host = self._sizes[stage](slot.count), slot in self._on_host
        return BufferFacts(
            role, name, slot.name or None, variable, slot.dtype.name, count, written, moved, on_host
        )


_CARRIED = "carried"
"""The role of a tensor that one stage of a plan leaves for another."""


def _why_cut(stage: Stage) -> str:
    if isinstance(stage.exit, Branch):
        return "it is computed before a branch that depends on the data"
    if isinstance(stage.exit, Join):
        return "it is a result of one side of a branch"
    if isinstance(stage.exit, ReadSizes):
        return "it is computed before a size that depends on the data is known"
    return "it passes into a loop, or from one iteration to the next"
