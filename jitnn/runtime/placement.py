"""A stage at one call's sizes: where everything lies in the arena, and each launch's record.

    | records | counters | inputs | faults | outputs | temporaries |
    `-------- one upload ----------------'
                                  `-- one download --'

Inputs and outputs take room only if they are copied. The records come first, so that a captured
graph stays valid at other sizes.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from jitnn.ir.sizes import SizeValues
from jitnn.passes.layout import Role, Slot
from jitnn.runtime.plan import Stage
from jitnn.runtime.pools import aligned

WORD = 8
_COUNTER_BYTES = 4


class Placement:
    def __init__(
        self,
        stage: Stage,
        symbols: Sequence[int],
        weights: Mapping[Hashable, int],
        *,
        copies: bool,
        any_grid: bool,
    ) -> None:
        """With `any_grid` the kernels take any block count, so similar sizes can share a graph."""
        self.stage, self.copies = stage, copies
        self.size_of = size_of = SizeValues(symbols)
        programs = [kernel.program for kernel in stage.kernels]
        self.outputs = [(tuple(map(size_of, shape)), dtype) for dtype, shape in stage.outputs]
        self.record_offsets: list[int] = []
        self.offsets: dict[Slot, int] = {}
        self.size = 0

        for kernel, program in zip(stage.kernels, programs, strict=True):
            self.record_offsets.append(self.size)
            extras = (program.workspace_bytes != 0) + (program.counters != 0)
            self.size += WORD * (len(kernel.step.slots) + len(program.sizes) + extras)
        self.records_end = self.size
        self.counters = [self._take(_COUNTER_BYTES * program.counters) for program in programs]
        self.counters_end = self.size
        self._take_all(Role.INPUT if copies else None)
        self.faults_start = self._take(WORD * len(stage.slots[Role.FAULT]))
        for number, slot in enumerate(stage.slots[Role.FAULT]):
            self.offsets[slot] = self.faults_start + WORD * number
        self.faults_end = self.size
        self._take_all(Role.OUTPUT if copies else None)
        self.staged_end = self.size
        temporaries = stage.slots[Role.TEMPORARY]
        offsets, self.temporary_bytes = stage.arena.assign([size_of(s.bytes) for s in temporaries])
        start = self._take(self.temporary_bytes)
        self.offsets.update(zip(temporaries, (start + o for o in offsets), strict=True))

        self._fill_records(weights)
        blocks = [size_of(program.blocks) for program in programs]
        if any_grid:
            blocks = [
                n if isinstance(p.blocks, int) else _coarse(n)
                for n, p in zip(blocks, programs, strict=True)
            ]
        self.grids = tuple(zip(blocks, [size_of(p.shared_bytes) for p in programs], strict=True))

    def _take(self, size: int) -> int:
        if size == 0:
            return self.size
        start = aligned(self.size)
        self.size = start + size
        return start

    def _take_all(self, role: Role | None) -> None:
        for slot in self.stage.slots[role] if role else ():
            self.offsets[slot] = self._take(self.size_of(slot.bytes))

    def _fill_records(self, weights: Mapping[Hashable, int]) -> None:
        words: list[int] = []
        in_arena: list[int] = []
        self.input_words: list[tuple[int, int]] = []
        self.output_words: list[tuple[int, int]] = []
        """(word, position) for each address that a call fills in."""

        def add_offset(offset: int) -> None:
            in_arena.append(len(words))
            words.append(offset)

        for position, kernel in enumerate(self.stage.kernels):
            for slot in kernel.step.slots:
                if slot in self.offsets:
                    add_offset(self.offsets[slot])
                elif slot.role is Role.WEIGHT:
                    words.append(weights[slot.key])
                else:
                    patched = self.input_words if slot.role is Role.INPUT else self.output_words
                    patched.append((len(words), slot.position))
                    words.append(0)
            words.extend(map(self.size_of, kernel.program.sizes))
            if position in self.stage.workspaces:
                add_offset(self.offsets[self.stage.workspaces[position]])
            if kernel.program.counters:
                add_offset(self.counters[position])
        self.words = np.array(words, np.int64)
        self.in_arena = np.array(in_arena, np.intp)


def _coarse(blocks: int) -> int:
    """Round up to a power of two, or 1.5 times one. Spare blocks exit at once."""
    step = 1 << max(math.ceil(math.log2(blocks)) - 2, 0)
    return min(-(-blocks // step) * step, 2**31 - 1)
