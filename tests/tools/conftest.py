from typing import NamedTuple

import numpy as np
import onnx
import pytest

from jitnn.cli import main
from tests.tools.models import mlp


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    def call(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code, *capsys.readouterr())

    return call


@pytest.fixture
def folder(tmp_path, monkeypatch, randn):
    """The working folder, with model.onnx and x.npz."""
    monkeypatch.chdir(tmp_path)
    onnx.save(mlp(), "model.onnx")
    np.savez("x.npz", x=randn(5, 24))
    return tmp_path
