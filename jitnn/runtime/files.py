"""Writes files whole or not at all."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from jitnn.ir.errors import JitnnError

PARTIAL_SUFFIX = ".partial"


def obstacle(path: Path) -> str | None:
    """Why `path` must not be replaced, or cannot be made."""
    if not path.exists():
        return None if path.parent.is_dir() else f"there is no folder {str(path.parent)!r}"
    if not path.is_file():
        return "it is a folder" if path.is_dir() else "it is not a plain file"
    return None if os.access(path, os.W_OK) else "it is read-only"


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` if the body succeeds."""
    path = Path(os.path.realpath(path))
    if problem := obstacle(path):
        raise OSError(problem)
    partial = path.parent / f".{secrets.token_hex(8)}{PARTIAL_SUFFIX}"
    try:
        with partial.open("x+b") as file:
            if path.exists():
                shutil.copymode(path, partial)
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def output_file(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """`replacing`, for a path that the user chose."""
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise JitnnError(f"cannot write {path!r}: it is not a path")
    try:
        with replacing(Path(path)) as file:
            yield file
    except OSError as error:
        raise JitnnError(f"cannot write {str(path)!r}: {error.strerror or error}") from None
