"""A contender's trouble is recorded, and costs the others nothing."""

import dataclasses
import os
from contextlib import closing

import numpy as np
import pytest
import torch

from bench.cases import Case
from bench.feeds import Sizes
from bench.layers import LAYERS
from bench.model_files import Settings
from bench.problems import prepared
from bench.race import Race
from bench.reference import worst_error

SIZES = Sizes(5, 24)


@pytest.fixture
def settings(tmp_path):
    return Settings("cpu", 1, True, tmp_path, None)


@pytest.fixture
def job(settings):
    with prepared(Case("softmax", SIZES), settings) as (job, _):
        yield job


@pytest.fixture
def race(tmp_path):
    with closing(Race(tmp_path, seconds=0.005, timeout=300)) as race:
        yield race


class Exits:
    def __reduce__(self):
        return os._exit, (7,)


def test_a_crash_and_a_wrong_result_are_recorded(job, race):
    contenders = ["torch-eager", "onnxruntime"]

    torch.save(Exits(), job.module)
    crashed = race.run(job, contenders)
    torch.save(LAYERS["copy"](SIZES).module, job.module)
    wrong = race.run(job, contenders)

    assert crashed["torch-eager"] == {"status": "failed", "reason": "crashed with exit code 7"}
    assert wrong["torch-eager"]["status"] == "wrong"
    assert "median" not in wrong["torch-eager"]
    assert crashed["onnxruntime"]["samples"] >= 5 and wrong["onnxruntime"]["samples"] >= 5


def test_an_error_is_recorded(job, race):
    missing = dataclasses.replace(job, model=job.model.with_name("absent.onnx"))

    result = race.run(missing, ["jitnn"])["jitnn"]

    assert result["status"] == "failed" and "absent.onnx" in result["reason"]


@pytest.mark.parametrize("ahead", [False, True])
def test_a_hang_is_cut_short(job, race, ahead):
    (job.arrays / "inputs.npz").unlink()
    os.mkfifo(job.arrays / "inputs.npz")  # Opening it blocks for ever.
    race.timeout = 1
    if ahead:
        race.build_ahead(job, ["onnxruntime"])
        race.settle()

    assert race.run(job, ["onnxruntime"])["onnxruntime"]["reason"] == "no answer in 1 s"


def test_nothing_is_built_after_the_deadline(job, race):
    race.deadline = 0

    assert race.run(job, ["jitnn"])["jitnn"]["reason"] == "the part ran out of time"


@pytest.mark.parametrize(
    ("model", "precision", "operations", "size"),
    [
        ("linear-gelu", "float32", 2 * 5 * 24 * 24, 4 * (2 * 5 * 24 + 24 * 24 + 24)),
        ("linear-gelu", "float16", 2 * 5 * 24 * 24, 2 * (2 * 5 * 24 + 24 * 24 + 24)),
        ("attention-64", "float32", 4 * 5 * 16 * 24 * 24 * 64, 4 * 4 * 5 * 16 * 24 * 64),
        (
            "convolution-128",
            "float32",
            2 * 5 * 24 * 24 * 128 * 128 * 9,
            4 * (2 * 5 * 24 * 24 * 128 + 128 * 128 * 9 + 128),
        ),
    ],
)
def test_work_is_counted(settings, model, precision, operations, size):
    with prepared(Case(model, SIZES, precision), settings) as (_, work):
        assert work == (operations, size)


@pytest.mark.parametrize("result", [[3, np.nan], [[3, 4]], [3, np.inf]])
def test_nan_and_wrong_shapes_never_pass(result):
    expected = {"a": np.ones(2), "b": np.array([3.0, 4.0])}

    assert worst_error(expected | {"b": np.array(result)}, expected) == np.inf
    assert worst_error(expected | {"b": np.array([3.0, 4.5])}, expected) == 0.1


def test_a_float_model_does_not_pass_for_the_int8_one(settings, race):
    with prepared(Case("minilm", SIZES, "int8"), settings) as (job, _):
        unquantised = settings.folder / "small-models/minilm/model.onnx"
        probes = tuple(dataclasses.replace(probe, model=unquantised) for probe in job.probes)
        swapped = dataclasses.replace(job, model=unquantised, probes=probes)

        assert race.run(job, ["onnxruntime"])["onnxruntime"]["status"] == "ok"
        assert race.run(swapped, ["onnxruntime"])["onnxruntime"]["status"] == "wrong"
