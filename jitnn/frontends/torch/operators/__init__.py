"""Importing this fills the table of operators."""

from jitnn.frontends.torch.operators import arithmetic, indexing, layers, reductions, shapes

__all__ = ["arithmetic", "indexing", "layers", "reductions", "shapes"]
