"""Turns a Python function of numbers into elementwise ops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from jitnn.ops.builder import as_tensor
from jitnn.ops.rules import broadcast_shape
from jitnn.ops.scalar_code.arithmetic import Arithmetic
from jitnn.ops.scalar_code.interpreter import call
from jitnn.ops.tensor import Tensor
from jitnn.ops.views import broadcast_to


def apply_to_elements(
    function: FunctionType, args: Sequence[Any], named: Mapping[str, Any]
) -> Tensor:
    """Tensors and arrays broadcast against each other. Other arguments are constants."""
    given = [as_tensor(x) if isinstance(x, np.ndarray) else x for x in (*args, *named.values())]
    tensors = [x for x in given if isinstance(x, Tensor)]
    shape = broadcast_shape(*[x.shape for x in tensors])
    arithmetic = Arithmetic([x.dtype for x in tensors])
    wide = list(map(arithmetic.widened, given))
    keywords = dict(zip(named, wide[len(args) :], strict=True))
    result = call(function, wide[: len(args)], keywords, arithmetic)
    return broadcast_to(arithmetic.result(result), shape)
