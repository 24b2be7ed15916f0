import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

import jitnn
from jitnn import ops
from jitnn.reports.comparison import relative_error
from jitnn.reports.explanation import Explanation
from jitnn.text import amount, duration
from tests.tools.models import assert_close, mlp, positives

MARKUP = "</script><img src=x><!--&amp;[bold]"


def test_explain_counts_the_work_of_each_kernel(device, randn):
    report = jitnn.compile(mlp(), device=device).explain({"x": randn(33, 24)})
    first, second = report.kernels

    assert (first.ops, second.ops) == (["MatMul", "Add", "Relu"], ["MatMul"])
    assert first.shape == "row 33, column 40, depth 24"
    assert first.flops == 33 * 40 * (2 * 24 + 2)
    assert first.bytes_moved == 4 * (33 * 24 + 24 * 40 + 40 + 33 * 40)
    assert report.operations == 4
    assert (first.after, second.after) == ([], [0])
    assert "layer4" in first.refusals[0] and first.refusals[0][:40] in str(report)
    assert report.memory.arena_bytes >= report.memory.peak_live_bytes >= 4 * 33 * 40
    assert json.loads(json.dumps(report.to_dict()))["sources"] == [first.source, second.source]


def test_a_gather_counts_only_the_rows_that_it_reads(randn):
    table, picks = randn(5000, 16), np.arange(3)
    engine = jitnn.compile(lambda picks: ops.take(table, picks), picks)
    (kernel,) = engine.explain({"picks": picks}).kernels
    assert (kernel.bytes_moved, kernel.flops) == (3 * 8 + 2 * 3 * 16 * 4, 0)


def test_attention_counts_both_products(randn):
    x = randn(2, 9, 16)
    (kernel,) = jitnn.compile(lambda x: ops.attention(x, x, x), x).explain({"x": x}).kernels
    assert kernel.flops == 2 * 9 * 9 * (2 * 16 + 2 * 16 + 1)


def test_explain_says_what_stays_on_the_host(randn):
    weights, x = [randn(128, 128) for _ in range(6)], randn(8, 128)

    def chain(x):
        for weight in weights:
            x = ops.tanh(x @ weight)
        return x

    engine = jitnn.compile(chain, x, device="emulator", memory_limit=300_000)
    memory = engine.explain({"x": x}).memory
    assert memory.weight_bytes - 300_000 < memory.streamed_weight_bytes < memory.weight_bytes


@pytest.mark.parametrize(
    ("model", "shape"), [(mlp(), (5, 24)), (positives(), (9,))], ids=["", "staged"]
)
def test_profile_times_each_launch_except_on_the_emulator(device, randn, model, shape):
    engine, feed = jitnn.compile(model, device=device), {"x": randn(*shape)}
    before = engine.run(feed)["y"]

    report = engine.profile(feed)

    assert [k.name for k in report.kernels] == [k.name for k in engine.plan(feed).kernels]
    assert {k.seconds is None for k in report.kernels} == {device == "emulator"}
    assert (
        ("GFLOP/s" in str(report)) == ("GFLOP/s" in report._repr_html_()) == (device != "emulator")
    )
    assert_close(engine.run(feed)["y"], before, 0)


def test_profile_names_a_bad_input():
    with pytest.raises(jitnn.InputError, match="'x' is missing"):
        jitnn.compile(mlp()).profile({})


def test_notebook_output_holds_no_markup_from_a_model(randn):
    report = jitnn.compile(mlp(name=MARKUP)).explain({"x": randn(2, 24)})
    tables = super(Explanation, report)._repr_html_()

    assert "<img" not in tables + report._repr_html_() + report.to_html()
    assert MARKUP in html.unescape(tables)


def rendered(path, fragment=""):
    """The page's elements once its script has run, without the scripts themselves."""
    if shutil.which("chromium") is None:
        assert not os.environ.get("CI"), "CI must have a browser"
        pytest.skip("needs chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking "
    flags += "disable-component-update disable-sync dump-dom window-size=1280,800"
    flags += " no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split())]
    command += [f"--user-data-dir={path.parent / 'profile'}", path.as_uri() + fragment]
    page = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    return page[: page.index('<script id="data"')]


def test_the_page_shows_names_as_text(tmp_path, randn):
    engine = jitnn.compile(mlp(name=MARKUP), device="emulator")
    engine.explain({"x": randn(9, 24)}).save(tmp_path / "plan.html")

    page = rendered(tmp_path / "plan.html")

    assert f"<li>Relu '{html.escape(MARKUP)}3'</li>" in page and "<img" not in page
    assert '<span class="keyword">__global__</span>' in page


def test_the_page_draws_only_what_is_in_view(tmp_path, randn):
    def deep(x):
        for _ in range(3000):
            x = x + ops.tanh(x)
        return x

    x = randn(4)
    jitnn.compile(deep, x, device="cpu", fuse=False).explain({"x": x}).save(tmp_path / "plan.html")

    page = rendered(tmp_path / "plan.html", "#5999")

    shown = [int(number) for number in re.findall(r'class="row"[^>]*><b>(\d+)', page)]
    assert shown[-1] == 5999 and 5 < len(shown) < 40


def test_relative_error_never_hides_a_mismatch():
    x = np.array([3.0, 4.0, np.inf, np.nan])
    assert relative_error(x, x) == relative_error(x[:0], x[:0]) == 0
    assert relative_error(x + [0, 1, 0, 0] * np.ones(4), x) == pytest.approx(0.2)
    assert relative_error(x[::-1], x) == relative_error(-x, x) == relative_error(x[:1], x) == np.inf


def test_numbers_round_into_the_next_unit():
    assert [amount(n, "B") for n in (0, 999, 999_600, 1234567)] == [
        "0 B",
        "999 B",
        "1 MB",
        "1.23 MB",
    ]
    assert [duration(s) for s in (2.5e-6, 0.9999e-3, 0.9999)] == ["2.5 us", "1 ms", "1.00 s"]
