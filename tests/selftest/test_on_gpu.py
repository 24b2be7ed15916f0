"""`scripts/on-gpu`, rehearsed on the mock GPU, without the packages that a bare machine lacks."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from bench import command
from bench.on_gpu.__main__ import main
from bench.on_gpu.parts import PARTS, Setup
from bench.on_gpu.tasks import Ended, Task, run_tasks

ROOT = Path(__file__).parents[2]
HANGS = "tests/cuda/test_loops.py::test_serial_steps_see_earlier_ones"
PASSES = "tests/selftest/test_command.py::test_every_feature_of_a_card_is_right"


def test_a_hang_costs_only_its_own_task(tmp_path, faulty_gpu):
    planted = {
        "hang": "",
        "only_in": HANGS.partition("::")[0],
        "missing": ["platformdirs", "tflite"],
    }
    environment = faulty_gpu(**planted) | {"PYTHON": sys.executable}
    del environment["JITNN_CACHE_DIR"]
    only = [f"--only={x}" for x in ("selftest", "architectures, gpt2", "batch-1", "tests")]
    tests = [f"--tests={HANGS}", f"--tests={PASSES}", "--timeout=test_loops=6", "--cases=gpt2"]

    script = [ROOT / "scripts" / "on-gpu", "out", "--small", *only, *tests]
    done = subprocess.run(script, cwd=tmp_path, env=environment, capture_output=True, text=True)

    folder = tmp_path / "out"
    rows = [line.split(" | ") for line in (folder / "summary.md").read_text().splitlines()[2:]]
    assert [(part[2:], task.split()[0], status) for part, task, status, *_ in rows[:4]] == [
        ("selftest", "selftest", "passed"),
        ("architectures", "gpt2", "passed"),
        ("batch-1", "bench", "passed"),
        ("tests", "listing", "passed"),
    ], (folder / "log.txt").read_text()
    assert sorted(row[2] for row in rows[4:]) == ["passed", "timed out"] and done.returncode == 1
    assert json.loads((folder / "selftest.json").read_text())["passed"]
    (timed,) = json.loads((folder / "results.json").read_text())["rows"]
    assert timed["results"]["jitnn"]["status"] == timed["results"]["jitnn-basic"]["status"] == "ok"
    assert "| gpt2 1x1+9 float16 | " in (folder / "results.md").read_text()
    assert len(list(folder.iterdir())) == 5


def test_a_task_ends_with_all_that_it_started_and_the_deadline_holds(tmp_path):
    stubborn = f"trap '' TERM; sleep 600 & echo $! > {tmp_path}/pid; echo begun; wait"
    tasks = [Task("absent", ["no-such-program"], 9), Task("stubborn", ["sh", "-c", stubborn], 600)]
    tasks.append(Task("late", ["true"], 9))

    absent, stopped, late = run_tasks(tasks, 1, os.environ, time.monotonic() + 1)

    assert (absent.status, stopped.status, late.status) == ("failed", "timed out", "not started")
    assert stopped.output == "begun\n"
    state = Path("/proc", (tmp_path / "pid").read_text().strip(), "stat")
    assert not state.exists() or state.read_text().split()[2] == "Z"


@pytest.mark.parametrize("part", PARTS)
def test_each_part_asks_the_benchmark_for_cases_that_exist(part, tmp_path):
    listed = Ended("listing", "passed", output="a.py::x\na.py::y\nb.py::z\n\n3 tests collected")
    tasks = list(PARTS[part].tasks(Setup(part, tmp_path, tmp_path, False, [], lambda _: listed)))

    assert tasks and (part != "tests" or [x.name for x in tasks] == ["a.py 1-2", "b.py 1-1"])
    for task in (task for task in tasks if task.command[2] == "bench"):
        assert command.main([*task.command[3:], "--list"]) == 0


def test_an_unknown_part(capsys, tmp_path):
    with pytest.raises(SystemExit):
        main([str(tmp_path), "sanitiser"])

    assert "no part 'sanitiser'" in capsys.readouterr().err
