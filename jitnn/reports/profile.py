"""`Engine.profile`: the time that each kernel takes."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from jitnn.devices.base import Device, Launch, Stream
from jitnn.ir.kernel import SerialKernel
from jitnn.ir.sizes import SizeValues
from jitnn.reports.base import Report, Table, listed
from jitnn.reports.costs import cost_of
from jitnn.runtime.plan import Plan
from jitnn.runtime.planner import Route
from jitnn.runtime.scheduler import Scheduler
from jitnn.text import amount, duration

_LEAST_PASSES, _MOST_PASSES, _SECONDS = 3, 50, 0.5
_GPU_REPEATS = 50
"""Waiting for a GPU takes longer than a small kernel, so one wait serves this many launches."""


@dataclass(frozen=True)
class KernelTime:
    name: str
    ops: list[str]
    bytes_moved: int
    flops: int
    seconds: float | None
    """The median. None on the emulator, whose speed says nothing about a GPU's."""


@dataclass(frozen=True, repr=False)
class Profile(Report):
    device: str
    kernels: list[KernelTime]

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds or 0 for kernel in self.kernels)

    def tables(self) -> list[Table]:
        columns, total = [">#", "kernel", "operations", ">bytes", ">FLOPs"], self.seconds
        rows = []
        for number, k in enumerate(self.kernels):
            row = [number, k.name, listed(k.ops), amount(k.bytes_moved, "B"), amount(k.flops, "")]
            if k.seconds is not None:
                row += [duration(k.seconds), f"{k.seconds / total:.1%}"]
                row += [f"{count / k.seconds / 1e9:.1f}" for count in (k.bytes_moved, k.flops)]
            rows.append(row)
        columns += [">time", ">share", ">GB/s", ">GFLOP/s"] if total else []
        outcome = f"{duration(total)} in all" if total else "counted and not timed"
        return [Table(f"{len(rows)} launches on {self.device}, {outcome}", columns, rows)]


def is_timed(device_name: str) -> bool:
    return device_name != "emulator"


def profile(route: Route, scheduler: Scheduler) -> Profile:
    device, planned = scheduler.device, Plan(route.stages, route.symbols).kernels
    times: list[float | None] = []
    for stage in route.stages if is_timed(device.name) else ():
        # A scan or a scatter works in place, so doing it again would change its result.
        once = [
            device.shares_host_memory or isinstance(k.loops, SerialKernel) for k in stage.kernels
        ]
        stream = _TimingStream(device, [1 if single else _GPU_REPEATS for single in once])
        placement = scheduler.placement(stage, route.symbols, False)
        scheduler.run_on(cast(Stream, stream), placement, route.inputs)
        times += map(statistics.median, stream.samples)
    size_of, kernels = SizeValues(route.symbols), []
    for kernel, seconds in zip(planned, times or [None] * len(planned), strict=True):
        cost = cost_of(kernel.loops, size_of)
        kernels.append(KernelTime(kernel.name, list(kernel.ops), cost.bytes, cost.flops, seconds))
    return Profile(device.name, kernels)


class _TimingStream:
    """Replays a graph several times over, one launch at a time, and waits for each."""

    def __init__(self, device: Device, repeats: Sequence[int]) -> None:
        self._stream, self._repeats = device.stream(), repeats
        self.samples: list[list[float]] = [[] for _ in repeats]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def capture(self, launches: Sequence[Launch]) -> list[Any]:
        return [
            self._stream.capture([launch._replace(dependent=False)] * count)
            for launch, count in zip(launches, self._repeats, strict=True)
        ]

    def replay(self, graphs: Sequence[Any]) -> None:
        stream, deadline = self._stream, time.perf_counter() + _SECONDS
        stream.synchronize()
        for passes in range(1, _MOST_PASSES + 1):
            for graph, count, samples in zip(graphs, self._repeats, self.samples, strict=True):
                start = time.perf_counter()
                stream.replay(graph)
                stream.synchronize()
                samples.append((time.perf_counter() - start) / count)
            if passes >= _LEAST_PASSES and time.perf_counter() > deadline:
                break
