"""Gives a reshape a row-major copy of its input, where its readers would divide for each element.

Reshaping a row-major tensor moves no index. Reshaping any other splits a position by sizes, which
is free only along axes that no vector runs along.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from jitnn.ir.graph import readers_of, schedule
from jitnn.ir.index import Size, exact_quotient, expanded, product
from jitnn.ops import Tensor, barrier
from jitnn.ops.barriers import Barrier
from jitnn.ops.builder import apply
from jitnn.ops.elementwise import Pointwise
from jitnn.ops.views import ROW_MAJOR, Concat, Pad, Reshape, Slice, Transpose
from jitnn.ops.windows import Conv, Pool
from jitnn.passes.rewrite import attributed_to, rebuild


def linear_reshapes(outputs: Sequence[Tensor]) -> list[Tensor]:
    values = schedule(outputs)
    readers, channels_last = readers_of(values), set[Tensor]()
    for value in values:
        keeps_layout = isinstance(value.op, Pointwise | Pool | Pad | Slice | Concat | Barrier)
        sources = [x for x in value.inputs if keeps_layout and x.ndim == value.ndim]
        if isinstance(value.op, Conv) or not channels_last.isdisjoint(sources):
            channels_last.add(value)

    def copied(old: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor | None:
        if not isinstance(old.op, Reshape) or 0 in old.shape:
            return None
        (x,) = old.inputs
        if x in channels_last:
            is_due = _merges_channels(x, old) and _is_read_merged(x, old, readers)
        else:
            is_due = _shears_rows(x, old)
        if not is_due:
            return None
        with attributed_to(old.origins):
            # A pooling's loops follow its result, so the transpose must be a kernel of its own.
            source = barrier(new[x]) if x in channels_last else new[x]
            return apply(old.op, barrier(apply(ROW_MAJOR, source)))

    return rebuild(outputs, copied)


def _merges_channels(image: Tensor, reshaped: Tensor) -> bool:
    """Whether no axis of `reshaped` ends where the image's channels do."""
    shape = reshaped.shape
    if image.shape[1] == 1 or product(image.shape[2:]) == 1:
        return False
    return not any(
        _is_same(shape[:axis], image.shape[:2]) or _is_same(shape[axis:], image.shape[2:])
        for axis in range(len(shape) + 1)
    )


def _is_same(first: Sequence[Size], second: Sequence[Size]) -> bool:
    return expanded(product(first)) == expanded(product(second))


def _is_read_merged(image: Tensor, merged: Tensor, readers: Mapping[Tensor, list[Tensor]]) -> bool:
    """Not if it is only written out, or is given its channels back first."""
    pending, seen = [merged], {merged}
    while pending:
        for reader in set(readers[pending.pop()]) - seen:
            if not (
                isinstance(reader.op, Pointwise | Reshape | Concat) or _reorders_pixels(reader)
            ):
                return True
            if not isinstance(reader.op, Reshape) or _merges_channels(image, reader):
                seen.add(reader)
                pending.append(reader)
    return False


def _reorders_pixels(value: Tensor) -> bool:
    """With static sizes, the channels can be split off again later, with no division."""
    is_static = all(isinstance(size, int) for size in value.shape[1:])
    return isinstance(value.op, Transpose) and value.op.axes[0] == 0 and is_static


def _shears_rows(x: Tensor, reshaped: Tensor) -> bool:
    """Whether the old rows and the new end in unrelated places, as in a relative shift."""
    if x.ndim < 2 or reshaped.ndim < 2:
        return False
    old, new = expanded(x.shape[-1]), expanded(reshaped.shape[-1])
    if exact_quotient(old, new) is not None or exact_quotient(new, old) is not None:
        return False
    if isinstance(x.op, Transpose):
        return not isinstance(new, int) and x.shape[:2] != reshaped.shape[:2]
    return isinstance(x.op, Pad | Concat) and x.inputs[0].shape[-1] != x.shape[-1]
