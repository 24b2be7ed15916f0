"""Steps that prepare images and audio, compiled into the same plan as the model."""

from jitnn.transforms.audio import LogMel, Spectrogram, WhisperLogMel
from jitnn.transforms.base import Compose, Transform
from jitnn.transforms.geometry import (
    Affine,
    CenterCrop,
    Crop,
    HorizontalFlip,
    Pad,
    Resize,
    Rotate,
    VerticalFlip,
)
from jitnn.transforms.parameters import Chance, Given, Uniform
from jitnn.transforms.pixels import (
    GaussianBlur,
    Grayscale,
    Normalize,
    Posterize,
    Rescale,
    Solarize,
    SwapRedBlue,
    ToChannelsFirst,
    ToRGB,
)
from jitnn.transforms.processors import from_processor

__all__ = [
    "Affine",
    "CenterCrop",
    "Chance",
    "Compose",
    "Crop",
    "GaussianBlur",
    "Given",
    "Grayscale",
    "HorizontalFlip",
    "LogMel",
    "Normalize",
    "Pad",
    "Posterize",
    "Rescale",
    "Resize",
    "Rotate",
    "Solarize",
    "Spectrogram",
    "SwapRedBlue",
    "ToChannelsFirst",
    "ToRGB",
    "Transform",
    "Uniform",
    "VerticalFlip",
    "WhisperLogMel",
    "from_processor",
]
