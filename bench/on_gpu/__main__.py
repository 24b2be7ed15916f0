"""Tests and times this checkout on a GPU. It installs nothing, and needs no network."""

from __future__ import annotations

import argparse
import json
import os
import signal
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.on_gpu.journal import Journal
from bench.on_gpu.parts import DEFAULT_PARTS, PARTS, Setup
from bench.on_gpu.tasks import Ended, Task, run_tasks
from bench.results import write_whole
from bench.worker import cache_variables
from jitnn.devices.cpu_pool import usable_cores
from jitnn.devices.cuda import cuda_problem


def _timeout(text: str) -> tuple[str, float]:
    name, _, seconds = text.rpartition("=")
    return name, float(seconds)


def _parser() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:15} {part.summary}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(
        "scripts/on-gpu",
        description=__doc__,
        epilog=f"parts:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("folder", type=Path, help="for the results")
    add("parts", nargs="*", help=f"in order; default: {' '.join(DEFAULT_PARTS)}")
    add("--seconds", type=float, default=520, help="for the whole run; default: 520")
    add(
        "--only",
        metavar="TEXT",
        action="append",
        help="tasks with this in 'PART, TASK'; repeatable",
    )
    add(
        "--timeout",
        metavar="TEXT=S",
        type=_timeout,
        action="append",
        default=[],
        help="for such tasks",
    )
    add("--tests", metavar="PATH", action="append", default=[], help="default: all; repeatable")
    add("--cases", metavar="PATTERN", default="", help="only these cases of the benchmarks")
    add("--work", metavar="FOLDER", type=Path, help="keeps exports and caches for later runs")
    add("--small", action="store_true", help="shrink the models, to check this script itself")
    return parser


class _Session:
    def __init__(
        self, given: argparse.Namespace, folder: Path, work: Path, deadline: float
    ) -> None:
        self._given, self._folder, self._work, self._deadline = given, folder, work, deadline
        self.journal = Journal(folder)
        self._environment = os.environ | cache_variables(work / "caches")
        self._environment |= {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1", "COLUMNS": "160"}

    def run_part(self, name: str) -> None:
        part, given = PARTS[name], self._given
        at_once = 1 if part.cores is None else max(usable_cores() // part.cores, 1)

        def run_first(task: Task) -> Ended:
            (ended,) = run_tasks([self._timed(name, task)], 1, self._environment, self._deadline)
            self.journal.add(name, ended)
            return ended

        tasks = part.tasks(
            Setup(name, self._folder, self._work, given.small, given.tests, run_first, given.cases)
        )
        threads = {} if part.cores is None else {"OMP_NUM_THREADS": str(part.cores)}
        chosen = self._chosen(name, tasks)
        with closing(
            run_tasks(chosen, at_once, self._environment | threads, self._deadline)
        ) as endings:
            for ended in endings:
                self.journal.add(name, ended)
                if name == "selftest":
                    self._after_self_test(ended)

    def _chosen(self, part: str, tasks: Iterable[Task]) -> list[Task]:
        wanted = self._given.only or [""]
        chosen = [task for task in tasks if any(text in f"{part}, {task.name}" for text in wanted)]
        return [self._timed(part, task) for task in chosen]

    def _timed(self, part: str, task: Task) -> Task:
        given = [seconds for text, seconds in self._given.timeout if text in f"{part}, {task.name}"]
        return task._replace(seconds=given[-1]) if given else task

    def _after_self_test(self, ended: Ended) -> None:
        with suppress(ValueError):
            report = json.loads(ended.output)
            write_whole(self._folder / "selftest.json", ended.output.strip())
            print(
                *(f"  {name}: {x['status']} {x['detail']}" for name, x in report["suites"].items()),
                sep="\n",
            )
            if report["suites"]["basic"]["status"] == "passed":
                return
        # Every engine would refuse the card, and the other parts would say nothing about why.
        self._environment["JITNN_SELFTEST"] = "0"


def main(arguments: Sequence[str] | None = None) -> int:
    start, parser = time.monotonic(), _parser()
    given = parser.parse_intermixed_args(arguments)
    for name in set(given.parts) - PARTS.keys():
        parser.error(f"there is no part {name!r}; they are {', '.join(PARTS)}")
    if problem := cuda_problem():
        parser.error(f"this needs a GPU: {problem}")
    with TemporaryDirectory(prefix="jitnn-on-gpu-", ignore_cleanup_errors=True) as scratch:
        folder, work = given.folder.resolve(), (given.work or Path(scratch)).resolve()
        try:
            for each in (folder, work):
                each.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"cannot make the folder {error.filename!r}: {error.strerror}")
        session = _Session(given, folder, work, start + given.seconds)
        for name in given.parts or DEFAULT_PARTS:
            session.run_part(name)
    if (tables := folder / "results.md").exists():
        print(f"\n{tables.read_text()}")
    not_passed = session.journal.not_passed
    print(
        *not_passed, f"{len(not_passed)} tasks did not pass. The results are in {folder}", sep="\n"
    )
    return bool(not_passed)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the tasks are stopped.
    sys.exit(main())
