"""`FUNCTIONS` and casts. A bool is an i1, and a 16-bit float is its bits in an i16."""

from __future__ import annotations

import math
from collections.abc import Callable, Container
from functools import partial

import numpy as np

from jitnn.codegen.cpu.builder import BITS, Value, alike, call, intrinsic, select
from jitnn.codegen.cpu.machine import Machine
from jitnn.codegen.cpu.transcendental import (
    VECTORISED,
    VECTORISED_BINARY,
    VECTORISED_FLOAT64,
    at_least,
    at_most,
    from_libm,
    one_plus_erf,
    one_plus_exp,
    softmax_weight,
)
from jitnn.ir.dtypes import BF16, BOOL, F16, F32, F64, FLOATS, HALVES, SIGNED, DType, value_range
from jitnn.ir.scalar import Call, Scalar, const

_FLOAT_OPCODES = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_FLOAT_OPCODES |= {"eq": "fcmp oeq", "ne": "fcmp une", "lt": "fcmp olt", "le": "fcmp ole"}
_FLOAT_INTRINSICS = {"abs": "fabs"} | {x: x for x in ("sqrt", "floor", "ceil", "trunc", "rint")}
_ONE_PLUS = {"erf": one_plus_erf, "exp": one_plus_exp}


def element_of(dtype: DType) -> str:
    return {BOOL: "i1", F32: "float", F64: "double"}.get(dtype, f"i{8 * dtype.itemsize}")


def stored_element(dtype: DType) -> str:
    return "i8" if dtype == BOOL else element_of(dtype)


def _extreme(function: str, a: Value, b: Value) -> Value:
    clamp = at_least if function == "max" else at_most
    if a.number is not None:
        a, b = b, a
    ordinary = b.number is not None and not math.isnan(b.number)
    return clamp(a, b) if ordinary else select(b.is_nan(), b, clamp(a, b))


def _on_floats(function: str, operands: list[Value]) -> Value:
    a, b = operands[0], operands[-1]
    if function in _FLOAT_OPCODES:
        return a.binary(_FLOAT_OPCODES[function], b)
    if function in _FLOAT_INTRINSICS:
        return intrinsic(_FLOAT_INTRINSICS[function], a)
    if function == "neg":
        return -a
    if function in ("min", "max"):
        return _extreme(function, a, b)
    if function in VECTORISED_BINARY and a.element == "float":
        return VECTORISED_BINARY[function](a, b)
    vectorised = VECTORISED if a.element == "float" else VECTORISED_FLOAT64
    if function in vectorised:
        return vectorised[function](a)
    return from_libm("fmod" if function == "rem" else function, *operands)


def _divide(function: str, a: Value, b: Value, signed: bool) -> Value:
    """Dividing by 0 traps, and so does dividing the least integer by -1."""
    opcode = ("s" if signed else "u") + function
    if b.number not in (None, 0, -1):
        return a.binary(opcode, b)
    zero = b.equals(0)
    divisor = select(zero | b.equals(-1) if signed else zero, 1, b)
    if a.lanes > 1 and BITS[a.element] <= 32:
        # Vectors divide only floats. No float64 quotient of these rounds up to a whole number.
        x, y = (each.convert("sitofp" if signed else "uitofp", "double") for each in (a, divisor))
        quotient = (x / y).convert("fptosi" if signed else "fptoui", a.element)
        result = a - quotient * divisor if function == "rem" else quotient
    else:
        result = a.binary(opcode, divisor)
    if function == "rem":
        return result
    return select(zero, 0, select(b.equals(-1), -a, result) if signed else result)


def _on_integers(function: str, operands: list[Value], signed: bool) -> Value:
    a, b = operands[0], operands[-1]
    sign = "s" if signed else "u"
    match function:
        case "neg":
            return -a
        case "abs":
            return select(a < 0, -a, a) if signed else a
        case "not":
            return ~a
        case "div" | "rem":
            return _divide(function, a, b, signed)
        case "min" | "max":
            return intrinsic(sign + function, a, b)
        case "shr" if signed:
            return a >> intrinsic("umin", b, BITS[a.element] - 1)
        case "shl" | "shr":
            shifted = a.binary("shl" if function == "shl" else "lshr", b)
            return select(b.binary("icmp ult", BITS[a.element]), shifted, 0)
        case "eq" | "ne":
            return a.binary(f"icmp {function}", b)
        case "lt" | "le":
            return a.binary(f"icmp {sign}{function}", b)
    return a.binary(function, b)


def pairwise(a: Value, b: Value) -> Value:
    """x86's `pmaddwd`: the products of int16s, with each two neighbours added."""
    name = {8: "sse2.pmadd.wd", 16: "avx2.pmadd.wd", 32: "avx512.pmaddw.d.512"}[a.lanes]
    return call(f"llvm.x86.{name}", "i32", a.lanes // 2, a, b)


def formula(
    term: Call, nonpositive: Container[Scalar]
) -> tuple[Callable[..., Value], tuple[Scalar, ...]]:
    """How to compute a call, and from which operands."""
    if term.function == "exp" and term.dtype == F32 and term.operands[0] in nonpositive:
        return softmax_weight, term.operands
    if term.function == "add" and term.dtype == F32:
        for a, b in (term.operands, term.operands[::-1]):
            if isinstance(a, Call) and a.function in _ONE_PLUS and b is const(1, F32):
                return _ONE_PLUS[a.function], a.operands
    return partial(apply, term.function, term.operands[0].dtype), term.operands


def apply(function: str, dtype: DType, *operands: Value) -> Value:
    if dtype in FLOATS:
        return _on_floats(function, alike(*operands))
    return _on_integers(function, alike(*operands), dtype in SIGNED)


def widen(x: Value, dtype: DType, machine: Machine) -> Value:
    """A 16-bit float as a float32. Other types stay as they are."""
    if dtype not in HALVES:
        return x
    if dtype == F16 and machine.converts_f16:
        return x.bitcast("half").convert("fpext", "float")
    bits = x.resize("i32", signed=False)
    if dtype == BF16:
        return (bits << 16).bitcast("float")
    size = bits & 0x7FFF
    subnormal = (size.convert("sitofp", "float") * 2.0**-24).bitcast("i32")
    rebiased = (size << 13) + select(size >= 0x7C00, size.like(224 << 23), 112 << 23)
    return (select(size < 0x400, subnormal, rebiased) | (bits ^ size) << 16).bitcast("float")


def _round_off(bits: Value, count: int) -> Value:
    """Drop low bits, rounding to nearest even."""
    return (bits + ((1 << count - 1) - 1) + (bits >> count & 1)) >> count


def _narrow(x: Value, dtype: DType, machine: Machine) -> Value:
    if dtype == F16 and machine.converts_f16:
        return x.convert("fptrunc", "half").bitcast("i16")
    bits = x.bitcast("i32")
    if dtype == BF16:
        return select(x.is_nan(), 0x7FC0, _round_off(bits, 16)).resize("i16")
    size = at_most(intrinsic("fabs", x), 65536.0)
    # Floats just above one half are spaced as subnormal float16s are.
    subnormal = (size + 0.5).bitcast("i32") - 0x3F000000
    normal = _round_off(size.bitcast("i32") - (112 << 23), 13)
    result = select(x.is_nan(), 0x7E00, select(size < 2.0**-14, subnormal, normal))
    return (result | bits >> 16 & 0x8000).resize("i16")


def _round_to_odd(x: Value) -> Value:
    """A float64 as a float32 that a second, coarser rounding treats as it would the original."""
    near = x.convert("fptrunc", "float")
    back = near.convert("fpext", "double")
    overshot = intrinsic("fabs", back) > intrinsic("fabs", x)
    inexact = back.binary("fcmp one", x).resize("i32", signed=False)
    return (near.bitcast("i32") + overshot.resize("i32") | inexact).bitcast("float")


def _saturate(x: Value, dtype: DType) -> Value:
    low, high = value_range(dtype)
    element = element_of(dtype)
    number = select(x.is_nan(), 0, at_least(x, low))
    if dtype.itemsize < 4:
        return at_most(number, high).convert("fptosi", "i32").resize(element)
    whole = number.convert("fptosi" if dtype in SIGNED else "fptoui", element)
    return select(number >= float(np.float32(high)), int(high), whole)


def cast(x: Value, source: DType, dtype: DType, machine: Machine) -> Value:
    if source == dtype:
        return x
    if source in HALVES:
        return cast(widen(x, source, machine), F32, dtype, machine)
    if dtype in HALVES:
        # NumPy rounds float64 to float16 once, but to bfloat16 by way of float32.
        direct = source == F64 and dtype == F16
        return _narrow(
            _round_to_odd(x) if direct else cast(x, source, F32, machine), dtype, machine
        )
    if dtype == BOOL:
        return apply("ne", source, x, x.like(0))
    element = element_of(dtype)
    if source in FLOATS:
        if dtype in FLOATS:
            return x.convert("fpext" if dtype == F64 else "fptrunc", element)
        return _saturate(x, dtype)
    if source == BOOL and dtype in FLOATS:
        return select(x, x.function.constant(1, element), 0)
    if dtype in FLOATS:
        return x.convert("sitofp" if source in SIGNED else "uitofp", element)
    return x.resize(element, source in SIGNED)
