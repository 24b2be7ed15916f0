"""One contender on one job, inside its worker process."""

from __future__ import annotations

import gc
import resource
import time
from time import perf_counter

import numpy as np

from bench.contenders import set_up
from bench.job import Job, Measure
from bench.reference import worst_error

_WARM_UP_CALLS = 3
"""torch.compile records its CUDA graphs over the first few."""
_NEW_SHAPES_A_TURN = 4


class Trial:
    def __init__(self, contender: str, job: Job) -> None:
        self._job = job
        build = set_up(contender, job)
        began = perf_counter()
        self._run = build()
        self._call()
        self._start_seconds = perf_counter() - began
        self._peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        self._full_feed = dict(job.feed)
        self._tokens_dropped = 0
        for _ in range(_WARM_UP_CALLS):
            self._call()

    def error(self) -> float:
        self._job.feed.update(self._full_feed)
        self._call()
        return worst_error(self._run.results(), np.load(self._job.arrays / "expected.npz"))

    def samples(self, seconds: float) -> list[float]:
        """One turn, of about this length."""
        measure = self._job.measure
        if measure.needs_new_process:
            return [self._peak_bytes if measure is Measure.MEMORY else self._start_seconds]
        gc.disable()
        try:
            self._call()  # The last contender has left the caches cold, and the threads asleep.
            if measure is Measure.NEW_SHAPE:
                return [self._new_shape_seconds() for _ in range(_NEW_SHAPES_A_TURN)]
            return self._timed(seconds, with_wait=measure is Measure.LATENCY)
        finally:
            gc.enable()

    def _call(self) -> None:
        self._run.start()
        if self._run.wait is not None:
            self._run.wait()

    def _timed(self, seconds: float, *, with_wait: bool) -> list[float]:
        start, wait = self._run.start, self._run.wait
        samples: list[float] = []
        end = perf_counter() + seconds
        while (began := perf_counter()) < end or not samples:
            start()
            stopped = perf_counter()
            if wait is not None:
                wait()
                stopped = perf_counter() if with_wait else stopped
            samples.append(stopped - began)
        return samples

    def _new_shape_seconds(self) -> float:
        self._tokens_dropped += 1
        for name, x in self._full_feed.items():
            self._job.feed[name] = x[:, self._tokens_dropped :].copy()
        first, second = (self._timed(0, with_wait=True)[0] for _ in range(2))
        return first - second


def let_threads_fall_asleep() -> None:
    """Thread pools spin for a while after a call, which would slow the next contender."""
    pause = 0.005
    for _ in range(100):
        before = time.process_time()
        time.sleep(pause)
        if time.process_time() - before < pause / 5:
            return
