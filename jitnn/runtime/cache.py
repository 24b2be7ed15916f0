"""Compiled kernels on disk, keyed by everything that decides them."""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_CHECKSUM_BYTES = 32


def default_folder() -> Path:
    import platformdirs

    return Path(os.environ.get("JITNN_CACHE_DIR") or platformdirs.user_cache_dir("jitnn"))


def cache_key(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


class DiskCache:
    """An entry is a checksum and then the bytes. Failing to read or write one is only a miss."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder

    def read(self, key: str) -> bytes | None:
        if self.folder is None:
            return None
        try:
            entry = (self.folder / f"{key}.kernel").read_bytes()
        except OSError:
            return None
        checksum, data = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        return data if checksum == _checksum(key, data) else None

    def write(self, key: str, data: bytes) -> None:
        if self.folder is None:
            return
        with suppress(OSError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            handle, partial = tempfile.mkstemp(".partial", dir=self.folder)
            try:
                with open(handle, "wb") as file:
                    file.write(_checksum(key, data) + data)
                os.replace(partial, self.folder / f"{key}.kernel")
            finally:
                Path(partial).unlink(missing_ok=True)

    def cached(self, identity: str, build: Callable[[], bytes]) -> bytes:
        key = cache_key(identity)
        data = self.read(key)
        if data is None:
            data = build()
            self.write(key, data)
        return data


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()
