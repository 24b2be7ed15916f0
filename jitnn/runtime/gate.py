"""A lock that many may hold together, or one alone."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_POLL_SECONDS = 0.001


class Gate:
    """`with gate:` shares it, at the price of a set insertion. It is not reentrant."""

    def __init__(self) -> None:
        self._closed = threading.Lock()
        self._inside: set[int] = set()

    def __enter__(self) -> None:
        with self._closed:
            self._inside.add(threading.get_ident())

    def __exit__(self, *_: object) -> None:
        self._inside.discard(threading.get_ident())

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._closed:
            self._inside.discard(threading.get_ident())  # Left behind by a Ctrl-C, if at all.
            while self._inside:
                time.sleep(_POLL_SECONDS)
            yield
