"""Equivalent kernels that suit the schedules better."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from functools import cmp_to_key
from typing import Any

from jitnn.codegen.cpu.analysis import is_contiguous, scattered
from jitnn.codegen.cpu.convolution import divisors_of
from jitnn.codegen.cpu.multipliers import DOT_COLUMNS
from jitnn.ir.dtypes import F32
from jitnn.ir.index import (
    FloorDiv,
    Index,
    Size,
    Var,
    bounds,
    ceil_div,
    exact_quotient,
    flatten,
    free_variables,
    never_negative,
    stride,
)
from jitnn.ir.kernel import ACCUMULATOR, MatmulKernel, RowKernel, Store
from jitnn.ir.scalar import Holds, Load, Reduce, cast
from jitnn.ir.terms import substitute, walk

Nest = tuple[list[Var], tuple[Store, ...]]
"""A map kernel's axes and stores."""

_MAX_PIECES = 32
_MASKED_LANES, _MASKED_ROW = 16, 64
"""With AVX-512, masking so short a row costs less than doing its edges apart. At a stride of 2,
that holds for a quarter of the length."""


def _divisions(roots: Any) -> int:
    return sum(isinstance(term, FloorDiv) for term in walk([roots]))


def merge_axes(nest: Nest) -> Nest:
    """Join the last axes into one for as long as memory runs straight through them."""
    axes, stores = list(nest[0]), nest[1]
    while len(axes) > 1:
        outer, inner = axes[-2:]
        joined = Var(f"{outer.name}.{inner.name}", outer.extent * inner.extent)
        merged = substitute(stores, {outer: joined // inner.extent, inner: joined % inner.extent})
        if _divisions(merged) > _divisions(stores):
            break
        axes[-2:], stores = [joined], merged
    return axes, stores


def split_last_axis(nest: Nest, lanes: int) -> Nest:
    """Where the last axis wraps around, as in a tiling, each lap is a loop of its own."""
    axes, stores = nest
    if not axes or not scattered(stores, last := axes[-1], lanes):
        return nest
    for term in walk(stores):
        lap = term.divisor if isinstance(term, FloorDiv) and term.dividend is last else None
        laps = exact_quotient(last.extent, lap) if isinstance(lap, int) and lap >= 4 else None
        if lap is not None and laps is not None:
            outer, inner = Var(f"{last.name}.laps", laps), Var(f"{last.name}.lap", lap)
            split = substitute(stores, {last: outer * lap + inner})
            if not scattered(split, inner, lanes):
                return [*axes[:-1], outer, inner], split
    return nest


def _provable_order(a: Size, b: Size) -> int:
    return 1 if never_negative(a - b) else -1


def _tests(stores: tuple[Store, ...], axis: Var) -> Iterator[tuple[int, Index]]:
    """The conditions `step * axis + rest >= 0` in which step is static, as (step, rest)."""
    for term in walk(stores):
        tests = term.when if type(term) is Load else term.conditions if type(term) is Holds else ()
        for test in tests:
            if isinstance(step := stride(test, axis), int) and step:
                yield step, test - step * axis


def _turning_point(step: int, rest: Size) -> Size:
    """The first position where a rising condition holds, or where a falling one fails."""
    return ceil_div(-rest, step) if step > 0 else rest // -step + 1


def _cut(nest: Nest, axis: Var, cuts: Iterable[Size]) -> list[Nest]:
    """Nothing, unless the cuts are provably in some order and within the axis."""
    axes, stores = nest
    ends = [0, *sorted(dict.fromkeys(cuts), key=cmp_to_key(_provable_order)), axis.extent]
    spans = list(itertools.pairwise(ends))
    if not 1 < len(spans) <= _MAX_PIECES or not all(never_negative(b - a - 1) for a, b in spans):
        return []
    nests = []
    for start, stop in spans:
        part = Var(axis.name, stop - start)
        nests.append(
            ([part if a is axis else a for a in axes], substitute(stores, {axis: part + start}))
        )
    return nests


def split_at_seams(nest: Nest) -> list[Nest]:
    """A concatenation as one nest for each part, which then reads its own source alone."""
    axes, stores = nest
    for axis in axes:
        tests = [(step, rest) for step, rest in _tests(stores, axis) if not free_variables([rest])]
        parts = _cut(nest, axis, itertools.starmap(_turning_point, tests))
        # Padding has one source, and masks for it cost less than more passes and more code.
        if parts and all(_loads(inside) < _loads(stores) for _, inside in parts):
            pieces = [piece for part in parts for piece in split_at_seams(part)]
            return pieces if len(pieces) <= _MAX_PIECES else parts
    return [nest]


def split_off_edges(nest: Nest, lanes: int) -> list[Nest]:
    """A window that slides along the last axis needs masks only where it meets the padding."""
    axes, stores = nest
    if not axes:
        return [nest]
    cuts = [
        (step, _turning_point(step, limits[0]))
        for step, rest in _tests(stores, axes[-1])
        if free_variables([rest]) - set(axes) and (limits := bounds(rest))
    ]
    masking = axes[-1].extent * max((step * step for step, _ in cuts), default=1)
    if lanes == _MASKED_LANES and isinstance(masking, int) and masking <= _MASKED_ROW:
        return [nest]
    parts = _cut(nest, axes[-1], [cut for _, cut in cuts])
    return parts if 0 < len(parts) <= 3 else [nest]


def _loads(stores: tuple[Store, ...]) -> int:
    return sum(isinstance(term, Load) for term in walk(stores))


def _in_taps(depth: Var, operands: Any, lanes: int) -> tuple[tuple[Var, ...], Any]:
    """A convolution's depth as a loop for each axis of its window, which spares the divisions."""
    ends = [depth.extent, *divisors_of(operands, depth), 1]
    if not all(isinstance(end, int) for end in ends):
        return (depth,), operands
    spans = list(itertools.pairwise(sorted(set(ends), reverse=True)))
    if len(spans) < 2 or spans[-1][0] < lanes // 2 or any(outer % inner for outer, inner in spans):
        return (depth,), operands
    axes = tuple(Var(f"tap_{n}", outer // inner) for n, (outer, inner) in enumerate(spans))
    return axes, substitute(operands, {depth: flatten(axes, [axis.extent for axis in axes])})


def as_dot_products(kernel: MatmulKernel, lanes: int) -> RowKernel | None:
    """A matrix times a few vectors, if both are contiguous along a long depth."""
    depth, operands = kernel.depth, (kernel.left, kernel.right)
    if isinstance(depth.extent, int) and depth.extent < 4 * lanes:
        return None
    axes, operands = _in_taps(depth, operands, lanes)
    if not all(is_contiguous([operand], axes[-1], lanes) for operand in operands):
        return None
    for many, few in itertools.permutations((kernel.row, kernel.column)):
        if isinstance(few.extent, int) and few.extent <= DOT_COLUMNS:
            total = Reduce("add", axes, cast(operands[0], F32) * cast(operands[1], F32))
            stores = substitute(kernel.stores, {ACCUMULATOR: total})
            return RowKernel((kernel.batch, many, few), axes, stores, ())
    return None
