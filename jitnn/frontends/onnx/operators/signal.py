"""Fourier transforms and filter banks."""

from __future__ import annotations

from jitnn import ops
from jitnn.frontends.onnx.registry import operator
from jitnn.frontends.onnx.types import one_int, one_size, scalar
from jitnn.ir import sizes
from jitnn.ir.dtypes import F64, DType, compute_type
from jitnn.ir.errors import ShapeError
from jitnn.ops import Tensor, fourier
from jitnn.ops.rearranging import sliding_windows
from jitnn.ops.rules import axis_of, of_rank

_MEL_CORNER_HERTZ = 700


@operator("DFT")
def dft(
    x: Tensor,
    dft_length: Tensor | None = None,
    axis: Tensor | int = -2,
    *,
    inverse: int = 0,
    onesided: int,
) -> Tensor:
    along = axis_of(one_int(axis), x.ndim)
    if along == x.ndim - 1 or sizes.fixed(x.shape[-1]) not in (1, 2):
        raise ShapeError(f"the last axis of {x!r} must be the real and any imaginary part")
    parts = list(ops.moveaxis(ops.moveaxis(x.astype(compute_type(x.dtype)), along, -2), -1, 0))
    to_real = inverse and onesided
    length = 2 * (x.shape[along] - 1) if to_real else x.shape[along]
    length = sizes.dimension(length if dft_length is None else one_size(dft_length))
    real, *rest = (fourier.fitted(part, length) for part in parts)
    imaginary = rest[0] if rest else None
    if to_real:
        parts = [fourier.real_inverse_transform(real, imaginary, length) / length]
    elif inverse:
        parts = [part / length for part in fourier.inverse_transform(real, imaginary)]
    else:
        parts = [
            *fourier.fourier_transform(real, imaginary, length // 2 + 1 if onesided else length)
        ]
    return ops.moveaxis(ops.stack(parts, -1), -2, along).astype(x.dtype)


@operator("STFT")
def stft(
    signal: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int,
) -> Tensor:
    signal = signal[..., None] if signal.ndim == 2 else signal
    of_rank("the signal", signal, 3)
    length = signal.shape[1] if window is None else of_rank("the window", window, 1).shape[0]
    length = length if frame_length is None else one_size(frame_length)
    frames = sliding_windows(signal, 1, length, one_int(frame_step))
    return dft(frames if window is None else frames * window[:, None], onesided=onesided)


@operator("MelWeightMatrix")
def mel_weight_matrix(
    mel_bins: Tensor,
    dft_length: Tensor,
    sample_rate: Tensor,
    lowest: Tensor,
    highest: Tensor,
    *,
    output_datatype: DType,
) -> Tensor:
    corners, length = one_size(mel_bins) + 2, one_size(dft_length)
    low, high = (ops.log1p(scalar(x).astype(F64) / _MEL_CORNER_HERTZ) for x in (lowest, highest))
    hertz = ops.expm1(low + ops.arange(corners, dtype=F64) * (high - low) / corners)
    edges = ops.floor(hertz * _MEL_CORNER_HERTZ * (length + 1) / scalar(sample_rate).astype(F64))
    left, centre, right = edges[:-2], edges[1:-1], edges[2:]
    bins = ops.arange(length // 2 + 1, dtype=F64)[:, None]
    sides = ops.where(
        bins < centre, (bins - left) / (centre - left), (right - bins) / (right - centre)
    )
    weights = ops.where((bins > left) & (bins < right), sides, 0)
    return ops.where(bins == centre, 1, weights).astype(output_datatype)
