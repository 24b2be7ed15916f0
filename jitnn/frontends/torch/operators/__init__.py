"""Importing this fills the table of operators."""

from jitnn.frontends.torch.operators import (
    arithmetic,
    attention,
    indexing,
    layers,
    pooling,
    reductions,
    shapes,
)

__all__ = ["arithmetic", "attention", "indexing", "layers", "pooling", "reductions", "shapes"]
