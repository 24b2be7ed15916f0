"""A plan as the cache holds it: its stages pickled, and their packed weights in files beside that.

Only the same code reads what this writes, so the format has no version of its own.
"""

from __future__ import annotations

import io
import pickle
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from jitnn.ir.arena import aligned
from jitnn.ir.dtypes import Array, DType
from jitnn.ir.errors import DeviceError
from jitnn.ir.kernel import Kernel
from jitnn.ir.plan import Choice, PlannedKernel, Role, Slot, Stage
from jitnn.ir.sizes import fixed
from jitnn.support.cache import DiskCache, cache_key
from jitnn.support.file_image import FileImage

_INLINE_BYTES = 1 << 12
_CHECKSUM = np.dtype(np.uint64)


class DamagedEntry(DeviceError):
    pass


def _extent(size: int) -> int:
    """Of a weight in its file, where it is padded with zeros and ends with their sum."""
    return aligned(size + _CHECKSUM.itemsize)


class _WeightFile:
    def __init__(self, key: str, size: int) -> None:
        self.key, self.size = key, size
        self.verified: set[int] = set()
        """The starts of the weights that have been read."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _WeightFile, (self.key, self.size)

    def open(self, cache: DiskCache) -> None:
        """From now on, the cache may drop it."""
        if (file := cache.open(self.key)) is None:
            raise DamagedEntry
        self._cache, self._image = cache, FileImage(file, self.size)

    def read(self, start: int, dtype: DType, count: int) -> Array:
        with suppress(OSError):
            place = self._image.read(start, _extent(count * dtype.itemsize))
            words = place.view(_CHECKSUM)
            if _checksum(words) == words[-1]:
                self.verified.add(start)
                weight: Array = place[: count * dtype.itemsize].view(dtype)
                return weight
        self._cache.discard(self.key)
        raise DamagedEntry("the cache's copy of a weight is damaged: compile the model again")


def _checksum(words: Array) -> Any:
    """Not zero for a file of zeros. A cryptographic hash would take longer than all the rest."""
    return ~words[:-1].sum(dtype=_CHECKSUM)


class _StoredWeight(NamedTuple):
    file: _WeightFile
    start: int
    dtype: DType
    elements: int

    def __call__(self) -> Array:
        return self.file.read(self.start, self.dtype, self.elements)


def verify(slot: Slot) -> None:
    """A weight that is streamed is first read in a call, which could not build its plan again."""
    if (
        isinstance(stored := slot.contents, _StoredWeight)
        and stored.start not in stored.file.verified
    ):
        stored()


@dataclass(frozen=True, repr=False)
class _RestoredKernel(PlannedKernel):
    """Only reports and the emulator need its loops, which take longer to read than the rest."""

    pickled_loops: bytes

    @cached_property
    def loops(self) -> Kernel:
        kernel: Kernel = pickle.loads(self.pickled_loops)
        return kernel


def _contents(slot: Slot) -> Array:
    assert slot.contents is not None
    return np.ascontiguousarray(slot.contents()).reshape(-1)


class _Writer(pickle.Pickler):
    def __init__(self, file: BinaryIO, entry: Choice, weights: dict[Any, _StoredWeight]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._entry, self._weights = entry, weights
        self._loops: dict[Kernel, bytes] = {}
        self.stages: list[Stage] = []
        """Each is written empty and filled later, or a plan would nest as deep as it is long."""

    def persistent_id(self, thing: Any) -> Any:
        return "entry" if thing is self._entry else None

    def reducer_override(self, thing: Any) -> Any:
        if type(thing) is Stage:
            self.stages.append(thing)
            return object.__new__, (Stage,)
        if type(thing) is Slot and thing.role is Role.WEIGHT and not thing.is_state:
            contents = self._weights.get(thing.key) or partial(
                np.frombuffer, _contents(thing).tobytes(), thing.dtype
            )
            named = partial(Slot, name=thing.name)
            return named, (thing.role, thing.dtype, thing.count, thing.key, contents)
        if type(thing) is PlannedKernel:
            if thing.loops not in self._loops:
                self._loops[thing.loops] = pickle.dumps(thing.loops)
            step = thing.step._replace(kernel=None)  # type: ignore[arg-type]
            return _RestoredKernel, (step, thing.program, self._loops[thing.loops])
        return NotImplemented


def dump(first: Stage, entry: Choice, cache: DiskCache, identity: str) -> bytes:
    """A first stage and all that follows it. Their weights go into the cache at once."""
    weights: dict[Any, _StoredWeight] = {}
    for stage in Choice(0, stages=[first]).reachable():
        large = [x for x in stage.slots[Role.WEIGHT] if fixed(x.bytes) > _INLINE_BYTES]
        stored = {x.key: x.contents for x in large if isinstance(x.contents, _StoredWeight)}
        weights |= stored
        new = {x.key: x for x in large if x.key not in weights and not x.is_state}
        weights |= _write_weights(sorted(new.values(), key=lambda x: repr(x.key)), cache, identity)
    writer = _Writer(stream := io.BytesIO(), entry, weights)
    writer.dump((first, {x.file for x in weights.values()}))
    for stage in writer.stages:  # It grows meanwhile.
        writer.dump((stage, vars(stage)))
    return stream.getvalue()


def _write_weights(slots: list[Slot], cache: DiskCache, identity: str) -> dict[Any, _StoredWeight]:
    if not slots:
        return {}
    starts = np.cumsum([0, *(_extent(fixed(slot.bytes)) for slot in slots)]).tolist()
    key = cache_key(f"weights {[slot.key for slot in slots]} of {identity}")
    if not cache.has_room_for(starts[-1]):
        raise OSError("the weights do not fit in the cache")
    with cache.adding(key) as file:
        for slot in slots if file is not None else ():
            size = fixed(slot.bytes)
            padded = np.zeros(_extent(size), np.uint8)
            assert file is not None and slot.contents is not None
            array = slot.contents()
            padded[:size].view(slot.dtype).reshape(array.shape)[...] = array
            padded.view(_CHECKSUM)[-1] = _checksum(padded.view(_CHECKSUM))
            file.write(padded.data)
            slot.release_source()
    stored = _WeightFile(key, starts[-1])
    placed = zip(slots, starts, strict=False)
    return {x.key: _StoredWeight(stored, start, x.dtype, fixed(x.count)) for x, start in placed}


def load(data: bytes, entry: Choice, cache: DiskCache) -> Stage:
    class Reader(pickle.Unpickler):
        def persistent_load(self, _: Any) -> Choice:
            return entry

    reader = Reader(stream := io.BytesIO(data))
    stored: tuple[Stage, set[_WeightFile]] = reader.load()
    first, files = stored
    while stream.tell() < len(data):
        stage, fields = reader.load()
        vars(stage).update(fields)
    for file in files:
        file.open(cache)
    return first
