"""TFLite's operators, as mappings with names for their inputs and options."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jitnn import ops
from jitnn.frontends.operations import interpreter
from jitnn.frontends.operations.mappings import (
    arithmetic,
    detection,
    hashing,
    layers,
    movement,
    recurrent,
)
from jitnn.frontends.tflite import adapters, custom
from jitnn.ops.elementwise import elu
from jitnn.ops.reductions import truncated_mean
from jitnn.ops.special import mod_from_fmod

Function = Callable[..., Any]


class Builtin(NamedTuple):
    mapping: Function
    inputs: str
    """`name?` is optional, `name*3` a list of three, and `name*` a list of the rest."""
    options: Mapping[str, str]
    """The argument that each field of the options gives. A field with none must be unset."""
    fixed: Mapping[str, Any]
    carried: str = ""
    """The input that it updates for the next call. The mapping gives that after its output."""
    is_struct: bool = False
    """Whether a custom operator's options are int32s in the order listed, and no FlexBuffer."""


def _op(mapping: Function, inputs: str, options: str = "", **fixed: Any) -> Builtin:
    pairs = (word.partition("=")[::2] for word in options.split())
    return Builtin(mapping, inputs, dict(pairs), fixed)


_ACT = "FusedActivationFunction=act"
_SLIDING = f"Padding=scheme StrideW=stride_w StrideH=stride_h {_ACT}"
_CONV = f"{_SLIDING} DilationWFactor=dilation_w DilationHFactor=dilation_h"
_CONV_3D = f"{_CONV} StrideD=stride_d DilationDFactor=dilation_d"
_CLIPS = f"{_ACT} CellClip=cell_clip ProjClip=projection_clip"
_BOTH_WAYS = "TimeMajor=time_major MergeOutputs=merge"
_LSTM = "x cell*17 states*2 norms*4?"
_BOXES = "boxes scores most iou least_score"
_RESIZE = "AlignCorners=align_corners HalfPixelCenters=half_pixel"
_UNARY: dict[str, Function] = {
    "ABS": ops.abs,
    "CEIL": ops.ceil,
    "COS": ops.cos,
    "ELU": elu,
    "EXP": ops.exp,
    "FLOOR": ops.floor,
    "HARD_SWISH": arithmetic.hard_swish,
    "LOG": ops.log,
    "LOGICAL_NOT": ops.bitwise_not,
    "LOGISTIC": ops.sigmoid,
    "LOG_SOFTMAX": ops.log_softmax,
    "NEG": ops.negative,
    "RELU": ops.relu,
    "RELU6": lambda x: ops.clip(x, 0, 6),
    "RELU_0_TO_1": lambda x: ops.clip(x, 0, 1),
    "RELU_N1_TO_1": lambda x: ops.clip(x, -1, 1),
    "ROUND": ops.round,
    "RSQRT": ops.rsqrt,
    "SIGN": ops.sign,
    "SIN": ops.sin,
    "SQRT": ops.sqrt,
    "SQUARE": ops.square,
    "TANH": ops.tanh,
    "WHERE": lambda x: ops.nonzero(x).T,
    "ZEROS_LIKE": lambda x: ops.zeros(x.shape, x.dtype),
}
_BINARY: dict[str, Function] = {
    "ATAN2": ops.atan2,
    "BITWISE_XOR": ops.bitwise_xor,
    "EQUAL": ops.equal,
    "FLOOR_DIV": adapters.floor_divide,
    "FLOOR_MOD": mod_from_fmod,
    "GREATER": ops.greater,
    "GREATER_EQUAL": ops.greater_equal,
    "LESS": ops.less,
    "LESS_EQUAL": ops.less_equal,
    "LOGICAL_AND": ops.bitwise_and,
    "LOGICAL_OR": ops.bitwise_or,
    "MAXIMUM": lambda a, b: ops.where(a > b, a, b),
    "MINIMUM": lambda a, b: ops.where(a < b, a, b),
    "NOT_EQUAL": ops.not_equal,
    "POW": ops.power,
    "PRELU": ops.leaky_relu,
    "RIGHT_SHIFT": ops.right_shift,
    "SQUARED_DIFFERENCE": arithmetic.squared_difference,
}
_FUSED = {"ADD": ops.add, "DIV": ops.divide, "MUL": ops.multiply, "SUB": ops.subtract}
_REDUCTIONS: dict[str, Function] = {
    "MEAN": truncated_mean,
    "REDUCE_ALL": ops.all,
    "REDUCE_ANY": ops.any,
    "REDUCE_MAX": ops.max,
    "REDUCE_MIN": ops.min,
    "REDUCE_PROD": ops.prod,
    "SUM": ops.sum,
}
_POOLS: dict[str, Function] = {
    "AVERAGE_POOL_2D": ops.average_pool,
    "L2_POOL_2D": layers.l2_pool,
    "MAX_POOL_2D": ops.max_pool,
}


def _family(functions: Mapping[str, Function], *shared: Any) -> dict[str, Builtin]:
    return {name: _op(*shared, function=function) for name, function in functions.items()}


BUILTINS: dict[str, Builtin] = {
    **_family(_UNARY, arithmetic.unary, "x"),
    **_family(_BINARY, arithmetic.binary, "a b"),
    **_family(_FUSED, arithmetic.binary, "a b", _ACT),
    **_family(_REDUCTIONS, arithmetic.reduce, "x axes", "KeepDims=keep"),
    **_family(_POOLS, layers.pool, "x", f"{_SLIDING} FilterWidth=size_w FilterHeight=size_h"),
    "ARG_MAX": _op(adapters.arg_extreme, "x axis", largest=True),
    "ARG_MIN": _op(adapters.arg_extreme, "x axis", largest=False),
    **{
        f"UNSORTED_SEGMENT_{name}": _op(adapters.segments, "x ids count", combine=combine)
        for name, combine in {"MAX": "max", "MIN": "min", "PROD": "mul", "SUM": "add"}.items()
    },
    "ADD_N": _op(adapters.add_all, "parts*"),
    "BATCH_MATMUL": _op(layers.matmul, "a b", "AdjX=transpose_a AdjY=transpose_b"),
    "BATCH_TO_SPACE_ND": _op(movement.batch_to_space, "x block crops"),
    "BIDIRECTIONAL_SEQUENCE_LSTM": _op(
        recurrent.bidirectional_lstm,
        "x cells*34 states*4 aux? aux_weights*8",
        f"{_CLIPS} {_BOTH_WAYS}",
        aux=None,
    ),
    "BIDIRECTIONAL_SEQUENCE_RNN": _op(
        recurrent.bidirectional_rnn,
        "x cells*8 aux? aux_weights*2",
        f"{_ACT} {_BOTH_WAYS}",
        aux=None,
    ),
    "BITCAST": _op(adapters.bitcast, "x"),
    "BROADCAST_ARGS": _op(adapters.broadcast_shapes, "a b"),
    "BROADCAST_TO": _op(movement.broadcast_to, "x shape"),
    "BUCKETIZE": _op(adapters.bucketize, "x", "Boundaries=boundaries"),
    "CAST": _op(arithmetic.cast, "x"),
    "COMPLEX_ABS": _op(adapters.magnitude, "z"),
    "CONCATENATION": _op(movement.concat, "parts*", "Axis=axis FusedActivationFunction", axis=0),
    "CONV_2D": _op(layers.conv, "x weight bias?", _CONV, groups=None),
    "CONV_3D": _op(adapters.conv_3d, "x weight bias?", _CONV_3D),
    "CONV_3D_TRANSPOSE": _op(adapters.transpose_conv_3d, "shape weight x bias?", _CONV_3D),
    "CUMSUM": _op(adapters.cumsum, "x axis", "Exclusive=exclusive Reverse=reverse"),
    "DENSIFY": _op(movement.identity, "x"),
    "DEPTHWISE_CONV_2D": _op(layers.depthwise_conv, "x weight bias?", _CONV),
    "DEPTH_TO_SPACE": _op(movement.depth_to_space, "x", "BlockSize=block"),
    "DEQUANTIZE": _op(movement.identity, "x"),
    "DYNAMIC_UPDATE_SLICE": _op(adapters.update_slice, "x update starts"),
    "EMBEDDING_LOOKUP": _op(movement.gather, "indices x"),
    "EXPAND_DIMS": _op(movement.expand_dims, "x axis"),
    "FILL": _op(movement.fill, "shape value"),
    "FULLY_CONNECTED": _op(
        layers.fully_connected, "x weight bias?", f"{_ACT} KeepNumDims=keep_rank WeightsFormat"
    ),
    "GATHER": _op(movement.gather, "x indices", "Axis=axis BatchDims=batch_dims"),
    "GATHER_ND": _op(movement.gather_nd, "x indices"),
    "GELU": _op(arithmetic.gelu, "x", "Approximate=approximate"),
    "HASHTABLE_LOOKUP": _op(movement.hashtable_lookup, "queries keys x"),
    "IF": _op(
        interpreter.branch, "condition values*", "ThenSubgraphIndex=models ElseSubgraphIndex=models"
    ),
    "IMAG": _op(adapters.imaginary_part, "z"),
    "L2_NORMALIZATION": _op(arithmetic.l2_normalize, "x", _ACT),
    "LEAKY_RELU": _op(ops.leaky_relu, "x", "Alpha=slope"),
    "LOCAL_RESPONSE_NORMALIZATION": _op(
        arithmetic.local_response, "x", "Radius=radius Bias=bias Alpha=alpha Beta=beta"
    ),
    "LSH_PROJECTION": _op(hashing.lsh_projection, "seeds x weights?", "Type=kind"),
    "LSTM": _op(adapters.lstm, _LSTM, f"{_CLIPS} KernelType")._replace(carried="states"),
    "MATRIX_DIAG": _op(adapters.diagonal_matrix, "diagonal"),
    "MATRIX_SET_DIAG": _op(adapters.set_diagonal, "x diagonal"),
    "MIRROR_PAD": _op(movement.mirror_pad, "x pads", "Mode=mode", mode=0),
    "NON_MAX_SUPPRESSION_V4": _op(adapters.suppress_boxes, _BOXES),
    "NON_MAX_SUPPRESSION_V5": _op(adapters.suppress_boxes, f"{_BOXES} sigma"),
    "ONE_HOT": _op(movement.one_hot, "indices depth on off", "Axis=axis"),
    "PACK": _op(movement.stack, "parts*", "Axis=axis", axis=0),
    "PAD": _op(movement.pad, "x pads"),
    "PADV2": _op(movement.pad, "x pads value"),
    "QUANTIZE": _op(movement.identity, "x"),
    "RANGE": _op(movement.arange, "start limit delta"),
    "RANK": _op(movement.rank, "x"),
    "REAL": _op(adapters.real_part, "z"),
    "RESHAPE": _op(movement.reshape, "x shape?", "NewShape=shape"),
    "RESIZE_BILINEAR": _op(adapters.resize_bilinear, "x size", _RESIZE),
    "RESIZE_NEAREST_NEIGHBOR": _op(
        adapters.resize, "x size", _RESIZE, function=layers.resize_nearest
    ),
    "REVERSE_SEQUENCE": _op(adapters.reverse_sequences, "x lengths", "SeqDim=time BatchDim=batch"),
    "REVERSE_V2": _op(movement.reverse, "x axes"),
    "RFFT2D": _op(adapters.real_fourier_2d, "x lengths"),
    "RNN": _op(adapters.rnn, "x weights*3 state", _ACT)._replace(carried="state"),
    "SCATTER_ND": _op(movement.scatter_nd, "indices updates shape"),
    "SEGMENT_SUM": _op(adapters.segments, "x ids", combine="add"),
    "SELECT": _op(arithmetic.select_rows, "condition a b"),
    "SELECT_V2": _op(arithmetic.select, "condition a b"),
    "SHAPE": _op(movement.shape_of, "x"),
    "SLICE": _op(movement.window, "x begin size"),
    "SOFTMAX": _op(arithmetic.softmax, "x", "Beta=beta"),
    "SPACE_TO_BATCH_ND": _op(movement.space_to_batch, "x block pads"),
    "SPACE_TO_DEPTH": _op(movement.space_to_depth, "x", "BlockSize=block"),
    "SPARSE_TO_DENSE": _op(movement.sparse_to_dense, "indices shape values default"),
    "SPLIT": _op(movement.split, "axis x"),
    "SPLIT_V": _op(movement.split, "x lengths axis"),
    "SQUEEZE": _op(movement.squeeze, "x", "SqueezeDims=axes"),
    "STABLEHLO_COMPOSITE": _op(interpreter.invoke, "values*", "DecompositionSubgraphIndex=models"),
    "STRIDED_SLICE": _op(
        movement.strided_slice,
        "x begin end strides",
        "BeginMask=begin_mask EndMask=end_mask EllipsisMask=ellipsis_mask "
        "NewAxisMask=new_axis_mask ShrinkAxisMask=shrink_mask Offset=end_is_length",
    ),
    "SVDF": _op(adapters.svdf, "x features times offset? state", f"{_ACT} Rank=rank")._replace(
        carried="state"
    ),
    "TILE": _op(movement.tile, "x multiples"),
    "TOPK_V2": _op(adapters.top_k, "x k"),
    "TRANSPOSE": _op(movement.transpose, "x order"),
    "TRANSPOSE_CONV": _op(layers.transpose_conv, "shape weight x bias?", _SLIDING),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _op(
        adapters.sequence_lstm, _LSTM, f"{_CLIPS} TimeMajor=time_major DiagonalRecurrentTensors"
    ),
    "UNIDIRECTIONAL_SEQUENCE_RNN": _op(
        recurrent.sequence_rnn, "x cell*4", f"{_ACT} TimeMajor=time_major"
    ),
    "UNIQUE": _op(adapters.unique, "x"),
    "UNPACK": _op(movement.unstack, "x", "Axis=axis", axis=0),
    "WHILE": _op(
        interpreter.loop,
        "values*",
        "CondSubgraphIndex=models BodySubgraphIndex=models",
        has_call_timeout=False,
    ),
}
COMPLEX_CASTS = {(True, False): BUILTINS["REAL"], (False, True): _op(adapters.as_complex, "z")}
"""By whether the input and the output are complex."""
TAKING_COMPLEX = ("CAST", "COMPLEX_ABS", "IMAG", "REAL", "RFFT2D", "SHAPE")
"""Besides those that only move data."""
_STRIDES = "padding=scheme stride_width=stride_w stride_height=stride_h"
_POOLING = f"{_STRIDES} filter_width=size_w filter_height=size_h activation"
CUSTOM: dict[str, Builtin] = {
    "TFLite_Detection_PostProcess": _op(
        detection.ssd_detections,
        "deltas scores anchors",
        "y_scale=divisors x_scale=divisors h_scale=divisors w_scale=divisors num_classes=classes "
        "use_regular_nms=per_class max_detections=most max_classes_per_detection=classes_per_box "
        "detections_per_class=most_per_class nms_score_threshold=least_score nms_iou_threshold=iou",
    ),
    "Convolution2DTransposeBias": _op(layers.transpose_conv, "x weight bias?", _STRIDES)._replace(
        is_struct=True
    ),
    "MaxPoolingWithArgmax2D": _op(custom.max_pool_with_places, "x", _POOLING)._replace(
        is_struct=True
    ),
    "MaxUnpooling2D": _op(custom.max_unpool, "x places", _POOLING)._replace(is_struct=True),
    "AudioSpectrogram": _op(
        custom.spectrogram, "x", "window_size=window stride=stride magnitude_squared=squared"
    ),
    "Mfcc": _op(
        custom.cepstrum,
        "power rate",
        "lower_frequency_limit=lowest upper_frequency_limit=highest "
        "filterbank_channel_count=bands dct_coefficient_count=coefficients",
    ),
}
