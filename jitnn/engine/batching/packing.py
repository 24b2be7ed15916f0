"""Runs padded batches of a model with a mask, with no work on the padding."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jitnn.compiler.plan_cache import DerivedProvenance
from jitnn.frontends.base import Model
from jitnn.ir.calls import TensorSpec
from jitnn.ir.dtypes import BOOL, I64, Array
from jitnn.ir.target import GpuTarget

if TYPE_CHECKING:
    from jitnn.engine.engine import Engine
    from jitnn.ops import Tensor

_TABLES = "jitnn.places", "jitnn.numbers", "jitnn.is_token"
_LEAST_PADDING_ON_GPU = 1 / 8
"""Gathering the tokens costs a launch for each layer there, and asynchronous copies."""


def mask_of(inputs: Sequence[TensorSpec]) -> TensorSpec | None:
    """A wrong guess does no harm, since the pass proves what the mask hides."""
    return next((x for x in inputs if "mask" in x.name and len(x.shape or ()) == 2), None)


class Packer:
    """Its engine shares the weights and the kernels of the one that it serves."""

    def __init__(self, engine: Engine, mask: TensorSpec, cuts: bool) -> None:
        self.mask, self._on_gpu = mask, isinstance(engine.target, GpuTarget)
        self.engine = engine._with_model(_Packed(engine.model, engine.inputs, mask, cuts))

    @classmethod
    def of(cls, engine: Engine, cuts: bool) -> Packer | None:
        """Only if the caller `cuts` the padding off may the outputs differ there.

        There is none where the user has chosen the kernels, or has had them built ahead.
        """
        mask, x = mask_of(engine.inputs), engine.options
        is_chosen = not x.fuse or x.without or x.split_at or x.autotune or x.tuning
        is_built = engine._runner.ranges or engine._runner.edits or engine.library.given
        runs = engine._scheduler.device.runs
        if mask is None or is_chosen or is_built or engine.model.effects or not runs:
            return None
        return cls(engine, mask, cuts)

    def tables(self, lengths: Sequence[int], padded: int) -> dict[str, Array]:
        """What to add to a feed whose mask is 0 after so many positions of each row.

        Nothing, if the other engine would do as well.
        """
        most = len(lengths) * padded * (1 - _LEAST_PADDING_ON_GPU * self._on_gpu)
        if not all(lengths) or sum(lengths) >= most:
            return {}
        is_token = np.arange(padded) < np.array(lengths)[:, None]
        numbers = is_token.cumsum(dtype=I64).reshape(is_token.shape) - 1
        return dict(zip(_TABLES, (np.flatnonzero(is_token), numbers, is_token), strict=True))


class _Packed(Model):
    def __init__(
        self, model: Model, inputs: Sequence[TensorSpec], mask: TensorSpec, cuts: bool
    ) -> None:
        self._model, self._mask, self._cuts = model, mask.name, cuts
        places, numbers, is_token = _TABLES
        self.inputs = [
            *inputs,
            # Nothing is traced ahead for a model with an input that may be left out.
            TensorSpec(places, I64, ("jitnn.tokens",), omittable=True),
            dataclasses.replace(mask, name=numbers, dtype=I64),
            dataclasses.replace(mask, name=is_token, dtype=BOOL),
        ]
        self.optional_inputs, self.outputs = model.optional_inputs, model.outputs
        self.is_code, self.new_sizes_are_dynamic = model.is_code, model.new_sizes_are_dynamic
        if model.provenance is not None:
            self.provenance = DerivedProvenance(model.provenance, f"packed, with {cuts=},")

    def trace(self, inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        from jitnn.ops.builder import apply
        from jitnn.ops.packed_rows import Padded

        outputs = self._model.trace({n: x for n, x in inputs.items() if n not in _TABLES})
        mask, places, *grids = (inputs[name] for name in (self._mask, *_TABLES))
        grids = [x.reshape(mask.shape) for x in grids]
        return [apply(Padded(self._cuts), x, mask, places, *grids) for x in outputs]
