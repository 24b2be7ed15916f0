"""`jitnn selftest`, and what its cases reach."""

import json
import os
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

import jitnn
from jitnn.cli import main
from jitnn.devices.offline import OfflineDevice
from jitnn.devices.opening import GPU_FEATURES, features_of, open_device
from jitnn.engine.options import Options
from jitnn.ir.target import gpu_target
from jitnn.selftest.case import largest_error
from jitnn.selftest.kernels import KERNEL_CASES, TIMED_CASES
from jitnn.selftest.outcomes import Outcome, features_in_use
from jitnn.selftest.report import self_test
from jitnn.selftest.trial import Trial
from jitnn.selftest.verdicts import verdict_for
from jitnn.support.cache import DiskCache, default_folder
from tests.devices.sass import opcodes
from tests.models.planning import NoCompiler

COMMAND = [sys.executable, "-m", "jitnn", "selftest"]


def test_every_case_passes(device):
    report = self_test(Options(device=device))

    assert report.passed, report
    assert all(name in str(report) for name in GPU_FEATURES)
    assert any(result.seconds for result in report.results) == (device != "emulator")
    fused, unfused = (x.launches for x in report.results if x.case.startswith("encoder, float16"))
    assert fused < unfused
    if device == "emulator":
        assert report.gpu_features == list(GPU_FEATURES)


@pytest.mark.parametrize("arch", ["sm_75", "sm_86"])
def test_the_basic_path_passes_on_older_cards(arch):
    """They get other kernels, and a case that fails would lock their users out."""
    device = open_device("emulator", arch, None, DiskCache(default_folder()))

    with closing(Trial(device, default_folder())) as trial:
        statuses = {result.case: result.status for result in trial.run(["basic"])}

    assert statuses == {case.name: "passed" for case in KERNEL_CASES["basic"]}


def test_the_command_reports_a_failure_and_replaces_the_verdict(faulty_gpu):
    def run(*command, **planted):
        return subprocess.run(command, env=faulty_gpu(**planted), capture_output=True, text=True)

    use = "import jitnn; print(*sorted(jitnn.compile(abs, 1.0, device='cuda').target.features))"
    assert run(sys.executable, "-c", use).stdout == "clusters dependent_launch tma wgmma\n"

    done = run(*COMMAND, "--json", wrong="tma_load")

    report = json.loads(done.stdout)
    statuses = {name: suite["status"] for name, suite in report["suites"].items()}
    assert [name for name, status in statuses.items() if status != "passed"] == ["tma", "clusters"]
    assert done.returncode == 1 and report["machine"]["card"] == "Mock H100"
    assert run(sys.executable, "-c", use).stdout == "dependent_launch wgmma\n"


@pytest.mark.gpu
@pytest.mark.skipif(os.environ.get("JITNN_SELFTEST") == "0", reason="the self-test is off")
def test_every_feature_of_a_card_is_right(randn):
    x, cache = randn(33, 70), DiskCache(default_folder())
    engine = jitnn.compile(lambda x: x @ x.mT, x, device="cuda")

    offered = features_of(engine.target)
    verdict = verdict_for(open_device("cuda", None, None, cache), cache, offered)
    assert all(outcome.is_right for outcome in verdict.values()), verdict
    assert engine.target.features == set(features_in_use(verdict, offered))
    np.testing.assert_allclose(engine(x), x @ x.mT, atol=1e-3)


def sources(case, features):
    trial = Trial(OfflineDevice(gpu_target("sm_90a"), NoCompiler()), None)
    engine = trial._engine(case, frozenset(features))
    return [kernel.source for kernel in engine.plan({"x": case.example(0)[0]}).kernels]


@pytest.mark.parametrize(
    ("feature", "mark"),
    [
        ("dependent_launch", "wait_for_earlier_grid"),
        ("wgmma", "GroupSums"),
        ("tma", "tma_load"),
        ("clusters", "__cluster_dims__"),
    ],
)
def test_each_case_of_a_feature_uses_it(feature, mark):
    for case in (*KERNEL_CASES[feature], TIMED_CASES[feature]):
        assert any(mark in source for source in sources(case, [feature])), case.name


def test_the_cluster_cases_reach_the_clusters_of_real_models():
    text = "".join(x for case in KERNEL_CASES["clusters"] for x in sources(case, ["clusters"]))
    marks = [f"__cluster_dims__({size}" for size in (2, 4, 8)]
    marks += ["tma_load<2", "tma_load<4", "results.exchange"]

    assert [mark for mark in marks if mark not in text] == []


def test_the_basic_cases_reach_each_schedule():
    text = {case.name: "".join(sources(case, [])) for case in KERNEL_CASES["basic"]}
    marks = {
        "sum across blocks": "counters",
        "split-K matmul": "counters",
        "decoding attention": "QuerySums",
        "few-row 4-bit weights": "unscaled",
        "few-row matmul": "Row reductions",
        "4-bit weights": "code_at<4>",
        "back-to-back matmuls": "Back-to-back",
        "float8 matmul": "Math::E4M3",
    }

    assert [name for name, mark in marks.items() if mark not in text[name]] == []


@pytest.mark.parametrize("wrong", [1.1, np.nan])
def test_one_wrong_element_among_many_counts(wrong):
    found, expected = np.ones((2, 10**6))
    found[5] = wrong

    assert largest_error(found, expected) > 0.09


@pytest.mark.parametrize(
    ("statuses", "used"),
    [
        ("passed slower passed slower", "dependent_launch wgmma tma"),
        ("slower passed slower slower", "wgmma"),
        ("untested slower failed failed", ""),
    ],
)
def test_a_slower_feature_stays_only_for_one_that_builds_on_it(statuses, used):
    verdict = dict(zip(GPU_FEATURES, map(Outcome, statuses.split()), strict=True))

    assert features_in_use(verdict, GPU_FEATURES) == used.split()


def test_a_saved_engine_keeps_its_features_where_the_target_has_them(tmp_path, randn):
    def features(**options):
        return jitnn.load(tmp_path / "engine", device="emulator", **options).target.features

    jitnn.compile(abs, randn(3), device="emulator", gpu_features=()).save(tmp_path / "engine")
    assert features() == set() and features(gpu_features=["tma"]) == {"tma"}
    jitnn.compile(abs, randn(3), device="emulator").save(tmp_path / "engine")
    assert features() == set(GPU_FEATURES) and features(target="sm_80") == set()


def test_a_build_for_hopper_uses_its_features_unless_told_not_to(tmp_path, randn):
    x, weight = np.zeros((64, 128, 256), np.float16), randn(256, 256, dtype=np.float16)
    jitnn.compile(lambda x: x @ weight, x, device="cpu").save(tmp_path / "model")

    def instructions(folder, *flags):
        paths = [tmp_path / "model", "-o", tmp_path / "built", "--dump", tmp_path / folder]
        with pytest.raises(SystemExit, match="0"):
            main(["build", *map(str, paths), "--target", "sm_90a", *flags])
        (cubin,) = (tmp_path / folder).glob("*.cubin")
        return {name.partition(".")[0] for name in opcodes(cubin.read_bytes())}

    hoppers = {"HGMMA", "UTMALDG", "ACQBULK"}  # The last is the wait of a dependent launch.
    assert hoppers <= instructions("default")
    assert not hoppers & instructions("basic", "--no-gpu-features")
