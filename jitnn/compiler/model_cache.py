"""Lets a model's files go unparsed for as long as the cache has the plans that calls need.

The cache holds what the model declares, and a copy of its files. An engine that needs a new plan
later reads that copy if the files have changed meanwhile, so it computes one function for life.
"""

from __future__ import annotations

import hashlib
import os
import pickle
import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from jitnn.frontends.base import USER_OPERATORS, Model, Provenance
from jitnn.ir.calls import TensorSpec
from jitnn.ir.errors import ModelError
from jitnn.support.cache import DiskCache, cache_key
from jitnn.support.digests import Stamp, file_digest, versions

if TYPE_CHECKING:
    from jitnn.ops import Tensor

_SAMPLE_BYTES = 1 << 16
_MOST_LOOKALIKES = 8

Load = Callable[[Path], Model]
Stamps = Mapping[str, Stamp]


class _Entry(NamedTuple):
    digests: dict[str, str]
    """Of its files, by their names within its folder. The file that names it is ""."""
    inputs: Sequence[TensorSpec]
    optional_inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    operations: Collection[str] | None
    statuses: AbstractContextManager[object]


def load_through(cache: DiskCache, path: Path, load: Load) -> Model:
    """`path` is a model's file, or the folder of its files."""
    if cache.folder is None or USER_OPERATORS:
        return load(path)
    given, path, since = path, path.absolute(), time.time_ns()
    place = None
    with suppress(OSError, ValueError):  # The front end explains what is wrong with the files.
        place = _place(path)
        for entry in _entries(cache, path):
            if model := _deferred(cache, path, entry, load, since):
                return model
    model = load(given)
    if model.is_cacheable:
        with suppress(OSError):
            names = [""] * path.is_file() + [x.relative_to(_folder(path)) for x in model.data_files]
            stamps = _settled_stamps(path, map(str, names), since)
            if stamps and _place(path) == place:
                model.provenance = _Files(cache, path, model, stamps)
    return model


def _folder(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def _file(path: Path, name: str) -> Path:
    return path if not name else _folder(path) / name


def _place(path: Path) -> object:
    """It differs once a moved link or a renamed folder makes the path lead to other files."""
    return Stamp.of(_folder(path))[:2], Stamp.of(path)[:2]


def _settled_stamps(path: Path, names: Iterable[str], since: int) -> Stamps | None:
    """None if a file, or a link or subfolder on the way to it, may have changed since then."""
    stamps = {}
    for name in names:
        stamps[name] = Stamp.of(_file(path, name))
        way = (Path(name), *Path(name).parents)[:-1]
        steps = (Stamp.of(_folder(path) / step, follow_symlinks=False) for step in way)
        if not all(stamp.is_settled_by(since) for stamp in (stamps[name], *steps)):
            return None
    return stamps


def _lookup_key(cache: DiskCache, path: Path) -> str:
    """From little of the model, so that one that is new to the cache is not hashed first."""
    if path.is_dir():
        sample = repr(sorted((x.name, x.stat().st_size) for x in path.iterdir() if x.is_file()))
    elif path.is_file():
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            ends = [os.pread(file.fileno(), _SAMPLE_BYTES, at) for at in (0, size // 2)]
        sample = f"{path.suffix} {size} {hashlib.sha256(b''.join(ends)).hexdigest()}"
    else:
        raise FileNotFoundError(path)
    return cache_key(f"models like {sample} {versions(cache)}")


def _entries(cache: DiskCache, path: Path) -> list[_Entry]:
    stored = cache.read(_lookup_key(cache, path))
    return [] if stored is None else list(pickle.loads(stored))


def _identity(digests: Mapping[str, str]) -> str:
    return f"{sorted(digests.items())} {versions()}"


def _copy_key(digest: str) -> str:
    return cache_key(f"copy of {digest}")


def _deferred(cache: DiskCache, path: Path, entry: _Entry, load: Load, since: int) -> Model | None:
    if not all(_file(path, name).is_file() for name in entry.digests):
        return None
    if (stamps := _settled_stamps(path, entry.digests, since)) is None:
        return None
    copies = {}
    for name, digest in entry.digests.items():
        if file_digest(_file(path, name), stamps[name], cache) != digest:
            return None
        if (copy := cache.open(_copy_key(digest))) is None:
            return None
        copies[name] = copy
    return _DeferredModel(path, entry, copies, load, stamps)


class _Files(Provenance):
    """Of a model that has been read. They are hashed and copied when its first plan is stored."""

    def __init__(self, cache: DiskCache, path: Path, model: Model, stamps: Stamps) -> None:
        super().__init__()
        self._cache, self._path, self._stamps = cache, path, stamps
        specs = model.inputs, model.optional_inputs, model.outputs
        self._declared = *specs, model.operations, model.statuses()

    def store(self) -> str | None:
        if self.identity is None and (digests := self._copied()):
            others = [x for x in _entries(self._cache, self._path) if x.digests != digests]
            entries = [_Entry(digests, *self._declared), *others[:_MOST_LOOKALIKES]]
            self._cache.write(_lookup_key(self._cache, self._path), pickle.dumps(entries))
            self.identity = _identity(digests)
        return self.identity

    def _copied(self) -> dict[str, str] | None:
        files = {name: _file(self._path, name) for name in self._stamps}
        # The packed weights take about as much room again.
        if not self._cache.has_room_for(2 * sum(file.stat().st_size for file in files.values())):
            return None
        digests = {}
        for name, file in files.items():
            if (digest := file_digest(file, self._stamps[name], self._cache)) is None:
                return None
            with self._cache.adding(_copy_key(digest)) as copy, file.open("rb") as original:
                if copy is not None:
                    while os.sendfile(copy.fileno(), original.fileno(), None, 1 << 30):
                        pass
                    if Stamp.of(file) != self._stamps[name]:
                        raise OSError(f"{file} has changed")
            digests[name] = digest
        return digests


class _DeferredModel(Model):
    def __init__(
        self, path: Path, entry: _Entry, copies: Mapping[str, BinaryIO], load: Load, stamps: Stamps
    ) -> None:
        self._path, self._digests, self._copies = path, entry.digests, copies
        self._load, self._stamps = load, stamps
        _, self.inputs, self.optional_inputs, self.outputs, self.operations, self._statuses = entry
        self.data_files = [_file(path, name) for name in entry.digests if name]
        self.provenance = Provenance(_identity(entry.digests))
        self._is_folder = path.is_dir()

    def statuses(self) -> AbstractContextManager[object]:
        return self._statuses

    def trace(self, inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        return self.loaded.trace(inputs)

    @cached_property
    def loaded(self) -> Model:
        with suppress(OSError, ModelError):
            if self._is_unchanged():
                model = self._load(self._path)
                if self._is_unchanged():
                    return model
        with tempfile.TemporaryDirectory() as folder:
            return self._load(self._restored(Path(folder)))

    def _is_unchanged(self) -> bool:
        return all(Stamp.of(_file(self._path, x)) == stamp for x, stamp in self._stamps.items())

    def _restored(self, folder: Path) -> Path:
        path = folder if self._is_folder else folder / self._path.name
        for name, copy in self._copies.items():
            (file := _file(path, name)).parent.mkdir(parents=True, exist_ok=True)
            with file.open("w+b") as restored:
                copy.seek(0)
                shutil.copyfileobj(copy, restored)
                restored.seek(0)
                if hashlib.file_digest(restored, "sha256").hexdigest() != self._digests[name]:
                    raise ModelError(
                        f"{str(self._path)!r} has changed since this engine was made, and the "
                        "cache's copy of it is damaged: compile it again"
                    )
        return path
