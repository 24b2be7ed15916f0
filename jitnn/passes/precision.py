"""Narrows float32 models for `precision="float16"` and `"bfloat16"`.

The operands of matrix products are cast, as near as can be to where they are produced, and fusion
puts the casts into the producers' epilogues. All arithmetic stays in float32.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from jitnn import ops
from jitnn.ir.dtypes import F32, DType
from jitnn.ir.graph import readers_of, schedule
from jitnn.ops import Tensor
from jitnn.ops.attend import Attention
from jitnn.ops.builder import apply
from jitnn.ops.elementwise import Pointwise
from jitnn.ops.leaves import Input
from jitnn.ops.products import Contraction
from jitnn.ops.reductions import Normalize
from jitnn.ops.views import Concat, Pad, View
from jitnn.ops.windows import Conv, Pool
from jitnn.passes.rewrite import attributed_to, rebuild

_MAX_VIEWS = 16


def _narrowed_inputs(value: Tensor) -> int:
    """How many of the leading inputs are narrowed."""
    if not value.inputs or value.inputs[0].dtype != F32 or value.dtype != F32:
        return 0
    return 3 if isinstance(value.op, Attention) else 2 if isinstance(value.op, Contraction) else 0


def _moves_data(value: Tensor) -> bool:
    takes_maximum = isinstance(value.op, Pool) and value.op.function == "max"
    return (isinstance(value.op, View | Concat | Pad) or takes_maximum) and not value.is_constant


def _image_activations(outputs: Sequence[Tensor]) -> set[Tensor]:
    """What convolutions read. Other readers share the narrow copy, unless they lead to a norm.

    A transformer's residual stream, which every layer adds to, thus stays wide.
    """
    values = schedule(outputs)
    readers = readers_of(values)
    stream: set[Tensor] = set()
    for value in reversed(values):
        if any(
            isinstance(r.op, Normalize) or (r in stream and isinstance(r.op, Pointwise | View))
            for r in readers[value]
        ):
            stream.add(value)
    read = {v.inputs[0] for v in values if isinstance(v.op, Conv) and _narrowed_inputs(v)}
    return {v for v in read - stream if not v.is_constant and not isinstance(v.op, Input)}


def narrow(outputs: Sequence[Tensor], dtype: DType) -> list[Tensor]:
    shared = _image_activations(outputs)
    narrowed: dict[Tensor, Tensor] = {}

    def narrow_copy(x: Tensor, reader: Tensor, depth: int = _MAX_VIEWS) -> Tensor:
        if x not in narrowed:
            with attributed_to(x.origins if x.needs_kernel and x.inputs else reader.origins):
                if _moves_data(x) and depth:
                    narrowed[x] = apply(x.op, *[narrow_copy(y, x, depth - 1) for y in x.inputs])
                else:
                    narrowed[x] = ops.cast(x, dtype)
        return narrowed[x]

    def rewritten(value: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor | None:
        count = _narrowed_inputs(value)
        if value.is_constant or not (count or shared.intersection(value.inputs)):
            return None
        inputs = []
        with attributed_to(value.origins):
            for position, old in enumerate(value.inputs):
                x = new.get(old, old)
                if position < count:
                    x = narrow_copy(x, value)
                elif old in shared and isinstance(value.op, Pointwise):
                    x = ops.cast(narrow_copy(x, value), F32)
                inputs.append(x)
            return apply(value.op, *inputs)

    return rebuild(outputs, rewritten)
