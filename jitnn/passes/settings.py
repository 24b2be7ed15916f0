"""What steers the passes, and the names of those that a user may turn off."""

from __future__ import annotations

from typing import NamedTuple

OPTIONAL_PASSES = {
    "constant_matmuls": "A matmul of two constants is computed once, unless they are very large.",
    "integer_moves": "Quantised tensors are reshaped, pooled and concatenated as integers.",
    "integer_matmul": "Matmuls of dequantised operands run on integers.",
    "batch_norm_folding": "Scales and shifts after a convolution move into its weights.",
    "composites": "Norms, softmax and GELU are recognised in any spelling.",
    "group_norms": "On the CPU, a group norm is worked out from each channel's statistics.",
    "attention": "A matmul, a softmax and a matmul become one kernel that stores no scores.",
    "float8_matmul": "Matmuls of dequantised float8 operands run on float8.",
    "sibling_matmuls": "Matmuls of one input, such as Q, K and V, become one.",
    "norm_folding": "A norm moves into the matmuls on either side.",
    "channels_last": "A large input image is copied to the layout that convolutions read best.",
    "row_major_reshapes": "On the CPU, a reshape that mixes up memory's order reads a copy.",
    "epilogues": "A matmul, convolution, attention or pooling kernel applies what follows it.",
    "prologues": "Such a kernel computes its operands as it loads them.",
    "reductions": "A reduction shares a kernel with the operations on the same rows.",
    "elementwise": "Elementwise operations share a kernel.",
    "views": "Transposes, slices and broadcasts are index arithmetic, not copies.",
    "concats": "Kernels write their results straight into a concatenation.",
    "gated_matmuls": "Two few-row matmuls of one input, such as gate and up, share a launch.",
    "matmul_sums": "Matmuls whose results are only added share a launch.",
    "matmul_chains": "Back-to-back narrow matmuls share a launch.",
    "qkv_attention": "Attention shares a launch with the matmul that gives Q, K and V.",
    "cache_append": "A few-row matmul also rotates its keys and appends them to the cache.",
}
"""From "epilogues" to "concats", they are rules of the pass that groups values into kernels."""


class Settings(NamedTuple):
    """The options of the same names, and what the passes need to know of the target."""

    fuse: bool = True
    without: frozenset[str] = frozenset()
    split_at: frozenset[str] = frozenset()
    precision: str | None = None
    weights: str | None = None
    keep_wide: frozenset[str] = frozenset()
    memory_limit: int | None = None
    is_gpu: bool = False
    has_float8: bool = False

    def runs(self, name: str) -> bool:
        return name not in OPTIONAL_PASSES or (self.fuse and name not in self.without)
