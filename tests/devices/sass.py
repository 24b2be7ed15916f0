"""Disassembly of cubins, for tests of which instructions a kernel uses."""

import os
import re
import subprocess
import tempfile
from functools import lru_cache
from importlib.metadata import files


def _tool(name):
    return next(path for path in files(f"nvidia-cuda-{name}") if path.name == name).locate()


@lru_cache(maxsize=1)
def sass(cubin):
    """The text of `cuobjdump -sass`."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        environment = {**os.environ, "NVDISASM_PATH": str(_tool("nvdisasm").parent)}
        command = [_tool("cuobjdump"), "-sass", file.name]
        return subprocess.check_output(command, env=environment, text=True)


def opcodes(cubin, kernel=None):
    """The instructions of one kernel or of all, with modifiers, such as "HMMA.16816.F32"."""
    text = sass(cubin)
    if kernel:
        text = text.split(f"Function : {kernel}\n")[1].split("Function : ")[0]
    return re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)", text)
