"""The back end of `torch.compile(module, backend="jitnn", options={...})`."""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch._dynamo.backends.common import aot_autograd

from jitnn.engine import Engine
from jitnn.frontends.torch.captured import CapturedGraph, CapturedModel, as_shape
from jitnn.frontends.torch.gradients import Gradients
from jitnn.frontends.torch.values import from_numpy, to_numpy
from jitnn.ir.errors import OptionError
from jitnn.options import Options

_SAMPLES = 8
"""How many elements of each weight on the host are compared on every call."""
_MOST_CHANGES = 2
"""A tensor that changes this often is no weight, and becomes an input of the engine."""

_RUNNERS: weakref.WeakSet[_Runner] = weakref.WeakSet()


def backend(
    graph: Any,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are those of `jitnn.compile`."""
    checked = Options.from_keywords(options or {})
    if checked.shapes is not None:
        raise OptionError("option shapes is not for torch.compile: use its own `dynamic`")
    if mode is not None:
        raise OptionError(f"mode {mode!r} belongs to another back end: jitnn takes only `options`")
    gradients = Gradients(graph)
    compile_graph = aot_autograd(fw_compiler=functools.partial(_Runner, options=checked))
    with torch.no_grad():
        return gradients.around(compile_graph(graph, examples))


def engines() -> list[Engine]:
    """The engines behind the compiled functions that are alive, to look at their plans."""
    return [packed.engine for runner in list(_RUNNERS) for packed in runner.packed.values()]


class _Packed:
    """An engine with one set of weights built in, and what shows that they have changed."""

    def __init__(self, graph: CapturedGraph, weights: Mapping[int, Any], options: Options) -> None:
        arrays = {position: to_numpy(weight) for position, weight in weights.items()}
        self.model = CapturedModel(graph, arrays)
        self.engine = Engine(self.model, options)
        # While the memory is held, no replacement can get its address.
        self._memory = [weight.untyped_storage() for weight in weights.values()]
        self._samples = [
            np.ravel(array, "K")[:: max(array.size // _SAMPLES, 1) | 1] for array in arrays.values()
        ]
        self._stamps = self._stamp(list(weights.values()))
        self.watchers: list[weakref.ref[Any]] = []

    def _stamp(self, weights: Sequence[Any]) -> list[Any]:
        """Writes through `.data`, or to an inference tensor, leave no version behind."""
        return [
            (weight.data_ptr(), weight.is_inference() or weight._version, sample.tobytes())
            for weight, sample in zip(weights, self._samples, strict=True)
        ]

    def changed(self, weights: Sequence[Any]) -> list[bool]:
        stamps = self._stamp(weights)
        return [] if stamps == self._stamps else list(map(tuple.__ne__, stamps, self._stamps))


class _Runner:
    """Runs one graph. Modules of one class may share it, each with its own weights."""

    _boxed_call = True

    def __init__(self, module: Any, fakes: Sequence[Any], options: Options) -> None:
        self._graph, self._options = CapturedGraph(module), options
        facts = torch._guards.TracingContext.get().fw_metadata
        steady = set(facts.static_input_indices) - set(facts.mutated_inp_runtime_indices)
        self._weights = [
            position
            for position in self._graph.tensors
            if position in steady and all(type(size) is int for size in fakes[position].shape)
        ]
        self.packed: dict[tuple[int, ...], _Packed] = {}
        self._changes: Counter[int] = Counter()
        self._lock = threading.Lock()
        _RUNNERS.add(self)

    def __call__(self, arguments: list[Any]) -> Any:
        graph = self._graph
        if not graph.results:
            return graph.finish(arguments, [])
        with self._lock:
            packed = self._packed_for(arguments)
        tensors = [arguments[position] for position in packed.model.fed]
        shapes = [as_shape(arguments[position]) for position in graph.numbers]
        on_gpu = next((x for x in tensors if x.is_cuda), None)
        if on_gpu is None:
            inputs = [*map(to_numpy, tensors), *(np.empty(shape, np.uint8) for shape in shapes)]
        else:
            inputs = [*tensors, *(on_gpu.new_empty(shape, dtype=torch.uint8) for shape in shapes)]
        results = packed.engine(*inputs)
        results = results if len(graph.results) > 1 else [results]
        return graph.finish(arguments, [*map(from_numpy, results)] if on_gpu is None else results)

    def _packed_for(self, arguments: Sequence[Any]) -> _Packed:
        weights = [arguments[position] for position in self._weights]
        key = tuple(map(id, weights))
        packed = self.packed.get(key)
        if packed is not None:
            changed = packed.changed(weights)
            if not changed:
                return packed
            del self.packed[key], packed
            self._changes.update(itertools.compress(self._weights, changed))
            steady = [i for i in self._weights if self._changes[i] < _MOST_CHANGES]
            if steady != self._weights:
                self._weights = steady
                self.packed.clear()
            return self._packed_for(arguments)
        by_position, known = dict(zip(self._weights, weights, strict=True)), self.packed
        packed = known[key] = _Packed(self._graph, by_position, self._options)
        packed.watchers = [weakref.ref(x, lambda _: known.pop(key, None)) for x in weights]
        return packed
