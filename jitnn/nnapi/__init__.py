"""Models with the operands, operations and rules of Android's NNAPI."""

from jitnn.lifecycle.compilation import Compilation
from jitnn.lifecycle.execution import Execution
from jitnn.lifecycle.memory import Memory
from jitnn.nnapi.model import Model
from jitnn.nnapi.operands import OperandType
from jitnn.nnapi.table import OperationType

__all__ = ["Compilation", "Execution", "Memory", "Model", "OperandType", "OperationType"]
