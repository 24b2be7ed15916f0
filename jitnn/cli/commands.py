"""The list of commands. Each imports what it needs when it runs, so that `--help` is quick."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Annotated

from typer import Exit, Option, Typer

from jitnn.cli.arguments import grouped
from jitnn.cli.generating import generate
from jitnn.cli.machine import cache, devices
from jitnn.cli.reporting import ablate, bench, check, demo, explain, profile
from jitnn.cli.running import build, run
from jitnn.cli.selftest import selftest

COMMANDS: Sequence[Callable[..., None]] = (
    *(run, generate, explain, profile, bench, ablate, check),
    *(build, demo, devices, selftest, cache),
)


def app_for(first_argument: str) -> Typer:
    """Typer is slow to inspect a command, so it gets only the one that is named, if any is."""
    app = Typer(
        callback=_program,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["--help", "-h"]},
    )
    for command in [x for x in COMMANDS if x.__name__ == first_argument] or COMMANDS:
        app.command()(grouped(command))
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print("jitnn", version("jitnn"))
        raise Exit


def _program(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Compile models into fused CUDA and CPU kernels, and run them."""
