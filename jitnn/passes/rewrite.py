"""Applies a rule to every value of a graph, inputs first."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from jitnn.ir import sizes
from jitnn.ir.graph import Origin, readers_of, schedule, topological
from jitnn.ops import Tensor
from jitnn.ops.builder import apply, current_graph
from jitnn.ops.views import View


class Uses:
    """Which values more than one thing reads, so that a rule does not duplicate their work."""

    def __init__(self) -> None:
        self.counts: dict[Tensor, int] = {}

    def shared(self, value: Tensor) -> bool:
        return self.counts.get(value, 1) > 1


Rule = Callable[[Tensor, Uses], Tensor | None]
"""Gives a replacement of the same type and meaning, or None to decline."""


@contextmanager
def attributed_to(origins: tuple[Origin, ...]) -> Iterator[None]:
    graph = current_graph()
    previous, graph.origins = graph.origins, origins
    try:
        yield
    finally:
        graph.origins = previous


def with_inputs(value: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    if all(new is old for new, old in zip(inputs, value.inputs, strict=True)):
        return value
    with attributed_to(value.origins):
        return apply(value.op, *inputs)


def viewed_source(x: Tensor) -> Tensor:
    while isinstance(x.op, View):
        x = x.inputs[0]
    return x


def under_views(x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """x with `change` applied to the value that it is a view of."""
    source = viewed_source(x)
    new = change(source)
    for view in topological([x], lambda value: value is not source)[1:]:
        new = with_inputs(view, [new])
    return new


def rebuild(
    outputs: Sequence[Tensor],
    change: Callable[[Tensor, Mapping[Tensor, Tensor]], Tensor | None],
    enter: Callable[[Tensor], bool] = lambda _: True,
) -> list[Tensor]:
    """`change` gets each old value and the new ones so far. None keeps its op, on new inputs."""
    new: dict[Tensor, Tensor] = {}
    for old in topological(outputs, lambda value: not value.is_constant and enter(value)):
        if not old.is_constant:
            value = change(old, new)
            new[old] = (
                with_inputs(old, [new.get(x, x) for x in old.inputs]) if value is None else value
            )
    return [new.get(value, value) for value in outputs]


def replace(outputs: Sequence[Tensor], replacements: Mapping[Tensor, Tensor]) -> list[Tensor]:
    return rebuild(outputs, lambda old, _: replacements.get(old), lambda v: v not in replacements)


def rewrite(outputs: Sequence[Tensor], rules: Sequence[Rule]) -> list[Tensor]:
    readers, delivered, uses = readers_of(schedule(outputs)), set(outputs), Uses()

    def by_rules(old: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor:
        value = with_inputs(old, [new.get(x, x) for x in old.inputs])
        with attributed_to(value.origins):
            for rule in rules:
                first_serial = current_graph().next_serial()
                replacement = rule(value, uses)
                if replacement is not None:
                    assert replacement.dtype == value.dtype, rule.__name__
                    assert sizes.same_shape(replacement.shape, value.shape), rule.__name__
                    _inherit_origins(value, replacement, first_serial)
                    value = replacement
        uses.counts[value] = uses.counts.get(value, 0) + len(readers[old]) + (old in delivered)
        return value

    return rebuild(outputs, by_rules)


def _inherit_origins(old: Tensor, new: Tensor, first_serial: int) -> None:
    """The replacement stands for every source operation that it bypasses."""
    reached = topological([new], lambda value: value.serial >= first_serial or value is new)
    kept = {v for v in reached if v.serial < first_serial and v is not new and not v.is_constant}
    oldest = min((value.serial for value in kept), default=old.serial - 1)

    def bypassed(value: Tensor) -> bool:
        return value.serial > oldest and value not in kept and not value.is_constant

    origins = {o for v in topological([old], bypassed) if bypassed(v) for o in v.origins}
    if new.inputs and not new.is_constant:
        new.origins = tuple(sorted(origins | set(new.origins), key=lambda origin: origin.order))
