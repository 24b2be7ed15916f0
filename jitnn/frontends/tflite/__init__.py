"""TFLite files, read into the same graph of operations as NNAPI's and NNRt's models."""

from jitnn.frontends.tflite.reader import load

__all__ = ["load"]
