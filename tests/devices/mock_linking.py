"""Sends the CUDA calls of CuPy and cuda.bindings to other functions, on x86-64 Linux.

From 14.3 on, CuPy finds them in cuda.bindings' tables of capsules when it is first imported. Older
releases hold a copy of the CUDA runtime, whose code is overwritten, and pointers into the driver.
"""

import ctypes
import importlib
import mmap
import re
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from cuda.bindings import cydriver, cyruntime

_ENTRY_BYTES = 16
_RETURN_SUCCESS = bytes.fromhex("31c0c3")  # xor eax, eax; ret
_STORE_ZERO = bytes.fromhex("c70700000000")  # mov dword [rdi], 0
_ANY_ACCESS = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC

_code = mmap.mmap(-1, 256 * _ENTRY_BYTES, mmap.MAP_PRIVATE, _ANY_ACCESS)
_code_start = ctypes.addressof(ctypes.c_char.from_buffer(_code))
_entries, _kept = {}, [_code]
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_kept))  # CuPy frees things until the very end.
assert "cupy" not in sys.modules, "the mock must be loaded first"


def _python_api(name, result, *arguments):
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_capsule_name = _python_api("PyCapsule_GetName", ctypes.c_void_p, ctypes.py_object)
_new_capsule = _python_api("PyCapsule_New", ctypes.py_object, *[ctypes.c_void_p] * 3)


def redirect(name, function):
    """`function` gets each argument as an integer, and gives the status."""
    table = (cyruntime if name.startswith("cuda") else cydriver).__pyx_capi__
    signature = _capsule_name(table[name])
    spelled = ctypes.string_at(signature).decode().partition("(")[2][:-1].split(", ")
    is_short = ("int", "unsigned int", "cudaMemcpyKind", "CUfunction_attribute")
    types = [
        ctypes.c_int if x.removeprefix("enum ") in is_short else ctypes.c_uint64 for x in spelled
    ]
    callback = ctypes.CFUNCTYPE(ctypes.c_int64, *types)(function)
    _kept.append((callback, table[name]))
    entry = _entries.setdefault(name, _code_start + _ENTRY_BYTES * len(_entries))
    _jump(entry, _address_of(callback))
    table[name] = _new_capsule(entry, signature, None)
    if inside := _inside_cupy().get(name):
        if name.startswith("cuda"):
            _jump(inside, entry)
        else:
            ctypes.c_uint64.from_address(inside).value = entry


def do_nothing(name):
    """From now on the call succeeds at once, in machine code. The current GPU is 0."""
    code = (_STORE_ZERO if name == "cudaGetDevice" else b"") + _RETURN_SUCCESS
    ctypes.memmove(_entries[name], code, len(code))


def _address_of(callback):
    return ctypes.cast(callback, ctypes.c_void_p).value


def _jump(start, to):
    code = b"\x48\xb8" + to.to_bytes(8, "little") + b"\xff\xe0"  # mov rax, to; jmp rax
    page = start - start % mmap.PAGESIZE
    size = ctypes.c_size_t(start + len(code) - page)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(page), size, _ANY_ACCESS) == 0
    ctypes.memmove(start, code, len(code))


@cache
def _inside_cupy():
    """The addresses of CuPy's own runtime functions and driver pointers, by name, if it has any."""
    folder = Path(find_spec("cupy_backends").origin).with_name("cuda") / "api"
    runtime = _symbols(next(folder.glob("runtime.*.so")))
    if "cudaMalloc" not in runtime:
        return {}
    runtime, driver = map(_loaded_symbols, ("runtime", "driver"))
    # This would fill in the pointers from the real driver.
    # Some builds have inlined it into its caller.
    spelled = re.compile(r".*driver_(_initializev|initializev\.part\.\d+)")
    initialize = next(at for name, at in sorted(driver.items()) if spelled.fullmatch(name))
    _kept.append(skip := ctypes.CFUNCTYPE(ctypes.py_object)(lambda: None))
    _jump(initialize, _address_of(skip))
    found = (re.fullmatch(r".*__pyx_v_.*driver_(cu\w+)", name) for name in driver)
    return runtime | {match[1]: driver[match[0]] for match in found if match}


def _symbols(library):
    lines = subprocess.check_output(["nm", "--defined-only", library], text=True).splitlines()
    return {name: int(offset, 16) for offset, _, name in map(str.split, lines)}


def _loaded_symbols(name):
    library = importlib.import_module(f"cupy_backends.cuda.api.{name}").__file__
    offsets, exported = _symbols(library), f"PyInit_{name}"
    start = _address_of(ctypes.CDLL(library)[exported]) - offsets[exported]
    return {symbol: start + offset for symbol, offset in offsets.items()}
