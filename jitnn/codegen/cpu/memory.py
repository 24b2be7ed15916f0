"""Loads and stores. Addresses are aligned to an element at most."""

from __future__ import annotations

from jitnn.codegen.cpu.builder import (
    BITS,
    Function,
    Int,
    Value,
    call,
    join_lanes,
    pure,
    type_text,
)

LINE_BYTES = 64


def _alignment(element: str) -> int:
    return BITS[element] // 8


def read(address: Value, element: str = "float", lanes: int = 1, changes: bool = True) -> Value:
    """Memory that never `changes` during the kernel may be read early, outside loops."""
    text = f"load {type_text(element, lanes)}, {address}, align {_alignment(element)}"
    if changes:
        return address.function.emit(element, lanes, text)
    return pure(element, lanes, text, address)


def write(address: Value, value: Value) -> None:
    text = f"store {value}, {address}, align {_alignment(value.element)}"
    address.function.emit("void", 1, text)


def read_masked(address: Value, element: str, mask: Value, changes: bool) -> Value:
    """Zero where the mask is false. `address` is that of the first lane, or one for each lane."""
    f = address.function
    zero = f.constant(0, element, mask.lanes)
    name = (
        f"llvm.masked.{'load' if address.lanes == 1 else 'gather'}.{zero.suffix}.{address.suffix}"
    )
    aligned = f.constant(_alignment(element), "i32")
    return call(
        name, element, mask.lanes, f.pin(address) if changes else address, aligned, mask, zero
    )


def write_masked(address: Value, value: Value, mask: Value) -> None:
    f = address.function
    name = f"llvm.masked.{'store' if address.lanes == 1 else 'scatter'}"
    aligned = f.constant(_alignment(value.element), "i32")
    f.run(f"{name}.{value.suffix}.{address.suffix}", value, address, aligned, mask)


def read_strided(
    address: Value, step: Int, element: str, count: int, lanes: int, changes: bool
) -> Value:
    """The first `count` lanes, `step` elements apart. The others repeat the last of those."""
    scalars = [read(address.offset(step * i, element), element, 1, changes) for i in range(count)]
    return join_lanes(scalars + scalars[-1:] * (lanes - count), lanes)


def prefetch(address: Value, nearest: bool = False) -> None:
    """Into the second-level cache, or the first if `nearest`. Any address is harmless."""
    f = address.function
    hints = [f.constant(hint, "i32") for hint in (0, 3 if nearest else 2, 1)]
    f.run("llvm.prefetch.p0", address, *hints)


def zeros(f: Function) -> Value:
    """The address of enough zeros for the widest vector: what a load reads when it is off."""
    f.module.declarations["zeros"] = (
        "@zeros = private constant [512 x i8] zeroinitializer, align 64"
    )
    return Value("@zeros", "ptr", 1, f.root)
