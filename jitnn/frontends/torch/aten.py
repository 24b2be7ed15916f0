"""What torch knows about its operators: their arguments, effects and decompositions."""

from __future__ import annotations

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from jitnn.frontends.torch.values import SYMBOLIC


def named_arguments(overload: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """In the schema's order, with its defaults."""
    return {
        x.name: args[position] if position < len(args) else kwargs.get(x.name, x.default_value)
        for position, x in enumerate(overload._schema.arguments)
    }


def is_view(target: Any) -> bool:
    return bool(getattr(target, "is_view", False))


def is_pick(node: Any) -> bool:
    """Whether a node takes one of another's several results."""
    return node.target is operator.getitem


def out_of_place(overload: Any) -> Any:
    """`add` for `add_`, if there is such a twin with the same arguments."""

    def arguments(op: Any) -> list[tuple[str, str]]:
        return [(x.name, str(x.type)) for x in op._schema.arguments]

    name = overload.overloadpacket.__name__
    twin = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(torch.ops.aten, twin, None) if twin != name else None
    twins = [getattr(packet, name) for name in packet.overloads()] if packet else []
    return next((op for op in twins if arguments(op) == arguments(overload)), None)


def fake_of(argument: Any) -> Any:
    """An argument with each node replaced by the fake tensor or number that describes it."""
    return torch.fx.node.map_arg(argument, lambda node: node.meta.get("val"))


def traced_operands(node: Any) -> list[Any]:
    """The nodes whose values a decomposition takes as its inputs."""
    return [x for x in tree_leaves((node.args, node.kwargs)) if _is_traced(fake_of(x))]


def _is_traced(fake: Any) -> bool:
    return isinstance(fake, (torch.Tensor, *SYMBOLIC))


def call_key(overload: Any, node: Any) -> Hashable:
    """Equal for calls that decompose alike."""

    def described(x: Any) -> str:
        if isinstance(x, torch.Tensor):
            return repr((x.dtype, x.shape, x.stride(), x.storage_offset(), x.device))
        return repr(x)

    leaves, structure = tree_flatten(fake_of((node.args, node.kwargs)))
    return overload, str(structure), *map(described, leaves)


def can_decompose(overload: Any) -> bool:
    return overload._can_decompose() or overload in decomposition_table


def decompose(overload: Any, node: Any, *, functional: bool) -> Any:
    """The graph of one step of decomposition, whose inputs are the `traced_operands`."""
    leaves, structure = tree_flatten(fake_of((node.args, node.kwargs)))
    definition = overload.decompose if overload._can_decompose() else decomposition_table[overload]

    def call(*operands: Any) -> Any:
        given = iter(operands)
        args, kwargs = tree_unflatten(
            [next(given) if _is_traced(x) else x for x in leaves], structure
        )
        return definition(*args, **kwargs)

    results = tree_leaves(node.meta["val"])
    mode = torch._guards.detect_fake_mode([*leaves, *results])
    with mode, enable_python_dispatcher(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        # An operand that is given twice must still be two inputs.
        operands = [x.detach() if torch.is_tensor(x) else x for x in filter(_is_traced, leaves)]
        function = torch.func.functionalize(call) if functional else call
        return make_fx(function, tracing_mode="symbolic")(*operands)
