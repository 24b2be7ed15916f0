"""The commands that run a model, or build an engine for it."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from jitnn.cli.arguments import AsJson, EngineFlags, ModelFlags, output_option
from jitnn.cli.output import show
from jitnn.ir.errors import JitnnError
from jitnn.ir.target import GpuTarget
from jitnn.support.text import amount, duration

if TYPE_CHECKING:
    from jitnn.engine.engine import Engine
    from jitnn.ir.plan import PlannedKernel


def run(
    source: ModelFlags,
    flags: EngineFlags,
    output: Annotated[Path | None, output_option("Y.npz", "Where to write the outputs.")] = None,
    as_json: AsJson = False,
) -> None:
    """Run a model once."""
    from jitnn.cli.arrays import write_npz
    from jitnn.cli.job import Job
    from jitnn.reports.base import Table
    from jitnn.support.files import output_file

    job = Job(source, flags)
    job.check_outputs(output)
    feed, engine = job.feed, job.engine
    results = engine.run(feed)
    if output is not None:
        with output_file(output) as file:
            write_npz(file, results)
    rows = [(name, x.dtype.name, list(x.shape)) for name, x in results.items()]
    outputs = [{"name": name, "dtype": dtype, "shape": shape} for name, dtype, shape in rows]
    device = engine.calling_device
    title = f"Ran on {device}" + (f", and wrote {output}" if output else "")
    data = {"device": device, "outputs": outputs, "stats": vars(engine.stats)}
    show(as_json, data, Table(title, ("output", "type", "shape"), rows))


def build(
    source: ModelFlags,
    flags: EngineFlags,
    output: Annotated[Path, output_option("FILE", "Where to write the saved engine.")],
    dump: Annotated[
        Path | None, Option(metavar="DIR", help="Also write each kernel's source and binary.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compile a model into a saved engine. With --target, it needs no GPU."""
    from jitnn.cli.job import Job
    from jitnn.support.files import output_file

    start, job = time.perf_counter(), Job(source, flags, builds=True)
    job.check_outputs(output)
    feed, engine = job.feed, job.engine
    plan = engine.plan(feed)
    launches = plan.reachable_kernels
    if dump is not None:
        files = _kernel_files(engine, launches, dump)
        _make_folder(dump)
        job.check_outputs(output, *files)
        for path, code in files.items():
            with output_file(path) as file:
                file.write(code)
    engine.save(output)
    machine = engine.target.arch if isinstance(engine.target, GpuTarget) else engine.device
    size, seconds = output.stat().st_size, time.perf_counter() - start
    data = {"target": machine, "launches": len(launches), "bytes": size, "seconds": seconds}
    data["kernels"] = len(engine.library.binaries)
    contents = f"{data['kernels']} kernels for {machine}, {len(launches)} launches"
    show(as_json, data, f"Wrote {output} ({amount(size, 'B')}) in {duration(seconds)}: {contents}")


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise JitnnError(f"cannot make the folder {str(folder)!r}: {error.strerror}") from None


def _kernel_files(
    engine: Engine, launches: Sequence[PlannedKernel], folder: Path
) -> dict[Path, bytes]:
    """Each distinct kernel's source and binary, under the number of its first launch."""
    library, seen, files = engine.library, set(), {}
    for number, kernel in enumerate(launches):
        if kernel.source not in seen:
            seen.add(kernel.source)
            contents = kernel.source.encode(), library.binary(kernel.program)
            suffixes = library.compiler_of(kernel.program).suffixes
            for suffix, data in zip(suffixes, contents, strict=True):
                files[folder / f"{number:03}_{kernel.name}{suffix}"] = data
    return files
