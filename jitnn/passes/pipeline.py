"""The passes, in order: from traced outputs to launches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jitnn.ir.dtypes import BF16, F16
from jitnn.ir.kernel import Generator
from jitnn.ops import Tensor
from jitnn.ops.builder import apply
from jitnn.ops.leaves import Input
from jitnn.ops.views import Copy
from jitnn.passes.attention import recognise_attention
from jitnn.passes.composites import recognise_composite
from jitnn.passes.fusion import fuse
from jitnn.passes.lowering import Lowering, Step
from jitnn.passes.precision import narrow
from jitnn.passes.rewrite import attributed_to, rewrite
from jitnn.passes.weights import fold_into_convolution, merge_projections

_NARROW_TYPES = {"float16": F16, "bfloat16": BF16}


class Settings(NamedTuple):
    """The options of the same names."""

    fuse: bool = True
    precision: str | None = None
    keep_wide: frozenset[str] = frozenset()


def simplify(outputs: Sequence[Tensor], settings: Settings) -> list[Tensor]:
    """The same results from the graph that is best to lower. It depends on no target."""
    if settings.fuse:
        outputs = rewrite(outputs, [recognise_composite, fold_into_convolution])
        outputs = merge_projections(rewrite(outputs, [recognise_attention]))
    if settings.precision in _NARROW_TYPES:
        outputs = narrow(outputs, _NARROW_TYPES[settings.precision], settings.keep_wide)
    return _own_values(outputs)


def _own_values(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Each output is written by a kernel, into a buffer of its own."""
    distinct: dict[Tensor, None] = {}
    result = []
    for position, value in enumerate(outputs):
        if value.is_constant or isinstance(value.op, Input) or value in distinct:
            with attributed_to(value.origins):
                value = apply(Copy(position), value)
        distinct[value] = None
        result.append(value)
    return result


def lower(outputs: Sequence[Tensor], generator: Generator, settings: Settings) -> list[Step]:
    partition = fuse([value for value in outputs if 0 not in value.shape], settings.fuse)
    return Lowering(partition, generator.weight_layout, settings.precision == "tf32").run(outputs)
