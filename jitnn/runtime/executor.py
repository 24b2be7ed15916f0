"""Runs plans with control flow, each call in flight on a linked plan of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress

from jitnn.devices.cpu import CpuStream
from jitnn.devices.cpu_host import Cached
from jitnn.ir.dtypes import Array
from jitnn.ir.errors import OutOfMemoryError
from jitnn.ir.plan import Choice, Visit
from jitnn.ir.target import CpuTarget
from jitnn.runtime.linking import LinkedPlan
from jitnn.runtime.scheduler import Scheduler
from jitnn.support.recent import Recent

_MAX_PLANS = 64

Extend = Callable[[Choice, LinkedPlan], None]
"""Adds a stage to a choice, for the call's symbols. It may advance the call further."""


class Executor:
    def __init__(self, scheduler: Scheduler, cached: Cached, loop_timeout: float | None) -> None:
        self._scheduler, self._cached, self._loop_timeout = scheduler, cached, loop_timeout
        self._idle: Recent[tuple[Choice, bool], list[LinkedPlan]] = Recent(_MAX_PLANS)
        self._may_be_resident = (
            not scheduler.device.shares_host_memory and scheduler.memory.limit is None
        )

    def run(
        self, entry: Choice, symbols: Sequence[int], extend: Extend, inputs: Sequence[Array]
    ) -> Sequence[Array]:
        """On a GPU that is short of memory, tensors pass between the stages through the host."""
        if self._may_be_resident and not self._scheduler.is_streaming:
            with suppress(OutOfMemoryError):
                if (outputs := self._run(entry, True, symbols, extend, inputs)) is not None:
                    return outputs
            self.close()
        outputs = self._run(entry, False, symbols, extend, inputs)
        assert outputs is not None
        return outputs

    def visits(
        self, entry: Choice, symbols: Sequence[int], extend: Extend, inputs: Sequence[Array]
    ) -> list[Visit]:
        """Runs the call, and gives the stages that it went through."""
        linked = self._link(entry, False)
        linked.visits = []
        _finished(linked, symbols, extend, inputs)
        return linked.visits

    def close(self) -> None:
        """Frees what no call is using."""
        for idle in list(self._idle.values()):
            with suppress(IndexError):
                while True:
                    idle.pop().close()
        self._idle.clear()

    def _run(
        self,
        entry: Choice,
        is_resident: bool,
        symbols: Sequence[int],
        extend: Extend,
        inputs: Sequence[Array],
    ) -> Sequence[Array] | None:
        if (idle := self._idle.get((entry, is_resident))) is None:
            idle = self._idle[entry, is_resident] = []
        try:
            linked = idle.pop()
        except IndexError:
            linked = self._link(entry, is_resident)
        if (outputs := _finished(linked, symbols, extend, inputs)) is not None:
            idle.append(linked)
        return outputs

    def _link(self, entry: Choice, is_resident: bool) -> LinkedPlan:
        self._scheduler.require_open()
        target = self._scheduler.device.target
        stream = CpuStream(target.threads if isinstance(target, CpuTarget) else 1, self._cached)
        return LinkedPlan(entry, self._scheduler, stream, self._loop_timeout, is_resident)


def _finished(
    linked: LinkedPlan, symbols: Sequence[int], extend: Extend, inputs: Sequence[Array]
) -> Sequence[Array] | None:
    """None if the call must be made again through the host. Then `linked` is closed."""
    outputs = None
    try:
        linked.start(symbols, inputs)
        while (choice := linked.advance()) is not None:
            extend(choice, linked)
        outputs, linked.outputs = linked.outputs, None
    finally:
        if outputs is None:
            linked.close()
    return outputs
