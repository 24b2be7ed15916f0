"""Engines side by side on the same inputs: time, launches, bytes moved and error."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from jitnn.engine import Engine, Feed
from jitnn.ir.dtypes import Array
from jitnn.ir.sizes import SizeValues
from jitnn.reports.base import Report, Table
from jitnn.reports.costs import cost_of
from jitnn.reports.profile import is_timed
from jitnn.text import amount, duration

_ROUNDS = 5


@dataclass(frozen=True)
class Contender:
    name: str
    seconds: float | None
    """The median of whole calls, copies included. None on the emulator."""
    launches: int
    bytes_moved: int
    error: float
    """The largest relative L2 error of an output."""


@dataclass(frozen=True, repr=False)
class Comparison(Report):
    device: str
    reference: str
    contenders: list[Contender]
    """The last is the baseline."""

    def tables(self) -> list[Table]:
        baseline, rows = self.contenders[-1].seconds, []
        for c in self.contenders:
            times = (
                [duration(c.seconds), f"{baseline / c.seconds:.2f}x"]
                if baseline and c.seconds
                else []
            )
            rows.append([c.name, *times, c.launches, amount(c.bytes_moved, "B"), f"{c.error:.1e}"])
        timed = [">time", ">speed-up"] if baseline else []
        title = f"On {self.device}{'' if baseline else ' (not timed)'}, against {self.reference}"
        return [Table(title, ["", *timed, ">launches", ">bytes moved", ">error"], rows)]


def relative_error(found: Array, expected: Array) -> float:
    """In the L2 norm. Infinities and NaNs must match exactly."""
    if found.shape != expected.shape:
        return np.inf
    a, b = found.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(a) & np.isfinite(b)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        return np.inf
    return float(np.linalg.norm(a[finite] - b[finite]) / (np.linalg.norm(b[finite]) or 1))


def compare(
    engines: Mapping[str, Engine],
    feed: Feed,
    expected: Mapping[str, Array],
    reference: str,
    seconds: float,
) -> Comparison:
    """`reference` says where the `expected` outputs come from."""
    errors = {}
    for name, engine in engines.items():
        outputs = engine.run(feed)
        errors[name] = max(relative_error(outputs[key], x) for key, x in expected.items())
    device = next(iter(engines.values())).device
    times = _median_times(engines, feed, seconds) if is_timed(device) else {}
    contenders = []
    for name, engine in engines.items():
        plan = engine.plan(feed)
        size_of = SizeValues(plan.symbols)
        moved = sum(cost_of(kernel.loops, size_of).bytes for kernel in plan.kernels)
        contenders.append(Contender(name, times.get(name), len(plan.kernels), moved, errors[name]))
    return Comparison(device, reference, contenders)


def _median_times(engines: Mapping[str, Engine], feed: Feed, seconds: float) -> dict[str, float]:
    """They take turns, so that a change in the machine's load meets them all."""
    samples: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(_ROUNDS):
        for name, engine in engines.items():
            now = time.perf_counter()
            deadline = now + seconds / (_ROUNDS * len(engines))
            while now <= deadline:
                start = now
                engine.run(feed)
                now = time.perf_counter()
                samples[name].append(now - start)
    return {name: statistics.median(each) for name, each in samples.items()}
