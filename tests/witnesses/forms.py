"""Instruction forms, and the table of their witnesses in docs/hardware.md."""

import re
from pathlib import Path

_DOCUMENT = Path(__file__).parents[2] / "docs" / "hardware.md"
_INSTRUCTION = re.compile(r"(?:^|[;{}:])\s*(?:@\S+\s+)?([a-z]\w*(?:\.\w+(?:::\w+)*)+)([^;]*)(?=;)")
# What a form leaves out: defaults, hints, the width of a wgmma, a scope as wide as the device, and
# whether a TMA load names its own block's memory as the cluster's.
_INESSENTIAL = re.compile(
    r"(?<!bar)\.sync|\.(aligned|tile|gpu|sys|L2::\w+)\b"
    r"|::cta|(?<=m64)n\d+|::cluster(?=\.global)"
)


def forms_in(ptx):
    forms = set()
    for opcode, operands in _INSTRUCTION.findall(re.sub(r"//.*|\.loc\s.*", "", ptx)):
        has_a_in_registers = "mma_async" in opcode and operands.count("{") == 2
        forms.add(_INESSENTIAL.sub("", opcode) + " (A in registers)" * has_a_in_registers)
    return forms


def table():
    """The forms that are listed for each witness, and for "None"."""
    section = _DOCUMENT.read_text().split("## Witnesses")[1].split("\n## ")[0]
    rows = re.findall(r"^\| (.*?) \| (`.*) \|$", section, re.MULTILINE)
    return {witness: set(re.findall(r"`(.*?)`", forms)) for witness, forms in rows}


def assert_table_is_true(witness, *listings):
    def spellings(forms):
        return {_key(form): form for form in forms}

    found, listed = spellings(forms_in("\n".join(listings))), table()
    claimed, denied = spellings(listed[witness]), spellings(listed["None"])
    lacking = [claimed[key] for key in claimed.keys() - found]
    assert not lacking, f"{witness} lacks {lacking}"
    assert not [denied[key] for key in denied.keys() & found], f"{witness} has these"


def _key(form):
    """Modifiers may come in any order, except types, layouts and spaces."""
    words = re.split(r"[. ]", form)
    ordered = [x for x in words if re.match(r"([befsu]|bf|tf)\d|row|col|shared|global", x)]
    return frozenset(words), tuple(ordered)
