"""The mappings of ONNX's operators onto `jitnn.ops`, one file for each family."""

from jitnn.frontends.onnx.operators import (  # noqa: F401
    arithmetic,
    attention,
    casts,
    convolution,
    creation,
    indexing,
    norms,
    products,
    reductions,
    shapes,
)
