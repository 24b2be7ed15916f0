"""Hashes of files' contents, which are remembered so that a large file is read only once."""

from __future__ import annotations

import hashlib
import os
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jitnn.support import IMPORTED_AT
from jitnn.support.cache import DiskCache, cache_key

_SECOND = 1_000_000_000
_TICK = _SECOND // 50
_PACKAGE = str(Path(__file__).parents[1])
_CODE_DIGESTS: dict[str, str] = {}


class Stamp(NamedTuple):
    """No write leaves it as it was, once the file system's clock has moved on."""

    device: int
    inode: int
    size: int
    modified: int
    changed: int

    @staticmethod
    def of(path: Path | str, follow_symlinks: bool = True) -> Stamp:
        found = os.stat(path, follow_symlinks=follow_symlinks)
        return Stamp(
            found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
        )

    def is_settled_by(self, moment: int) -> bool:
        """Whether a write from that time on would show. Some file systems count in 2 seconds."""
        return self.changed + (_TICK if self.changed % _SECOND else 2 * _SECOND) < moment


def file_digest(path: Path, stamp: Stamp, cache: DiskCache) -> str | None:
    """Of the version of a file that has this settled stamp. None if the path leads to another."""
    if Stamp.of(path) != stamp:
        return None
    key = cache_key(f"digest of {os.fsencode(path.resolve())!r} {stamp}")
    if (known := cache.read(key)) is not None:
        return known.decode()
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if Stamp.of(path) != stamp:
        return None
    cache.write(key, digest.encode())
    return digest


def versions(cache: DiskCache | None = None) -> str:
    """Of all that makes plans, and reads them again."""
    return f"{code_digest(cache)} {sys.version} {np.__version__}"


def code_digest(cache: DiskCache | None = None, package: str = _PACKAGE) -> str:
    """Of jitnn itself. A checkout has no version number, or keeps one while its code changes.

    A cache spares reading the files again while their stamps are the same.
    """
    if package not in _CODE_DIGESTS:
        since, files = time.time_ns(), _sources(package)
        stamps = [Stamp.of(file) for file in files]

        def digest() -> bytes:
            whole = hashlib.sha256()
            for name in files:
                with open(name, "rb", buffering=0) as file:
                    whole.update(file.read())
            return whole.digest()

        if cache is not None and all(stamp.is_settled_by(since) for stamp in stamps):
            found = cache.cached(f"code in {package} {[*map(tuple, stamps)]}", digest)
        else:
            found = digest()
        if any(IMPORTED_AT < stamp.changed < since for stamp in stamps):
            found = os.urandom(8)  # This process may be running the code from before that edit.
        _CODE_DIGESTS[package] = found.hex()[:16]
    return _CODE_DIGESTS[package]


def _sources(folder: str) -> list[str]:
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    inner = (x.path for x in entries if x.is_dir() and x.name != "__pycache__")
    own = [x.path for x in entries if x.name.endswith(".py") and x.is_file()]
    return own + [file for each in inner for file in _sources(each)]
