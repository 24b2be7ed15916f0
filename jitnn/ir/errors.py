"""The errors that bad input or a missing dependency causes. Our own bugs are assertions."""


class JitnnError(Exception):
    """Base of every error that bad input causes."""


class ModelError(JitnnError):
    """A model cannot be read, or is malformed."""


class UnsupportedError(ModelError):
    """A model is valid, but uses something that jitnn does not implement."""


class ShapeError(JitnnError):
    """An operation's operands or attributes break one of its rules."""

    at_any_size = False
    """Whether the operation failed without asking about any dynamic size."""


class InputError(JitnnError):
    """The arrays given to a call do not fit the model."""


class OptionError(JitnnError):
    """An option has a value that it does not accept."""


class DeviceError(JitnnError):
    """A device or its compiler is missing, out of memory, or reports a fault."""
