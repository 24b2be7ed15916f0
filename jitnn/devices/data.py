"""Where the hand-written CUDA headers, the emulator's C++ and the CPU's thread pool lie."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
_INSTALLED, _IN_A_CHECKOUT = _PACKAGE / "_kernels", _PACKAGE.parent / "kernels"

KERNELS = _INSTALLED if _INSTALLED.is_dir() else _IN_A_CHECKOUT
