"""Recurrent layers. One product gives the inputs' part of the gates for all steps."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from jitnn import ops
from jitnn.frontends.onnx.operators import arithmetic, retired
from jitnn.frontends.onnx.operators.quantization import dynamic_quantize_linear
from jitnn.frontends.onnx.registry import MICROSOFT, operator
from jitnn.ir.dtypes import I64
from jitnn.ir.errors import ShapeError, UnsupportedError
from jitnn.ops import Tensor
from jitnn.ops.quantized import integer_matmul
from jitnn.ops.recurrent import Activation, Gate, gru_cell, lstm_cell, recur

DIRECTIONS = ("forward", "reverse", "bidirectional")

_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "affine": retired.affine,
    "elu": arithmetic.elu,
    "hardsigmoid": arithmetic.hard_sigmoid,
    "leakyrelu": arithmetic.leaky_relu,
    "relu": ops.relu,
    "scaledtanh": partial(retired.scaled_tanh, alpha=1.0, beta=1.0),
    "sigmoid": ops.sigmoid,
    "softplus": ops.softplus,
    "softsign": arithmetic.softsign,
    "tanh": ops.tanh,
    "thresholdedrelu": arithmetic.thresholded_relu,
}


def activations_named(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """Those that have parameters take the listed ones in turn."""
    given, result = {"alpha": iter(alphas), "beta": iter(betas)}, []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedError(f"the activation {name!r} is not supported")
        function = _ACTIVATIONS[name.lower()]
        own = [x for x in inspect.signature(function).parameters.values() if x.name in given]
        result.append(partial(function, **{x.name: next(given[x.name], x.default) for x in own}))
    return list(result)


Product = Callable[[Tensor, int], Tensor]
"""Multiplies by the weights of a direction."""


class _Direction(NamedTuple):
    number: int
    weights: Tensor
    bias: Tensor | None
    """Both of the hidden state's part of the gates."""
    activations: Sequence[Activation]
    clip: float | None
    product: Product | None
    """Stands in for all the weights, if they are integers."""

    def gates(self, hidden: Tensor, first: int = 0, last: int | None = None) -> Tensor:
        size = self.weights.shape[1]
        rows = slice(first * size, None if last is None else last * size)
        bias = None if self.bias is None else self.bias[rows]
        return _affine(hidden, self.weights[rows], bias, self.product, self.number)

    def activate(self, which: int, x: Tensor) -> Tensor:
        return self.activations[which](
            x if self.clip is None else ops.clip(x, -self.clip, self.clip)
        )


Cell = Callable[[_Direction, Tensor, Sequence[Tensor]], Sequence[Tensor]]
"""From the input's part of the gates and the states, the next states, with the hidden one first."""


def _affine(
    x: Tensor, weights: Tensor, bias: Tensor | None, product: Product | None, number: int
) -> Tensor:
    if product is None:
        return ops.linear(x, weights, bias)
    return product(x, number) if bias is None else product(x, number) + bias


def _recur(
    cell: Cell,
    usual_activations: Sequence[str],
    x: Tensor,
    input_weights: Tensor,
    hidden_weights: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    products: Sequence[Product | None] = (None, None),
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    layout: int = 0,
) -> tuple[Tensor, ...]:
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    if x.ndim != 3 or hidden_weights.ndim != 3 or hidden_weights.shape[0] != len(backwards):
        raise ShapeError(f"{x!r} and weights {hidden_weights!r} do not make a {direction} layer")
    names, each = activations or [*usual_activations] * len(backwards), len(usual_activations)
    if len(names) < each * len(backwards):
        raise ShapeError(f"it needs {each * len(backwards)} activations, not {list(names)}")
    functions = activations_named(names, activation_alpha, activation_beta)
    x = x.swapaxes(0, layout)
    length, batch, _ = x.shape
    empty = ops.zeros((batch, hidden_weights.shape[2]), x.dtype)
    running = None
    if lengths is not None:
        running = ops.arange(length)[:, None, None] < lengths.astype(I64)[:, None]
    histories, finals = [], []
    for number, backward in enumerate(backwards):
        biases = (None, None) if bias is None else ops.split(bias[number], 2)
        weights, own = hidden_weights[number], functions[number * each :]
        way = _Direction(number, weights, biases[1], own, clip, products[1])
        projected = _affine(x, input_weights[number], biases[0], products[0], number)
        states = [empty if s is None else ops.take(s, number, layout) for s in initial]
        outputs, *states = recur(
            partial(cell, way), projected, states, way[1:3], backward=backward, running=running
        )
        if lengths is not None and running is not None:
            outputs = ops.where(running, outputs, 0)
            states = [ops.where(lengths[:, None] > 0, state, 0) for state in states]
        histories.append(outputs)
        finals.append(states)
    output = ops.moveaxis(ops.stack(histories, 1), 2, 0 if layout else 2)
    return output, *(ops.stack(states, layout) for states in zip(*finals, strict=True))


_layer = partial(
    operator, forwards=_recur, ignores=["hidden_size"], direction=DIRECTIONS, layout=(0, 1)
)


@_layer("RNN")
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    def cell(way: _Direction, projected: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        return [way.activate(0, projected + way.gates(states[0]))]

    return _recur(cell, ["tanh"], x, w, r, bias, lengths, [hidden], **attributes)


@_layer("GRU")
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    linear_before_reset: int,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    def cell(way: _Direction, projected: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        (h,), fed, count = states, ops.split(projected, 3, 1), 3 if linear_before_reset else 2
        own = ops.split(way.gates(h, 0, count), count, 1)

        def candidate(reset: Tensor) -> Tensor:
            return fed[2] + (reset * own[2] if linear_before_reset else way.gates(reset * h, 2))

        activations = [partial(way.activate, which) for which in (0, 1)]
        return gru_cell(fed[0] + own[0], fed[1] + own[1], candidate, h, activations)

    return _recur(cell, ["sigmoid", "tanh"], x, w, r, bias, lengths, [hidden], **attributes)


_LSTM_ACTIVATIONS = ("sigmoid", "tanh", "tanh")


def _lstm_cell(peepholes: Tensor | None, input_forget: int) -> Cell:
    def cell(way: _Direction, projected: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        h, c = states
        *totals, candidate = ops.split(projected + way.gates(h), 4, 1)
        seen = [None] * 3 if peepholes is None else ops.split(peepholes[way.number], 3)
        gating, squash = (partial(way.activate, which) for which in (0, 1))
        input_gate, output_gate, forget_gate = map(Gate, totals, [gating] * 3, seen)
        gates = input_gate, None if input_forget else forget_gate, Gate(candidate, squash)
        return lstm_cell(*gates, output_gate, c, way.activations[2])

    return cell


@_layer("LSTM")
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    cell = _lstm_cell(peepholes, input_forget)
    return _recur(cell, _LSTM_ACTIVATIONS, x, w, r, bias, lengths, [hidden, memory], **attributes)


@_layer("DynamicQuantizeLSTM", domain=MICROSOFT)
def quantized_lstm(
    x: Tensor, w: Tensor, r: Tensor, *rest: Tensor | None, input_forget: int = 0, **attributes: Any
) -> tuple[Tensor, ...]:
    """The whole input is quantised at once, and the hidden state anew at each step."""
    steps = [given for given in rest[5:] if given is not None]
    if len(rest) != 9 or len(steps) != 4:
        raise ShapeError("it takes 12 inputs, which end with two scales and their zero points")
    (bias, lengths, hidden, memory, peepholes), (w_scale, w_zero, r_scale, r_zero) = rest[:5], steps

    def product(weights: Tensor, scale: Tensor, zero: Tensor, x: Tensor, number: int) -> Tensor:
        codes, x_scale, x_zero = dynamic_quantize_linear(x)
        sums = integer_matmul(codes, weights[number], x_zero, zero[number])
        return sums.astype(x.dtype) * (x_scale * scale[number])

    products = partial(product, w, w_scale, w_zero), partial(product, r, r_scale, r_zero)
    operands = x, w.mT, r.mT, bias, lengths, [hidden, memory], products
    return _recur(_lstm_cell(peepholes, input_forget), _LSTM_ACTIVATIONS, *operands, **attributes)
