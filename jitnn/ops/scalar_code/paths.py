"""The ways through a function, which part at a branch on a traced number and then join again."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from jitnn.ops.scalar_code.arithmetic import Arithmetic, can_select
from jitnn.ops.tensor import Tensor


@dataclass(eq=False)
class Path:
    """The state of a call, for the elements that meet all of its conditions."""

    position: int
    """Of the next instruction."""
    variables: dict[str, Any]
    stack: list[Any]
    conditions: tuple[Tensor, ...] = ()
    waits_until: float = 0
    """After a jump back: the loop's end, which the other paths must reach before it goes on."""

    def branch(self, condition: Tensor) -> Path:
        """A copy for the elements that meet the condition. This path keeps the others."""
        earlier, self.conditions = self.conditions, (*self.conditions, ~condition)
        return Path(self.position, dict(self.variables), list(self.stack), (*earlier, condition))

    def pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]


def joined(paths: Sequence[Path], arithmetic: Arithmetic) -> list[Path]:
    """Paths that are at one place, made into as few as can be. The latest to part join first."""
    left = list(paths)
    while pairs := [pair for pair in itertools.combinations(left, 2) if _can_join(*pair)]:
        a, b = max(pairs, key=lambda pair: _shared_conditions(*pair))
        left = [path for path in left if path not in (a, b)] + [_join(a, b, arithmetic)]
    return left


def _can_join(a: Path, b: Path) -> bool:
    names = a.variables.keys() & b.variables.keys()
    same_stack = can_select(tuple(a.stack), tuple(b.stack))
    return same_stack and all(can_select(a.variables[n], b.variables[n]) for n in names)


def _shared_conditions(a: Path, b: Path) -> int:
    return sum(itertools.takewhile(bool, map(operator.is_, a.conditions, b.conditions)))


def _join(a: Path, b: Path, arithmetic: Arithmetic) -> Path:
    """A variable that only one of them has set is left unset."""
    shared = _shared_conditions(a, b)
    for path in (a, b):
        # No element takes both, so none takes the other. Constant operands can cause this.
        if len(path.conditions) == shared:
            return path
    in_a, in_b = (functools.reduce(operator.and_, p.conditions[shared:]) for p in (a, b))
    if in_a is ~in_b:
        a, b, in_a, in_b = b, a, in_b, in_a
    conditions = a.conditions[:shared] + (() if in_b is ~in_a else (in_a | in_b,))
    choose = functools.partial(arithmetic.select, in_a)
    variables = {n: choose(x, b.variables[n]) for n, x in a.variables.items() if n in b.variables}
    stack = list(map(choose, a.stack, b.stack))
    return replace(a, variables=variables, stack=stack, conditions=conditions)
