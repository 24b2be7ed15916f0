"""The custom operators that stock LiteRT runs: MediaPipe's, and TensorFlow's audio features."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from jitnn import ops
from jitnn.frontends.operations.arguments import Ints, chosen, of_shape, one_int
from jitnn.frontends.operations.graph import Operand
from jitnn.frontends.operations.mappings import layers
from jitnn.ir import sizes
from jitnn.ir.dtypes import F32, F64, FLOATS, I32, Array
from jitnn.ir.errors import ShapeError, UnsupportedError
from jitnn.ops import Tensor
from jitnn.ops.fourier import fitted, fourier_transform
from jitnn.ops.rearranging import sliding_windows
from jitnn.ops.rules import at_least, of_rank

_MAX_FILTER_WEIGHTS = 1 << 24
_LEAST_ENERGY = 1e-12


def _check_tiling(size_h: int, size_w: int, stride_h: int, stride_w: int) -> None:
    at_least("the window", 1, size_h, size_w)
    if (size_h, size_w) != (stride_h, stride_w):
        raise UnsupportedError(f"its strides must equal its window, {size_h} x {size_w}")


def max_pool_with_places(
    x: Tensor,
    scheme: int,
    size_h: int,
    size_w: int,
    stride_h: int,
    stride_w: int,
    outputs: Sequence[Operand],
) -> list[Tensor]:
    """A place counts down each column of its window. It is an integer's bits, whatever its type."""
    _check_tiling(size_h, size_w, stride_h, stride_w)
    images, height, width, channels = of_rank("the input", x, 4).shape
    pads = chosen("padding", {layers.SAME: True, layers.VALID: False}, scheme)
    spare = [-n % size if pads else -(n % size) for n, size in ((height, size_h), (width, size_w))]
    sides = [(n // 2, n - n // 2) if pads else (0, n) for n in spare]
    x = ops.pad_from_edges(x, [(0, 0), *sides, (0, 0)], "edge")
    rows, columns = x.shape[1] // size_h, x.shape[2] // size_w
    x = x.reshape(images, rows, size_h, columns, size_w, channels).transpose(0, 1, 3, 5, 4, 2)
    windows = x.reshape(images, rows, columns, channels, size_w * size_h)
    places = ops.argmax(windows, -1).astype(I32)
    return [windows.max(-1), ops.bitcast(places, F32) if outputs[-1].dtype == F32 else places]


def max_unpool(
    x: Tensor, places: Tensor, scheme: int, size_h: int, size_w: int, stride_h: int, stride_w: int
) -> Tensor:
    _check_tiling(size_h, size_w, stride_h, stride_w)
    images, rows, columns, channels = of_rank("the input", x, 4).shape
    of_shape("the places", places, x.shape)
    places = ops.bitcast(places, I32) if places.dtype in FLOATS else places.astype(I32)
    own = ops.arange(size_h, dtype=I32)[:, None, None] + ops.arange(size_w, dtype=I32) * size_h
    spread = ops.where(
        ops.expand_dims(places, (2, 4)) == own[..., None], ops.expand_dims(x, (2, 4)), 0
    )
    return spread.reshape(images, rows * size_h, columns * size_w, channels)


def spectrogram(x: Tensor, window: int, stride: int, squared: bool = False) -> Tensor:
    """From [samples, channels] to [channels, frames, frequencies], under a periodic Hann window."""
    at_least("the window", 2, window)
    at_least("the stride", 1, stride)
    length = 1 << (window - 1).bit_length()
    taper = 0.5 - 0.5 * ops.cos(ops.arange(window, dtype=F64) * (math.tau / window))
    frames = sliding_windows(of_rank("the input", x, 2).T, 1, window, stride)
    padded = fitted(frames * taper.astype(x.dtype), length)
    real, imaginary = fourier_transform(padded, None, length // 2 + 1)
    power = real * real + imaginary * imaginary
    return power if squared else ops.sqrt(power)


def _mel_filters(bins: int, rate: int, bands: int, lowest: float, highest: float) -> Array:
    """Triangles that are evenly spaced in mels, as [bins, bands]."""
    step = rate / 2 / (bins - 1)
    position = np.arange(bins)
    low, high = np.log1p(np.array([lowest, highest]) / 700)
    places = (np.log1p(position * step / 700) - low) / (high - low) * (bands + 1)
    used = (position >= int(1.5 + lowest / step)) & (position <= int(highest / step))
    triangles: Array = np.maximum(1 - abs(places[:, None] - np.arange(1, bands + 1)), 0)
    return triangles * used[:, None]


def cepstrum(
    power: Tensor, rate: Ints, lowest: int, highest: int, bands: int, coefficients: int
) -> Tensor:
    bins, hertz = sizes.fixed(of_rank("the spectrogram", power, 3).shape[2]), one_int(rate)
    at_least("the sample rate and the counts", 1, hertz, bins - 1, bands, coefficients)
    if not 0 <= lowest < highest or coefficients > bands:
        raise ShapeError("it needs rising frequency limits, and no more coefficients than bands")
    if max(bins, bands) * bands > _MAX_FILTER_WEIGHTS:
        raise ShapeError(f"{bands} bands over {bins} frequencies are too many")
    filters = _mel_filters(bins, hertz, bands, lowest, highest)
    # A NaN at a frequency beyond the limits must not get in through its zero weights.
    power = ops.where(ops.constant(filters.any(1)), power, 0)
    energies = ops.sqrt(power) @ ops.constant(filters, power.dtype)
    angles = np.outer(np.arange(bands) + 0.5, np.arange(coefficients)) * (math.pi / bands)
    cosines = ops.constant(np.cos(angles) * math.sqrt(2 / bands), power.dtype)
    return ops.log(ops.maximum(energies, _LEAST_ENERGY)) @ cosines
