"""Opens saved engines. Nothing in one is run as code, except its kernels when it is trusted."""

from __future__ import annotations

import dataclasses
import mmap
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from jitnn.compiler.model_cache import load_by_digest, provenance_of
from jitnn.devices.base import Device
from jitnn.devices.opening import open_device
from jitnn.engine.engine import Engine
from jitnn.engine.options import Options, SavedFeatures
from jitnn.frontends.base import Model
from jitnn.ir.errors import ModelError, OptionError
from jitnn.ir.target import GpuTarget
from jitnn.saved.archive import SIGNATURE, read_archive, read_file
from jitnn.saved.manifest import DECODER, KERNELS, MANIFEST, Manifest
from jitnn.support.cache import DiskCache

_MALFORMED = (AttributeError, LookupError, RecursionError, TypeError, ValueError)
_MAX_MULTIPROCESSORS = 1 << 16


class Saved(NamedTuple):
    model: Model
    options: dict[str, Any]
    kernels: dict[str, bytes]
    gpu: GpuTarget | None


def load(path: str | os.PathLike[str], trusted: bool = False, **options: Any) -> Any:
    """Open a saved `Engine` or `Decoder`. Options replace the saved ones.

    Its kernels are machine code, so they are used only if it is `trusted`, and else rebuilt.
    """
    if not isinstance(path, str | os.PathLike):
        raise ModelError(f"load needs a path, not {type(path).__name__}")
    if not isinstance(trusted, bool):
        raise OptionError(f"trusted must be True or False, not {trusted!r}")
    name = repr(os.fspath(path))
    members = read_archive(read_file(Path(path)), name)
    if DECODER in members:
        from jitnn.decoding import saving

        return saving.load(members, name, trusted, options)
    return engine_from(_parsed(members, name, Options.from_keywords(options)), trusted, options)


def unpickle(data: bytes, options: Mapping[str, Any]) -> Engine:
    """Whoever unpickles has trusted the sender already."""
    saved = parse(data, "the pickled engine", Options.from_keywords(options))
    return engine_from(saved, True, options)


def read(path: Path, options: Options | None = None) -> Saved:
    return parse(read_file(path), repr(str(path)), options)


def engine_from(saved: Saved, trusted: bool, given: Mapping[str, Any]) -> Engine:
    options, device = options_and_device(saved, trusted, given)
    return Engine(saved.model, options, device, saved.kernels if trusted else None)


def options_and_device(
    saved: Saved, trusted: bool, given: Mapping[str, Any]
) -> tuple[Options, Device]:
    options = Options.from_keywords({**saved.options, **given})
    cache = DiskCache(options.cache_folder)
    device = open_device(options.device, options.target, options.threads, cache)
    target, built = device.target, saved.gpu
    if isinstance(target, GpuTarget) and built is not None and built.arch == target.arch:
        if options.gpu_features is None:
            options = dataclasses.replace(options, gpu_features=SavedFeatures(built.features))
        if trusted and saved.kernels:
            # Tiles depend on the multiprocessor count, but are right on a card with any other.
            device.target = dataclasses.replace(target, multiprocessors=built.multiprocessors)
    return options, device


def parse(data: bytes | mmap.mmap, name: str, options: Options | None = None) -> Saved:
    """With `options`, a model that their cache knows is not parsed until a new plan is needed."""
    return _parsed(read_archive(data, name), name, options)


def _parsed(members: Mapping[str, memoryview], name: str, options: Options | None) -> Saved:
    def load() -> Model:
        from jitnn.saved.models import model_in  # It imports every op, which no cached plan needs.

        with refusing_damage(name):
            return model_in(manifest.graphs, manifest.outputs, members, name)

    if DECODER in members:
        raise ModelError(f"{name} is a saved decoder, for jitnn.load or jitnn generate")
    cache = DiskCache(options.cache_folder if options else None)
    with refusing_damage(name):
        manifest = Manifest.from_bytes(bytes(members[MANIFEST]), name)
        digest = _digest(manifest, members)
    model = load_by_digest(cache, digest, load) if digest else load()
    with refusing_damage(name):
        return saved_from(model, manifest, members)


def _digest(manifest: Manifest, members: Mapping[str, memoryview]) -> str | None:
    """None for NNAPI and NNRt, whose weights have other keys in each process."""
    return None if "calls" in manifest.graphs[0] else bytes(members[SIGNATURE]).decode()


def saved_from(model: Model, manifest: Manifest, members: Mapping[str, memoryview]) -> Saved:
    if digest := _digest(manifest, members):
        model.provenance = provenance_of(digest)
    kernels = {
        member.removeprefix(KERNELS): bytes(binary)
        for member, binary in members.items()
        if member.startswith(KERNELS)
    }
    return Saved(model, manifest.options, kernels, _gpu(manifest.gpu) if manifest.gpu else None)


@contextmanager
def refusing_damage(name: str) -> Iterator[None]:
    try:
        yield
    except _MALFORMED as error:
        raise ModelError(f"{name} is damaged: {error!r}") from None


def _gpu(facts: Mapping[str, Any]) -> GpuTarget:
    if not 1 <= (count := int(facts["multiprocessors"])) <= _MAX_MULTIPROCESSORS:
        raise ValueError(f"{count} multiprocessors")
    return GpuTarget(str(facts["arch"]), 0, count, frozenset(map(str, facts["features"])))
