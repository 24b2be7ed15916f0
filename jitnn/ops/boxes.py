"""Non-maximum suppression."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from jitnn.ir import scalar as sc
from jitnn.ir.graph import Operand, Point, Shape, TensorType, Value
from jitnn.ops.builder import apply
from jitnn.ops.indexing import Sequential
from jitnn.ops.tensor import Tensor


@dataclass(frozen=True)
class Suppress(Sequential):
    """Inputs: which boxes are candidates, their corners, and the threshold; see `suppress`."""

    def result(self, inputs: Sequence[Value]) -> TensorType:
        return TensorType(inputs[0].dtype, inputs[0].shape)

    def domain(self, inputs: Sequence[Value]) -> tuple[Shape, tuple[int, ...]]:
        rows, count = inputs[0].shape
        return (rows, count, count), (0,)

    def step(
        self, point: Point, state: Operand, inputs: Sequence[Operand]
    ) -> tuple[Point, sc.Scalar]:
        (row, winner, box), (_, corners, threshold) = point, inputs
        a, b = ([corners.at((row, side, i)) for side in range(4)] for i in (winner, box))
        height, width = (
            sc.call("max", sc.call("min", a[i + 2], b[i + 2]) - sc.call("max", a[i], b[i]), 0)
            for i in (0, 1)
        )
        shared = height * width
        union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared
        beaten = sc.holds([box - winner - 1]) & state.at((row, winner))
        beaten &= shared / union > threshold.at(())
        return (row, box), state.at((row, box)) & sc.call("not", beaten)


def suppress(candidates: Tensor, corners: Tensor, threshold: Tensor) -> Tensor:
    """Which boxes of each row survive, as bool [rows, boxes], where the best come first.

    A box goes if its intersection over union with an earlier survivor exceeds the threshold.
    `corners` is [rows, 4, boxes]: the two lower coordinates, then the two upper ones.
    """
    return apply(Suppress(), candidates, corners, threshold)
