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
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from jitnn.frontends.base import USER_OPERATORS, Model, Provenance
from jitnn.ir.errors import ModelError
from jitnn.support.cache import DiskCache, cache_key
from jitnn.support.digests import Stamp, file_digest, versions

if TYPE_CHECKING:
    from jitnn.ops import Tensor

_SAMPLE_BYTES = 1 << 16
_MOST_LOOKALIKES = 8
_DECLARED = (
    *("inputs", "optional_inputs", "outputs", "operations", "raw_inputs"),
    *("is_code", "is_saved", "new_sizes_are_dynamic"),
)

Load = Callable[[Path], Model]
Stamps = Mapping[str, Stamp]


class _Declared(NamedTuple):
    """All that an engine asks of a model, short of tracing it."""

    attributes: dict[str, object]
    statuses: AbstractContextManager[object]

    @classmethod
    def by(cls, model: Model) -> _Declared:
        return cls({name: getattr(model, name) for name in _DECLARED}, model.statuses())


class _Entry(NamedTuple):
    digests: dict[str, str]
    """Of its files, by their names within its folder. The file that names it is ""."""
    declared: _Declared


def provenance_of(digest: str, cache: DiskCache | None = None) -> Provenance | None:
    """For a model that bytes with this digest define whole."""
    return None if USER_OPERATORS else Provenance(_identity({"": digest}, cache))


def load_by_digest(cache: DiskCache, digest: str, load: Callable[[], Model]) -> Model:
    """For bytes that `load` has a copy of, so that the cache needs none."""
    if cache.folder is None or (provenance := provenance_of(digest, cache)) is None:
        return load()
    if stored := cache.read(key := cache_key(f"declared by {provenance.identity}")):
        return _DeferredModel(pickle.loads(stored), provenance, load)
    cache.write(key, pickle.dumps(_Declared.by(model := load())))
    return model


def load_through(cache: DiskCache, path: Path, load: Load) -> Model:
    """`path` is a model's file, or the folder of its files."""
    if cache.folder is None or USER_OPERATORS:
        return load(path)
    given, path, since = path, path.absolute(), time.time_ns()
    before = None
    with suppress(OSError, ValueError):  # The front end explains what is wrong with the files.
        before = _place(path), (key := _lookup_key(cache, path))
        for entry in _entries(cache, key):
            if model := _deferred(cache, path, entry, load, since):
                return model
    model = load(given)
    if model.is_cacheable:
        with suppress(OSError):
            names = [""] * path.is_file() + [x.relative_to(_folder(path)) for x in model.data_files]
            stamps = _settled_stamps(path, map(str, names), since)
            if stamps and (_place(path), _lookup_key(cache, path)) == before:
                model.provenance = _Files(cache, key, path, model, stamps)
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
    """From little of the model, so that one that is new to the cache is not hashed first.

    A folder's also stands for the optional files that it lacks.
    """
    if path.is_dir():
        sample = repr(sorted((x.name, x.stat().st_size) for x in path.iterdir() if x.is_file()))
    elif path.is_file():
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            ends = [os.pread(file.fileno(), _SAMPLE_BYTES, at) for at in (0, size // 2)]
        sample = f"{path.suffix} {size} {hashlib.sha256(b''.join(ends)).hexdigest()}"
    else:
        raise FileNotFoundError(path)
    return cache_key(f"models like {sample} {_versions(cache)}")


def _entries(cache: DiskCache, key: str) -> list[_Entry]:
    stored = cache.read(key)
    return [] if stored is None else list(pickle.loads(stored))


def _versions(cache: DiskCache | None) -> str:
    """Onnx defines some operators' meaning. Its version number would take an import."""
    onnx = find_spec("onnx")
    return f"{versions(cache)} {onnx and onnx.origin and Stamp.of(onnx.origin).modified}"


def _identity(digests: Mapping[str, str], cache: DiskCache | None = None) -> str:
    return f"{sorted(digests.items())} {_versions(cache)}"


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
        if os.fstat(copy.fileno()).st_size != stamps[name].size:
            cache.discard(_copy_key(digest))
            return None
        copies[name] = copy
    files = _CopiedFiles(path, path.is_dir(), entry.digests, stamps, copies)
    provenance = Provenance(_identity(entry.digests))
    model = _DeferredModel(entry.declared, provenance, partial(files.read, load))
    model.data_files = [_file(path, name) for name in entry.digests if name]
    return model


class _Files(Provenance):
    """Of a model that has been read. They are hashed and copied when its first plan is stored."""

    def __init__(
        self, cache: DiskCache, key: str, path: Path, model: Model, stamps: Stamps
    ) -> None:
        super().__init__()
        self._cache, self._key, self._path, self._stamps = cache, key, path, stamps
        self._declared = _Declared.by(model)

    def store(self) -> str | None:
        if self.identity is None and (digests := self._copied()):
            others = [x for x in _entries(self._cache, self._key) if x.digests != digests]
            entries = [_Entry(digests, self._declared), *others[:_MOST_LOOKALIKES]]
            self._cache.write(self._key, pickle.dumps(entries))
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
        self, declared: _Declared, provenance: Provenance, load: Callable[[], Model]
    ) -> None:
        vars(self).update(declared.attributes)
        self._statuses, self.provenance, self._load = declared.statuses, provenance, load

    def statuses(self) -> AbstractContextManager[object]:
        return self._statuses

    def trace(self, inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        return self.loaded.trace(inputs)

    @cached_property
    def loaded(self) -> Model:
        return self._load()


class _CopiedFiles(NamedTuple):
    path: Path
    is_folder: bool
    digests: Mapping[str, str]
    stamps: Stamps
    copies: Mapping[str, BinaryIO]

    def read(self, load: Load) -> Model:
        with suppress(OSError, ModelError):
            if self._is_unchanged():
                model = load(self.path)
                if self._is_unchanged():
                    return model
        with tempfile.TemporaryDirectory() as folder:
            return load(self._restored(Path(folder)))

    def _is_unchanged(self) -> bool:
        return all(Stamp.of(_file(self.path, x)) == stamp for x, stamp in self.stamps.items())

    def _restored(self, folder: Path) -> Path:
        path = folder if self.is_folder else folder / self.path.name
        for name, copy in self.copies.items():
            (file := _file(path, name)).parent.mkdir(parents=True, exist_ok=True)
            with file.open("w+b") as restored:
                copy.seek(0)
                shutil.copyfileobj(copy, restored)
                restored.seek(0)
                if hashlib.file_digest(restored, "sha256").hexdigest() != self.digests[name]:
                    raise ModelError(
                        f"{str(self.path)!r} has changed since this engine was made, and the "
                        "cache's copy of it is damaged: compile it again"
                    )
        return path
