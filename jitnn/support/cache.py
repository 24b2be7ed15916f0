"""Compiled kernels, plans and packed weights on disk, keyed by everything that decides them."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from jitnn.ir.errors import OptionError
from jitnn.support.files import PARTIAL_SUFFIX, replacing

DEFAULT_LIMIT = 10 << 30
_CHECKSUM_BYTES = 32
_OWN_FILE = re.compile(rf"[0-9a-f]{{64}}\.kernel|\.[0-9a-f]{{16}}{re.escape(PARTIAL_SUFFIX)}")
_ABANDONED_AFTER_SECONDS = 600
_ROOM: dict[tuple[Path, int], int] = {}
"""By folder and limit: how much this process may write before it measures the folder again."""


class Entry(NamedTuple):
    last_used: float
    name: str
    size: int
    folder: Path

    @property
    def path(self) -> Path:
        """Making one costs more than listing its file does."""
        return self.folder / self.name


def dump_folder() -> Path | None:
    """Where the passes write what they make. While there is one, no plan comes from the cache."""
    chosen = os.environ.get("JITNN_DUMP_DIR")
    return Path(chosen).expanduser() if chosen else None


def default_folder() -> Path:
    if chosen := os.environ.get("JITNN_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_cache_path("jitnn")


def default_limit() -> int:
    given = os.environ.get("JITNN_CACHE_BYTES") or str(DEFAULT_LIMIT)
    if not re.fullmatch(r"[0-9]{1,20}", given):
        raise OptionError(f"JITNN_CACHE_BYTES must be a number of bytes, not {given!r}")
    return int(given)


def cache_key(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


class DiskCache:
    """An entry is a checksum and then the bytes. Failing to read or write one is only a miss.

    Processes share a folder without locks: an entry appears and disappears in one step. Files
    that the cache did not write are left alone.
    """

    def __init__(self, folder: Path | None) -> None:
        if "\0" in str(folder):
            raise OptionError(f"option cache must be a folder or False, not {str(folder)!r}")
        self.folder, self.limit = folder, default_limit()

    def _path(self, key: str) -> Path:
        if self.folder is None:
            raise FileNotFoundError("there is no cache")
        return self.folder / f"{key}.kernel"

    def read(self, key: str) -> bytes | None:
        try:
            entry = self._path(key).read_bytes()
        except OSError:
            return None
        self._touch(key)
        checksum, data = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        return data if checksum == _checksum(key, data) else None

    def write(self, key: str, data: bytes) -> None:
        if _CHECKSUM_BYTES + len(data) <= self.limit:
            with suppress(OSError), self._writing(key) as file:
                file.write(_checksum(key, data) + data)

    def open(self, key: str) -> BinaryIO | None:
        """A large entry, which has no checksum. It stays readable if the cache drops it."""
        try:
            descriptor = os.open(self._path(key), os.O_RDONLY)
        except OSError:
            return None
        self._touch(key)
        file = open(descriptor, "rb", closefd=False)  # noqa: SIM115
        weakref.finalize(file, os.close, descriptor).atexit = False
        return file

    @contextmanager
    def adding(self, key: str) -> Iterator[BinaryIO | None]:
        """The file of a large entry, or None if it is there already. Failures are `OSError`s."""
        if self._path(key).exists():
            self._touch(key)
            yield None
        else:
            with self._writing(key) as file:
                yield file

    def has_room_for(self, size: int) -> bool:
        """No large entry may crowd out all the others, or fill the disk."""
        if self.folder is None or size > self.limit // 2:
            return False
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return size < shutil.disk_usage(self.folder).free // 4

    def discard(self, key: str) -> None:
        with suppress(OSError):
            self._path(key).unlink()

    def _touch(self, key: str) -> None:
        with suppress(OSError):
            os.utime(self._path(key))

    @contextmanager
    def _writing(self, key: str) -> Iterator[BinaryIO]:
        path = self._path(key)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(path, durable=False) as file:
            yield file
            file.flush()
            size = os.fstat(file.fileno()).st_size
        room = _ROOM.get((path.parent, self.limit), 0) - size
        _ROOM[path.parent, self.limit] = self._trim() if room < 0 else room

    def cached(self, identity: str, build: Callable[[], bytes]) -> bytes:
        key = cache_key(identity)
        data = self.read(key)
        if data is None:
            data = build()
            self.write(key, data)
        return data

    def entries(self) -> list[Entry]:
        """Least recently used first, with the files of unfinished writes among them."""
        if self.folder is None or not self.folder.exists():
            return []
        found = []
        for file in os.scandir(self.folder):
            if _OWN_FILE.fullmatch(file.name):
                with suppress(FileNotFoundError):
                    status = file.stat()
                    found.append(Entry(status.st_mtime, file.name, status.st_size, self.folder))
        return sorted(found)

    def clear(self) -> None:
        for entry in self.entries():
            entry.path.unlink(missing_ok=True)

    def _trim(self) -> int:
        """Gives the room that is left."""
        entries, abandoned = self.entries(), time.time() - _ABANDONED_AFTER_SECONDS
        total, slack = sum(entry.size for entry in entries), self.limit // 16
        goal = self.limit - slack if total > self.limit else total
        for entry in entries:
            unfinished = entry.name.endswith(PARTIAL_SUFFIX)
            if entry.last_used < abandoned if unfinished else total > goal:
                entry.path.unlink(missing_ok=True)
                total -= entry.size
        return min(self.limit - total, slack)  # Other processes use up room too.


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()
