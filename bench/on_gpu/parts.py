"""What can be run. A part's tasks start only when those of the part before it have ended."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from bench.on_gpu.architecture import SIZES
from bench.on_gpu.tasks import Ended, Task

_PYTEST = (sys.executable, "-m", "pytest", "-m", "gpu", "-p", "no:cacheprovider")
_TESTS_IN_A_PROCESS = 40
_AT_BATCH_1 = " 1x"


@dataclass(frozen=True)
class Setup:
    part: str
    folder: Path
    """For the results."""
    work: Path
    """For exported models and compilers' caches."""
    small: bool
    tests: Sequence[str]
    run: Callable[[Task], Ended]
    """For what a part must find out before it can list its tasks."""
    cases: str = ""
    """A pattern that selects among a benchmark's."""


class Part(NamedTuple):
    summary: str
    tasks: Callable[[Setup], Iterator[Task]]
    cores: int | None = None
    """For each task. Left out, tasks run one at a time, since they measure."""


def _module(name: str, *arguments: str | Path) -> list[str | Path]:
    return [sys.executable, "-m", name, *arguments]


def _self_test(_: Setup) -> Iterator[Task]:
    yield Task("selftest", _module("jitnn", "selftest", "--device=cuda", "--json"), 100)


def _architectures(setup: Setup, *flags: str) -> Iterator[Task]:
    small = ["--small"] * setup.small
    for name in SIZES:
        yield Task(
            name, _module("bench.on_gpu.architecture", name, setup.work, *flags, *small), 140
        )


def _bench(
    setup: Setup,
    *,
    parts: str,
    contenders: str,
    cases: str = "",
    seconds: float,
    ceilings: bool = False,
) -> Iterator[Task]:
    flags = [f"--contenders=^({contenders})$", "--device=cuda"]
    flags += [f"--cases=^(?=.*({cases})).*({setup.cases})"]
    flags += [f"--folder={setup.work}", f"--output={setup.folder / 'results.json'}"]
    flags += [f"--label={setup.part}", f"--limit={seconds}"]
    flags += ["--small"] * setup.small + ["--no-ceilings"] * (not ceilings)
    yield Task("bench", _module("bench", *parts.split(), "--together", *flags), seconds)


def _generation(setup: Setup) -> Iterator[Task]:
    flags = ["--device=cuda", "--models=smollm2", f"--folder={setup.work}"]
    yield Task("generation", _module("bench.decoding", *flags, *["--small"] * setup.small), 300)


def _tests(setup: Setup) -> Iterator[Task]:
    """In small batches: a hang ends its process, and a CUDA fault fails all that follows in it."""
    listing = ("--collect-only", "-q", "--continue-on-collection-errors", *setup.tests)
    lines = setup.run(Task("listing", (*_PYTEST, *listing), 120)).output.splitlines()
    names = itertools.takewhile(lambda line: "::" in line, lines)
    for file, group in itertools.groupby(names, lambda name: name.partition("::")[0]):
        tests = list(group)
        for start in range(0, len(tests), _TESTS_IN_A_PROCESS):
            batch = tests[start : start + _TESTS_IN_A_PROCESS]
            command = (*_PYTEST, "-v", "--no-header", "--tb=short", *batch)
            yield Task(f"{file} {start + 1}-{start + len(batch)}", command, 200)


def _sanitizer(_: Setup) -> Iterator[Task]:
    for tool in ("memcheck", "racecheck", "synccheck"):
        flags = ("compute-sanitizer", "--tool", tool, "--error-exitcode", "1")
        yield Task(tool, (*flags, *_module("bench.on_gpu.each_kernel")), 300)


_BATCH_1 = partial(_bench, parts="text vit resnet decoding", cases=_AT_BATCH_1)
_QUICK = "jitnn|jitnn-basic|torch-graph"
PARTS = {
    "selftest": Part("the long form of the self-test", _self_test),
    "architectures": Part("published architectures against ONNX Runtime", _architectures, 2),
    "batch-1": Part(
        "times at batch 1, beside torch in a CUDA graph",
        partial(_BATCH_1, contenders=_QUICK, seconds=120),
    ),
    "tests": Part("every test that needs a GPU", _tests, 1),
    "sanitizer": Part("each family of kernels under compute-sanitizer", _sanitizer, 2),
    "compile-peers": Part(
        "times at batch 1, beside torch.compile",
        partial(
            _BATCH_1, contenders="jitnn|torch-reduce-overhead|torch-max-autotune-graph", seconds=400
        ),
    ),
    "generation": Part(
        "tokens a second, beside transformers with a static cache and torch.compile", _generation
    ),
    "features": Part(
        "times with each GPU feature, and with tuning",
        partial(_bench, parts="text text-64 resnet-64", contenders="jitnn.*", seconds=240),
    ),
    "large-batches": Part(
        "times at batch 64",
        partial(
            _bench, parts="text-64 vit resnet-64", cases=" 64x", contenders=_QUICK, seconds=150
        ),
    ),
    "kernels": Part(
        "single kernels against the roofline",
        partial(
            _bench,
            parts="kernels bandwidth",
            contenders=f"{_QUICK}|torch-eager|sdpa.*",
            seconds=260,
            ceilings=True,
        ),
    ),
    "overheads": Part(
        "host time of a call, and start-up",
        partial(
            _bench, parts="overheads", contenders="jitnn(-call)?|torch-(graph|eager)", seconds=200
        ),
    ),
    "profiles": Part(
        "the time of each kernel in each architecture",
        lambda setup: _architectures(setup, "--profile"),
    ),
}
DEFAULT_PARTS = ("selftest", "architectures", "batch-1", "tests")
