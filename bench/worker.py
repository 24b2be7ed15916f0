"""A process for each contender, so that a crash, a hang or a CUDA fault costs only its figure."""

from __future__ import annotations

import gc
import multiprocessing
import os
import signal
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from bench.job import Job
from bench.trial import Trial
from jitnn.reports.peers.base import Unavailable
from jitnn.reports.turns import Load, let_threads_fall_asleep

_CACHE_VARIABLES = (
    "JITNN_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "OPENVINO_CACHE_DIR",
)


def cache_variables(caches: Path) -> dict[str, str]:
    return {name: str(caches / name.lower()) for name in _CACHE_VARIABLES}


class Failure(Exception):
    """The contender raised, crashed or ran out of time."""


class Worker:
    """Starts its process at first use, and again after a failure."""

    def __init__(self, contender: str, caches: Path, log: Path) -> None:
        self._arguments = contender, caches, log
        self._running: tuple[BaseProcess, Connection] | None = None
        self._ahead: Job | None = None

    def begin_ahead(self, job: Job) -> None:
        """Returns at once. `begin` then gives the outcome."""
        _, connection = self._running = self._running or self._start()
        connection.send(job)
        self._ahead = job

    def settle(self, timeout: float) -> None:
        """Waits for that build. One that is late is stopped, and `begin` reports its silence."""
        if self._ahead is None or self._running is None:
            return
        process, connection = self._running
        if not connection.poll(timeout) and process.pid:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGSTOP)

    def begin(self, job: Job, timeout: float) -> None:
        self._ask(timeout, job)

    def error(self, timeout: float) -> float:
        return float(self._ask(timeout, ("error",)))

    def samples(self, seconds: float, timeout: float) -> tuple[list[float], Load]:
        samples, load = self._ask(timeout, ("samples", seconds))
        return samples, load

    def stop(self) -> None:
        if self._running is None:
            return
        (process, connection), self._running = self._running, None
        assert process.pid is not None
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # With the compilers that it started.
        process.kill()
        process.join()
        connection.close()

    def _ask(self, timeout: float, request: Any) -> Any:
        process, connection = self._running = self._running or self._start()
        try:
            was_sent, self._ahead = request is self._ahead, None
            if not was_sent:
                connection.send(request)
            answered = connection.poll(0 if was_sent else timeout)
            reply = connection.recv() if answered else Failure(f"no answer in {timeout:.0f} s")
        except (EOFError, ConnectionError):
            process.join(timeout)
            reply = Failure(f"crashed with exit code {process.exitcode}")
        if isinstance(reply, Failure):
            self.stop()
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _start(self) -> tuple[BaseProcess, Connection]:
        # A child of this process would inherit its peak memory; one of a fork server does not.
        context = multiprocessing.get_context("forkserver")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, *self._arguments))
        process.start()
        theirs.close()
        return process, ours


def _serve(connection: Connection, contender: str, caches: Path, log: Path) -> None:
    os.setsid()
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update(cache_variables(caches))
    os.environ.update(NVIDIA_TF32_OVERRIDE="0", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    trial = None
    with suppress(EOFError):
        while True:
            request = connection.recv()
            try:
                if isinstance(request, Job):
                    trial = reply = None
                    gc.collect()
                    trial = Trial(contender, request)
                else:
                    method, *arguments = request
                    reply = getattr(trial, method)(*arguments)
            except Unavailable as reason:
                reply = reason
            except Exception as error:
                traceback.print_exc()
                reply = Failure(" ".join(f"{type(error).__name__}: {error}".split())[:300])
            let_threads_fall_asleep()
            connection.send(reply)
