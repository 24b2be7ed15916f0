"""Primitives that only some code generators have a kernel for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from jitnn.ir.graph import Operand, Point
from jitnn.ir.kernel import Kernel, Store
from jitnn.ir.scalar import Scalar
from jitnn.ops.builder import current_graph
from jitnn.ops.indexing import Sequential

StoreAt = Callable[[Point, Scalar], Store]


@dataclass(frozen=True)
class Native(Sequential):
    """A whole kernel, in place of steps. Without it, the function that would apply it composes the
    same result from other ops, and only that form is ever stored."""

    starts_as_copy: ClassVar[bool] = False
    kind: ClassVar[type[Kernel]]

    @classmethod
    def is_available(cls) -> bool:
        return cls.kind in current_graph().optional_kernels

    def kernel(self, inputs: Sequence[Operand], store: StoreAt) -> Kernel:
        raise NotImplementedError
