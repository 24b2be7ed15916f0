"""The `jitnn` command. Whatever is wrong with its input takes one line on standard error."""

from __future__ import annotations

import gc
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import typer

from jitnn.cli.commands import app_for
from jitnn.ir.errors import JitnnError
from jitnn.support.garbage import collecting_rarely
from jitnn.support.text import printable

_UsageError: Any = typer.BadParameter.__base__
_FAILED, _MISUSED, _INTERRUPTED = 1, 2, 130


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    is_whole_process = arguments is None
    arguments = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        with warnings.catch_warnings(), collecting_rarely():
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            status = app_for(arguments[0])(arguments, prog_name="jitnn", standalone_mode=False)
        sys.stdout.flush()
    except _UsageError as error:
        status = _MISUSED
        _say("error", error.format_message())
    except (KeyboardInterrupt, typer.Abort):
        status = _INTERRUPTED
    except BrokenPipeError:
        status = _FAILED
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit.
    except (JitnnError, OSError, MemoryError) as error:
        status = _FAILED
        _say("error", str(error) or "out of memory")
    if is_whole_process:
        gc.freeze()  # Python's last collections would only free what the exit frees anyway.
    sys.exit(status or 0)


def _say(kind: str, message: object) -> None:
    line = " ".join(part.strip() for part in str(message).split("\n"))
    print(f"jitnn: {kind}: {printable(line)}", file=sys.stderr)
