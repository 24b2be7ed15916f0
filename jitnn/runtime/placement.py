"""A stage at one call's sizes: where everything lies in the arena, and each launch's record.

    | records | tensor maps | counters | inputs | faults | outputs | temporaries |
    `----------------- one upload -----------------------'
                                                `-- one download --'

Inputs and outputs take room only if they are copied. The records come first, so that a captured
graph stays valid at other sizes.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jitnn.devices.tensor_map import TENSOR_MAP_BYTES
from jitnn.ir.kernel import TiledView
from jitnn.ir.sizes import SizeValues
from jitnn.passes.layout import Role, Slot
from jitnn.runtime.plan import PlannedKernel, Stage
from jitnn.runtime.pools import aligned

WORD = 8
COUNTER_BYTES = 4
_MAX_BLOCKS = 2**31 - 1


class MapSite(NamedTuple):
    view: TiledView
    word: int
    """The word of the records that holds its buffer's address."""
    offset: int


def _record_words(kernel: PlannedKernel) -> int:
    program = kernel.program
    extras = (program.workspace_bytes != 0) + (program.counters != 0) + len(program.tensor_maps)
    return len(kernel.step.slots) + len(program.sizes) + extras


class Placement:
    def __init__(
        self, stage: Stage, symbols: Sequence[int], weights: Mapping[Hashable, int], copies: bool
    ) -> None:
        self.stage, self.copies = stage, copies
        self.size_of = size_of = SizeValues(list(symbols))
        self.outputs = [(tuple(map(size_of, shape)), dtype) for dtype, shape in stage.outputs]
        programs = [kernel.program for kernel in stage.kernels]
        self.offsets: dict[Slot, int] = {}
        self.size = 0
        self.record_offsets = []
        for kernel in stage.kernels:
            self.record_offsets.append(self.size)
            self.size += WORD * _record_words(kernel)
        self.records_end = self.size
        self._maps = [self._take(TENSOR_MAP_BYTES * len(p.tensor_maps)) for p in programs]
        self._counters = [self._take(COUNTER_BYTES * program.counters) for program in programs]
        self.counters_end = self.size
        self._place_tensors()
        self._fill_records(weights)
        self.blocks = tuple(
            p.blocks if isinstance(p.blocks, int) else _coarse(size_of(p.blocks)) for p in programs
        )

    def _take(self, size: int) -> int:
        if size == 0:
            return self.size
        start = aligned(self.size)
        self.size = start + size
        return start

    def _place_copied(self, role: Role) -> None:
        for slot in self.stage.slots[role] if self.copies else ():
            self.offsets[slot] = self._take(self.size_of(slot.bytes))

    def _place_faults(self) -> None:
        faults = self.stage.slots[Role.FAULT]
        self.faults_start = self._take(WORD * len(faults))
        self.faults_end = self.size
        self.offsets.update(zip(faults, range(self.faults_start, self.size, WORD), strict=True))

    def _place_temporaries(self) -> None:
        slots = self.stage.slots[Role.TEMPORARY]
        sizes = [self.size_of(slot.bytes) for slot in slots]
        offsets, self.temporary_bytes = self.stage.arena.assign(sizes)
        start = self._take(self.temporary_bytes)
        self.offsets.update(zip(slots, (start + offset for offset in offsets), strict=True))

    def _place_tensors(self) -> None:
        self._place_copied(Role.INPUT)
        self._place_faults()
        self._place_copied(Role.OUTPUT)
        self.staged_end = self.size
        self._place_temporaries()

    def arena_offset(self, launch: int, slot: Slot) -> int | None:
        return self.offsets.get(slot)

    def _fill_records(self, weights: Mapping[Hashable, int]) -> None:
        words: list[int] = []
        in_arena: list[int] = []
        self.map_sites: list[MapSite] = []
        self.input_words: list[tuple[int, int]] = []
        self.output_words: list[tuple[int, int]] = []
        """(word, position) for each address that a call fills in."""

        def add_offset(offset: int) -> None:
            in_arena.append(len(words))
            words.append(offset)

        def add_slot(launch: int, slot: Slot) -> None:
            offset = self.arena_offset(launch, slot)
            if offset is not None:
                add_offset(offset)
            elif slot.role is Role.WEIGHT:
                words.append(weights[slot.key])
            else:
                patched = self.input_words if slot.role is Role.INPUT else self.output_words
                patched.append((len(words), slot.position))
                words.append(0)

        for launch, kernel in enumerate(self.stage.kernels):
            first = len(words)
            for slot in kernel.step.slots:
                add_slot(launch, slot)
            words.extend(map(self.size_of, kernel.program.sizes))
            if launch in self.stage.workspaces:
                add_slot(launch, self.stage.workspaces[launch])
            if kernel.program.counters:
                add_offset(self._counters[launch])
            for number, view in enumerate(kernel.program.tensor_maps):
                offset = self._maps[launch] + TENSOR_MAP_BYTES * number
                self.map_sites.append(MapSite(view, first + view.buffer.position, offset))
                add_offset(offset)
        self.words = np.array(words, np.int64)
        self.in_arena = np.array(in_arena, np.intp)


def _coarse(blocks: int) -> int:
    """Up to a power of two, or 1.5 times one, so that similar sizes share a captured graph."""
    step = 1 << max((blocks - 1).bit_length() - 2, 0)
    return min(-(-blocks // step) * step, _MAX_BLOCKS)
