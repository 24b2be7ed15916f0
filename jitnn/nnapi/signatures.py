"""Checks an operation's operands against its signature, and names them for its mapping.

A signature lists slots as `name:code`, or just `name` for an INT32. After the code may come a rank
(`4`) or a range of them (`14`), `?` if the operand may be omitted, and `*n` for n of them or `+`
for one or more. Slots of one name form a list. The operands may end at any `[`.

`T` is the operation's main type, which its first such operand sets. `_FIXED` and `_allowed` have
the other codes: capitals are tensors, and small letters scalars.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jitnn.frontends.operations.graph import Argument, Operation
from jitnn.frontends.operations.status import NNAPI, BadDataError
from jitnn.nnapi.operands import Declared
from jitnn.nnapi.operands import OperandType as Type

_FIXED: dict[str, list[Type]] = {
    "F": [Type.TENSOR_FLOAT32, Type.TENSOR_FLOAT16],
    "Q": [Type.TENSOR_QUANT8_ASYMM, Type.TENSOR_QUANT8_ASYMM_SIGNED],
    "U": [Type.TENSOR_QUANT8_ASYMM],
    "Z": [Type.TENSOR_QUANT8_ASYMM_SIGNED],
    "Y": [Type.TENSOR_QUANT8_SYMM],
    "C": [Type.TENSOR_QUANT8_SYMM_PER_CHANNEL],
    "S": [Type.TENSOR_QUANT16_SYMM],
    "L": [Type.TENSOR_QUANT16_ASYMM],
    "I": [Type.TENSOR_INT32],
    "B": [Type.TENSOR_BOOL8],
    "G": [Type.SUBGRAPH],
    "X": [kind for kind in Type if kind is not Type.SUBGRAPH],
    "i": [Type.INT32],
    "b": [Type.BOOL],
}
_CASTABLE = [kind for code in "FIU" for kind in _FIXED[code]]
_IF_QUANTISED = {"A": "I", "R": "L", "N": "S", "D": "Q"}
"""Biases, boxes, anchors and deltas: what they are instead of `T` in a quantised operation."""
_SLOT = re.compile(r"(\w*)(?::([A-Za-z])(\d?)(\d?)(\??))?(?:\*(\d+)|(\+))?")


def _allowed(code: str, main: Type) -> list[Type]:
    quantised = "QUANT" in main.name
    real = Type.FLOAT16 if main is Type.TENSOR_FLOAT16 else Type.FLOAT32
    if code in _FIXED:
        return _FIXED[code]
    if quantised and code in _IF_QUANTISED:
        return _FIXED[_IF_QUANTISED[code]]
    return {
        "f": [real],
        "n": [Type.INT32, real],
        "v": [real if main in _FIXED["F"] else Type.INT32],
        "K": _CASTABLE if main in _CASTABLE else [main],
        "W": [main, *_FIXED["C"] * quantised],
    }.get(code, [main])


class Slot(NamedTuple):
    name: str
    code: str
    ranks: range | None
    optional: bool
    listed: bool


def _slots(text: str, count: int) -> tuple[list[Slot] | None, list[str]]:
    """The slots for `count` operands, if the signature can take so many; and the counts it can."""
    slots: list[Slot] = []
    ends, repeating = [], None
    for word in text.replace("[", "[ ").split():
        if word == "[":
            ends.append(len(slots))
            continue
        parsed = _SLOT.fullmatch(word)
        assert parsed is not None, word
        name, code, least, most, optional, times, more = parsed.groups()
        ranks = range(int(least), int(most or least) + 1) if least else None
        repeating = len(slots) if more else repeating
        slots += [Slot(name, code or "i", ranks, bool(optional), bool(times or more))] * int(
            times or 1
        )
    if repeating is None:
        ends.append(len(slots))
        return slots[:count] if count in ends else None, list(map(str, ends))
    fewest, repeated = min([*ends, len(slots)]), [slots[repeating]] * (count - len(slots) + 1)
    filled = [*slots[:repeating], *repeated, *slots[repeating + 1 :]]
    return filled if count >= fewest else None, [f"at least {fewest}"]


class Signature(NamedTuple):
    mapping: Callable[..., Any]
    main_types: str
    """Codes of `_FIXED`."""
    inputs: str
    outputs: str = ":T"
    attributes: Mapping[str, Any] = {}


def _mismatch(
    signature: Signature, places: Sequence[tuple[str, Slot, Declared]]
) -> tuple[int, str] | None:
    """How many operands fit, and what is wrong with the next."""
    mains = [kind for code in signature.main_types for kind in _FIXED[code]]
    first = next((place for place in places if place[1].code == "T"), places[0])
    main = first[2].type
    for fitting, (place, slot, given) in enumerate([first, *places]):
        allowed = mains if slot.code == "T" and not fitting else _allowed(slot.code, main)
        shape, ranks = given.operand.shape, slot.ranks
        if given.type not in allowed:
            names = " or ".join(kind.name for kind in allowed)
            return fitting, f"{place} must be {names}, not {given.type.name}"
        stands_in = slot.optional and (given.operand.omitted or None in (shape or ()))
        if ranks and shape is not None and len(shape) not in ranks and not stands_in:
            rule = ranks[0] if len(ranks) == 1 else f"{ranks[0]} to {ranks[-1]}"
            return fitting, f"{place} must have rank {rule}, not {len(shape)}"
    return None


def bind(
    name: str,
    signatures: Sequence[Signature],
    declared: Sequence[Declared],
    inputs: tuple[int, ...],
    outputs: tuple[int, ...],
) -> Operation:
    """By the first signature that fits."""
    counts: list[str] = []
    failures = []
    for signature in signatures:
        taken, ends = _slots(signature.inputs, len(inputs))
        counts += ends
        if taken is None:
            continue
        given, ends = _slots(signature.outputs, len(outputs))
        NNAPI.require(given, f"{name} has {' or '.join(ends)} outputs, not {len(outputs)}")
        read = list(zip(taken, inputs, strict=True))
        written = zip(given or (), outputs, strict=True)
        places = [(f"input {i} ({s.name})", s, declared[x]) for i, (s, x) in enumerate(read)]
        places += [(f"output {i}", slot, declared[x]) for i, (slot, x) in enumerate(written)]
        if failure := _mismatch(signature, places):
            failures.append(failure)
            continue
        arguments: dict[str, Argument] = {}
        for slot in taken:
            named = tuple(index for other, index in read if other.name == slot.name)
            arguments[slot.name] = named if slot.listed or len(named) > 1 else named[0]
        optional = frozenset(inputs) - {index for slot, index in read if not slot.optional}
        return Operation(
            name, signature.mapping, arguments, outputs, signature.attributes, optional
        )
    if failures:
        raise BadDataError(f"{name}: {max(failures, key=lambda failure: failure[0])[1]}")
    counts.sort(key=lambda count: (len(count), count))
    raise BadDataError(f"{name} takes {' or '.join(counts)} inputs, not {len(inputs)}")
