"""A stage at one call's sizes: where everything lies in the arena, and each launch's arguments.

    | argument blocks | tensor maps | counters | tables | inputs | faults | outputs | temporaries |
    `------------------------- one upload --------------------------------'
                                                                 `-- one download --'

Inputs and outputs take room only if they are copied. The argument blocks come first, so that a
captured graph stays valid at other sizes.
"""

from __future__ import annotations

import copy
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jitnn.devices.tensor_map import TENSOR_MAP_BYTES
from jitnn.ir.arena import aligned
from jitnn.ir.index import Size
from jitnn.ir.kernel import PREFETCHES, TiledView
from jitnn.ir.plan import PlannedKernel, Role, Slot, Stage
from jitnn.ir.prefetches import prefetches
from jitnn.ir.sizes import SizeValues

WORD = 8
COUNTER_BYTES = 4
_MAX_BLOCKS = 2**31 - 1


class MapSite(NamedTuple):
    view: TiledView
    word: int
    """The word of the argument blocks that holds its buffer's address."""
    offset: int


def _args_words(kernel: PlannedKernel) -> int:
    program = kernel.program
    extras = (program.workspace_bytes != 0) + (program.counters != 0) + len(program.tensor_maps)
    return len(kernel.step.slots) + len(program.sizes) + extras


class Placement:
    generation = 0
    """Which layout of the engine's weights on the device it was made for."""

    def __init__(
        self, stage: Stage, symbols: Sequence[int], weights: Mapping[Hashable, int], copies: bool
    ) -> None:
        self.stage, self.copies = stage, copies
        self.size_of = size_of = SizeValues(list(symbols))
        self.outputs = [(tuple(map(size_of, shape)), dtype) for dtype, shape in stage.outputs]
        programs = [kernel.program for kernel in stage.kernels]
        self.offsets: dict[Slot, int] = {}
        self.size = 0
        self.args_offsets = []
        for kernel in stage.kernels:
            self.args_offsets.append(self.size)
            self.size += WORD * _args_words(kernel)
        self.args_end = self.size
        self._maps = [self._take(TENSOR_MAP_BYTES * len(p.tensor_maps)) for p in programs]
        self._counters = [self._take(COUNTER_BYTES * program.counters) for program in programs]
        self.counters_end = self.size
        for slot in stage.slots[Role.TABLE]:
            self.offsets[slot] = self._take(aligned(size_of(slot.bytes)))
        self._place_tensors()
        self._fill_args(weights)
        self.blocks = tuple(_blocks(program.blocks, size_of) for program in programs)

    def resized(self, size_of: SizeValues) -> Placement:
        """For other sizes with the same `footprint`, far sooner than from the start."""
        twin = copy.copy(self)
        twin.size_of, twin.words = size_of, self.words.copy()
        twin.outputs = [(tuple(map(size_of, shape)), dtype) for dtype, shape in self.stage.outputs]
        for size, words in self._size_words.items():
            twin.words[words] = size_of(size)
        return twin

    def _take(self, size: int) -> int:
        if size == 0:
            return self.size
        start = aligned(self.size)
        self.size = start + size
        return start

    def _place_copied(self, role: Role) -> None:
        for slot in self.stage.slots[role] if self.copies else ():
            self.offsets[slot] = self._take(aligned(self.size_of(slot.bytes)))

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

    def _fill_args(self, weights: Mapping[Hashable, int]) -> None:
        words: list[int] = []
        in_arena: list[int] = []
        size_words: dict[Size, list[int]] = {}
        self.map_sites: list[MapSite] = []
        self.fault_words: list[int] = []
        self.input_words: list[tuple[int, int]] = []
        self.output_words: list[tuple[int, int]] = []
        """(word, position) for each address that a call fills in."""

        def add_offset(offset: int) -> None:
            in_arena.append(len(words))
            words.append(offset)

        def add_slot(launch: int, slot: Slot) -> None:
            offset = self.arena_offset(launch, slot)
            if slot.role is Role.FAULT:
                self.fault_words.append(len(words))
            if offset is not None:
                add_offset(offset)
            elif slot.role is Role.WEIGHT:
                words.append(weights[slot.key])
            else:
                patched = self.input_words if slot.role is Role.INPUT else self.output_words
                patched.append((len(words), slot.position))
                words.append(0)

        upcoming = prefetches(self.stage, self.size_of)
        for launch, kernel in enumerate(self.stage.kernels):
            first = len(words)
            for argument in self.stage.arguments(launch):
                if isinstance(argument, Slot):
                    add_slot(launch, argument)
                elif isinstance(argument, int):
                    words.append(argument)
                else:
                    size_words.setdefault(argument, []).append(len(words))
                    words.append(self.size_of(argument))
            at = first + len(kernel.step.slots) + len(kernel.program.sizes) - 2 * PREFETCHES
            for slot, count in upcoming[launch]:
                if slot.key in weights:  # Under a memory limit it may not be on the device yet.
                    words[at], words[at + 1], at = weights[slot.key], count, at + 2
            if kernel.program.counters:
                add_offset(self._counters[launch])
            for number, view in enumerate(kernel.program.tensor_maps):
                offset = self._maps[launch] + TENSOR_MAP_BYTES * number
                self.map_sites.append(MapSite(view, first + view.buffer.position, offset))
                add_offset(offset)
        self.words = np.array(words, np.int64)
        self.in_arena = np.array(in_arena, np.intp)
        self._size_words = {size: np.array(at, np.intp) for size, at in size_words.items()}


def footprint(stage: Stage, size_of: SizeValues) -> tuple[int, ...]:
    """All that a placement's offsets and grids depend on."""
    sizes = [aligned(size_of(size)) for size in stage.dynamic_bytes]
    return (*sizes, *[_blocks(blocks, size_of) for blocks in stage.dynamic_blocks])


def _blocks(wanted: Size, size_of: SizeValues) -> int:
    """A dynamic count goes up to a power of two, or 1.5 times one, to share captured graphs."""
    if isinstance(wanted, int):
        return wanted
    blocks = size_of(wanted)
    step = 1 << max((blocks - 1).bit_length() - 2, 0)
    return min(-(-blocks // step) * step, _MAX_BLOCKS)
