"""The roles of parameter tensors, in the order of their codes.

A line has an operation and its parameters, as `NAME:kind`, or `NAME=argument:kind` where the
mapping does not call it `name`. The kinds are in `_KINDS`. A list may be followed by its length.
"""

from __future__ import annotations

from enum import IntEnum
from typing import Any, NamedTuple

from jitnn.frontends.operations.mappings.arithmetic import RELU, RELU6
from jitnn.frontends.operations.status import NNRT
from jitnn.ir.dtypes import Array

_POOL = "KERNEL_SIZE:I2 STRIDE=strides:I2 PAD_MODE:i PAD:I4 ACTIVATION_TYPE:a"
_REDUCE = "REDUCE_TO_END:b COEFF:f"
_LINES = f"""
ADD ACTIVATIONTYPE:a
AVG_POOL {_POOL}
BATCH_NORM EPSILON:f
BATCH_TO_SPACE_ND BLOCKSIZE=block:I2 CROPS:I4
CONCAT AXIS:i
CONV2D STRIDES:I2 PAD:I4 DILATION:I2 PAD_MODE:i ACTIVATION_TYPE:a GROUP=groups:i
CONV2D_TRANSPOSE STRIDES:I2 PAD:I4 DILATION:I2 OUTPUT_PADDINGS=extra:I2 PAD_MODE:i
CONV2D_TRANSPOSE ACTIVATION_TYPE:a GROUP=groups:i
DEPTHWISE_CONV2D_NATIVE STRIDES:I2 PAD:I4 DILATION:I2 PAD_MODE:i ACTIVATION_TYPE:a
DIV ACTIVATIONTYPE:a
ELTWISE MODE:i
FULL_CONNECTION AXIS:i ACTIVATIONTYPE:a
MATMUL TRANSPOSE_A:b TRANSPOSE_B:b ACTIVATION_TYPE:a
MAX_POOL {_POOL}
MUL ACTIVATION_TYPE:a
ONE_HOT AXIS:i
PAD CONSTANT_VALUE=value:n
SCALE ACTIVATIONTYPE:a AXIS:i
SOFTMAX AXIS:i
SPACE_TO_BATCH_ND BLOCK_SHAPE=block:I2 PADDINGS=pads:I4
SPLIT AXIS:i OUTPUT_NUM=count:i SIZE_SPLITS=lengths:I
SQUEEZE AXIS=axes:I
STACK AXIS:i
STRIDED_SLICE BEGIN_MASK:i END_MASK:i ELLIPSIS_MASK:i NEW_AXIS_MASK:i SHRINK_AXIS_MASK=shrink_mask:i
SUB ACTIVATIONTYPE:a
REDUCE_MEAN KEEP_DIMS:b
RESIZE_BILINEAR NEW_HEIGHT:i NEW_WIDTH:i PRESERVE_ASPECT_RATIO:b COORDINATE_TRANSFORM_MODE=mode:i
RESIZE_BILINEAR EXCLUDE_OUTSIDE=:i
LAYER_NORM BEGIN_NORM_AXIS:i EPSILON:f BEGIN_PARAM_AXIS=:i ELEMENTWISE_AFFINE:b
REDUCE_PROD KEEP_DIMS:b
REDUCE_ALL KEEP_DIMS:b
QUANT_DTYPE_CAST SRC_T=:i DST_T=:i
TOP_K SORTED=descending:b
ARG_MAX AXIS:i KEEPDIMS=keep_dims:b
UNSQUEEZE AXIS:I
UNSTACK AXIS:i
FLATTEN AXIS:i
DEPTH_TO_SPACE BLOCK_SIZE=block:i MODE:i
RANGE START:n LIMIT:n DELTA:n
CONSTANT_OF_SHAPE DATA_TYPE=:i VALUE:n
BROADCAST_TO SHAPE:I
INSTANCE_NORM EPSILON:f
EXP BASE:f SCALE:f SHIFT:f
LEAKY_RELU NEGATIVE_SLOPE=slope:f
LSTM BIDIRECTIONAL:b HAS_BIAS:b INPUT_SIZE=:i HIDDEN_SIZE=:i NUM_LAYERS:i NUM_DIRECTIONS=:i
LSTM DROPOUT=:f ZONEOUT_CELL:f ZONEOUT_HIDDEN:f PROJ_SIZE:i
CLIP MAX=high:n MIN=low:n
ALL KEEP_DIMS:b
ASSERT SUMMARIZE:i
POW SCALE:f SHIFT:f
AVG_POOL ROUND_MODE:i GLOBAL=whole:b
FULL_CONNECTION HAS_BIAS=:b USE_AXIS:b
GELU APPROXIMATE:b
MAX_POOL ROUND_MODE:i GLOBAL=whole:b
PAD PADDING_MODE=mode:i
REDUCE_MEAN {_REDUCE}
REDUCE_PROD {_REDUCE}
REDUCE_ALL REDUCE_TO_END:b COEFF=:f
TOP_K AXIS:i
ARG_MAX TOP_K:i OUT_MAX_VALUE:b
QUANT_DTYPE_CAST AXIS=:i
SLICE AXES:I
TILE DIMS:I
CROP AXIS:i OFFSET:I
DETECTION_POST_PROCESS INPUT_SIZE=:i SCALE=divisors:F4 NMS_IOU_THRESHOLD=iou:f
DETECTION_POST_PROCESS NMS_SCORE_THRESHOLD=least_score:f MAX_DETECTIONS=most:i
DETECTION_POST_PROCESS DETECTIONS_PER_CLASS=most_per_class:i
DETECTION_POST_PROCESS MAX_CLASSES_PER_DETECTION=classes_per_box:i NUM_CLASSES=classes:i
DETECTION_POST_PROCESS USE_REGULAR_NMS=per_class:b OUT_QUANTIZED=:b
L2_NORMALIZE AXIS:I EPSILON:f ACTIVATION_TYPE:a
LOG_SOFTMAX AXIS:i
LRN DEPTH_RADIUS=radius:i BIAS:f ALPHA:f BETA:f NORM_REGION=region:i
SPACE_TO_DEPTH BLOCK_SIZE=block:i
REDUCE_MAX KEEP_DIMS:b {_REDUCE}
REDUCE_MIN KEEP_DIMS:b {_REDUCE}
REDUCE_SUM KEEP_DIMS:b {_REDUCE}
REDUCE_L2 KEEP_DIMS:b {_REDUCE}
"""
_KINDS = {
    "a": ("iu", "an activation: 0, 1 or 2"),
    "b": ("b", "a bool"),
    "f": ("f", "a float"),
    "i": ("iu", "an integer"),
    "n": ("iuf", "a number"),
    "F": ("f", "floats"),
    "I": ("iu", "integers"),
}
"""NumPy's letters for the types that each takes, and how messages name it."""
_ACTIVATIONS = (0, RELU, RELU6)


class Parameter(NamedTuple):
    operation: str
    argument: str
    """Empty where the tensors themselves say the same, or it changes no result."""
    kind: str
    length: int | None

    def read(self, place: str, value: Array) -> Any:
        letters, rule = _KINDS[self.kind]
        entries = value.ravel().tolist()
        fits = value.dtype.kind in letters and self.length in (None, len(entries))
        fits = fits and (self.kind != "a" or 0 <= entries[0] < len(_ACTIVATIONS))
        count = f"{self.length} " if self.kind.isupper() and self.length else ""
        NNRT.require(fits, f"{place} must be {count}{rule}, not {value.dtype} {entries}")
        if self.kind.isupper():
            return entries
        return _ACTIVATIONS[entries[0]] if self.kind == "a" else entries[0]


def _parsed(operation: str, word: str) -> tuple[str, Parameter]:
    names, _, code = word.partition(":")
    name, renamed, argument = names.partition("=")
    kind, length = code[0], int(code[1:]) if code[1:] else None if code.isupper() else 1
    argument = "act" if kind == "a" else argument if renamed else name.lower()
    return f"{operation}_{name}", Parameter(operation, argument, kind, length)


PARAMETERS = dict(
    _parsed(line.split()[0], word) for line in _LINES.splitlines() for word in line.split()[1:]
)
TensorType = IntEnum("TensorType", ["TENSOR", *PARAMETERS], start=0, module=__name__)  # type: ignore[misc]
