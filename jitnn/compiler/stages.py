"""Turns traced values into a stage: passes, lowering and code generation."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from jitnn.compiler.edits import Edit, apply_edits
from jitnn.ir.graph import TensorType
from jitnn.ir.kernel import Generator, Kernel, Program
from jitnn.ir.plan import Choice, PlannedKernel, Prepare, Stage
from jitnn.ir.sizes import SizeScope, SizeValues
from jitnn.ops import Tensor
from jitnn.ops.state import Append
from jitnn.passes import pipeline
from jitnn.passes.settings import Settings

_KEPT_STAGES = 256
_SWITCH_SECONDS = 2e-4

Tune = Callable[[list[PlannedKernel], SizeValues], list[PlannedKernel]]
"""Gives the same launches with better programs, for a call of these sizes."""


@contextmanager
def _switching_threads_often() -> Iterator[None]:
    """A compiling thread needs the GIL a dozen times for a kernel, and would wait 5 ms for each."""
    if (usual := sys.getswitchinterval()) <= 2 * _SWITCH_SECONDS:  # As on another thread's account.
        yield
        return
    try:
        sys.setswitchinterval(_SWITCH_SECONDS)
        yield
    finally:
        sys.setswitchinterval(usual)


@dataclass(frozen=True)
class StageBuilder:
    generator: Generator
    settings: Settings
    prepare: Prepare
    start_compiling: Callable[[Program], None]
    tune: Tune | None = None
    keeps_loops: bool = True
    """Otherwise they are all unrolled."""
    edits: Sequence[Edit] = ()

    def simplified(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        return pipeline.simplify(outputs, self.settings)

    def stage(self, simplified: Sequence[Tensor], scope: SizeScope) -> Stage:
        steps = pipeline.lower(simplified, self.generator, self.settings)
        programs = dict.fromkeys((step.kernel, step.name) for step in steps)
        with _switching_threads_often():
            generated = {key: self._program(*key) for key in programs}
        kernels = [PlannedKernel(step, generated[step.kernel, step.name]) for step in steps]
        if self.tune is not None:
            kernels = self.tune(kernels, scope.values)
        returned = [x for x in simplified if not isinstance(x.op, Append)]
        return Stage(kernels, [TensorType(x.dtype, x.shape) for x in returned], list(scope.guards))

    def _program(self, kernel: Kernel, name: str) -> Program:
        program = self.generator.generate(kernel, name)
        if self.tune is None and not self.edits:  # Those put other programs in its place.
            self.start_compiling(program)
        return program

    def publish(self, choice: Choice, stage: Stage) -> None:
        apply_edits(self.edits, choice, stage)
        self.prepare(stage, choice.after is None)
        choice.stages.append(stage)
        # A model may tie each stage to one size. The first stay, as those of declared ranges must.
        if len(choice.stages) > 2 * _KEPT_STAGES:
            del choice.stages[_KEPT_STAGES]
