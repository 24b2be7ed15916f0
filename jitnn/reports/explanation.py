"""`Engine.explain`: what each kernel does, why fusion stopped there, and where memory goes."""

from __future__ import annotations

import dataclasses
import html
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rich.console import RenderableType

from jitnn.engine.options import Options
from jitnn.ir.plan import Plan
from jitnn.ir.target import GpuTarget
from jitnn.reports.base import Report, Table, listed
from jitnn.reports.counters import Counters, counters_of
from jitnn.reports.kernel_facts import Describer, KernelFacts, highlighted, language_of
from jitnn.reports.memory import MemoryFacts, memory_of
from jitnn.reports.page import page
from jitnn.reports.registers import Registers, registers_of
from jitnn.runtime.scheduler import Scheduler
from jitnn.support.cache import DiskCache
from jitnn.support.files import output_file
from jitnn.support.text import amount

_LEVELS = " ▁▂▃▄▅▆▇█"
_CHART_WIDTH = 48
_LISTED_LAUNCHES = 4
_PRINTED_KERNELS = 6


@dataclass(frozen=True, repr=False)
class Explanation(Report):
    device: str
    operations: int
    """Those of the model that are left to do at run time."""
    kernels: list[KernelFacts]
    memory: MemoryFacts
    counters: Counters | None
    """For a GPU. Each kernel has its own, too."""
    other_kernels: list[KernelFacts]
    """Those of `Plan.others`. No total counts them."""

    def summary(self) -> list[tuple[str, str]]:
        kernels, memory = self.kernels, self.memory
        distinct = len({kernel.source for kernel in kernels})
        arena, peak = (amount(n, "B") for n in (memory.arena_bytes, memory.peak_live_bytes))
        rows = [
            ("launches", f"{len(kernels)} ({distinct} distinct), for {self.operations} operations"),
            ("bytes moved", amount(sum(kernel.bytes_moved for kernel in kernels), "B")),
            ("arithmetic", amount(sum(kernel.flops for kernel in kernels), "FLOP")),
            ("weights", amount(memory.weight_bytes, "B")),
            ("arena", f"{arena}, with at most {peak} alive at once"),
        ]
        if others := self.other_kernels:
            operations = listed([*dict.fromkeys(op for kernel in others for op in kernel.ops)])
            rows.append(("on other paths", f"{len(others)} launches: {operations}"))
        if memory.limit is not None:
            streamed, spilled = memory.streamed_weight_bytes, memory.spilled_tensors
            resident = amount(memory.weight_bytes - streamed, "B")
            limit = amount(memory.limit, "B")
            away = f"{amount(streamed, 'B')} of weights" + f", {spilled} activations" * bool(
                spilled
            )
            rows.append(("on the device", f"{resident} of weights and the arena, within {limit}"))
            rows.append(("on the host", away))
        return rows + (self.counters.summary() if self.counters else [])

    def tables(self) -> list[Table]:
        chart = [("alive over time", _chart(self.memory.live_bytes))] if self.memory.stays else []
        totals = Table(f"Plan for {self.device}", ("", ""), self.summary() + chart)
        refusals = [(n, why) for n, kernel in enumerate(self.kernels) for why in kernel.refusals]
        reasons = [Table("Why fusion stopped", (">#", "reason"), refusals)] if refusals else []
        counters = self.counters.each() if self.counters else []
        launches = [self._launches("Kernels", self.kernels)]
        if self.other_kernels:
            launches.append(self._launches("Kernels on other paths", self.other_kernels))
        return [*launches, *counters, *reasons, totals]

    def __rich_console__(self, *_: object) -> Iterator[RenderableType]:
        launches, *others = self.tables()
        yield launches
        firsts: dict[str, int] = {}
        for number, kernel in enumerate(self.kernels):
            firsts.setdefault(kernel.source, number)
        for number in list(firsts.values())[:_PRINTED_KERNELS]:
            kernel = self.kernels[number]
            title = Table(f"Launch {number}: {kernel.name}", (), ())
            yield from ("", title, highlighted(kernel.pseudocode, "python"))
        if (rest := len(firsts) - _PRINTED_KERNELS) > 0:
            advice = f"For the loops of the other {rest} kernels, see kernels[N], or --pseudocode."
            yield from ("", Table(advice, (), ()))
        for table in others:
            yield from ("", table)

    def _launches(self, title: str, kernels: Sequence[KernelFacts]) -> Table:
        columns: dict[str, Sequence[object]] = {
            ">#": range(len(kernels)),
            "kernel": [k.name for k in kernels],
            "operations": [listed(k.ops) for k in kernels],
            "shape": [k.shape for k in kernels],
            "reads": [_reads(k) for k in kernels],
            ">bytes": [amount(k.bytes_moved, "B") for k in kernels],
            ">FLOPs": [amount(k.flops, "") for k in kernels],
        }
        if any(k.registers for k in kernels):
            columns[">registers"] = [k.registers or "" for k in kernels]
        if self.memory.limit is not None:
            copied = (sum(b.bytes_moved for b in k.buffers if b.on_host) for k in kernels)
            columns[">via host"] = [amount(count, "B") if count else "" for count in copied]
        rows = list(zip(*columns.values(), strict=True))
        return Table(title, list(columns), rows, stacked=slice(1, 4))

    def to_dict(self) -> dict[str, Any]:
        """A kernel's source is a position in "sources", since repeated layers share theirs."""
        data, sources = super().to_dict(), dict[str, int]()
        for kernel in data["kernels"] + data["other_kernels"]:
            kernel["source"] = sources.setdefault(kernel["source"], len(sources))
        data["memory"]["peak_live_bytes"] = self.memory.peak_live_bytes
        return data | {"sources": list(sources)}

    def to_html(self) -> str:
        """One self-contained page."""
        data = self.to_dict()
        for kernel, facts in zip(data["kernels"], self.kernels, strict=True):
            kernel["summary"] = facts.summary()
        return page(data | {"summary": self.summary()})

    def save(self, path: str | os.PathLike[str]) -> None:
        with output_file(path) as file:
            file.write(self.to_html().encode())

    def _repr_html_(self) -> str:
        frame = 'sandbox="allow-scripts" style="width: 100%; height: 760px; border: 0"'
        return f'<iframe {frame} srcdoc="{html.escape(self.to_html())}"></iframe>'


def _reads(kernel: KernelFacts) -> str:
    given = [b for b in kernel.buffers if b.role in ("input", "carried") and not b.written]
    inputs = [buffer.name or "host" for buffer in given]
    sources = [*map(str, kernel.after), *dict.fromkeys(inputs)]
    return ", ".join(sources[:_LISTED_LAUNCHES] + ["..."] * (len(sources) > _LISTED_LAUNCHES))


def _chart(values: Sequence[int]) -> str:
    """A character for each value, or for the largest of several."""
    step, top = -(-len(values) // _CHART_WIDTH), max(values) or 1
    peaks = (max(values[start : start + step]) for start in range(0, len(values), step))
    return "".join(_LEVELS[-(-peak * (len(_LEVELS) - 1) // top)] for peak in peaks)


def explain(plan: Plan, scheduler: Scheduler, options: Options, counts: bool) -> Explanation:
    device, registers = scheduler.device, dict[str, Registers]()
    if isinstance(target := device.target, GpuTarget):
        launches = plan.reachable_kernels
        programs = [k.program for k in launches if language_of(k, target) == "cuda"]
        registers = registers_of(programs, target, DiskCache(options.cache_folder))
    memory, on_host = memory_of(plan, scheduler)
    operations = {origin for kernel in plan.kernels for origin in kernel.step.origins}
    kernels = list(Describer(plan, target, registers, on_host))
    counters = counters_of(plan, target, options) if counts else None
    if counters and counters.kernels:
        pairs = zip(kernels, counters.kernels, strict=True)
        kernels = [dataclasses.replace(kernel, counters=own) for kernel, own in pairs]
    others = list(Describer(plan.others, target, registers, on_host))
    return Explanation(device.name, len(operations), kernels, memory, counters, others)
