"""The container of a saved engine: a plain ZIP file with no compression.

Its first member, `SIGNATURE`, is empty, and the archive's comment is the SHA-256 of every byte
before it, in hexadecimal. Both hold for all formats; the manifest says which format follows.
"""

from __future__ import annotations

import hashlib
import io
import mmap
import os
import struct
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from jitnn.frontends.files import START_BYTES, lfs_problem, opened, private_copy
from jitnn.ir.errors import ModelError

SIGNATURE = "jitnn-engine"
ALIGNMENT = 64
"""Of each member's first byte in the file."""
Piece = bytes | memoryview

_HEADER = struct.Struct("<4s22xHH")
"""What precedes a member: a magic number, and the lengths of its name and extra fields."""
_PADDING_FIELD = struct.Struct("<HH")
_PADDING_ID = 0xD935
_CHECKSUM_BYTES = 64
_READ_BYTES = 1 << 20


def write_archive(file: BinaryIO, members: Mapping[str, Sequence[Piece]]) -> None:
    """Each member is given in pieces. Equal members always give the same bytes."""
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = bytes(_CHECKSUM_BYTES)
        for name, pieces in {SIGNATURE: [], **members}.items():
            with archive.open(_aligned(name, file.tell()), "w", force_zip64=True) as member:
                for piece in pieces:
                    member.write(piece)
    length, checksum = file.tell() - _CHECKSUM_BYTES, hashlib.sha256()
    file.seek(0)
    for start in range(0, length, _READ_BYTES):
        checksum.update(file.read(min(_READ_BYTES, length - start)))
    file.write(checksum.hexdigest().encode())


def _aligned(name: str, position: int) -> zipfile.ZipInfo:
    info = zipfile.ZipInfo(name)
    info.CRC, info.external_attr = 0, 0o644 << 16
    padding = -(position + len(info.FileHeader(zip64=True)) + _PADDING_FIELD.size) % ALIGNMENT
    info.extra = _PADDING_FIELD.pack(_PADDING_ID, padding) + bytes(padding)
    return info


def _has_signature(start: bytes) -> bool:
    return start.startswith(b"PK\3\4") and start[_HEADER.size :].startswith(SIGNATURE.encode())


def is_saved_engine(path: Path) -> bool:
    try:
        return path.is_file() and _has_signature(_start_of(path))
    except OSError:
        return False


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEADER.size + len(SIGNATURE))


def read_file(path: Path) -> bytes | mmap.mmap:
    with opened(path) as file:
        if not _has_signature(os.pread(file.fileno(), START_BYTES, 0)):
            raise ModelError(f"{str(path)!r} is not a saved engine; jitnn.compile opens ONNX files")
        return private_copy(file)


def read_archive(data: bytes | mmap.mmap, name: str) -> dict[str, memoryview]:
    """The members, as views of `data`. `SIGNATURE` gets the checksum, which stands for them all."""
    view = memoryview(data)
    if not _has_signature(first := bytes(view[:START_BYTES])):
        raise ModelError(f"cannot read {name}: {lfs_problem(first) or 'it is not a saved engine'}")
    if hashlib.sha256(view[:-_CHECKSUM_BYTES]).hexdigest().encode() != view[-_CHECKSUM_BYTES:]:
        raise ModelError(f"{name} is truncated or damaged: its checksum does not match")
    file: Any = io.BytesIO(data) if isinstance(data, bytes) else data
    members = {}
    try:
        for info in zipfile.ZipFile(file).infolist():
            _, name_bytes, extra_bytes = _HEADER.unpack_from(view, info.header_offset)
            start = info.header_offset + _HEADER.size + name_bytes + extra_bytes
            if info.compress_type != zipfile.ZIP_STORED or start + info.file_size > len(view):
                raise ValueError(f"{info.filename!r} is compressed or cut short")
            members[info.filename] = view[start : start + info.file_size]
    except (zipfile.BadZipFile, struct.error, NotImplementedError, ValueError) as error:
        raise ModelError(f"{name} is damaged: {error}") from None
    if isinstance(data, mmap.mmap):
        data.madvise(mmap.MADV_DONTNEED)  # With a cached plan, nothing reads the weights again.
    return members | {SIGNATURE: view[-_CHECKSUM_BYTES:]}
