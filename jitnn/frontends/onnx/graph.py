"""A parsed ONNX graph: its nodes in an order that can run, and how long each value lives."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError
from typing import Any

import onnx

from jitnn.frontends.onnx.registry import Operator
from jitnn.frontends.onnx.types import Weight
from jitnn.frontends.ordering import run_order
from jitnn.ir.errors import ModelError


@dataclass(eq=False)
class Node:
    kind: str
    place: str
    inputs: list[str]
    """An empty name is an optional input that was left out; likewise for outputs."""
    outputs: list[str]
    opset: int = 0
    attributes: dict[str, Any] = field(default_factory=dict)
    action: Operator | Body | Callable[[tuple[bytes, ...]], Body] | None = None
    """A mapping, the model's own function, or what gives a standard function for input types."""
    last_to_read: list[str] = field(default_factory=list)

    @property
    def subgraphs(self) -> list[Body]:
        return [value for value in self.attributes.values() if isinstance(value, Body)]

    @property
    def reads(self) -> list[str]:
        captured = [name for body in self.subgraphs for name in body.captured]
        return [name for name in dict.fromkeys(self.inputs + captured) if name]


@dataclass(frozen=True, eq=False)
class Body:
    """The main graph, a subgraph or a function."""

    inputs: Sequence[str]
    weights: Mapping[str, Weight]
    nodes: Sequence[Node]
    outputs: Sequence[str]
    captured: Sequence[str]
    """The values that it reads from the graphs around it."""
    output_types: Sequence[onnx.TypeProto] = ()


def ordered_body(
    inputs: Sequence[str], weights: Mapping[str, Weight], nodes: list[Node], outputs: Sequence[str]
) -> Body:
    """Sorts the nodes, and drops those that no output needs."""
    defined = {*inputs, *weights}
    producers: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if name in producers or name in defined:
                raise ModelError(f"{node.kind} {node.place}: {name!r} is defined twice")
            producers[name] = number
    reads = [node.reads for node in nodes]
    needed, kept = set(outputs), []
    for number in reversed(_sorted(nodes, reads, producers)):
        node = nodes[number]
        if not needed.isdisjoint(node.outputs):
            node.last_to_read = [
                name for name in reads[number] + node.outputs if name not in needed
            ]
            needed.update(reads[number])
            kept.append(node)
    read = dict.fromkeys([*(name for names in reads for name in names), *outputs])
    captured = [name for name in read if name not in producers and name not in defined]
    return Body(inputs, weights, kept[::-1], outputs, captured)


def _sorted(nodes: list[Node], reads: list[list[str]], producers: Mapping[str, int]) -> list[int]:
    try:
        return run_order([[producers[x] for x in names if x in producers] for names in reads])
    except CycleError as error:
        node = nodes[min(error.args[1])]
        raise ModelError(f"the graph has a cycle through {node.kind} {node.place}") from None
