"""Running sums and products. The carry stays in a register, and a warp may share a long lane."""

from __future__ import annotations

from typing import NamedTuple

from jitnn.codegen.cuda.groups import Group, joiner
from jitnn.codegen.cuda.indices import Local, all_of
from jitnn.codegen.cuda.ranges import assumed, power_of_two
from jitnn.codegen.cuda.scalars import literal, type_name
from jitnn.codegen.cuda.sweeps import Axis, Supplied, Sweep
from jitnn.codegen.cuda.vectors import Run, is_sequential
from jitnn.codegen.cuda.writer import WARP, Writer
from jitnn.ir.dtypes import FLOATS
from jitnn.ir.index import Var, ceil_div, product, stride
from jitnn.ir.kernel import Program, SerialKernel, Store
from jitnn.ir.scalar import Call, Holds, Load, Scalar, Select, const
from jitnn.ir.target import GpuTarget
from jitnn.ir.terms import walk

_THREADS = 128
_POINTS = 8
"""Neighbouring steps that a thread takes at once."""
_MANY_LANES = 1024


class _Scan(NamedTuple):
    store: Store
    step: Var
    function: str
    element: Scalar


def generate_scan(kernel: SerialKernel, name: str, target: GpuTarget) -> Program | None:
    """None unless each step joins one element to what the step before it stored."""
    scan = _recognise(kernel)
    if scan is None:
        return None
    lanes = product(axis.extent for axis in kernel.lanes)
    # Regrouping a product of floats could overflow where the given order does not.
    may_regroup = scan.function == "add" or scan.element.dtype not in FLOATS
    shares = may_regroup and (is_sequential(scan.store, scan.step) or assumed(lanes) < _MANY_LANES)
    members = min(power_of_two(assumed(scan.step.extent) // _POINTS), WARP) if shares else 1
    writer = Writer(kernel, target, _THREADS)
    with writer.each_block("block", ceil_div(lanes, _THREADS // members)) as block:
        lane = Local("lane", lanes)
        inside = writer.define_clamped(
            lane, block * (_THREADS // members) + writer.thread // members
        )
        writer.define_each(kernel.lanes, lane)
        _write_lane(Group(writer, writer.thread % members, members), scan, inside)
    return writer.program(name, ["rows.cuh"], f"A scan, {members * _POINTS} steps at a time.")


def _recognise(kernel: SerialKernel) -> _Scan | None:
    if len(kernel.steps) != 1 or len(kernel.stores) != 1:
        return None
    (step,), (store,) = kernel.steps, kernel.stores
    spacing = stride(store.offset, step)
    if spacing is None or spacing == 0:
        return None
    is_later = (step - 1,)
    so_far = Load(store.buffer, store.offset - spacing, is_later)
    match store.value:
        case Select(condition, Call("add" | "mul" as function, operands), element):
            joins = (
                condition is Holds(is_later) and operands[0] is so_far and operands[1] is element
            )
            if joins and store.buffer not in walk([element]):
                return _Scan(store, step, function, element)
    return None


def _write_lane(group: Group, scan: _Scan, inside: str) -> None:
    writer, dtype = group.writer, scan.element.dtype
    # Adding +0 would lose the sign of a first -0.
    nothing = literal(const(-0.0 if scan.function == "add" else 1, dtype)).code
    join = writer.let("auto", "join", joiner(scan.function, dtype))
    carry = writer.variable(type_name(dtype), "carry", f" = {nothing}")
    length = group.size * _POINTS
    with writer.loop(chunk := Local("chunk", ceil_div(scan.step.extent, length))):
        axis, i = Axis.of(scan.step, "step", chunk, length), Local("i", _POINTS)
        sweep = Sweep(writer, i, {axis: group.member * _POINTS + i}, Run(scan.step))
        sweep.fill(held := sweep.reserve([scan.element]))
        running, element = carry, held[scan.element]
        if group.size > 1:
            total = writer.variable(type_name(dtype), "total", f" = {nothing}")
            with sweep.loop():
                writer.line(f"{total} = {join}({total}, {element});")
            before = f" = scan<{group.size}>({total}, {carry}, {join})"
            running = writer.variable(type_name(dtype), "running", before)
        with sweep.loop():
            writer.line(f"{running} = {join}({running}, {element});")
            result = Supplied(scan.element, (scan.step,))
            with writer.only_if(all_of([inside, sweep.inside()])):
                store = Store(scan.store.buffer, scan.store.offset, result)
                writer.store([store], sweep.run, {result: running})
