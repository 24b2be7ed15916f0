"""Checks the options that name a model's operations."""

from __future__ import annotations

import warnings
from collections.abc import Collection

from jitnn.compiler.planner import Planner
from jitnn.frontends.base import Model
from jitnn.ir.calls import Call
from jitnn.ir.errors import InputError, OptionError, ShapeError
from jitnn.ir.graph import schedule

_TYPICAL_SIZE = 64


def require_operations(
    names: Collection[str], model: Model, call: Call | None, planner: Planner
) -> None:
    """For `split_at`. Code may reach other operations at other shapes, so it gets a warning."""
    from jitnn.passes.splits import is_named

    known = model.operations or (call and _traced_operations(call, planner))
    for name in names if known else ():
        assert known
        if not any(is_named(operation, name) for operation in known):
            message = f"split_at names {name!r}, which is no operation: {_advice(name, known)}"
            if not model.is_code:
                raise OptionError(message)
            warnings.warn(message, stacklevel=5)


def _traced_operations(call: Call, planner: Planner) -> set[str]:
    try:
        sketch = planner.sketch(call._replace(symbols=(_TYPICAL_SIZE,) * len(call.symbols)))
    except (InputError, ShapeError):  # The model may refuse that size.
        return set()
    return {str(x) for value in schedule(sketch.outputs if sketch else []) for x in value.origins}


def _advice(name: str, known: Collection[str]) -> str:
    import difflib

    containing = sorted((each for each in known if name in each), key=len)
    like = containing or difflib.get_close_matches(name, known, 1)
    return f"did you mean {like[0]!r}?" if like else "spell it as a kernel's `nodes` do"
