"""Turns traced values into a stage: passes, lowering and code generation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from jitnn.compiler.edits import Edit, apply_edits
from jitnn.ir.graph import TensorType
from jitnn.ir.kernel import Generator, Program
from jitnn.ir.plan import Choice, PlannedKernel, Prepare, Stage
from jitnn.ir.sizes import SizeScope, SizeValues
from jitnn.ops import Tensor
from jitnn.ops.state import Append
from jitnn.passes import pipeline
from jitnn.passes.settings import Settings

_KEPT_STAGES = 256

Tune = Callable[[list[PlannedKernel], SizeValues], list[PlannedKernel]]
"""Gives the same launches with better programs, for a call of these sizes."""


@dataclass(frozen=True)
class StageBuilder:
    generator: Generator
    settings: Settings
    prepare: Prepare
    compiling_ahead: Callable[[], AbstractContextManager[Callable[[Program], None]]]
    tune: Tune | None = None
    keeps_loops: bool = True
    """Otherwise they are all unrolled."""
    edits: Sequence[Edit] = ()

    def simplified(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        return pipeline.simplify(outputs, self.settings)

    def stage(self, simplified: Sequence[Tensor], scope: SizeScope) -> Stage:
        steps = pipeline.lower(simplified, self.generator, self.settings)
        generated = {}
        with self.compiling_ahead() as start:
            for key in dict.fromkeys((step.kernel, step.name) for step in steps):
                generated[key] = self.generator.generate(*key)
                if self.tune is None and not self.edits:  # Those put other programs in its place.
                    start(generated[key])
        kernels = [PlannedKernel(step, generated[step.kernel, step.name]) for step in steps]
        if self.tune is not None:
            kernels = self.tune(kernels, scope.values)
        returned = [x for x in simplified if not isinstance(x.op, Append)]
        return Stage(kernels, [TensorType(x.dtype, x.shape) for x in returned], list(scope.guards))

    def publish(self, choice: Choice, stage: Stage) -> None:
        apply_edits(self.edits, choice, stage)
        self.prepare(stage, choice.after is None)
        choice.stages.append(stage)
        # A model may tie each stage to one size. The first stay, as those of declared ranges must.
        if len(choice.stages) > 2 * _KEPT_STAGES:
            del choice.stages[_KEPT_STAGES]
