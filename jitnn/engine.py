"""The engine: a model bound to a device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import Any, NamedTuple, Self

import numpy as np

from jitnn import feeds
from jitnn.devices.base import Device
from jitnn.frontends.base import Model, TensorSpec
from jitnn.frontends.function import FunctionModel
from jitnn.ir.dtypes import Array
from jitnn.ir.errors import JitnnError
from jitnn.ir.sizes import Guard
from jitnn.options import Options
from jitnn.runtime.backends import generator_for, open_device
from jitnn.runtime.cache import DiskCache
from jitnn.runtime.library import KernelLibrary
from jitnn.runtime.placement import Placement
from jitnn.runtime.plan import Plan, Stage
from jitnn.runtime.planner import Call, Planner, Route, symbolic_call
from jitnn.runtime.recent import Recent
from jitnn.runtime.scheduler import Scheduler
from jitnn.runtime.stats import Stats
from jitnn.shapes import Range, apply_shapes, cover

_MAX_WARM_SHAPES = 512


class _Checked(NamedTuple):
    call: Call
    arrays: list[Any]
    on_gpu: bool


class Engine:
    """Made by `jitnn.compile`. Any number of threads may call it."""

    def __init__(self, model: Model, options: Options, device: Device | None = None) -> None:
        self.model, self.options = model, options
        self.stats = Stats()
        self._retraceable = isinstance(model, FunctionModel)
        self.inputs, ranges = apply_shapes(
            model.inputs, options.shapes or {}, retraceable=self._retraceable
        )
        cache = DiskCache(options.cache_folder)
        device = device or open_device(options.device, options.target, options.threads, cache)
        self.device = device.name
        self.library = KernelLibrary(device.compiler, cache, self.stats)
        self._scheduler = scheduler = Scheduler(device, self.library, self.stats)

        def run_stage(stage: Stage, symbols: Sequence[int], inputs: Sequence[Any]) -> list[Array]:
            return scheduler.run(scheduler.placement(stage, symbols, False), inputs)

        generator = generator_for(device.target)
        self._planner: Planner | None = Planner(
            model, generator, options.fuse, options.precision, scheduler.prepare, run_stage
        )
        self._names = [spec.name for spec in self.inputs]
        self._warm: Recent[tuple[Any, ...], Placement] = Recent(_MAX_WARM_SHAPES)
        """For the types and shapes of plain NumPy calls that have passed their checks."""
        self._build_ahead(self._planner, ranges)

    @property
    def outputs(self) -> list[TensorSpec]:
        return list(self.model.outputs)

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        """Run the model. Gives one array, or a tuple when it has several outputs."""
        results = None if named else self._run_warm(args)
        if results is None:
            results = self._run(feeds.by_name(self.inputs, args, named))
        return results[0] if len(results) == 1 else tuple(results)

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """Run the model on inputs by name, and give its outputs by name."""
        results = self._run(feed)
        return {spec.name: x for spec, x in zip(self.model.outputs, results, strict=True)}

    def plan(self, feed: Mapping[str, Any]) -> Plan:
        """The plan for inputs of these shapes, built and compiled if need be."""
        route = self._route(self._check(feed))[0]
        return Plan(route.stages, route.symbols)

    def close(self) -> None:
        """Give back the engine's memory now. No call may be running, and none can follow."""
        self._planner = None
        self._warm.clear()
        self._scheduler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        return f"<Engine on {self.device}: ({inputs}) -> ({outputs})>"

    def _run_warm(self, arrays: Sequence[Any]) -> list[Array] | None:
        key = _warm_key(arrays)
        placement = None if key is None else self._warm.get(key)
        return None if placement is None else self._scheduler.run(placement, arrays)

    def _run(self, feed: Mapping[str, Any]) -> list[Any]:
        given = None
        if type(feed) is dict and len(feed) == len(self._names):
            given = [feed.get(name) for name in self._names]
            if (results := self._run_warm(given)) is not None:
                return results
        checked = self._check(feed)
        route, on_gpu = self._route(checked)
        placement = self._scheduler.placement(route.stages[-1], route.symbols, on_gpu)
        results = self._scheduler.run(placement, route.inputs)
        declared = [spec.dtype for spec in self.model.outputs]
        packed = [feeds.stored_type(dtype) != dtype for dtype in declared]
        if any(packed):
            return [
                x.view(t) if p else x for x, t, p in zip(results, declared, packed, strict=True)
            ]
        if len(route.stages) == 1 and given is not None and not on_gpu:
            key = _warm_key(checked.arrays)
            if key is not None and key == _warm_key(given):
                self._warm[key] = placement
        convert = feeds.result_converter(list(feed.values()), on_gpu)
        return results if convert is None else [convert(result) for result in results]

    def _check(self, feed: Mapping[str, Any]) -> _Checked:
        specs = feeds.given_specs(self.inputs, self.model.optional_inputs, feed)
        on_gpu = self.device.startswith("cuda") and all(map(feeds.is_on_gpu, feed.values()))
        on_gpu = (
            on_gpu and bool(specs) and all(feeds.type_of(feed[s.name]) == s.dtype for s in specs)
        )
        prepare = feeds.gpu_array if on_gpu else feeds.host_array
        arrays = [prepare(spec, feed[spec.name]) for spec in specs]
        return _Checked(self._call(specs, [tuple(x.shape) for x in arrays]), arrays, on_gpu)

    def _call(self, specs: Sequence[TensorSpec], shapes: Sequence[Sequence[int]]) -> Call:
        strict = not self._retraceable
        return symbolic_call(
            [
                (s.name, feeds.stored_type(s.dtype), n, feeds.declared_shape(s, n, strict=strict))
                for s, n in zip(specs, shapes, strict=True)
            ]
        )

    def _route(self, checked: _Checked) -> tuple[Route, bool]:
        """Also says whether the arrays stay on the GPU, which they do in a plan of one stage."""
        if self._planner is None:
            raise JitnnError("the engine is closed")
        call, arrays, on_gpu = checked
        if on_gpu:
            route = self._planner.route(call, None)
            if route is not None:
                return route._replace(inputs=arrays), True
            named = zip(call.signature, arrays, strict=True)
            arrays = [np.ascontiguousarray(feeds.as_numpy(name, x)) for (name, _), x in named]
        route = self._planner.route(call, arrays)
        assert route is not None
        return route, False

    def _build_ahead(self, planner: Planner, ranges: Mapping[str, Range]) -> None:
        """Build all that known sizes and ranges need; otherwise validate the model."""
        declared = [spec.shape for spec in self.inputs if spec.shape is not None]
        if len(declared) < len(self.inputs):
            return
        shapes = [[1 if isinstance(size, str) else size for size in shape] for shape in declared]
        call = self._call(self.inputs, shapes)
        if any(name not in ranges for name in call.names):
            planner.validate(call)
            return

        def guards_at(symbols: list[int]) -> list[Guard]:
            route = planner.route(call._replace(symbols=tuple(symbols)), None)
            return [] if route is None else route.stages[0].guards

        cover([ranges[name] for name in call.names], guards_at)


def _warm_key(arrays: Sequence[Any]) -> tuple[Any, ...] | None:
    key: list[Any] = []
    for array in arrays:
        if type(array) is not np.ndarray:
            return None
        flags = array.flags
        if not (flags.c_contiguous and flags.aligned):
            return None
        key += (array.dtype, array.shape)
    return tuple(key)
