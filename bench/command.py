"""Times jitnn beside other engines, and prints the tables."""

from __future__ import annotations

import argparse
import re
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from bench.cases import CEILINGS, PARTS, SELECTIONS, Case, Group, ceilings, ready_made
from bench.check import model_folders
from bench.model_files import Settings
from bench.problems import prepared
from bench.race import Race
from bench.report import cell, is_ours, markdown, medians
from bench.results import Results, Row, describe_machine, write_whole
from bench.work import Work
from jitnn.devices.cpu_pool import usable_cores
from jitnn.devices.cuda import cuda_problem

_READY_MADE = "ready-made"
_Cases = Sequence[tuple[Group, Case]]


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no regular expression: {error}") from None


def _parser() -> argparse.ArgumentParser:
    other = "`python -m bench counters` counts GPU kernels instead, with no GPU."
    parser = argparse.ArgumentParser("python -m bench", description=__doc__, epilog=other)
    add = parser.add_argument
    names = ", ".join([*SELECTIONS, *PARTS, _READY_MADE])
    add("parts", nargs="*", help=f"any of {names}; by default all for the device")
    add("--device", choices=["cuda", "cpu", "emulator"], help="default: the parts' own")
    add("--small", action="store_true", help="shrink every case, to check the benchmark itself")
    add("--cases", type=_pattern, default="", help="only those that match this pattern")
    add("--contenders", type=_pattern, default="", help="only those that match this pattern")
    add("--label", help="joins the tables' titles, so that they replace no earlier ones")
    add("--no-ceilings", action="store_true", help="do not measure the roofline first")
    add("--together", action="store_true", help="build all cases and contenders at once")
    add("--list", action="store_true", help="print the cases, and run nothing")
    add("--output", type=Path, default=Path("results.json"), help="the JSON file to add to")
    add("--models", type=Path, help="a folder of NAME/model.onnx, to use in place of exports")
    add("--folder", type=Path, help="keeps exports, caches and logs for later runs")
    add("--threads", type=int, default=usable_cores())
    add("--seconds", type=float, help="of timing for each contender and case; default: 0.5")
    add("--timeout", type=float, default=300, help="seconds for one contender's build")
    add("--limit", type=float, default=570, help="seconds for one part")
    return parser


def _device(given: argparse.Namespace) -> str:
    wants_gpu = any(part in ("gpu", *SELECTIONS["gpu"]) for part in given.parts)
    if given.device == "cuda" or (wants_gpu and not given.device and not given.small):
        if problem := cuda_problem():
            raise ValueError(f"these parts need a GPU, or --small: {problem}")
        return "cuda"
    if given.device:
        return str(given.device)
    return "cuda" if (wants_gpu or not given.parts) and not cuda_problem() else "cpu"


def _parts(given: argparse.Namespace, device: str) -> list[list[Group]]:
    known = dict(PARTS)
    if given.models is not None:
        if not (folders := model_folders(given.models)):
            raise ValueError(f"no folder in {given.models} holds a model.onnx")
        known[_READY_MADE] = [ready_made(folder.name for folder in folders)]
    asked = given.parts or ["cpu" if device == "cpu" else "gpu"]
    names = dict.fromkeys(part for name in asked for part in SELECTIONS.get(name, [name]))
    for name in names.keys() - known.keys():
        raise ValueError(f"{name} needs --models" if name == _READY_MADE else f"no part {name}")
    return [[_chosen(group, given) for group in known[name]] for name in names]


def _chosen(group: Group, given: argparse.Namespace) -> Group:
    contenders = [name for name in group.contenders if given.contenders.search(name)]
    cases = [c for c in group.cases if group.title == CEILINGS or given.cases.search(str(c))]
    cases = list(dict.fromkeys(case.shrunk() for case in cases)) if given.small else cases
    if given.label and group.title != CEILINGS:
        group = group._replace(title=f"{group.title} ({given.label})")
    return group._replace(contenders=contenders, cases=cases if contenders else [])


@contextmanager
def _entered(
    group: Group, case: Case, settings: Settings, race: Race, ahead: bool
) -> Iterator[Callable[[], Row]]:
    """Prepares a case, and gives what times it. If `ahead`, its builds start now."""
    labels = {"group": group.title, "target": group.target, "case": str(case)}
    labels |= {"precision": case.precision, "measure": case.measure}

    def failed(error: Exception) -> Row:
        """A fault of an exporter, or of a worker's start, must not cost the other cases."""
        traceback.print_exception(error)
        failure = {"status": "failed", "reason": f"the case could not be run: {error!r:.300}"}
        return labels | Work(0, 0)._asdict() | {"results": dict.fromkeys(group.contenders, failure)}

    def timed() -> Row:
        try:
            return labels | work._asdict() | {"results": race.run(job, group.contenders)}
        except Exception as error:
            race.close()
            return failed(error)

    with ExitStack() as stack:
        try:
            if time.monotonic() > race.deadline:
                raise TimeoutError("the part ran out of time")
            job, work = stack.enter_context(prepared(case, settings))
            if ahead:
                race.build_ahead(job, group.contenders)
        except Exception as error:
            row = failed(error)
            yield lambda: row
            return
        yield timed


def _rows_in_turn(cases: _Cases, settings: Settings, race: Race) -> Iterator[Row]:
    for group, case in cases:
        with _entered(group, case, settings, race, ahead=False) as timed:
            yield timed()


def _rows_built_together(cases: _Cases, settings: Settings, like: Race) -> Iterator[Row]:
    """Each case has workers of its own, and none is timed until all the builds have ended."""
    with ExitStack() as stack:
        races = [Race(like.folder, like.seconds, like.timeout, like.deadline) for _ in cases]
        entered = [
            stack.enter_context(
                _entered(*each, settings, stack.enter_context(closing(race)), ahead=True)
            )
            for each, race in zip(cases, races, strict=True)
        ]
        for race in races:
            race.settle()
        for race, timed in zip(races, entered, strict=True):
            yield timed()
            race.close()


def _cases_to_run(groups: Sequence[Group], results: Results) -> _Cases:
    def is_known(group: Group, case: Case) -> bool:
        earlier = results.rows.get((group.title, str(case)))
        return bool(group.title == CEILINGS and earlier and medians(earlier))

    return [(group, case) for group in groups for case in group.cases if not is_known(group, case)]


def _recorded(row: Row, results: Results) -> bool:
    """Whether jitnn was right."""
    results.add(row)
    write_whole(results.path.with_suffix(".md"), markdown(results))
    ran = {n: r for n, r in row["results"].items() if r["status"] != "unavailable"}
    figures = "; ".join(f"{name} {cell(row, result)}" for name, result in ran.items())
    print(f"{row['case']}: {figures}", file=sys.stderr, flush=True)
    return all(r["status"] == "ok" for name, r in ran.items() if is_ours(name))


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments and arguments[0] == "counters":
        from bench.counters.command import main as counters

        return counters(arguments[1:])
    parser = _parser()
    given = parser.parse_args(arguments)
    for name in ("threads", "seconds", "timeout", "limit"):
        if (value := getattr(given, name)) is not None and not value > 0:
            parser.error(f"--{name} must be positive, not {value}")
    if given.output.suffix == ".md":
        parser.error("--output names the JSON file; the tables are written beside it, as .md")
    try:
        device = "cpu" if given.list else _device(given)
        parts = _parts(given, device)
        chosen = [(group, case) for part in parts for group in part for case in group.cases]
        if not chosen:
            raise ValueError("no case matches --cases and --contenders")
        if given.list:
            print("\n".join(f"{group.title}: {case}" for group, case in chosen))
            return 0
        results = Results(given.output, describe_machine(device, given.threads, given.small))
    except ValueError as error:
        parser.error(str(error))

    passed = True
    seconds = given.seconds or (0.01 if given.small else 0.5)
    with tempfile.TemporaryDirectory(prefix="jitnn-bench-") as scratch:
        folder = (given.folder or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        settings = Settings(device, given.threads, given.small, folder, given.models)
        with closing(Race(folder, seconds, given.timeout)) as race:
            rows = _rows_built_together if given.together else _rows_in_turn
            for groups in [[x for part in parts for x in part]] if given.together else parts:
                race.deadline = time.monotonic() + given.limit
                roofline = _chosen(ceilings(groups, on_gpu=device == "cuda"), given)
                first = [] if given.no_ceilings else [roofline]
                for row in rows(_cases_to_run([*first, *groups], results), settings, race):
                    passed &= _recorded(row, results)
    print(markdown(results))
    return 0 if passed else 1
