"""Recurrent layers. One product gives the inputs' part of the gates for all steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from jitnn import ops
from jitnn.frontends.torch.registry import Arguments, operator
from jitnn.ops import Tensor
from jitnn.ops.recurrent import Gate, gru_cell, lstm_cell, recur, stacked_layers

Cell = Callable[[Tensor, Tensor, Sequence[Tensor]], list[Tensor]]
"""From the input's and the hidden state's parts of the gates, and the states, the next states."""


def _lstm(projected: Tensor, own: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
    input_gate, forget_gate, candidate, output_gate = ops.split(projected + own, 4, 1)
    gates = Gate(input_gate), Gate(forget_gate), Gate(candidate, ops.tanh), Gate(output_gate)
    return lstm_cell(*gates, states[1])


def _gru(projected: Tensor, own: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
    fed, recalled = ops.split(projected, 3, 1), ops.split(own, 3, 1)
    reset, update = (fed[gate] + recalled[gate] for gate in (0, 1))
    return gru_cell(update, reset, lambda kept: fed[2] + kept * recalled[2], states[0])


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda projected, own, _: [ops.tanh(projected + own)],
    "rnn_relu": lambda projected, own, _: [ops.relu(projected + own)],
}


def _one_way(
    cell: Cell,
    x: Tensor,
    states: list[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    backward: bool,
) -> list[Tensor]:
    """The weights are the input's and the hidden state's, any biases, and any projection."""
    biases = weights[2:4] if has_biases else (None, None)

    def step(projected: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        updated = cell(projected, ops.linear(states[0], weights[1], biases[1]), states)
        for projection in weights[2 + 2 * has_biases :]:
            updated[0] = ops.linear(updated[0], projection)
        return updated

    return recur(step, ops.linear(x, weights[0], biases[0]), states, weights, backward=backward)


def _layers(
    cell: Cell,
    x: Tensor,
    initial: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    count: int,
    *,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    states = [initial] if isinstance(initial, Tensor) else initial
    time, each = int(batch_first), len(weights) // (count * (1 + bidirectional))

    def run(number: int, x: Tensor, backward: bool) -> list[Tensor]:
        start, own = [state[number] for state in states], weights[each * number :][:each]
        return _one_way(cell, x, start, own, has_biases, backward)

    y, *finals = stacked_layers(run, x.swapaxes(0, time), count, bidirectional)
    return [y.swapaxes(0, time), *finals]


def _is_plain(arguments: Arguments) -> bool:
    return not (arguments["train"] and arguments["dropout"])


def _shapes_only(x: Any, initial: Any, *settings: Any) -> tuple[Any, ...]:
    states, bidirectional = [initial] if torch.is_tensor(initial) else initial, settings[-2]
    output = x.new_empty(*x.shape[:2], states[0].shape[2] * (1 + bidirectional))
    return output, *(state.new_empty(state.shape) for state in states)


_LIBRARY = torch.library.Library("jitnn", "FRAGMENT")
_STAND_INS = {}
for _name, _cell in _CELLS.items():
    _schema = str(getattr(torch.ops.aten, _name).input._schema)
    _LIBRARY.define(_name + _schema[_schema.index("(") :])
    torch.library.register_fake(f"jitnn::{_name}", _shapes_only, lib=_LIBRARY)
    _STAND_INS[getattr(torch, _name)] = getattr(torch.ops.jitnn, _name).default
    _register = operator(f"{_name}.input jitnn.{_name}", ignores="*", when=_is_plain)
    _register(partial(_layers, _cell))


class AnyLength(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Torch finds a recurrent layer's shapes by unrolling it, which is slow and fixes the length.

    Under this mode, it meets an operator of the same meaning whose shapes are known.
    """

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), named: Any = None
    ) -> Any:
        # A packed sequence has its batch sizes in second place, and so the weights in fourth.
        if function in _STAND_INS and not named and isinstance(args[3], bool):
            *_, dropout, training, _, _ = args
            function = function if training and dropout else _STAND_INS[function]
        return function(*args, **(named or {}))
