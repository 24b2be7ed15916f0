"""A stand-in for a device that need not be present: it compiles kernels, and runs nothing."""

from __future__ import annotations

from typing import NoReturn

from jitnn.devices.base import Compiler, Device
from jitnn.ir.errors import DeviceError
from jitnn.ir.target import GpuTarget, Target


class CannotRun(DeviceError):
    """Planning got no further without running a kernel, as when a size depends on data."""


class OfflineDevice(Device):
    shares_host_memory = False
    runs = False

    def __init__(self, target: Target, compiler: Compiler) -> None:
        self.name = self.description = target.arch if isinstance(target, GpuTarget) else "cpu"
        self.target, self.compiler = target, compiler

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise CannotRun(f"this engine only compiles for {self.name}, and cannot run")

    load = allocate = free = allocate_host = free_host = stream = _refuse
