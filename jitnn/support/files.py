"""Writes files whole or not at all."""

from __future__ import annotations

import os
import shutil
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from jitnn.ir.errors import JitnnError

PARTIAL_SUFFIX = ".partial"
_LOCKED_WITHIN_SECONDS = 60


def obstacle(path: Path) -> str | None:
    """Why `path` must not be replaced, or cannot be made."""
    if not path.exists():
        return None if path.parent.is_dir() else f"there is no folder {str(path.parent)!r}"
    if not path.is_file():
        return "it is a folder" if path.is_dir() else "it is not a plain file"
    return None if os.access(path, os.W_OK) else "it is read-only"


def is_same_file(path: Path, other: Path) -> bool:
    """Also of files that are still to be made."""
    with suppress(OSError):
        return path.samefile(other.expanduser())
    return os.path.realpath(path) == os.path.realpath(other.expanduser())


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` if the body succeeds."""
    path = Path(os.path.realpath(path))
    if problem := obstacle(path):
        raise OSError(problem)
    partial = path.parent / f".{os.urandom(8).hex()}{PARTIAL_SUFFIX}"
    try:
        with partial.open("x+b") as file, locked(partial):
            if path.exists():
                shutil.copymode(path, partial)
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def locked(path: Path, *, waits: bool = True) -> Iterator[bool]:
    """Whether this thread now holds a file or folder alone. A killed process lets go of it.

    Not every file system has such locks.
    """
    import fcntl

    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        is_held = False
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
            is_held = True
        yield is_held
    finally:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked child may share the descriptor.
        os.close(descriptor)


def _remove_abandoned(folder: Path) -> None:
    """Deletes what killed writers have left. A living one has locked its file before it writes."""
    for partial in folder.glob(f".{'[0-9a-f]' * 16}{PARTIAL_SUFFIX}"):
        with suppress(OSError):
            status = partial.lstat()
            was_locked = status.st_size or status.st_mtime < time.time() - _LOCKED_WITHIN_SECONDS
            if was_locked and stat.S_ISREG(status.st_mode):
                with locked(partial, waits=False) as is_free:
                    if is_free:
                        partial.unlink()


@contextmanager
def output_file(path: str | os.PathLike[str], sparing: Iterable[Path] = ()) -> Iterator[BinaryIO]:
    """`replacing`, for a path that the user chose."""
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise JitnnError(f"cannot write {path!r}: it is not a path")
    try:
        if any(is_same_file(Path(path), source) for source in sparing):
            raise OSError("it is one of the files that it is made from")
        _remove_abandoned(Path(os.path.realpath(path)).parent)
        with replacing(Path(path)) as file:
            yield file
    except OSError as error:
        raise JitnnError(f"cannot write {str(path)!r}: {error.strerror or error}") from None
