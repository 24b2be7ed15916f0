"""The ONNX front end: reads and validates a model, and maps its nodes onto `jitnn.ops`."""

from jitnn.frontends.onnx.model import load

__all__ = ["load"]
