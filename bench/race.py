"""Runs the contenders on a job in turns, so that a change in the machine's pace meets them all."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from bench.job import Job, Measure
from bench.worker import Failure, Worker
from jitnn.reports.peers.base import Unavailable
from jitnn.reports.turns import ROUNDS, Load

Result = dict[str, Any]
"""A `status` of "ok", "wrong", "failed" or "unavailable", with figures or a `reason`."""

_STARTS = 3
_SECONDS_TO_FILL_CACHES = 3
"""A contender may write its cache in the background, and a worker is killed without notice."""
_SECONDS_FOR_TIMING = 30
"""No build may use the end of a part's time, which is kept for those that are built."""


@dataclass
class Race:
    folder: Path
    seconds: float
    """Of timing, for each contender on each job."""
    timeout: float
    """For any one step of a contender."""
    deadline: float = np.inf
    """By `time.monotonic`. Nothing is built after it."""
    _builds_end: float | None = None
    """When those that `build_ahead` started are stopped."""
    _workers: dict[str, Worker] = field(default_factory=dict)

    def build_ahead(self, job: Job, contenders: Sequence[str]) -> None:
        """Starts all the builds for a later `run`, which `settle` must precede."""
        if job.measure.needs_new_process or job.probes:
            return
        self._builds_end = min(time.monotonic() + self.timeout, self.deadline - _SECONDS_FOR_TIMING)
        for name in contenders:
            self._worker(name).begin_ahead(job)

    def settle(self) -> None:
        if self._builds_end is None:
            return
        for worker in self._workers.values():
            worker.settle(max(self._builds_end - time.monotonic(), 0))

    def run(self, job: Job, contenders: Sequence[str]) -> dict[str, Result]:
        results: dict[str, Result] = {name: {"status": "ok", "error": 0.0} for name in contenders}
        samples: dict[str, list[float]] = {name: [] for name in contenders}
        load = Load()

        def each(step: Callable[[str], None], turn: int = 0) -> None:
            running = [name for name in contenders if results[name]["status"] == "ok"]
            for name in np.roll(running, turn).tolist():
                try:
                    step(name)
                except (Failure, Unavailable) as error:
                    status = "failed" if isinstance(error, Failure) else "unavailable"
                    results[name] = {"status": status, "reason": str(error)}

        def check(name: str) -> None:
            error = max(results[name]["error"], self._worker(name).error(self.timeout))
            results[name]["error"] = error
            if error > job.tolerance:
                results[name] = {"status": "wrong", "reason": f"relative error {error:.1e}"}

        def passes(name: str, probe: Job, left: float) -> bool:
            self._worker(name).begin(probe, min(self.timeout, left))
            return self._worker(name).error(self.timeout) <= probe.tolerance

        def begin(name: str) -> None:
            left = self.deadline - time.monotonic() - _SECONDS_FOR_TIMING
            if left <= 0 and self._builds_end is None:
                raise Failure("the part ran out of time")
            if job.probes and not any(passes(name, probe, left) for probe in job.probes):
                results[name] = {"status": "wrong", "reason": "no short input came out exactly"}
                return
            self._worker(name).begin(job, min(self.timeout, left) if left > 0 else self.timeout)
            check(name)

        def take_turn(name: str) -> None:
            times, its_load = self._worker(name).samples(self.seconds / ROUNDS, self.timeout)
            samples[name] += times
            load.add(its_load.ran_seconds, its_load.lost_seconds)

        if job.measure.needs_new_process:
            with TemporaryDirectory(dir=self.folder) as caches:
                warm = job.measure is Measure.WARM
                for start in range(_STARTS + warm):
                    self._use_new_workers(contenders, Path(caches, "" if warm else str(start)))
                    each(begin)
                    if start or not warm:
                        each(take_turn)
                    else:
                        time.sleep(_SECONDS_TO_FILL_CACHES)
                self.close()
        else:
            each(begin)
            for turn in range(ROUNDS):
                each(take_turn, turn)
            each(check)  # Again, since state that calls leave behind can spoil later ones.
        for name, result in results.items():
            if result["status"] == "ok":
                low, median, high = np.percentile(samples[name], [25, 50, 75]).tolist()
                result.update(median=median, quartiles=[low, high], samples=len(samples[name]))
        if load.warning:
            warnings.warn(f"{job.name}: {load.warning}", stacklevel=2)
        return results

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].stop()

    def _worker(self, name: str, caches: Path | None = None) -> Worker:
        if name not in self._workers:
            log = self.folder / f"{name}.log"
            self._workers[name] = Worker(name, caches or self.folder / "caches", log)
        return self._workers[name]

    def _use_new_workers(self, contenders: Sequence[str], caches: Path) -> None:
        self.close()
        for name in contenders:
            self._worker(name, caches)
