"""Where in the user's model something is."""

from __future__ import annotations

import os
import re
import traceback
from collections.abc import Iterable
from typing import Any

import torch

WRAPPED = "wrapped"
"""The attribute under which a module is exported. Users' paths do not have it."""

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_FRONT_END = os.path.dirname(__file__) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep


def _innermost_own(frames: Iterable[tuple[str, Any]]) -> str:
    """The last line outside torch, or failing that in its modules."""
    frames = [(file, line) for file, line in frames if not file.startswith((_FRONT_END, "<"))]
    own = [frame for frame in frames if not frame[0].startswith(_TORCH)]
    layers = [
        frame for frame in frames if frame[0].startswith(os.path.join(_TORCH, "nn", "modules"))
    ]
    return next((f"({os.path.basename(file)}:{line})" for file, line in (own or layers)[::-1]), "")


def own_path(path: str) -> str:
    """A module's or a weight's path, without what exporting or `torch.compile` put before it."""
    return re.sub(rf"^({WRAPPED}|[LG]\['\w+'\])(\.|$)", "", path)


def place_of(node: Any) -> str:
    """Such as "'layers.0.mlp' (model.py:41)"."""
    paths = [own_path(path) for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    line = _innermost_own(_FRAME.findall(node.meta.get("stack_trace") or ""))
    name = paths[-1] if paths and paths[-1] else node.name
    return f"{name!r} {line}".strip()


def place_of_error(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    return _innermost_own((frame.filename, frame.lineno) for frame in frames)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
