"""What the commands that take a model share: opening it, and making engines and inputs for it."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from jitnn.cli import arrays
from jitnn.cli.arguments import EngineFlags, ModelFlags
from jitnn.cli.sizes import Sizes, shaped
from jitnn.devices.opening import offline_device
from jitnn.engine import examples
from jitnn.engine.api import files_of, lasting_name, open_model
from jitnn.engine.engine import Engine
from jitnn.engine.hub import local_path
from jitnn.engine.options import Options
from jitnn.engine.shapes import apply_shapes
from jitnn.ir.dtypes import Array
from jitnn.ir.errors import InputError, JitnnError, OptionError
from jitnn.saved import is_saved_engine
from jitnn.saved.loading import Saved, engine_from, read
from jitnn.support.files import is_same_file, obstacle

_MACHINE_OPTIONS = ("device", "target", "threads", "cache")


class Job:
    def __init__(
        self,
        source: ModelFlags,
        flags: EngineFlags,
        *,
        explains: bool = False,
        builds: bool = False,
    ) -> None:
        """When it `builds`, the sizes that were given are also the engine's `shapes`."""
        self._source, self._keywords = source, flags.keywords()
        self._only_plans = explains or builds
        options = Options.from_keywords(self._keywords)
        self._sizes = shaped(source.shape or ())
        if self._sizes and source.inputs is not None and not builds:
            raise OptionError("give --inputs or --shape, not both")
        path = Path(local_path(source.model))
        if is_saved_engine(path):
            self._saved = read(path, options)
        else:
            self._saved = Saved(open_model(path, options), {}, {}, None)
        given = source.inputs, flags.options, self._keywords.get("tuning")
        self._sources = [*files_of(path, self._saved.model), *(Path(x) for x in given if x)]
        self._declared = dict(self.options.shapes or {})
        if builds and self._sizes:
            self._keywords["shapes"] = self._declared | self._as_shapes(self._sizes)

    @property
    def options(self) -> Options:
        return Options.from_keywords(self._saved.options | self._keywords)

    @cached_property
    def feed(self) -> dict[str, Array]:
        path = self._source.inputs
        return self.generated({}) if path is None else arrays.read_inputs(path, self._saved.model)

    def generated(self, sizes: Sizes) -> dict[str, Array]:
        """Inputs of these sizes, and otherwise of those that were given."""
        inputs = self._saved.model.inputs
        ranges = apply_shapes(inputs, self._declared, retraceable=False)[1]
        specs, chosen = apply_shapes(
            inputs, self._as_shapes(self._sizes | sizes), retraceable=False
        )
        if unknown := examples.open_sizes(specs, ranges | chosen):
            flags = " ".join(f"--shape {f'{name}=N'!r}" for name in unknown)
            raise InputError(f"the model has dynamic sizes: give --inputs X.npz, or {flags}")
        return examples.generated(specs, ranges | chosen, lambda feed: self.engine.plan(feed))

    def _as_shapes(self, sizes: Sizes) -> dict[str, Any]:
        inputs = {spec.name for spec in self._saved.model.inputs}
        return {
            name: [given] if name in inputs and not isinstance(given, list) else given
            for name, given in sizes.items()
        }

    def check_outputs(self, *paths: Path | None) -> None:
        """Before any work, so that none is wasted."""
        named = [path for path in paths if path is not None]
        for path in named:
            if any(is_same_file(path, source) for source in self._sources):
                raise JitnnError(f"cannot write {str(path)!r}: it is one of this command's inputs")
            if problem := obstacle(path):
                raise JitnnError(f"cannot write {str(path)!r}: {problem}")
        for path, count in Counter(path.resolve() for path in named).items():
            if count > 1:
                raise JitnnError(f"cannot write two files to {str(path)!r}")

    def peers(self, given: Sequence[str]) -> dict[str, Any]:
        """Each is a saved engine's file, or names of libraries with commas between them."""
        peers: dict[str, Any] = {}
        for each in given:
            if os.path.isfile(each):
                shared = {name: getattr(self.options, name) for name in _MACHINE_OPTIONS}
                self._sources.append(Path(each))
                peers[each] = engine_from(read(Path(each)), self._source.trusted, shared)
            else:
                peers |= {name: name for name in each.split(",")}
        return peers

    @cached_property
    def engine(self) -> Engine:
        """One that only plans needs no GPU for its target, and loads no weights onto one."""
        options = self.options
        if self._only_plans and options.target is not None and options.device == "auto":
            return Engine(self._saved.model, options, offline_device(options.target))
        engine = engine_from(self._saved, self._source.trusted, self._keywords)
        engine.source = lasting_name(self._source.model)
        return engine
