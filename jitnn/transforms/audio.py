"""Transforms from audio samples, as floats or int16, to [batch, frequencies, frames]."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from jitnn import ops
from jitnn.ir import sizes
from jitnn.ir.dtypes import F32, I16, Array
from jitnn.ir.errors import ShapeError
from jitnn.ops import Tensor
from jitnn.ops.fourier import fitted, fourier_transform
from jitnn.ops.rearranging import sliding_windows
from jitnn.transforms.base import Transform
from jitnn.transforms.parameters import COUNT, POSITIVE, Interval, Values

_SLANEY_KNEE_HERTZ, _SLANEY_KNEE_MELS = 1000, 15
_SLANEY_LOG_STEP = math.log(6.4) / 27
_HTK_CORNER_HERTZ = 700


@dataclass(frozen=True)
class Spectrogram(Transform):
    """Magnitudes to a `power`, under a periodic Hann window. `center` mirrors the signal's ends."""

    on_audio = True

    n_fft: int = 400
    hop_length: int = 160
    power: float = 2
    center: bool = True

    def __post_init__(self) -> None:
        self.check("n_fft", Interval(2, whole=True))
        self.check("hop_length", COUNT)
        self.check("power", POSITIVE)
        self.require("center", isinstance(self.center, bool), "True or False")

    def apply(self, x: Tensor, values: Values) -> Tensor:
        return self._by_frame(x).mT

    def _by_frame(self, x: Tensor) -> Tensor:
        x = x.astype(F32) / 2**15 if x.dtype == I16 else x.astype(F32)
        x = ops.pad_from_edges(x, [(0, 0), [self.n_fft // 2 * self.center] * 2], "reflect")
        if sizes.less(x.shape[1], self.n_fft):
            raise ShapeError(f"{x!r} is shorter than one frame of {self.n_fft} samples")
        window = ops.constant(np.hanning(self.n_fft + 1)[:-1], F32)
        frames = sliding_windows(x, 1, self.n_fft, self.hop_length) * window
        real, imaginary = fourier_transform(frames, None, self.n_fft // 2 + 1)
        return (real * real + imaginary * imaginary) ** (self.power / 2)


@dataclass(frozen=True, kw_only=True)
class LogMel(Spectrogram):
    """log10 of triangular bands. Slaney's have equal areas, and HTK's equal heights."""

    sample_rate: int = 16000
    n_mels: int = 80
    f_min: float = 0
    f_max: float | None = None
    scale: str = "slaney"
    floor: float = 1e-10

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check("sample_rate", COUNT)
        self.check("n_mels", COUNT)
        self.check("f_min", Interval(0))
        self.require("f_min", self.f_min < self.sample_rate / 2, "below half the sample rate")
        if self.f_max is not None:
            self.check("f_max", Interval(self.f_min, self.sample_rate / 2, above=True))
        self.require("scale", self.scale in ("slaney", "htk"), "'slaney' or 'htk'")
        self.check("floor", POSITIVE)

    def apply(self, x: Tensor, values: Values) -> Tensor:
        energies = self._by_frame(x) @ ops.constant(self._bands(), F32)
        return (ops.log(ops.maximum(energies, self.floor)) / math.log(10)).mT

    def _bands(self) -> Array:
        """[frequency, band]."""
        ends = np.array([self.f_min, self.f_max or self.sample_rate / 2])
        if self.scale == "htk":
            mels = np.log1p(ends / _HTK_CORNER_HERTZ)
            steps = np.linspace(mels[0], mels[1], self.n_mels + 2)
            corners = np.expm1(steps) * _HTK_CORNER_HERTZ
        else:
            # Linear up to the knee and logarithmic beyond, with the knee as the unit.
            slope, ends = _SLANEY_LOG_STEP * _SLANEY_KNEE_MELS, ends / _SLANEY_KNEE_HERTZ
            mels = np.minimum(ends, 1) + np.log(np.maximum(ends, 1)) / slope
            steps = np.linspace(mels[0], mels[1], self.n_mels + 2)
            corners = np.where(steps < 1, steps, np.exp((steps - 1) * slope)) * _SLANEY_KNEE_HERTZ
        hertz = np.fft.rfftfreq(self.n_fft, 1 / self.sample_rate)
        bands = [np.interp(hertz, corners[n : n + 3], [0, 1, 0]) for n in range(self.n_mels)]
        heights = 1 if self.scale == "htk" else 2 / (corners[2:] - corners[:-2])
        return np.asarray(np.stack(bands, 1) * heights)


@dataclass(frozen=True, kw_only=True)
class WhisperLogMel(LogMel):
    """Whisper's features: padded or cut to `seconds`, limited to 80 dB, and scaled to about 1."""

    seconds: int = 30

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check("seconds", COUNT)

    def apply(self, x: Tensor, values: Values) -> Tensor:
        length = self.seconds * self.sample_rate
        x = fitted(x, length).reshape(x.shape[0], length)
        logs = super().apply(x, values)[..., :-1]
        return (ops.maximum(logs, logs.max((1, 2), keepdims=True) - 8) + 4) / 4
