"""Runs calls in the background, most urgent first."""

from __future__ import annotations

import heapq
import itertools
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

from jitnn.ir.deadline import Deadline
from jitnn.ir.errors import JitnnError
from jitnn.ir.locks import Condition, Lock, require_free_to_wait

PRIORITY: ContextVar[float] = ContextVar("priority", default=0)
"""That of the call which this thread is making."""
_IDLE_SECONDS = 0.1
"""The longest that a thread sleeps, and so keeps the process from ending."""
_TICK_SECONDS = 0.002
"""The least, so that timeouts of a long queue are dealt with many at a time."""


class CallFuture(Future[Any]):
    """Ctrl-C cannot leave it locked, and a wait that could never end is refused."""

    def __init__(self) -> None:
        super().__init__()
        self._condition, self._process = Condition(Lock()), os.getpid()

    @property
    def is_inherited(self) -> bool:
        """Whether this is a child that was forked after the call was submitted."""
        return self._process != os.getpid()

    def result(self, timeout: float | None = None) -> Any:
        self._require_end()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._require_end()
        return super().exception(timeout)

    def _require_end(self) -> None:
        if not self.done():
            if self.is_inherited:
                raise JitnnError("this call was submitted before a fork, and ends in the parent")
            require_free_to_wait()


class _Queued(NamedTuple):
    rank: float
    arrival: int
    future: CallFuture
    work: Callable[[], Any]
    deadline: Deadline


class _Watch:
    """Fails each future at its deadline, from one thread that lives while any is pending."""

    def __init__(self) -> None:
        self._pending: dict[Future[Any], Deadline] = {}
        self._lock = Lock()
        self._changed = Condition(self._lock)
        self._thread: threading.Thread | None = None
        self._wakes_at = 0.0

    def add(self, future: Future[Any], deadline: Deadline) -> None:
        future.add_done_callback(lambda done: self._pending.pop(done, None))
        with self._lock:
            self._pending[future] = deadline
            if self._thread is None or not self._thread.is_alive():  # A fork leaves it behind.
                self._thread = threading.Thread(None, self._watch, "jitnn-timeouts", daemon=True)
                self._thread.start()
            elif deadline.moment < self._wakes_at:
                self._changed.notify_all()

    def _watch(self) -> None:
        while self._sleep():
            now = time.monotonic()
            for future, deadline in self._pending.copy().items():
                if deadline.moment <= now:
                    _settle(future.set_exception, deadline.error)

    def _sleep(self) -> bool:
        with self._lock:
            moments = [deadline.moment for deadline in self._pending.copy().values()]
            if not moments:
                self._thread = None
                return False
            now = time.monotonic()
            self._wakes_at = min(now + _IDLE_SECONDS, *moments)
            self._changed.wait(max(self._wakes_at - now, _TICK_SECONDS))
            return True


class Dispatcher:
    """Its threads start on demand and end when idle, so they keep no engine alive."""

    def __init__(self, workers: int, lingers: bool = True) -> None:
        """A thread that `lingers` for the next call also delays the process's exit."""
        self.workers, self._idle_seconds = workers, _IDLE_SECONDS * lingers
        self._queue: list[_Queued] = []
        self._arrivals = itertools.count()
        self._lock = Lock()
        self._changed = Condition(self._lock)
        self._threads: set[threading.Thread] = set()
        self._watch = _Watch()

    def submit(self, work: Callable[[], Any], priority: float, timeout: float | None) -> CallFuture:
        call = _Queued(-priority, next(self._arrivals), CallFuture(), work, Deadline.after(timeout))
        if timeout is not None:
            self._watch.add(call.future, call.deadline)
        with self._lock:
            heapq.heappush(self._queue, call)
            self._changed.notify_all()
            self._threads = {thread for thread in self._threads if thread.is_alive()}
            if len(self._threads) < self.workers:
                self._threads.add(thread := threading.Thread(None, self._serve, "jitnn-call"))
                thread.start()
        return call.future

    def _serve(self) -> None:
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        with self._lock:
            if not self._changed.wait_for(lambda: self._queue, self._idle_seconds):
                self._threads.discard(threading.current_thread())
                return False
            rank, _, future, work, deadline = heapq.heappop(self._queue)
        if future.is_inherited:
            return True
        PRIORITY.set(-rank)
        # A call whose time ran out in the queue never starts. Nor does a cancelled one, but
        # `concurrent.futures.wait` must be told of it.
        with suppress(RuntimeError), deadline.active():
            if (not future.done() or future.cancelled()) and future.set_running_or_notify_cancel():
                try:
                    _settle(future.set_result, work())
                except BaseException as error:
                    _settle(future.set_exception, error)
        return True


def _settle(setter: Callable[[Any], None], outcome: Any) -> None:
    """The result and the timeout race, and the first one stands."""
    with suppress(InvalidStateError):
        setter(outcome)
