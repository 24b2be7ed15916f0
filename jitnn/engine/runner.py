"""Takes a call from the caller's arrays to its results: checks, plan, placement and scheduler."""

from __future__ import annotations

import dataclasses
import itertools
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from jitnn.compiler.forecast import Place
from jitnn.compiler.generators import check_emitter, generator_for
from jitnn.compiler.plan_cache import PlanCache
from jitnn.compiler.planner import Planner
from jitnn.devices.base import Device
from jitnn.devices.gpu_arrays import library_of
from jitnn.engine import feeds
from jitnn.engine.calls import MAX_SIGNATURES, CallChecker, Checked, FeedSignature, Prepared
from jitnn.engine.node_names import require_operations
from jitnn.engine.options import Options
from jitnn.engine.shapes import apply_shapes, cover
from jitnn.frontends.base import Model
from jitnn.ir.calls import Call
from jitnn.ir.dtypes import Array, DType
from jitnn.ir.errors import CACHE, Float16OverflowError, InputError, OptionError, OutOfMemoryError
from jitnn.ir.locks import Lock, is_free_to_wait
from jitnn.ir.plan import Choice, Fork, Plan, Stage, Visit
from jitnn.ir.sizes import Guard
from jitnn.ir.target import GpuTarget, Target
from jitnn.passes.settings import Settings
from jitnn.runtime.binding import Binding
from jitnn.runtime.executor import Executor
from jitnn.runtime.library import KernelLibrary
from jitnn.runtime.overlap import any_overlap, require_apart
from jitnn.runtime.scheduler import Scheduler
from jitnn.support.cache import DiskCache, dump_folder
from jitnn.support.recent import Recent

if TYPE_CHECKING:
    from jitnn.compiler.edits import Edit
    from jitnn.compiler.stages import Tune
    from jitnn.compiler.whole import WholeTracer

T = TypeVar("T")
_NOT_IN_PLANS = {
    *("device", "target", "threads", "gpu_features", "keep_wide"),
    *("shapes", "loop_timeout", "cache"),
}
"""Options that the target, the planner or a call's signature stands for, or that plans ignore."""


class Planned(NamedTuple):
    """A plan, and the call that it was asked for."""

    plan: Plan
    entry: Choice
    call: Call
    inputs: Mapping[str, Callable[[], Any]]
    """Each gives the caller's array, or None once the caller has let go of it."""


class Edited(NamedTuple):
    """What an engine with edited kernels takes over from the one that it was made from."""

    edits: Sequence[Edit]
    tune: Tune | None
    """Tuning again could choose other kernels than those that were edited."""
    latest_plan: Planned


class Runner:
    def __init__(
        self, model: Model, options: Options, scheduler: Scheduler, edited: Edited | None = None
    ) -> None:
        self._model, self._scheduler = model, scheduler
        self.inputs, self.ranges = apply_shapes(
            model.inputs, options.shapes or {}, retraceable=model.is_code
        )
        self.target = _target(scheduler.device, options)
        self.edits = edited.edits if edited else ()
        self.tune = edited.tune if edited else None
        self.latest_plan = edited.latest_plan if edited else None
        if not edited and (options.autotune or options.tuning is not None):
            from jitnn.tuning.tuner import tuner_for

            self.tune = tuner_for(options, self.target, scheduler)
        check_emitter(self.target, options.emitter)
        open_store, keep_wide = (
            partial(_store, model, options, self.target, self.edits),
            frozenset(options.keep_wide),
        )
        make_tracer = partial(
            _tracer, model, options, self.target, self.tune, self.edits, scheduler.library
        )
        self._planner = Planner(make_tracer, open_store, scheduler.prepare, keep_wide)
        cached = DiskCache(options.cache_folder).cached
        self._executor = Executor(scheduler, cached, options.loop_timeout)
        self._widening = Lock()
        self._names = tuple(spec.name for spec in self.inputs)
        self._optional = [spec.name for spec in model.optional_inputs]
        self._checker = CallChecker(model, self.inputs, scheduler.device.exchanges_arrays)
        self._warm: Recent[tuple[Any, ...], Callable[[Sequence[Any]], Sequence[Any] | None]]
        self._warm = Recent(MAX_SIGNATURES)
        """For the types and shapes of calls with plain arrays that have passed their checks."""
        if edited:  # Its model is known to be valid, and its edits may suit only some sizes.
            return
        self.build_ahead()
        if options.split_at:
            require_operations(
                options.split_at, model, self._checker.declared_call(), self._planner
            )

    @property
    def planner(self) -> Planner:
        return self._planner

    def build_ahead(self) -> None:
        """Build all that known sizes and ranges need; otherwise validate the model."""
        self._widening_as_needed(self._build_ahead)

    def close(self) -> None:
        if self._planner.store and is_free_to_wait():
            self._planner.store.store()
        self._scheduler.close()
        self._executor.close()

    def run_warm(
        self, arrays: tuple[Any, ...], optional: tuple[str, ...] = ()
    ) -> Sequence[Array] | None:
        """The short way, for arrays like those of an earlier call. The last may be `optional`."""
        if (run := self._warm.get(_warm_key(arrays, optional))) is None:
            return None
        try:
            return run(arrays)
        except Float16OverflowError:
            return None

    def run(self, feed: Mapping[str, Any], out: Any = None) -> Sequence[Any]:
        key: tuple[Any, ...] | None = None
        if out is None and type(feed) is dict:
            optional = (*filter(feed.__contains__, self._optional),) if self._optional else ()
            if len(feed) == len(names := self._names + optional):
                given = tuple(map(feed.get, names))
                if (results := self.run_warm(given, optional)) is not None:
                    return results
                key = _warm_key(given, optional)
        return self._widening_as_needed(partial(self._run, self._check(feed), out, key))

    def deferred(self, feed: Mapping[str, Any]) -> Callable[[], Sequence[Any]]:
        """The call, for one of our threads to make. The caller may change its arrays meanwhile."""

        def call() -> Sequence[Any]:
            for set_stream in setters:  # The results must come from the pool of the caller's.
                set_stream()
            return self._widening_as_needed(partial(self._run, checked, None, None))

        checked = self._check(feed)
        checked = checked._replace(arrays=[feeds.snapshot(x) for x in checked.arrays])
        setters = feeds.stream_setters(feed.values())
        return call

    def plan(self, feed: Mapping[str, Any], *, with_inputs: bool = False) -> Plan:
        planned = self.planned(feed, with_inputs=with_inputs)
        visits = [visit._replace(inputs=()) for visit in planned.plan.visits]
        self.latest_plan = planned._replace(plan=dataclasses.replace(planned.plan, visits=visits))
        return planned.plan

    def planned(self, feed: Mapping[str, Any], *, with_inputs: bool) -> Planned:
        """It runs the call if the sizes alone do not tell its way, or if inputs are asked for."""
        checked = self._check(feed)
        call = checked.signature.call

        def way(planner: Planner) -> list[Visit]:
            forecast = planner.forecast(call)
            if forecast.is_decided and not with_inputs:
                return forecast.certain
            arrays = _on_host(checked)
            if stage := planner.single_stage(call):
                return [Visit(stage, call.symbols, arrays)]
            extend = partial(planner.extend, call)
            return self._executor.visits(planner.entry(call), call.symbols, extend, arrays)

        def whole(planner: Planner) -> Plan:
            visits = way(planner)
            forks = [(x.stage.exit, x.symbols) for x in visits]
            reached = [Place(x.place[0], symbols) for x, symbols in forks if isinstance(x, Fork)]
            taken = {visit.stage for visit in visits}
            others = [
                x for x in planner.forecast(call, reached).visits.values() if x.stage not in taken
            ]
            return Plan(visits, inputs, [x.name for x in self._model.outputs], call.names, others)

        inputs = [name for name, _ in call.signature]
        plan = self._widening_as_needed(whole)
        arrays = {name: _weakly(feed[name]) for name in inputs if name in feed}
        return Planned(plan, self._planner.entry(call), call, arrays)

    def bind(self, feed: Mapping[str, Any], out: Any, stream: Any) -> Binding:
        checked = self._check(feed)
        for (name, _), array in zip(checked.signature.call.signature, checked.arrays, strict=True):
            if (
                name in feed
                and not checked.signature.on_gpu
                and not feeds.is_same_memory(array, feed[name])
            ):
                raise InputError(
                    f"bound input {name!r} must be contiguous, and of the model's type"
                )
        call = checked.signature.call
        stage = self._widening_as_needed(partial(_in_one_stage, call))
        if stage is None:
            raise InputError("bind cannot serve a model whose sizes or branches depend on its data")
        placement = self._scheduler.placement(stage, call.symbols, checked.signature.on_gpu)
        outputs = self._buffers(out, placement.outputs, checked)
        if not checked.signature.on_gpu:  # A context checks those, once it has borrowed them.
            require_apart(outputs, checked.arrays)
        return self._scheduler.bind(placement, checked.arrays, outputs, stream)

    def _run(
        self, checked: Checked, out: Any, warm_key: tuple[Any, ...] | None, planner: Planner
    ) -> Sequence[Any]:
        signature = checked.signature
        prepared = self._prepared(signature, planner)
        inputs = checked.arrays if prepared.on_gpu == signature.on_gpu else _on_host(checked)
        if out is None:
            results = prepared.run(inputs)
        else:
            results = self._run_into(out, prepared, inputs, checked)
        if results is None:
            signature.prepared = None
            return self._run(checked, out, warm_key, planner)
        if out is not None:
            return results
        if self._has_packed_outputs:
            results = [x.view(s.dtype) for s, x in zip(self._model.outputs, results, strict=True)]
        elif signature.prepared and warm_key and warm_key == self._key_of(checked):
            self._warm[warm_key] = prepared.run
        if signature.convert is None:
            return results
        try:
            return list(map(signature.convert, results))
        except OutOfMemoryError:
            self._scheduler.give_way()
        return list(map(signature.convert, results))

    def _key_of(self, checked: Checked) -> tuple[Any, ...]:
        optional = checked.signature.specs[len(self._names) :]
        return _warm_key(checked.arrays, tuple(spec.name for spec in optional))

    def _prepared(self, signature: FeedSignature, planner: Planner) -> Prepared:
        """Arrays stay on the GPU if the plan is one stage that fits there."""
        if (prepared := signature.prepared) and prepared.planner is planner:
            return prepared
        if stage := planner.single_stage(call := signature.call):
            on_gpu = signature.on_gpu and not self._scheduler.is_streaming
            placement = self._scheduler.placement(stage, call.symbols, on_gpu)
            prepared = Prepared(planner, partial(self._scheduler.run, placement), placement, on_gpu)
        else:
            planner.complete(call)
            prepared = Prepared(planner, partial(_run_stages, self._executor, planner, call))
        if prepared.on_gpu == signature.on_gpu:
            signature.prepared = prepared
        return prepared

    @cached_property
    def _has_packed_outputs(self) -> bool:
        return any(feeds.stored_type(spec.dtype) != spec.dtype for spec in self._model.outputs)

    def _run_into(
        self, out: Any, prepared: Prepared, inputs: Sequence[Any], checked: Checked
    ) -> Sequence[Any] | None:
        results = None
        if (placement := prepared.placement) is None:
            results = prepared.run(inputs)
            buffers = self._buffers(out, [(x.shape, x.dtype) for x in results or ()], checked)
        else:
            buffers = self._buffers(out, placement.outputs, checked)
        if any(itertools.starmap(feeds.overlap, itertools.combinations(buffers, 2))):
            raise InputError("the buffers of the outputs must not overlap each other")
        if placement is None or checked.signature.on_gpu or any_overlap(buffers, checked.arrays):
            if results is None and (results := prepared.run(inputs)) is None:
                return None
            for buffer, result in zip(buffers, results, strict=True):
                feeds.copy_into(buffer, result)
        else:
            self._scheduler.run(placement, inputs, buffers)
        return feeds.in_order(self._model.outputs, out)

    def _buffers(
        self, out: Any, types: Sequence[tuple[tuple[int, ...], DType]], checked: Checked
    ) -> list[Any]:
        specs = self._model.outputs
        buffers = []
        for spec, (shape, dtype), x in zip(specs, types, feeds.in_order(specs, out), strict=True):
            # A traced function's result may have another type at another shape.
            written = spec.dtype if feeds.stored_type(spec.dtype) == dtype else dtype
            buffers.append(
                feeds.output_buffer(spec.name, written, shape, x, checked.signature.on_gpu)
            )
        return buffers

    def _check(self, feed: Mapping[str, Any]) -> Checked:
        self._scheduler.require_open()
        return self._checker.check(feed)

    def _widening_as_needed(self, attempt: Callable[[Planner], T]) -> T:
        """Where float16 overflows, keep that operation in float32 from now on, and try again."""
        while True:
            planner = self._planner
            try:
                return attempt(planner)
            except Float16OverflowError as overflow:
                if overflow.operation == CACHE:
                    raise  # What it holds already cannot be widened.
                assert overflow.operation not in planner.keep_wide
                if self._widen(overflow.operation):
                    warnings.warn(f"{overflow}, as this engine does from now on", stacklevel=4)

    def _widen(self, operation: str) -> bool:
        """False if another thread has done so."""
        with self._widening:
            narrow, names = self._planner, self._planner.keep_wide
            if operation in names:
                return False
            wider = dataclasses.replace(narrow, keep_wide=names | {operation})
            wider.calls = narrow.calls
            self._planner, self._warm = wider, Recent(MAX_SIGNATURES)
            return True

    def _build_ahead(self, planner: Planner) -> None:
        if (call := self._checker.declared_call()) is None:
            return
        if any(name not in self.ranges for name in call.names):
            planner.validate(call)
            return

        undecided = False

        def guards_at(symbols: list[int]) -> list[Guard]:
            nonlocal undecided
            forecast = planner.forecast(call._replace(symbols=tuple(symbols)))
            undecided |= not forecast.is_decided
            return forecast.guards if any(x.exit is None for x in forecast.visits) else []

        try:
            cover([self.ranges[name] for name in call.names], guards_at)
        except OptionError:
            if not undecided:  # Otherwise the plans may be too many only on a side never taken.
                raise


def _target(device: Device, options: Options) -> Target:
    if not isinstance(device.target, GpuTarget) and not options.gpu_features:
        return device.target
    from jitnn.selftest import target_for

    return target_for(device, options)


def _weakly(array: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(array)
    except TypeError:  # A number or a list.
        return lambda: array


def _store(
    model: Model, options: Options, target: Target, edits: Sequence[Edit], planner: Planner
) -> PlanCache | None:
    """Tuned plans depend on measurements, or on a file that others may add to."""
    if model.provenance is None or options.cache_folder is None or dump_folder():
        return None
    if options.autotune or options.tuning is not None or edits:
        return None
    settings = (
        dataclasses.replace(target, features=frozenset()),
        *map(sorted, (target.features, planner.keep_wide)),
        planner.keeps_loops,
        {name: x for name, x in vars(options).items() if name not in _NOT_IN_PLANS},
    )
    return PlanCache(DiskCache(options.cache_folder), model.provenance, repr(settings))


def _tracer(
    model: Model,
    options: Options,
    target: Target,
    tune: Tune | None,
    edits: Sequence[Edit],
    library: KernelLibrary,
    planner: Planner,
) -> WholeTracer:
    from jitnn.compiler.stages import StageBuilder
    from jitnn.compiler.whole import WholeTracer

    generator = generator_for(target, options.emitter)
    settings = Settings(
        options.fuse,
        frozenset(options.without),
        frozenset(options.split_at),
        options.precision,
        options.weights,
        planner.keep_wide,
        options.memory_limit,
        isinstance(target, GpuTarget),
        target.has_float8,
    )
    builder = StageBuilder(
        generator,
        settings,
        planner.prepare,
        library.compiling_ahead,
        tune,
        planner.keeps_loops,
        edits,
    )
    return WholeTracer(model, builder)


def _in_one_stage(call: Call, planner: Planner) -> Stage | None:
    return planner.single_stage(call) or planner.unrolling.single_stage(call)


def _run_stages(
    executor: Executor, planner: Planner, call: Call, inputs: Sequence[Array]
) -> Sequence[Array]:
    return executor.run(planner.entry(call), call.symbols, partial(planner.extend, call), inputs)


def _on_host(checked: Checked) -> list[Array]:
    named = zip(checked.signature.call.signature, checked.arrays, strict=True)
    return [np.require(feeds.as_numpy(name, x), None, "C") for (name, _), x in named]


def _warm_key(arrays: Sequence[Any], optional: tuple[str, ...]) -> tuple[Any, ...]:
    """Empty unless each is on a GPU, or a plain NumPy array that kernels can read as it is."""
    key: tuple[Any, ...] = optional
    for array in arrays:
        if type(array) is not np.ndarray:
            library = library_of(array)
            if library is None or (index := library.gpu_of(array)) is None:
                return ()
            key += (array.dtype, array.shape, index)
            continue
        flags = array.flags
        if not (flags.c_contiguous and flags.aligned):
            return ()
        key += (array.dtype, array.shape)
    return key
