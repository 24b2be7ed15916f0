"""An inference engine that fuses models into CUDA and CPU kernels you can read."""

from jitnn import ops
from jitnn.api import compile, jit
from jitnn.engine import Engine
from jitnn.ir.errors import (
    DeviceError,
    InputError,
    JitnnError,
    ModelError,
    OptionError,
    ShapeError,
    UnsupportedError,
)

__all__ = [
    "DeviceError",
    "Engine",
    "InputError",
    "JitnnError",
    "ModelError",
    "OptionError",
    "ShapeError",
    "UnsupportedError",
    "compile",
    "jit",
    "ops",
]
