"""The primitives with which a padded batch runs on its tokens alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from jitnn.ir import scalar as sc
from jitnn.ir.graph import Op, Operand, Point, TensorType, Value


@dataclass(frozen=True)
class TakeRows(Op):
    """`data[table]`. Its positions need no check, so readers load through it as through a view."""

    def result(self, inputs: Sequence[Value]) -> TensorType:
        data, table = inputs
        return TensorType(data.dtype, (*table.shape, *data.shape[1:]))

    def element(self, out: Point, inputs: Sequence[Operand]) -> sc.Scalar:
        data, table = inputs
        rank = len(table.shape)
        return data.at((sc.lookup(table.at(out[:rank]), data.shape[0]), *out[rank:]))


@dataclass(frozen=True)
class Padded(Op):
    """Its first input, which is an output of a padded batch. The others say where the padding is.

    Those are the model's mask, and tables of the tokens' places, their numbers and which they are.
    """

    cuts: bool
    """Whether the caller cuts the padding off, so that the output may differ there."""

    def result(self, inputs: Sequence[Value]) -> TensorType:
        return TensorType(inputs[0].dtype, inputs[0].shape)

    def element(self, out: Point, inputs: Sequence[Operand]) -> sc.Scalar:
        return inputs[0].at(out)
