"""Recurrent layers. A front end sums each gate's products, in its own order and number formats."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jitnn.ops import elementwise as ew
from jitnn.ops import loops, views
from jitnn.ops.tensor import Tensor

Activation = Callable[[Tensor], Tensor]
Step = Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]]
"""From the input's part of the gates and the states, the next states, with the hidden one first."""


class Gate(NamedTuple):
    total: Tensor
    activation: Activation = ew.sigmoid
    peephole: Tensor | None = None

    def seeing(self, memory: Tensor) -> Tensor:
        seen = self.total if self.peephole is None else self.total + self.peephole * memory
        return self.activation(seen)


def lstm_cell(
    input_gate: Gate | None,
    forget_gate: Gate | None,
    candidate: Gate,
    output_gate: Gate,
    memory: Tensor,
    activation: Activation = ew.tanh,
    limit: float = 0,
) -> list[Tensor]:
    """The next hidden state and memory, which a positive `limit` clips.

    Either of the input and forget gates may be missing, and is then one minus the other.
    """
    opened = [gate.seeing(memory) for gate in (input_gate, forget_gate) if gate]
    admitted = opened[0] if input_gate else 1 - opened[0]
    kept = opened[-1] if forget_gate else 1 - opened[0]
    memory = kept * memory + admitted * candidate.seeing(memory)
    memory = ew.clip(memory, -limit, limit) if limit > 0 else memory
    return [output_gate.seeing(memory) * activation(memory), memory]


def gru_cell(
    update: Tensor,
    reset: Tensor,
    candidate: Activation,
    hidden: Tensor,
    activations: Sequence[Activation] = (ew.sigmoid, ew.tanh),
) -> list[Tensor]:
    """`candidate` gives that gate's total from the reset gate's value."""
    kept, proposed = activations[0](update), activations[1](candidate(activations[0](reset)))
    return [(1 - kept) * proposed + kept * hidden]


def recur(
    step: Step,
    projected: Tensor,
    states: Sequence[Tensor],
    reads: Sequence[Any] = (),
    *,
    backward: bool = False,
    running: Tensor | None = None,
) -> list[Tensor]:
    """The hidden state at each time, which is the first axis, and then the last states.

    `projected` is the input's part of the gates, which one product gives for all times. `reads` are
    the weights of a step. A sequence keeps its states wherever `running` is false.
    """

    def trip(states: Sequence[Tensor], rows: Sequence[Tensor]) -> tuple[Any, Any]:
        updated = step(rows[0], states)
        for mask in rows[1:]:
            updated = [ew.where(mask, *pair) for pair in zip(updated, states, strict=True)]
        return updated, updated[:1]

    order = -1 if backward else 1
    scanned = [rows[::order] for rows in (projected, running) if rows is not None]
    states, (history,) = loops.scan(trip, states, scanned, reads)
    return [history[::order], *states]


def stacked_layers(
    run: Callable[[int, Tensor, bool], Sequence[Tensor]], x: Tensor, count: int, bidirectional: bool
) -> list[Tensor]:
    """The last layer's hidden states, with its directions side by side; then all the last states.

    `run` takes a cell's number, its input and whether it goes backward. Its results are `recur`'s.
    """
    finals: list[Sequence[Tensor]] = []
    for _ in range(count):
        histories = []
        for backward in (False, True) if bidirectional else (False,):
            history, *final = run(len(finals), x, backward)
            histories.append(history)
            finals.append(final)
        x = views.concat(histories, -1)
    return [x, *map(views.stack, zip(*finals, strict=True))]
