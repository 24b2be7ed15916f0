"""Writes saved engines."""

from __future__ import annotations

import dataclasses
import hashlib
import io
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, BinaryIO

from jitnn.devices.offline import OfflineDevice
from jitnn.engine.engine import Engine
from jitnn.engine.options import Options
from jitnn.engine.runner import Runner
from jitnn.engine.shapes import apply_shapes
from jitnn.frontends.base import Model
from jitnn.frontends.stored.model import StoredModel
from jitnn.ir.calls import Call
from jitnn.ir.errors import InputError, ShapeError, UnsupportedError
from jitnn.ir.target import GpuTarget
from jitnn.saved.archive import Piece, write_archive
from jitnn.saved.code import recorded
from jitnn.saved.loading import unpickle
from jitnn.saved.manifest import KERNELS, MANIFEST, SAVED_OPTIONS, Manifest
from jitnn.saved.models import Graphs, ModelWriter, storable
from jitnn.saved.weights import WEIGHTS
from jitnn.support.files import output_file


def save(engine: Engine, runner: Runner, path: str | os.PathLike[str]) -> None:
    _refuse_edits(runner)
    with output_file(path, sparing=engine.source_files) as file:
        _write(engine, runner, file)


def pickled(engine: Engine, runner: Runner) -> tuple[Callable[..., Engine], tuple[Any, ...]]:
    """A pickle keeps the machine's options too."""
    _refuse_edits(runner)
    _write(engine, runner, file := io.BytesIO())
    options = {k: v for k, v in vars(engine.options).items() if k not in SAVED_OPTIONS}
    return unpickle, (file.getvalue(), options)


def _refuse_edits(runner: Runner) -> None:
    """A saved engine outlives the generators whose kernels the edits were made for."""
    if runner.edits:
        raise UnsupportedError(
            f"an engine with an edited kernel ({runner.edits[-1].program.name}) cannot be saved or "
            "pickled: save the original, keep the source, and call with_kernel after loading"
        )


def _write(engine: Engine, runner: Runner, file: BinaryIO) -> None:
    if runner.planner.keep_wide != frozenset(engine.options.keep_wide):
        runner.build_ahead()  # It has widened an operation since its ranges were built.
    calls, writer = list(runner.planner.calls), ModelWriter()
    model, shapes = _storable(engine.model, engine.options, calls, widen=True)
    options = dataclasses.replace(engine.options, shapes=shapes, keep_wide=runner.planner.keep_wide)
    kernels = dict(engine.library.binaries)
    if model is not engine.model.loaded:
        kernels = _kernels_for(model, options, engine, calls)
    graphs = writer.write(model)
    write(file, engine, options, graphs, writer, kernels)


def write(
    file: BinaryIO,
    engine: Engine,
    options: Options,
    graphs: Graphs,
    writer: ModelWriter,
    kernels: Mapping[str, bytes],
) -> None:
    saved = {name: getattr(options, name) for name in SAVED_OPTIONS}
    saved |= {"shapes": dict(options.shapes or {}), "keep_wide": sorted(options.keep_wide)}
    manifest = Manifest(graphs, [spec.name for spec in engine.outputs], saved, _gpu_of(engine))
    pieces: dict[str, Sequence[Piece]] = {MANIFEST: [manifest.to_bytes()], **writer.members}
    pieces |= {KERNELS + key: [kernels[key]] for key in sorted(kernels)}
    write_archive(file, pieces | {WEIGHTS: writer.weights.pieces})


def model_digest(model: Model, options: Options) -> str:
    """A hash of what a saved engine would hold of a model. It compiles nothing."""
    writer, digest = ModelWriter(), hashlib.sha256()
    writer.write(_storable(model, options, [], widen=False)[0])
    for pieces in (*writer.members.values(), writer.weights.pieces):
        for piece in pieces:
            digest.update(piece)
    return digest.hexdigest()


def _storable(
    model: Model, options: Options, calls: Sequence[Call], *, widen: bool
) -> tuple[Model, Mapping[str, Any]]:
    """The model to write, and the option `shapes` for it."""
    model, shapes = model.loaded, options.shapes or {}
    inputs, ranges = apply_shapes(model.inputs, shapes, retraceable=model.is_code)

    def record(code: Model) -> StoredModel:
        own = inputs if code is model and model.is_code else code.inputs
        return recorded(code, own, ranges, calls, widen=widen)

    stored = storable(model, record)
    if isinstance(stored, StoredModel) and stored is not model and model.is_code:
        # Its inputs have the dynamic sizes that the option gave them.
        dynamic = {size for spec in inputs for size in spec.shape or ()}
        shapes = {name: span for name, span in ranges.items() if name in dynamic}
    return stored, shapes


def _gpu_of(engine: Engine) -> dict[str, Any] | None:
    if not isinstance(target := engine.target, GpuTarget):
        return None
    features = sorted(target.features)
    return {"arch": target.arch, "multiprocessors": target.multiprocessors, "features": features}


def _kernels_for(
    model: Model, options: Options, engine: Engine, calls: Sequence[Call]
) -> dict[str, bytes]:
    """With those that the recorded graph will ask for, which may differ in spelling."""
    device = OfflineDevice(engine.target, engine.library.compiler)
    features = engine.target.features if isinstance(engine.target, GpuTarget) else ()
    options = dataclasses.replace(options, gpu_features=features)
    rebuilt = Engine(model, options, device, engine.library.binaries)
    for call in calls:
        with suppress(InputError, ShapeError):
            rebuilt._runner.planner.forecast(call)
    return rebuilt.library.binaries
