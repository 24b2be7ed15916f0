"""An inference engine that fuses models into CUDA and CPU kernels you can read."""

import importlib
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from jitnn.ir.errors import (
    DeviceError,
    InputError,
    JitnnError,
    ModelError,
    OptionError,
    ShapeError,
    UnsupportedError,
)
from jitnn.support.garbage import collecting_rarely

if TYPE_CHECKING:
    from jitnn import ops, transforms
    from jitnn.decoding import Decoder
    from jitnn.devices.listing import list_devices as devices
    from jitnn.engine.api import compile
    from jitnn.engine.batching import ByLength
    from jitnn.engine.engine import Engine
    from jitnn.engine.jit import jit
    from jitnn.engine.user_ops import elementwise
    from jitnn.interop.accelerating import accelerate
    from jitnn.interop.lifecycle.compilation import Compilation
    from jitnn.interop.lifecycle.executor import Executor
    from jitnn.saved import load

__all__ = [
    "ByLength",
    "Compilation",
    "Decoder",
    "DeviceError",
    "Engine",
    "Executor",
    "InputError",
    "JitnnError",
    "ModelError",
    "OptionError",
    "ShapeError",
    "UnsupportedError",
    "accelerate",
    "compile",
    "devices",
    "elementwise",
    "jit",
    "load",
    "ops",
    "transforms",
]

_HOMES = {
    "ByLength": "engine.batching",
    "Compilation": "interop.lifecycle.compilation",
    "Engine": "engine.engine",
    "Executor": "interop.lifecycle.executor",
    "accelerate": "interop.accelerating",
    "compile": "engine.api",
    "jit": "engine.jit",
    "Decoder": "decoding",
    "load": "saved",
    "elementwise": "engine.user_ops",
}


def _import_on_first_use(name: str) -> Any:
    """Keeps `import jitnn` and `jitnn --help` quick. Any submodule is an attribute, too."""
    if name in _HOMES:
        with collecting_rarely():
            globals()[name] = getattr(importlib.import_module(f"jitnn.{_HOMES[name]}"), name)
        return globals()[name]
    if name.isidentifier() and not name.startswith("_") and find_spec(f"jitnn.{name}"):
        return importlib.import_module(f"jitnn.{name}")
    raise AttributeError(f"module 'jitnn' has no attribute {name!r}")


if not TYPE_CHECKING:  # A type checker would accept every misspelt name.
    __getattr__ = _import_on_first_use


def __dir__() -> list[str]:
    return __all__
