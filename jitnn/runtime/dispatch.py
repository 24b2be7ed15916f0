"""Runs calls in the background, most urgent first."""

from __future__ import annotations

import heapq
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

from jitnn.ir.errors import DeadlineError

_IDLE_SECONDS = 1.0


class Dispatcher:
    """Its threads start on demand and end when idle, so they keep no engine alive."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._queue: list[tuple[float, int, Future[Any], Callable[[], Any]]] = []
        self._arrivals = itertools.count()
        self._changed = threading.Condition()
        self._threads: list[threading.Thread] = []

    def submit(
        self, work: Callable[[], Any], priority: float, timeout: float | None
    ) -> Future[Any]:
        future: Future[Any] = Future()
        if timeout is not None and timeout < threading.TIMEOUT_MAX:
            late = DeadlineError(f"the call did not finish within its timeout of {timeout} s")
            timer = threading.Timer(timeout, _settle, (future.set_exception, late))
            timer.daemon = True
            future.add_done_callback(lambda _: timer.cancel())
            timer.start()
        with self._changed:
            heapq.heappush(self._queue, (-priority, next(self._arrivals), future, work))
            self._changed.notify()
            self._threads = [thread for thread in self._threads if thread.is_alive()]
            if len(self._threads) < self.workers:
                self._threads.append(threading.Thread(target=self._serve, name="jitnn-call"))
                self._threads[-1].start()
        return future

    def _serve(self) -> None:
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        with self._changed:
            linger = _IDLE_SECONDS if threading.main_thread().is_alive() else 0
            if not self._changed.wait_for(lambda: self._queue, linger):
                self._threads.remove(threading.current_thread())
                return False
            *_, future, work = heapq.heappop(self._queue)
        # A call that was cancelled, or whose time ran out in the queue, never starts.
        with suppress(RuntimeError):
            if not future.done() and future.set_running_or_notify_cancel():
                try:
                    _settle(future.set_result, work())
                except BaseException as error:
                    _settle(future.set_exception, error)
        return True


def _settle(setter: Callable[[Any], None], outcome: Any) -> None:
    """The result and the timeout race, and the first one stands."""
    with suppress(InvalidStateError):
        setter(outcome)
