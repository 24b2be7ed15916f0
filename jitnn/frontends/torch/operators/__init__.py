"""Importing this fills the table of operators."""

from jitnn.frontends.torch.operators import (  # noqa: F401
    arithmetic,
    attention,
    complex_numbers,
    fourier,
    indexing,
    layers,
    matrices,
    ordering,
    pooling,
    quantization,
    recurrent,
    reductions,
    resizing,
    shapes,
)
