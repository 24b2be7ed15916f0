"""An engine's counters."""

from dataclasses import dataclass


@dataclass
class Stats:
    kernels_compiled: int = 0
    """Kernels that no cache had."""
    peak_device_bytes: int = 0
    bytes_to_device: int = 0
    bytes_to_host: int = 0
