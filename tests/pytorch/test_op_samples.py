"""A seeded choice among torch's own operator samples. `op_samples.py` runs them all."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path


def test_a_choice_of_operators_equals_eager_mode(tmp_path):
    """In a process of its own, since importing the samples changes torch's global settings."""
    log, root = tmp_path / "log", Path(__file__).parents[2]
    command = [sys.executable, "-m", "tests.pytorch.op_samples", "--operators", "30", "--log", log]

    done = subprocess.run([*command, "--samples", "2"], cwd=root, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    outcomes = [x for line in log.read_text().splitlines() for x in json.loads(line)[1]]
    assert Counter(kind for kind, *_ in outcomes)["equal"] >= 38


def test_planted_values_are_kept_to_those_with_one_answer():
    names = ["cdist", "*group_norm", "*scaled_dot_product_attention", "unique", "searchsorted"]
    command = [sys.executable, "-m", "tests.pytorch.op_samples", "--extremes", *names]

    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
