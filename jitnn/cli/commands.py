"""The commands. Each imports what it needs, so that `--help` is quick."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option, Typer

from jitnn.cli.arguments import AsJson, EngineFlags, ModelFlags, Seconds, grouped
from jitnn.ir.errors import DeviceError, JitnnError, OptionError
from jitnn.text import amount, duration, printable

if TYPE_CHECKING:
    from jitnn.engine import Engine
    from jitnn.runtime.plan import PlannedKernel

app = Typer(
    help="Compile models into fused CUDA and CPU kernels, and run them.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)


def _output(metavar: str, help: str) -> Any:
    return Option("--output", "-o", metavar=metavar, help=help)


def _show(as_json: bool, data: Any, *parts: Any) -> None:
    if as_json:
        # JSON has no infinity or NaN.
        print(json.dumps(json.loads(json.dumps(data), parse_constant=str), indent=2))
        return
    from rich.console import Console

    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = max(console.width, 160)
    for part in parts:
        if isinstance(part, str):
            console.print(printable(part), soft_wrap=True)
        else:
            console.print(part)


@app.command()
@grouped
def run(
    source: ModelFlags,
    flags: EngineFlags,
    output: Annotated[Path | None, _output("Y.npz", "Where to write the outputs.")] = None,
    as_json: AsJson = False,
) -> None:
    """Run a model once."""
    from jitnn.cli.arrays import write_npz
    from jitnn.cli.job import Job
    from jitnn.reports.base import Table
    from jitnn.runtime.files import output_file

    job = Job(source, flags)
    if output is not None:
        job.check_output(output)
    engine = job.engine()
    results = engine.run(job.feed)
    if output is not None:
        with output_file(output) as file:
            write_npz(file, results)
    rows = [(name, x.dtype.name, list(x.shape)) for name, x in results.items()]
    outputs = [{"name": name, "dtype": dtype, "shape": shape} for name, dtype, shape in rows]
    title = f"Ran on {engine.device}" + (f", and wrote {output}" if output else "")
    data = {"device": engine.device, "outputs": outputs, "stats": vars(engine.stats)}
    _show(as_json, data, Table(title, ("output", "type", "shape"), rows))


@app.command()
@grouped
def bench(
    source: ModelFlags, flags: EngineFlags, seconds: Seconds = 2, as_json: AsJson = False
) -> None:
    """Compare fused with unfused: time, launches, bytes moved and error."""
    from jitnn.cli.job import Job
    from jitnn.reports.comparison import compare

    _refuse_fuse_flag(flags)
    job = Job(source, flags)
    engines = {"fused": job.engine(fuse=True), "unfused": job.engine(fuse=False)}
    if job.options.precision is None:
        expected = engines["unfused"].run(job.feed)
    else:
        with job.engine(fuse=False, precision=None) as exact:
            expected = exact.run(job.feed)
    report = compare(engines, job.feed, expected, "unfused at full accuracy", seconds)
    _show(as_json, report.to_dict(), report)


def _refuse_fuse_flag(flags: EngineFlags) -> None:
    if flags.fuse is not None:
        raise OptionError("this command runs both fused and unfused: leave out --fuse or --no-fuse")


@app.command()
@grouped
def explain(
    source: ModelFlags,
    flags: EngineFlags,
    output: Annotated[Path | None, _output("PAGE.html", "Save it as a page instead.")] = None,
    kernel: Annotated[int | None, Option(metavar="N", help="Print launch N's source.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show each kernel, why fusion stopped there, and the memory plan."""
    from jitnn.cli.job import Job

    job = Job(source, flags)
    if output is not None:
        job.check_output(output)
    report = job.planned_engine().explain(job.feed)
    if kernel is not None and not 0 <= kernel < len(report.kernels):
        raise OptionError(f"--kernel must be below {len(report.kernels)} and not negative")
    if output is not None:
        report.save(output)
    if kernel is not None and not as_json:
        print(report.kernels[kernel].source)
    else:
        parts = [report] if output is None else [report.tables()[-1], f"Wrote {output}"]
        _show(as_json, report.to_dict(), *parts)


@app.command()
@grouped
def profile(source: ModelFlags, flags: EngineFlags, as_json: AsJson = False) -> None:
    """Time each kernel."""
    from jitnn.cli.job import Job

    job = Job(source, flags)
    report = job.engine().profile(job.feed)
    _show(as_json, report.to_dict(), report)


@app.command()
@grouped
def build(
    source: ModelFlags,
    flags: EngineFlags,
    output: Annotated[Path, _output("FILE", "Where to write the saved engine.")],
    dump: Annotated[
        Path | None, Option(metavar="DIR", help="Also write each kernel's source and binary.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compile a model into a saved engine. With --target, it needs no GPU."""
    from jitnn.cli.job import Job

    start, job = time.perf_counter(), Job(source, flags, builds=True)
    job.check_output(output)
    engine = job.planned_engine()
    launches = engine.plan(job.feed).kernels
    if dump is not None:
        _dump(engine, launches, dump)
    engine.save(output)
    machine = getattr(engine.target, "arch", engine.device)
    size, seconds = output.stat().st_size, time.perf_counter() - start
    data = {"target": machine, "launches": len(launches), "bytes": size, "seconds": seconds}
    data["kernels"] = len(engine.library.binaries)
    contents = f"{data['kernels']} kernels for {machine}, {len(launches)} launches"
    _show(as_json, data, f"Wrote {output} ({amount(size, 'B')}) in {duration(seconds)}: {contents}")


def _dump(engine: Engine, launches: Sequence[PlannedKernel], folder: Path) -> None:
    """Each distinct kernel, under the number of its first launch."""
    from jitnn.runtime.files import output_file

    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise JitnnError(f"cannot make the folder {str(folder)!r}: {error.strerror}") from None
    compiler, written = engine.library.compiler, set()
    for number, kernel in enumerate(launches):
        if kernel.source not in written:
            written.add(kernel.source)
            contents = kernel.source.encode(), engine.library.binary(kernel.program)
            for suffix, data in zip(compiler.suffixes, contents, strict=True):
                with output_file(folder / f"{number:03}_{kernel.name}{suffix}") as file:
                    file.write(data)


@app.command()
@grouped
def demo(flags: EngineFlags, seconds: Seconds = 1, as_json: AsJson = False) -> None:
    """Check and time a built-in transformer block, fused against unfused."""
    from jitnn import demo

    _refuse_fuse_flag(flags)
    options = flags.keywords()
    report = demo.run(options, seconds)
    tolerance = demo.TOLERANCES[options.get("precision")]
    worst = max(contender.error for contender in report.contenders)
    _show(as_json, report.to_dict(), demo.DESCRIPTION, "", report)
    if not worst <= tolerance:
        raise DeviceError(f"the results are wrong: an error of {worst:.1e} is over {tolerance:.0e}")
    if not as_json:
        print(f"\nBoth match the reference, to within {tolerance:.0e}.")


@app.command()
def devices(as_json: AsJson = False) -> None:
    """List the devices, and say what any missing one needs."""
    from jitnn.devices.listing import list_devices, missing_devices
    from jitnn.reports.base import Table

    found, missing = list_devices(), missing_devices()
    rows = [*found, *((name, f"not available: {why}") for name, why in missing.items())]
    data = {"devices": [device._asdict() for device in found], "missing": missing}
    _show(as_json, data, Table(f"auto chooses {found[0].name}", ("device", ""), rows))


@app.command()
def cache(
    folder: Annotated[
        Path | None, Option("--cache", metavar="DIR", help="Another cache than the default.")
    ] = None,
    listing: Annotated[bool, Option("--list", help="List the entries, oldest first.")] = False,
    clear: Annotated[bool, Option("--clear", help="Delete the entries.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show, list or clear the kernel cache."""
    from jitnn.reports.base import Table
    from jitnn.runtime.cache import DiskCache, default_folder

    store = DiskCache(folder or default_folder())
    if clear:
        store.clear()
    entries = store.entries()
    size = sum(entry.size for entry in entries)
    data = {"folder": str(store.folder), "entries": len(entries), "bytes": size}
    data["limit"] = store.limit
    used = f"{amount(size, 'B')} of {amount(store.limit, 'B')}"
    parts: list[Any] = [f"{store.folder}: {len(entries)} entries, {used}"]
    if listing:
        data["files"] = [{"name": e.path.name, "bytes": e.size} for e in entries]
        rows = [(e.path.name, amount(e.size, "B"), time.ctime(e.last_used)) for e in entries]
        parts.insert(0, Table("Entries", ("file", ">size", "last used"), rows))
    _show(as_json, data, *parts)
