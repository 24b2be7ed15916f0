"""The schedules that a kernel could have, for the cost model or a measurement to choose from."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from jitnn.ir.kernel import Program

Write = Callable[[str], Program]
"""Generates a kernel under the given name."""


class Choices(NamedTuple):
    sizes: tuple[int, ...]
    """Typical of the range of sizes that the schedules serve, and so a name for that range."""
    schedules: dict[str, Write]
    """By label, the most promising first. Tuning files hold labels, so they must not change."""

    def write_first(self, name: str) -> Program:
        return next(iter(self.schedules.values()))(name)
