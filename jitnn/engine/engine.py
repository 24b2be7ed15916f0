"""The engine: a model bound to a device."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from jitnn.devices.base import Device
from jitnn.devices.offline import CannotRun
from jitnn.devices.opening import open_device
from jitnn.engine import feeds
from jitnn.engine.effects import after_effects
from jitnn.engine.examples import Examples, generated, open_sizes
from jitnn.engine.options import Options
from jitnn.engine.outcomes import Outcome, Results, outputs_type
from jitnn.engine.reporting import takes_a_call
from jitnn.engine.runner import Edited, Runner
from jitnn.frontends.base import Model
from jitnn.ir.calls import TensorSpec
from jitnn.ir.errors import InputError, OptionError
from jitnn.ir.locks import interruption
from jitnn.ir.plan import Plan
from jitnn.runtime.binding import Binding
from jitnn.runtime.dispatch import PRIORITY, Dispatcher
from jitnn.runtime.library import KernelLibrary
from jitnn.runtime.pools import PoolUse
from jitnn.runtime.scheduler import Scheduler
from jitnn.runtime.stats import Stats
from jitnn.support.cache import DiskCache
from jitnn.support.recent import Recent

if TYPE_CHECKING:
    from jitnn.engine.batching import Batcher, ByLength, Gatherer, Packer
    from jitnn.reports.ablation import Ablation
    from jitnn.reports.check import Check
    from jitnn.reports.comparison import Comparison
    from jitnn.reports.explanation import Explanation
    from jitnn.reports.profile import Profile
    from jitnn.reports.sweep import Sweep

Feed = Mapping[str, Any]
_PIPELINE_DEPTH = 3
"""One call uploading, one computing and one downloading."""
_MOST_GATHERERS = 16


class Engine:
    """Made by `jitnn.compile`. Any number of threads may call it."""

    def __init__(
        self,
        model: Model,
        options: Options,
        device: Device | None = None,
        binaries: Mapping[str, bytes] | None = None,
        examples: Iterable[Any] = (),
        edited: Edited | None = None,
    ) -> None:
        """If the options leave the GPU open, it is that of the first example array on one."""
        _warn_of_unknown_operations(options.keep_wide, model)
        if options.preprocess is not None:
            from jitnn.transforms.model import with_transforms

            model, options = with_transforms(model, options)
        self.model, self.options = model, options
        tuning = [] if options.tuning is None else [Path(options.tuning).expanduser().absolute()]
        self.source_files = tuning
        """Those that it was made from, which `save` must not replace."""
        self.source: Any = None
        """The path, the Hub's name or the exported program, for the peers of `bench`."""
        self.examples: Examples | None = None
        self.stats = Stats()
        cache = DiskCache(options.cache_folder)
        name = options.device
        if name in ("auto", "cuda") and (index := feeds.first_gpu(examples)) is not None:
            name = f"{name}:{index}"
        device = device or open_device(name, options.target, options.threads, cache)
        self.device = device.name
        self.library = KernelLibrary(device.compiler, cache, self.stats, binaries or {})
        self._scheduler = Scheduler(device, self.library, self.stats, options.memory_limit)
        self._runner = Runner(model, options, self._scheduler, edited)
        self.inputs, self.target = self._runner.inputs, self._runner.target
        self._dispatcher = Dispatcher(1 if device.shares_host_memory else _PIPELINE_DEPTH)
        self._gatherers: Recent[str, Gatherer] = Recent(_MOST_GATHERERS)
        self._stand_ins: list[Engine] = []
        if (
            device.runs
        ):  # Before Python 3.12, a cached property takes a lock that all engines share.
            self._caller = self._runner

    @property
    def outputs(self) -> list[TensorSpec]:
        return list(self.model.outputs)

    @property
    def calling_device(self) -> str:
        """Where calls run. That is `device`, unless no GPU here can run the `target`."""
        return next(x.device for x in (self, *self._stand_ins) if x._runner is self._caller)

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        """Run the model. Gives one array, or a tuple when it has several outputs."""
        results = None if named else self._caller.run_warm(args)
        if results is None:
            takes_out = "out" in named and any(spec.name == "out" for spec in self.inputs)
            out = None if takes_out else named.pop("out", None)
            with self.model.statuses():
                results = self._caller.run(feeds.by_name(self.inputs, args, named), out)
        if effects := self.model.effects:
            feed = feeds.by_name(self.inputs, args, named)
            return after_effects(self.model, effects, feed, results)
        return results[0] if len(results) == 1 else self._several(results)

    @cached_property
    def _several(self) -> Callable[[Iterable[Any]], Any]:
        """Outputs that have names of their own can be indexed by them."""
        names = tuple(spec.name for spec in self.model.outputs)
        is_numbered = names == tuple(f"output{n}" for n in range(len(names)))
        return tuple if is_numbered else outputs_type(names)._make

    @cached_property
    def _caller(self) -> Runner:
        """What runs calls. For a `target` that no GPU here can run, that is another engine's."""
        for_its_gpu = {"target": None, "gpu_features": None, "emitter": "cuda", "tuning": None}
        other = self._stand_in(dataclasses.replace(self.options, device="auto", **for_its_gpu))  # type: ignore[arg-type]
        warnings.warn(
            f"this engine is for {self.device}, which no GPU here can run, so its calls run other "
            f"kernels on {other.device}: leave out `target` for that, or pass device='emulator' "
            f"to run the kernels for {self.device}",
            stacklevel=4,
        )
        return other._runner

    @cached_property
    def _emulated(self) -> Engine:
        """It runs the kernels of a `target` that is not there."""
        from jitnn.reports.reference import twin_options

        return self._stand_in(dataclasses.replace(twin_options(self), device="emulator"))

    def _stand_in(self, options: Options) -> Engine:
        self._scheduler.require_open()
        self._stand_ins.append(engine := Engine(self.model, options))
        return engine

    def run(self, feed: Feed, out: Any = None) -> dict[str, Any]:
        """Run the model on inputs by name, and give its outputs by name.

        `out` has arrays to write the outputs into: by name, in order, or the only one.
        """
        with self.model.statuses():
            return self._named(self._caller.run(feed, out))

    def bind(self, inputs: Any, outputs: Any, stream: Any = None) -> Binding:
        """A call that only enqueues the work, on these buffers, given by name or in order."""
        if not isinstance(inputs, Mapping):
            inputs = feeds.by_name(self.inputs, feeds.as_sequence(inputs), {})
        return self._caller.bind(inputs, outputs, stream)

    def submit(
        self,
        feed: Feed,
        priority: float = 0,
        timeout: float | None = None,
        batching: ByLength | None = None,
    ) -> Future[dict[str, Any]]:
        """`run` in the background, on a copy of the inputs.

        Higher priorities start first. On a GPU, 1 and 2 also get streams of higher priority.
        With `batching`, the feed is one example, which shares a batch with others that come soon.
        """
        if not isinstance(priority, Real) or priority != priority:
            raise OptionError(f"priority must be a number, not {priority!r}")
        if timeout is not None and not (isinstance(timeout, Real) and float(timeout) >= 0):
            raise OptionError(f"timeout must be a number of seconds, not {timeout!r}")
        if self._caller.planner.is_planning_here:
            raise interruption()
        if batching is not None:
            return self._gatherer(batching).submit(feed, priority, timeout)
        call = self._caller.deferred(feed)
        return self._dispatcher.submit(lambda: self._named(call()), priority, timeout)

    def map(
        self, feeds: Iterable[Feed], batching: ByLength | None = None
    ) -> Iterator[dict[str, Any]]:
        """`run` on each feed, in order, with the next ones' copies and kernels under way.

        With `batching`, each feed and each result is one example, which has no batch axis.
        """
        if batching is None:
            return Results(self._outcomes(feeds))
        return Results(self._batcher(batching).outcomes(feeds))

    def _batcher(self, batching: ByLength) -> Batcher:
        from jitnn.engine.batching import Batcher, ByLength

        if not isinstance(batching, ByLength):
            raise OptionError(f"batching must be a jitnn.ByLength, not {batching!r}")
        return Batcher(self, batching, self._runner.planner.sketch, self._packer)

    @cached_property
    def _packer(self) -> Packer | None:
        from jitnn.engine.batching import Packer

        return Packer.of(self, cuts=True)

    def _with_model(self, model: Model) -> Engine:
        """An engine on the same memory and threads, for a model with this one's inputs."""
        twin, options = object.__new__(Engine), dataclasses.replace(self.options, shapes=None)
        runner = Runner(model, options, self._scheduler)
        vars(twin).update(vars(self), model=model, _runner=runner, _caller=runner)
        return twin

    def _gatherer(self, batching: ByLength) -> Gatherer:
        """Equal options share one, though each call may make its own."""
        from jitnn.engine.batching import Gatherer

        if (gatherer := self._gatherers.get(key := repr(batching))) is None:
            gatherer = self._gatherers.setdefault(key, Gatherer(self._batcher(batching), batching))
            self._gatherers[key] = gatherer  # Only this forgets the oldest.
        return gatherer

    def _outcomes(self, feeds: Iterable[Feed]) -> Generator[Outcome, None, None]:
        pending: deque[Future[dict[str, Any]]] = deque()
        try:
            for future in self._submitted(feeds):
                pending.append(future)
                if len(pending) > self._dispatcher.workers:
                    yield _outcome(pending.popleft())
            while pending:
                yield _outcome(pending.popleft())
        finally:
            for future in pending:
                future.cancel()

    def _submitted(self, feeds: Iterable[Feed]) -> Iterator[Future[dict[str, Any]]]:
        """An error takes its turn, so that no other result is lost."""
        try:
            for feed in feeds:
                try:
                    yield self.submit(feed, PRIORITY.get())
                except InputError as error:
                    yield _failed(error)
        except Exception as error:
            yield _failed(error)

    def is_feed(self, argument: Any) -> bool:
        return isinstance(argument, Mapping)

    def feed_for(self, args: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        """The feed of a call with these arguments."""
        return feeds.by_name(self.inputs, args, named)

    def prepare(self, examples: Feed) -> None:
        """Builds the plan for the examples, and keeps them for reports that are given no inputs."""
        self.plan(examples)
        specs = feeds.given_specs(self.inputs, self.model.optional_inputs, examples)
        self.examples = Examples(specs, [examples[spec.name] for spec in specs])

    def example_feed(self) -> dict[str, Any]:
        """The example inputs that it was compiled with, or else generated ones."""
        if self.examples is not None:
            return self.examples.feed()
        if unknown := open_sizes(self.inputs, self._runner.ranges):
            raise InputError(
                f"the model has no example inputs, and dynamic sizes ({', '.join(unknown)}): "
                "pass the inputs of a call, or compile it with `shapes`"
            )
        return generated(self.inputs, self._runner.ranges, self.plan)

    @takes_a_call
    def plan(self, feed: Feed) -> Plan:
        """The plan for inputs of these shapes, built and compiled if need be.

        Like each report, it takes a feed, a call's own arguments, or nothing for the examples.
        """
        try:
            return self._runner.plan(feed)
        except CannotRun:  # Sizes depend on the data.
            plan = self._emulated.plan(feed)
            self._runner.latest_plan = self._emulated._runner.latest_plan
        with self.library.compiling(kernel.program for kernel in plan.reachable_kernels):
            return plan

    @takes_a_call
    def explain(self, feed: Feed, counters: bool = True) -> Explanation:
        """What each kernel of the plan does, why fusion stopped there, and where memory goes."""
        from jitnn.reports.explanation import explain

        return explain(self.plan(feed), self._scheduler, self.options, counters)

    @takes_a_call
    def profile(self, feed: Feed, roofline: bool = True, counters: bool = True) -> Profile:
        """The time that each kernel takes on these inputs, against the device's roofline."""
        from jitnn.reports.profile import profile

        if runs := self._scheduler.device.runs:
            self.run(feed)
        plan = self._runner.plan(feed, with_inputs=True) if runs else self.plan(feed)
        return profile(plan, self._scheduler, self.options, roofline, counters)

    @takes_a_call
    def bench(self, feed: Feed, seconds: float = 2, against: Any = ()) -> Comparison:
        """Fused against unfused on these inputs: time, launches, bytes moved and error.

        `against` adds peers: "onnxruntime", "torch", "torch.compile", "numpy", "litert", other
        engines, torch modules or NumPy functions. A dict of them gives their names.
        """
        from jitnn.reports.comparison import bench

        return bench(self, feed, seconds, against)

    @takes_a_call
    def ablate(self, feed: Feed, seconds: float = 4) -> Ablation:
        """What each kind of fusion is worth on these inputs, found by turning each off alone."""
        from jitnn.reports.ablation import ablate

        return ablate(self, feed, seconds)

    def sweep(self, feeds: Mapping[Any, Feed], seconds: float = 2, against: Any = ()) -> Sweep:
        """`bench` on each of several feeds, which are given by label."""
        from jitnn.reports.sweep import sweep

        return sweep(self, feeds, seconds, against)

    @takes_a_call
    def check(
        self, feed: Feed, tolerance: float | None = None, against: str | None = None
    ) -> Check:
        """The first operation where this engine departs from an unfused one at full accuracy."""
        from jitnn.reports.check import check

        engine = self if self._scheduler.device.runs else self._emulated
        return check(engine, feed, tolerance, against)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file for `jitnn.load`, with the model and the kernels compiled so far."""
        from jitnn.saved.saving import save

        save(self, self._runner, path)

    def __reduce__(self) -> tuple[Any, ...]:
        from jitnn.saved.saving import pickled

        return pickled(self, self._runner)

    def with_kernel(
        self,
        n: int | Sequence[int],
        source: str,
        check: bool = True,
        *,
        feed: Feed | None = None,
        tolerance: float | None = None,
        blocks: int | None = None,
        threads: int | None = None,
        shared_bytes: int | None = None,
    ) -> Self:
        """A new engine, in which launch `n` of the latest plan, or of `feed`'s, runs `source`.

        That is CUDA C++ or numba text, or LLVM IR on the CPU. With `check`, it must compute what
        the generated kernel does. It is launched as that one is, but for the last three arguments.
        """
        from jitnn.editing import with_kernel

        launch = {"blocks": blocks, "threads": threads, "shared_bytes": shared_bytes}
        return with_kernel(self, n, source, check, feed, tolerance, launch)

    def pools(self) -> dict[str, PoolUse]:
        """What the engine holds of "device" memory and of "pinned" host memory."""
        return {"device": self._scheduler.memory.use(), "pinned": self._scheduler.pinned.use()}

    def close(self) -> None:
        """Give back the engine's memory, once the calls that are running have ended."""
        self.source = self.examples = None
        for engine in (self, *self._stand_ins):
            engine._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        return f"<Engine on {self.device}: ({inputs}) -> ({outputs})>"

    def _named(self, results: Sequence[Any]) -> dict[str, Any]:
        return {spec.name: x for spec, x in zip(self.model.outputs, results, strict=True)}


def _failed(error: Exception) -> Future[dict[str, Any]]:
    future: Future[dict[str, Any]] = Future()
    future.set_exception(error)
    return future


def _outcome(future: Future[dict[str, Any]]) -> Outcome:
    error = future.exception()
    return error if isinstance(error, Exception) else future.result()


def _warn_of_unknown_operations(names: Collection[str], model: Model) -> None:
    """Code may reach other operations at other shapes, so there only a name's form can be wrong."""
    known = model.operations
    for name in names:
        if " " not in name if known is None else name not in known:
            like = min((each for each in known or () if name in each), key=len, default=None)
            advice = f"did you mean {like!r}?" if like else "spell it as a kernel's `nodes` do"
            warnings.warn(
                f"keep_wide names {name!r}, which is no operation: {advice}", stacklevel=4
            )
