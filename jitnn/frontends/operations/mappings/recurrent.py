"""Recurrent layers. One product gives the inputs' part of the gates for all steps.

A `cell` lists an LSTM's 17 tensors, with the gates in the order input, forget, cell, output: four
input weights, four recurrent weights, three peepholes, four biases, a projection and its bias.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from jitnn import ops
from jitnn.frontends.operations.arguments import Stored, of_shape
from jitnn.frontends.operations.graph import Quantization
from jitnn.frontends.operations.mappings.arithmetic import TANH, activate
from jitnn.ir.dtypes import F32, I8
from jitnn.ir.errors import ShapeError
from jitnn.ops import Tensor
from jitnn.ops.recurrent import Gate, Step, lstm_cell, recur
from jitnn.ops.rules import at_least, of_rank

Tensors = Sequence[Any]
"""Each is a tensor, or None where it is omitted."""
_NONE = (None,) * 4
_NORM_EPSILON = 1e-8
_NORMALISED_STEP = 2**-10
"""A quantised LSTM counts its normalised gates in these, and their biases too."""


class Layer(NamedTuple):
    weights: Tensor
    """Of the input."""
    aux_weights: Tensor | None
    step: Step
    states: Sequence[Tensor]

    def run(self, x: Tensor, aux: Tensor | None = None, backward: bool = False) -> list[Tensor]:
        """Gives the hidden state at each time, which is the first axis; then the last states."""
        projected = ops.linear(of_rank("a sequence", x, 3), self.weights)
        if aux is not None and self.aux_weights is not None:
            projected += ops.linear(aux, self.aux_weights)
        return recur(self.step, projected, self.states, backward=backward)


def _joined(gates: Tensors) -> Tensor | None:
    present = [x for x in gates if x is not None]
    return ops.concat(present) if present else None


def _clipped(x: Tensor, limit: float) -> Tensor:
    return ops.clip(x, -limit, limit) if limit > 0 else x


def rnn_layer(cell: Tensors, act: int, aux_weights: Tensor | None = None) -> Layer:
    if any(x is None for x in cell):
        raise ShapeError("it needs both weights, a bias and a state")
    weights, recurrent, bias, hidden = cell

    def step(projected: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        return [activate(projected + ops.linear(states[0], recurrent, bias), act)]

    return Layer(weights, aux_weights, step, [hidden])


def first_gate(cell: Tensors, states: Tensors) -> int:
    """1 without an input gate, whose place one minus the forget gate then takes."""
    first = int(cell[0] is None)
    needed = [*cell[first:4], *cell[4 + first : 8], *cell[11 + first : 15]]
    if any(x is None for x in needed) or (first and cell[4] is not None):
        raise ShapeError("each gate needs both weights and a bias, or the input gate none of them")
    if any(x is None for x in states):
        raise ShapeError("it needs both of its states")
    return first


def lstm_layer(
    cell: Tensors,
    states: Sequence[Tensor],
    act: int = TANH,
    cell_clip: float = 0,
    projection_clip: float = 0,
    norms: Tensors = _NONE,
    aux_weights: Tensors = _NONE,
    rounding: Callable[[Tensor], Tensor] = lambda hidden: hidden,
) -> Layer:
    first = first_gate(cell, states)
    recurrent = ops.concat(cell[4 + first : 8])
    peepholes: Tensors = [cell[8], cell[9], None, cell[10]]

    squash = partial(activate, act=act)

    def gate(number: int, total: Tensor) -> Gate:
        def activation(total: Tensor) -> Tensor:
            if norms and norms[number] is not None:
                total = ops.layer_norm(total, norms[number], epsilon=_NORM_EPSILON)
            return (squash if number == 2 else ops.sigmoid)(total + cell[11 + number])

        return Gate(total, activation, peepholes[number])

    def step(projected: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        sums = ops.split(projected + ops.linear(states[0], recurrent), 4 - first, 1)
        *input_gate, forget_gate, candidate, output_gate = map(gate, range(first, 4), sums)
        gates = input_gate[0] if input_gate else None, forget_gate, candidate, output_gate
        h, c = lstm_cell(*gates, states[1], squash, cell_clip)
        if cell[15] is not None:
            h = _clipped(ops.linear(rounding(h), cell[15], cell[16]), projection_clip)
        return [h, c]

    return Layer(ops.concat(cell[first:4]), _joined(aux_weights), step, states)


def one_way(layer: Layer, x: Tensor, time_major: bool) -> list[Tensor]:
    time = int(not time_major)
    y, *states = layer.run(x.swapaxes(0, time))
    return [y.swapaxes(0, time), *states]


def _both_ways(
    layers: Sequence[Layer], x: Tensor, aux: Tensor | None, time_major: bool, merge: bool
) -> list[Tensor]:
    """Without weights of its own, `aux` is the backward direction's input."""
    time = int(not time_major)
    x, aux = x.swapaxes(0, time), None if aux is None else aux.swapaxes(0, time)
    replaced = aux if aux is not None and layers[1].aux_weights is None else x
    forward, backward = layers[0].run(x, aux), layers[1].run(replaced, aux, backward=True)
    both = [forward[0].swapaxes(0, time), backward[0].swapaxes(0, time)]
    return [*([ops.concat(both, -1)] if merge else both), *forward[1:], *backward[1:]]


def rnn(x: Tensor, cell: Tensors, act: int) -> list[Tensor]:
    return rnn_layer(cell, act).run(x[None])[1:] * 2


def sequence_rnn(x: Tensor, cell: Tensors, act: int, time_major: bool) -> list[Tensor]:
    return one_way(rnn_layer(cell, act), x, time_major)


def bidirectional_rnn(
    x: Tensor,
    cells: Tensors,
    aux: Tensor | None,
    aux_weights: Tensors,
    act: int,
    time_major: bool,
    merge: bool,
) -> list[Tensor]:
    layers = [rnn_layer(cells[4 * way :][:4], act, aux_weights[way]) for way in (0, 1)]
    return _both_ways(layers, x, aux, time_major, merge)


def lstm(x: Tensor, cell: Tensors, **settings: Any) -> list[Tensor]:
    """The first result is scratch space, which is left as zeros."""
    layer = lstm_layer(cell, **settings)
    _, h, c = layer.run(x[None])
    return [ops.zeros((x.shape[0], layer.weights.shape[0])), h, c, h]


def sequence_lstm(x: Tensor, cell: Tensors, time_major: bool, **settings: Any) -> list[Tensor]:
    return one_way(lstm_layer(cell, **settings), x, time_major)


def bidirectional_lstm(
    x: Tensor,
    cells: Tensors,
    states: Tensors,
    aux: Tensor | None,
    aux_weights: Tensors,
    merge: bool,
    time_major: bool,
    norms: Tensors = (),
    **settings: Any,
) -> list[Tensor]:
    layers = [
        lstm_layer(
            cells[17 * way :][:17],
            states[2 * way :][:2],
            norms=norms[4 * way :][:4],
            aux_weights=aux_weights[4 * way :][:4],
            **settings,
        )
        for way in (0, 1)
    ]
    return _both_ways(layers, x, aux, time_major, merge)


def reals(given: Tensors) -> list[Any]:
    return [None if x is None else x.real() for x in given]


def _rounded(x: Tensor, like: Stored) -> Tensor:
    steps = like.quantization
    return x if steps is None else steps.real(steps.stored(x, like.tensor.dtype))


def quantized_layer(
    x: Stored,
    cell: Tensors,
    states: Sequence[Stored],
    norms: Tensors,
    hidden: Quantization,
    **settings: Any,
) -> Layer:
    """For 16-bit activations. Gates are computed in float32, and states rounded at each step."""
    real = reals(cell)
    first_gate(cell, states)
    for gate, (weights, norm) in enumerate(zip(cell, norms or _NONE, strict=False)):
        if weights is not None and real[11 + gate] is not None:
            step = x.scale * weights.scale if norm is None else norm.scale * _NORMALISED_STEP
            real[11 + gate] = real[11 + gate].astype(F32) * step
    if cell[15] is not None and cell[16] is not None:
        real[16] = real[16].astype(F32) * (cell[15].scale * hidden.scales[0])
    layer = lstm_layer(
        real,
        reals(states),
        norms=reals(norms),
        rounding=lambda h: hidden.real(hidden.stored(h, I8)),
        **settings,
    )
    return layer._replace(step=lambda *given: list(map(_rounded, layer.step(*given), states)))


def svdf(
    x: Tensor,
    features: Tensor,
    times: Tensor,
    offset: Tensor | None,
    state: Tensor,
    rank: int,
    act: int,
) -> list[Tensor]:
    at_least("the rank", 1, rank)
    batch, (filters, memory) = (
        of_rank("the input", x, 2).shape[0],
        of_rank("the time weights", times, 2).shape,
    )
    past = of_shape("the state", state, (batch, filters * memory)).reshape(batch, filters, memory)
    recent = ops.concat([past[..., :-1], ops.linear(x, features)[..., None]], -1)
    y = (recent * times).reshape(batch, filters // rank, rank * memory).sum(-1)
    shifted = ops.pad(recent, [(0, 0), (0, 0), (-1, 1)]).reshape(state.shape)
    return [shifted, activate(y if offset is None else y + offset, act)]
