"""What the commands that take a model share: opening it, and making engines and inputs for it."""

from __future__ import annotations

import dataclasses
import os
import sys
from pathlib import Path
from typing import Any

from jitnn.api import load_model
from jitnn.cli import arrays
from jitnn.cli.arguments import EngineFlags, ModelFlags
from jitnn.devices.nvrtc import NvrtcCompiler
from jitnn.devices.offline import CannotRun, OfflineDevice
from jitnn.engine import Engine
from jitnn.frontends.onnx.model import OnnxModel
from jitnn.ir.errors import JitnnError, ModelError, OptionError
from jitnn.ir.target import gpu_target
from jitnn.options import Options
from jitnn.runtime.files import obstacle
from jitnn.saved import is_saved_engine
from jitnn.saved.loading import Saved, engine_from, read
from jitnn.shapes import apply_shapes

_HUB = "hf://"


class Job:
    def __init__(self, source: ModelFlags, flags: EngineFlags, *, builds: bool = False) -> None:
        """When it `builds`, the sizes that were given are also the engine's `shapes`."""
        self._source, self._keywords = source, flags.keywords()
        Options.from_keywords(self._keywords)
        shapes: dict[str, Any] = source.shapes()
        if shapes and source.inputs is not None and not builds:
            raise OptionError("give --inputs or --shape, not both")
        path = _downloaded(source.model) if source.model.startswith(_HUB) else Path(source.model)
        self._saved = read(path) if is_saved_engine(path) else Saved(load_model(path), {}, {}, None)
        model = self._saved.model
        self._sources = [path, *filter(None, (source.inputs, flags.options))]
        self._sources += model.reader.files if isinstance(model, OnnxModel) else []
        for name in shapes.keys() & {spec.name for spec in model.inputs}:
            shapes[name] = shapes[name] if isinstance(shapes[name], list) else [shapes[name]]
        declared = dict(self.options.shapes or {})
        if builds and shapes:
            self._keywords["shapes"] = declared | shapes
        if source.inputs is not None:
            self.feed = arrays.read_npz(source.inputs, [*model.inputs, *model.optional_inputs])
        else:
            ranges = apply_shapes(model.inputs, declared, retraceable=False)[1]
            specs, chosen = apply_shapes(model.inputs, shapes, retraceable=False)
            self.feed = arrays.generated(specs, ranges | chosen)

    @property
    def options(self) -> Options:
        return Options.from_keywords(self._saved.options | self._keywords)

    def check_output(self, path: Path) -> None:
        """Before any work, so that none is wasted."""
        if path.exists() and any(path.samefile(source) for source in self._sources):
            raise JitnnError(f"cannot write {str(path)!r}: it is one of this command's inputs")
        if problem := obstacle(path):
            raise JitnnError(f"cannot write {str(path)!r}: {problem}")

    def engine(self, **overrides: Any) -> Engine:
        return engine_from(self._saved, self._source.trusted, self._keywords | overrides)

    def planned_engine(self) -> Engine:
        """With the feed's plan built. Given a target and no device, it needs no GPU."""
        options = self.options
        if options.target is None or options.device != "auto":
            engine = self.engine()
            engine.plan(self.feed)
            return engine
        target = gpu_target(options.target)
        device = OfflineDevice(target, NvrtcCompiler(target))
        engine = Engine(self._saved.model, options, device)
        try:
            engine.plan(self.feed)
        except CannotRun:
            engine = self._planned_by_emulator(options, device)
        return engine

    def _planned_by_emulator(self, options: Options, device: OfflineDevice) -> Engine:
        """Where sizes depend on data, the emulator finds them, and NVRTC compiles its kernels."""
        engine = Engine(self._saved.model, dataclasses.replace(options, device="emulator"))
        programs = [kernel.program for kernel in engine.plan(self.feed).kernels]
        engine.library.compiler, engine.library.binaries = device.compiler, {}
        with engine.library.compiling(programs):
            return engine


def _downloaded(name: str) -> Path:
    """With any files whose names start the same, as its external data does."""
    parts = name.removeprefix(_HUB).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise ModelError(f"a model on the Hub is named {_HUB}OWNER/REPO/FILE, not {name!r}")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        import huggingface_hub
    except ImportError:
        raise ModelError(f"{_HUB} names need the hub extra: pip install huggingface_hub") from None
    try:
        folder = huggingface_hub.snapshot_download(
            "/".join(parts[:2]), allow_patterns=[f"{parts[2]}*"]
        )
    except Exception as error:  # Its errors and those of its HTTP client share no base.
        raise ModelError(f"cannot download {name!r}: {error}") from None
    return Path(folder, parts[2])
