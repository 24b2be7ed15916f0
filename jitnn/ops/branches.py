"""Branches. A plan has stages for each side, and a stored graph has a node with both."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from jitnn.ir import sizes
from jitnn.ir.errors import ShapeError
from jitnn.ops.builder import current_graph, known, source_operation
from jitnn.ops.tensor import Tensor

Side = Callable[[], Sequence[Any]]


def branch(
    condition: Tensor, then: Side, otherwise: Side, name: tuple[str, str] | None = None
) -> Sequence[Any]:
    """The results of `then` if the condition's one element is not 0, else those of `otherwise`.

    `name` is the kind and place of the source operation that reads the condition.
    """
    graph = current_graph()
    if (
        graph.recorder
        and condition.needs_kernel
        and (both := graph.recorder.branch(condition, then, otherwise))
    ):
        return both

    def side(holds: bool) -> Sequence[Any]:
        return then() if holds else otherwise()

    staged = graph.branch if condition.needs_kernel else None
    with source_operation(*name) if name else nullcontext():
        if not sizes.equal(condition.size, 1):
            raise ShapeError(f"the condition must have one element, unlike {condition!r}")
        holds = not staged and known(condition).item()
    results: Sequence[Any] = staged(condition, side) if staged else side(holds)
    return results
