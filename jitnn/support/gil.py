"""Lets compiling threads run beside one that generates code."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_SWITCH_SECONDS = 2e-4
_USUAL: list[float] = []
"""The interval to go back to, while it is short."""


def _restore() -> None:
    if _USUAL:
        sys.setswitchinterval(_USUAL.pop())


@contextmanager
def switching_often() -> Iterator[None]:
    """A compiling thread needs the GIL a dozen times for a kernel, and would wait 5 ms for each."""
    if (usual := sys.getswitchinterval()) <= 2 * _SWITCH_SECONDS:  # As on another thread's account.
        yield
        return
    try:
        _USUAL[:] = [usual]
        sys.setswitchinterval(_SWITCH_SECONDS)
        yield
    finally:
        _restore()


os.register_at_fork(after_in_child=_restore)
