import numpy as np
import onnx
import pytest

from bench import check
from bench.feeds import Sizes
from bench.operators import operator


def test_each_folder_gets_a_verdict(tmp_path, capsys):
    model, feed = operator("transpose", Sizes(3, 5))
    for name, scale in {"right": 1, "off": 1.001, "broken": 1, "bare": None}.items():
        (tmp_path / name).mkdir()
        onnx.save(model, tmp_path / name / "model.onnx")
        if scale:
            np.savez(tmp_path / name / "inputs_0.npz", **feed)
            np.savez(tmp_path / name / "expected_0.npz", y0=feed["x0"].T * scale)
    (tmp_path / "broken" / "model.onnx").write_text("not a model")

    assert check.main([str(tmp_path), "--device=cpu"]) == 1
    verdicts = {line.split()[1]: line.split()[0] for line in capsys.readouterr().out.splitlines()}
    assert verdicts == {"right": "ok", "off": "FAILED", "broken": "FAILED", "bare": "FAILED"}
    assert check.main([str(tmp_path / "off"), "--device=cpu", "--tolerance=0.01"]) == 0


def test_an_empty_folder_does_not_pass(tmp_path, capsys):
    with pytest.raises(SystemExit):
        check.main([str(tmp_path)])

    assert "holds no model.onnx" in capsys.readouterr().err
