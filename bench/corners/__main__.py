"""Published model files and small hard graphs, against ONNX Runtime or LiteRT on one thread.

A call takes NumPy arrays and gives new ones. Times are the thread's CPU time, as medians of
interleaved rounds. The first call is by the wall clock, and compiles with no disk cache. The exit
status is 1 if a result differs from the peer's.
"""

from __future__ import annotations

import argparse
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import jitnn
from bench.corners.files import FILES
from bench.corners.graphs import GRAPHS
from bench.turns import medians, print_table
from jitnn.ir.dtypes import Array
from jitnn.reports.peers.base import Setup
from jitnn.reports.peers.with_litert import litert, litert_call
from jitnn.reports.peers.with_onnxruntime import builder

_ROUNDS, _SECONDS = 9, 0.2
_TOLERANCE = 1e-3
_LEAST_SCALE = 1e-3
"""ONNX Runtime's sigmoid is good to about 1e-7 absolutely, which is all of a tiny probability."""


class Case(NamedTuple):
    source: Any
    inputs: Sequence[Array] | Mapping[str, Array]
    peer: Callable[[], Any]
    least_scale: float = 1e-30
    """Errors count against an output's root mean square, or against this if that is less."""


class Result(NamedTuple):
    ours: float
    theirs: float
    first_call: float
    error: float
    """The relative L2 error of the worst output."""


def load(name: str, folder: Path) -> Case:
    source: Any
    if name in GRAPHS:
        source, feed = GRAPHS[name]()
    else:
        source, feed = FILES[name].fetch(folder), FILES[name].feed()
        if source.suffix == ".tflite":
            interpreter, draws = litert(source.read_bytes()), np.random.default_rng(0)
            inputs = [draws.random(x["shape"], np.float32) for x in interpreter.get_input_details()]
            return Case(source, inputs, litert_call(interpreter, inputs))
    model = source.SerializeToString() if name in GRAPHS else source
    peer = builder(model, feed, Setup(1, "float32", None, is_resident=False))()
    return Case(source, feed, peer.start, _LEAST_SCALE)


def _error(found: Array, expected: Array, least_scale: float) -> float:
    if found.shape != expected.shape:
        return np.inf
    if expected.dtype.kind != "f":
        return 0 if np.array_equal(found, expected) else np.inf
    scale = max(np.linalg.norm(expected), least_scale * np.sqrt(expected.size))
    return float(np.linalg.norm(found - expected) / scale)


def measure(case: Case) -> Result:
    start = time.perf_counter()
    engine = jitnn.compile(case.source, device="cpu", threads=1, cache=False)
    given = case.inputs
    inputs = [given[x.name] for x in engine.inputs] if isinstance(given, Mapping) else given
    found = engine(*inputs)
    first_call = time.perf_counter() - start
    outputs = found if isinstance(found, tuple) else [found]
    errors = [_error(*pair, case.least_scale) for pair in zip(outputs, case.peer(), strict=True)]
    calls = lambda: engine(*inputs), case.peer
    ours, theirs = medians(calls, _ROUNDS, seconds=_SECONDS, clock=time.thread_time)
    return Result(ours, theirs, first_call, float(np.max(errors)))


def _rows(names: Sequence[str], folder: Path, wrong: list[str]) -> Iterator[list[str]]:
    ratios = []
    for name in names:
        ours, theirs, first_call, error = measure(load(name, folder))
        if not error <= _TOLERANCE:
            wrong.append(name)
        ratios.append(theirs / ours)
        times = [f"{seconds * 1e3:.3g}" for seconds in (ours, theirs)]
        yield [name, *times, f"{ratios[-1]:.2f}", f"{first_call:.1f}", f"{error:.0e}"]
    yield ["Geometric mean", "", "", f"{statistics.geometric_mean(ratios):.2f}", "", ""]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.corners", description=__doc__)
    parser.add_argument("--cases", default="", help="a regular expression for their names")
    parser.add_argument("--folder", type=Path, help="where to keep the wheels for later runs")
    given, wrong = parser.parse_args(), list[str]()
    with tempfile.TemporaryDirectory() as temporary:
        for title, cases in (("File", FILES), ("Graph", GRAPHS)):
            if names := [name for name in cases if re.search(given.cases, name)]:
                columns = title, "jitnn, ms", "Peer, ms", "Ratio", "First call, s", "Error"
                print_table(columns, _rows(names, given.folder or Path(temporary), wrong))
                print()
    if wrong:
        sys.exit(f"These differ from the peer's results: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
