"""Objects load without LLVM where they can, and through its linker otherwise."""

import ctypes
import math
import platform
from pathlib import Path

import pytest

from jitnn.devices import cpu_host
from jitnn.devices.cpu_compiler import LlvmCompiler, link
from jitnn.devices.cpu_loader import load
from jitnn.support.cache import DiskCache

IS_X86 = platform.machine() == "x86_64"
FUNCTION = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)
PLAIN = """
declare double @atan(double)
@table = private constant [2 x double] [double 3.0, double 5.0], align 64
define double @scaled(double %x) nounwind {
  %negative = fcmp olt double %x, 0.0
  %row = zext i1 %negative to i64
  %place = getelementptr double, ptr @table, i64 %row
  %factor = load double, ptr %place
  %product = fmul double %x, %factor
  ret double %product
}
define ptr @address() nounwind { ret ptr @scaled }
define double @f(double %x) nounwind {
  %scaled = call double @scaled(double %x)
  %angle = call double @atan(double %scaled)
  %sum = fadd double %angle, 0.25
  ret double %sum
}"""
WITH_A_VARIABLE = """
@total = internal global double 1.0
define double @f(double %x) nounwind {
  %before = load double, ptr @total
  %after = fadd double %before, %x
  store double %after, ptr @total
  ret double %after
}"""


def compiled(source):
    return LlvmCompiler(cpu_host.host_target(1)).compile(source)


def test_constants_calls_and_addresses():
    binary = compiled(PLAIN)
    code = link(binary, "f", "scaled", "address")

    assert (load(binary, ["f"]) is not None) == IS_X86
    assert [FUNCTION(code["f"])(x) for x in (2, -2)] == [math.atan(x) + 0.25 for x in (6, -10)]
    assert ctypes.CFUNCTYPE(ctypes.c_void_p)(code["address"])() == code["scaled"]


def test_an_object_with_a_variable_is_left_to_llvm():
    code = link(binary := compiled(WITH_A_VARIABLE), "f")

    assert load(binary, ["f"]) is None
    assert [FUNCTION(code["f"])(x) for x in (2, 4)] == [3, 7]


@pytest.mark.parametrize(
    ("source", "name"), [(PLAIN, "g"), (PLAIN.replace("@atan", "@no_such_function"), "f")]
)
def test_a_missing_symbol_is_an_error(source, name):
    with pytest.raises(RuntimeError):
        link(compiled(source), name)


def test_no_truncated_object_is_loaded():
    binary = compiled(PLAIN)
    assert not any(load(binary[:size], ["f"]) for size in range(len(binary) - 8))


@pytest.mark.skipif(not IS_X86, reason="other processors are not remembered")
def test_a_shared_cache_tells_processors_apart(tmp_path, monkeypatch):
    cache, here = DiskCache(tmp_path / "cache"), cpu_host.host()

    def in_a_new_process():
        monkeypatch.setattr(cpu_host, "_HOST", [])
        return cpu_host.host(cache.cached)

    assert in_a_new_process() == here
    monkeypatch.setattr(cpu_host, "_ask_llvm", lambda: b"1\ntriple\nolder\nsse\nsse2")
    assert in_a_new_process() == here

    (tmp_path / "cpuinfo").write_text(Path("/proc/cpuinfo").read_text().replace(" sse2", ""))
    monkeypatch.setattr(cpu_host, "_CPUINFO", tmp_path / "cpuinfo")
    assert in_a_new_process().cpu == "older"
