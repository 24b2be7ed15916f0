"""LSTMs on 8-bit activations with a 16-bit cell, which give their kernels' very integers.

A cell feeds on its own rounding, so computing in floats would drift by many steps.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from jitnn import ops
from jitnn.frontends.operations.arguments import Stored, of_shape, takes_stored
from jitnn.frontends.operations.graph import Quantization
from jitnn.frontends.operations.mappings import fixed_point as fp
from jitnn.frontends.operations.mappings.recurrent import Tensors, first_gate
from jitnn.ir import sizes
from jitnn.ir.dtypes import I64
from jitnn.ir.errors import ShapeError
from jitnn.ops import Tensor, loops
from jitnn.ops.quantized import integer_matmul
from jitnn.ops.rules import at_least, of_rank

_GATE_STEP = 2.0**-12
"""Activations take Q3."""
_NORMAL_BITS = 10
_VARIANCE_FLOOR = 10_000
"""In steps of a norm's weights: what stands in for a variance of 0."""


def _ratio(a: float, b: float, divisor: float) -> float:
    """In float32, as the kernels work it out."""
    with np.errstate(all="ignore"):
        return float(np.float32(a) * np.float32(b) / np.float32(divisor))


def _product(x: Tensor, zero: int, weights: Stored, bias: Stored | None = None) -> Tensor:
    matrix = of_rank("a weight", weights.tensor, 2)
    zeros = ops.cast(zero, x.dtype), ops.cast(weights.zero, matrix.dtype)
    sums = integer_matmul(x, matrix.T, *zeros).astype(I64)
    return sums if bias is None else sums + bias.tensor.astype(I64)


def _normalised(x: Tensor, weights: Stored, bias: Stored) -> Tensor:
    at_least("the number of cells", 1, count := sizes.fixed(x.shape[-1]))
    mean = ops.divide(x.sum(-1, True) << _NORMAL_BITS, count)
    squares = (x * x).sum(-1, True) * ((1 << 2 * _NORMAL_BITS) // count)
    variance = (squares - mean * mean) >> 2 * _NORMAL_BITS
    floor = int(np.clip(np.nan_to_num(_ratio(_VARIANCE_FLOOR, weights.scale, 1)), 1, 1 << 30))
    normal = fp.over_root((x << _NORMAL_BITS) - mean, ops.where(variance < 1, floor, variance))
    affine = normal * weights.tensor.astype(I64) + bias.tensor.astype(I64)
    return fp.saturated(
        fp.rescaled(fp.shifted_down(affine, _NORMAL_BITS), weights.scale / _GATE_STEP)
    )


def _clipped(x: Tensor, limit: float, scale: float, bits: int) -> Tensor:
    steps = min(_ratio(limit, 1, scale), (1 << bits - 1) - 1)
    return ops.clip(x, -int(steps), int(steps)) if steps >= 1 else x


def sequence(
    x: Stored,
    cell: Tensors,
    states: Sequence[Stored],
    norms: Tensors,
    gate_scales: Sequence[float],
    hidden: Quantization,
    cell_clip: float = 0,
    projection_clip: float = 0,
) -> list[Tensor]:
    """Gives the output at each time, which is the first axis; then the last states."""
    (output, memory), first = states, first_gate(cell, states)
    cell_bits = 15 + round(math.log2(memory.scale)) if 0 < memory.scale < math.inf else -1
    if not 0 <= cell_bits <= 6:
        raise ShapeError(f"the cell's scale must be from 2^-15 to 2^-9, not {memory.scale}")
    norms, peepholes = norms or [None] * 4, [cell[8], cell[9], None, cell[10]]
    steps = [_GATE_STEP if norm is None else gate_scales[n] for n, norm in enumerate(norms)]
    inputs, projected = of_rank("a sequence", x.tensor, 3), []
    for n in range(first, 4):
        sums = _product(inputs, x.zero, cell[n], cell[11 + n] if norms[n] is None else None)
        projected.append(fp.saturated(fp.rescaled(sums, _ratio(cell[n].scale, x.scale, steps[n]))))

    def step(_: Tensor, state: Sequence[Tensor], rows: Sequence[Tensor]) -> loops.Trip:
        h, c = state[0], state[1].astype(I64)

        def gate(n: int, seen: Tensor, function: str = "sigmoid") -> Tensor:
            factor = _ratio(cell[4 + n].scale, output.scale, steps[n])
            recalled = fp.rescaled(_product(h, output.zero, cell[4 + n]), factor)
            total = fp.saturated(rows[n - first] + recalled)
            if (peephole := peepholes[n]) is not None:
                factor = _ratio(2.0 ** (cell_bits - 15), peephole.scale, steps[n])
                total = fp.saturated(
                    total + fp.rescaled(seen * peephole.tensor.astype(I64), factor)
                )
            total = total if norms[n] is None else _normalised(total, norms[n], cell[11 + n])
            return fp.activated(function, total)

        forget_gate = gate(1, c)
        input_gate = fp.ONE - forget_gate if first else gate(0, c)
        added = fp.shifted_down(input_gate * gate(2, c, "tanh"), 15 + cell_bits)
        c = fp.saturated(fp.shifted_down(forget_gate * c, 15) + added)
        c = _clipped(c, cell_clip, memory.scale, 16)
        shown = gate(3, c) * fp.activated("tanh", c, cell_bits)
        h = fp.rescaled(shown, _ratio(2.0**-15, 2.0**-15, hidden.scales[0])) + hidden.zeros[0]
        h = fp.saturated(h, 8).astype(output.tensor.dtype)
        if cell[15] is not None:
            factor = _ratio(cell[15].scale, hidden.scales[0], output.scale)
            h = fp.rescaled(_product(h, hidden.zeros[0], cell[15], cell[16]), factor) + output.zero
            h = _clipped(fp.saturated(h, 8), projection_clip, output.scale, 8).astype(
                state[0].dtype
            )
        return loops.Trip(None, [h, c.astype(state[1].dtype)], [h])

    loop = loops.Loop(step, [output.tensor, memory.tensor], None, projected)
    last, history = loops.run_over(loop)
    return [*history, *last]


@takes_stored
def quantized_lstm(
    x: Stored,
    cell: Tensors,
    states: Sequence[Stored],
    norms: Tensors,
    gate_scales: Sequence[float],
    hidden_zero: int,
    hidden_scale: float,
    **clips: float,
) -> list[Tensor]:
    hidden, step = Quantization((hidden_scale,), (hidden_zero,)), x._replace(tensor=x.tensor[None])
    _, h, c = sequence(step, cell, states, norms, gate_scales, hidden, **clips)
    return [h, c, h]


@takes_stored
def quantized_16bit_lstm(
    x: Stored, weights: Tensors, biases: Tensors, states: Sequence[Stored]
) -> list[Tensor]:
    """Its states have the cell first, in Q4. As on Android, the weights are joined with the
    recurrent ones first, but multiply the input followed by the hidden state."""
    c, joined = states[0].tensor.astype(I64), ops.concat([x.tensor, states[1].tensor], 1)

    def gate(n: int, function: str = "sigmoid") -> Tensor:
        matrix = weights[n]._replace(
            tensor=ops.concat([weights[4 + n].tensor, weights[n].tensor], 1)
        )
        sums = of_shape("a gate", _product(joined, x.zero, matrix, biases[n]), c.shape)
        factor = _ratio(x.scale, matrix.scale, _GATE_STEP)
        return fp.activated(function, fp.saturated(fp.rescaled(sums, factor)))

    added = fp.shifted_down(fp.times(gate(0), gate(2, "tanh"), 16), 4)
    c = fp.saturated(added + fp.times(gate(1), c, 16))
    shown = fp.times(gate(3), fp.activated("tanh", fp.saturated(c << 1)), 16)
    return [c, fp.saturated(fp.shifted_down(shown, 8), 8) + 128]
