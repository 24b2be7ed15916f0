"""Loads x86-64 ELF objects without LLVM, whose import would be a fifth of a second process's start.

It knows what generated kernels need: code, constants and calls of the C library.
"""

from __future__ import annotations

import ctypes
import mmap
import struct
import sys
from collections.abc import Sequence

_MAGIC, _RELOCATABLE, _X86_64 = b"\x7fELF\x02\x01", 1, 62
_HEADER = struct.Struct("<6s10xHH20xQ12xH")
_SECTION, _SYMBOL, _RELOCATION = map(struct.Struct, ("<4xIQ8xQQIIQ8x", "<I2xHQ8x", "<QIIq"))
_PROGRAM, _SYMBOLS, _RELOCATIONS = 1, 2, 4
_WRITTEN, _LOADED = 1, 2
_PC32, _PLT32, _REX_GOTPCRELX = 2, 4, 42
_MOV, _LEA = 0x8B, 0x8D
_JUMP = struct.Struct("<6sQ2x")
_THROUGH_NEXT_WORD = b"\xff\x25\0\0\0\0"
"""The C library may lie beyond the reach of a call."""
_PROCESS = ctypes.CDLL(None)


class Code(dict[str, int]):
    """The addresses of functions, which stay loaded while this is referenced."""

    memory: mmap.mmap


class _Declined(Exception):
    pass


def load(binary: bytes, names: Sequence[str]) -> Code | None:
    """None for an object that needs more, or that is faulty, which LLVM's linker explains."""
    if sys.platform != "linux":
        return None
    try:
        image, offsets = _linked(binary)
        memory = mmap.mmap(-1, len(image), mmap.MAP_PRIVATE)
        memory.write(image)
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        code = Code({name: address + offsets[name] for name in names})
    except (_Declined, LookupError, AttributeError, ValueError, OSError, struct.error):
        return None
    code.memory, place = memory, (ctypes.c_void_p(address), ctypes.c_size_t(len(image)))
    return None if _PROCESS.mprotect(*place, mmap.PROT_READ | mmap.PROT_EXEC) else code


def _linked(binary: bytes) -> tuple[bytearray, dict[str, int]]:
    """An image that runs at any page, and where its symbols lie."""
    *identity, table, count = _HEADER.unpack_from(binary)
    if identity != [_MAGIC, _RELOCATABLE, _X86_64]:
        raise _Declined
    sections = [_SECTION.unpack_from(binary, table + n * _SECTION.size) for n in range(count)]
    contents = [binary[start : start + size] for _, _, start, size, *_ in sections]
    image, starts = bytearray(), dict[int, int]()

    def append(data: bytes, alignment: int) -> int:
        image.extend(bytes(-len(image) % max(alignment, 1)) + data)
        return len(image) - len(data)

    for number, (kind, flags, *_, alignment) in enumerate(sections):
        if flags & _LOADED:
            if kind != _PROGRAM or flags & _WRITTEN or alignment > mmap.PAGESIZE:
                raise _Declined
            starts[number] = append(contents[number], alignment)

    (listing,) = (n for n, (kind, *_) in enumerate(sections) if kind == _SYMBOLS)
    strings, symbols = contents[sections[listing][4]], _SYMBOL.iter_unpack(contents[listing])
    offsets, external, named = dict[int, int](), set[int](), dict[str, int]()
    for number, (name_start, section, value) in enumerate(symbols):
        name = strings[name_start : strings.index(0, name_start)].decode()
        if section in starts:
            offsets[number] = named[name] = starts[section] + value
        elif name and not section:
            address = ctypes.cast(_PROCESS[name], ctypes.c_void_p).value
            offsets[number] = append(_JUMP.pack(_THROUGH_NEXT_WORD, address), _JUMP.size)
            external.add(number)

    for (kind, *_, patched, _), data in zip(sections, contents, strict=True):
        if kind == _RELOCATIONS and patched in starts:
            for offset, how, symbol, addend in _RELOCATION.iter_unpack(data):
                place = starts[patched] + offset
                if how == _REX_GOTPCRELX and image[place - 2] == _MOV:
                    # As the ABI allows, the address is worked out instead of loaded from a table.
                    image[place - 2], how = _LEA, _PC32
                if how != _PLT32 and (how != _PC32 or symbol in external):
                    raise _Declined
                struct.pack_into("<i", image, place, offsets[symbol] + addend - place)
    return image, named
