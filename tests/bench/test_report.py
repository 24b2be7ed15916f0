import pytest

from bench.cases import CEILINGS
from bench.report import markdown
from bench.results import Results

MACHINE = {"device": "cpu", "hardware": "a chip", "threads": 2, "small": False, "versions": {}}


def row(group, case, operations, size, **outcomes):
    """An outcome is a median, or a status."""
    results = {
        name: {"status": x, "reason": "a reason"}
        if isinstance(x, str)
        else {"status": "ok", "median": x, "quartiles": [0.9 * x, 1.1 * x], "error": 0}
        for name, x in outcomes.items()
    }
    labels = {"group": group, "target": "none", "case": case, "precision": "float32"}
    return labels | {
        "measure": "latency",
        "operations": operations,
        "bytes": size,
        "results": results,
    }


@pytest.fixture
def path(tmp_path):
    results = Results(tmp_path / "results.json", MACHINE)
    results.add(row(CEILINGS, "product", 1e9, 1, jitnn=2.0, peer=1.0))
    results.add(row(CEILINGS, "copy", 0, 4e9, jitnn=2.0, peer=3.0))
    results.add(row("Models", "sums", 1e6, 1e3, jitnn=2e-3, peer=4e-3, other=8e-3))
    results.add(row("Models", "bytes", 10, 2e4, jitnn=4e-5, peer=3.2e-4, other="wrong"))
    return tmp_path / "results.json"


def test_ratios_and_shares_of_the_roofline(path):
    lines = markdown(Results(path)).splitlines()

    assert "| sums | 2 ms ±10% (50%) | 4 ms ±10% (25%) | 8 ms ±10% (12%) | 2.00x |" in lines
    assert "| bytes | 40 µs ±10% (25%) | 320 µs ±10% (3%) | wrong | 8.00x |" in lines
    assert "| Geometric mean |  |  |  | 4.00x |" in lines
    assert "- other on bytes: a reason" in lines


def test_a_later_run_replaces_a_case_and_a_failure_leaves_no_mean(path):
    Results(path, MACHINE).add(row("Models", "sums", 1e6, 1e3, jitnn="failed", peer=4e-3))

    lines = markdown(Results(path)).splitlines()

    assert "| sums | failed | 4 ms ±10% (25%) |  |  |" in lines
    assert lines.count("| Geometric mean |  |  |  |  |") == 1


def test_figures_of_two_machines_are_not_mixed(path):
    with pytest.raises(ValueError, match="another set-up"):
        Results(path, MACHINE | {"threads": 4})
