"""Models with the operands, operations and rules of Android's NNAPI."""

from jitnn.nnapi.model import Model
from jitnn.nnapi.operands import OperandType
from jitnn.nnapi.table import OperationType

__all__ = ["Model", "OperandType", "OperationType"]
