"""The devices. Calling this package, as `jitnn.devices()`, lists those of this machine."""

import sys
from types import ModuleType
from typing import Any


class _CallablePackage(ModuleType):
    """A function of the same name would be replaced whenever the package is first imported."""

    def __call__(self) -> Any:
        from jitnn.devices.listing import list_devices

        return list_devices()


sys.modules[__name__].__class__ = _CallablePackage
