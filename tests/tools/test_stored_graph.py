"""The stored graph is a stable format, which later releases must open and any file must obey."""

import dataclasses
import importlib
import json
import pkgutil
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest

import jitnn
from jitnn import ops
from jitnn.frontends.stored.graph import CONTROL
from jitnn.frontends.stored.operators import OPERATORS, PRIMITIVES
from jitnn.ir.graph import Op
from jitnn.ops.formulas import FORMULAS
from jitnn.ops.native import Native
from tests.tools.models import assert_close
from tests.tools.stored_mutations import mutate_and_trace
from tests.tools.test_saved import DATA, rewrite

ROOT = Path(__file__).parents[2]
SPECIFICATION = (ROOT / "docs" / "file-format.md").read_text()
STORED_FIELDS = """
    ArgExtreme(axes function last) Bitcast(source dtype) Broadcast(shape) Cast(dtype) Concat(axis)
    Conv(dtype window groups) Cumulative(function axis reverse) Elementwise(function) Empty(type)
    Matmul(dtype) Normalize(axes epsilon centred) Pad(before after) Pool(function window)
    Ramp(type start step) Reduction(axes function) Require(rule) Reshape(shape)
    Scatter(sources combine) Sizes(type entries) Slice(axis start step length) Softmax(axes)
    Take(sources shape) Transpose(axes)
"""
STORED_OTHERWISE = {"Constant", "Input", "Attention", "Barrier", "FilterTable", "MergePath"}
"""As a node or a parameter of its own, or as part of an op that is stored whole."""
NEVER_STORED = {"SortRows", "Suppress"}
"""A graph that is traced to be stored has no optional kernels, so it composes them."""


def test_the_operators_are_those_of_the_specification():
    """Files hold them, so a change needs a new name, or a new version and a way to read the old."""
    rows = re.findall(r"^\| `([a-z_]+)` \|((?: `\w+: [\w?]+`,?)*) \|", SPECIFICATION, re.MULTILINE)
    specified = {op: dict(re.findall(r"`(\w+): ([\w?]+)`", row)) for op, row in rows}
    functions = re.search("elementwise functions are `(.*?)`", SPECIFICATION)[1]

    implemented = CONTROL | {name: each.attributes for name, each in OPERATORS.items()}
    assert specified == {
        op: {name: kind.replace(" | None", "?") for name, kind in attributes.items()}
        for op, attributes in implemented.items()
    }
    assert functions.split() == sorted(FORMULAS)


def test_no_primitive_changes_without_its_stored_form():
    """A new field or primitive must reach the file, or a saved engine would compute without it."""
    modules = pkgutil.walk_packages(ops.__path__, "jitnn.ops.")
    members = (x for each in modules for x in vars(importlib.import_module(each.name)).values())
    kinds = {x for x in members if isinstance(x, type) and issubclass(x, Op)}
    leaves = {x for x in kinds if not kinds.intersection(x.__subclasses__())}
    later = (ROOT / "jitnn" / name for name in ("passes", "compiler", "decoding"))
    text = "".join(path.read_text() for folder in later for path in folder.glob("*.py"))

    assert {x.__name__ for x in leaves if issubclass(x, Native)} == NEVER_STORED
    unstored = {x.__name__ for x in leaves - PRIMITIVES.keys()} - NEVER_STORED
    assert unstored - set(re.findall(r"\w+", text)) <= STORED_OTHERWISE <= unstored
    assert re.findall(r"\w+\(.*?\)", STORED_FIELDS) == sorted(
        f"{x.__name__}({' '.join(field.name for field in dataclasses.fields(x))})"
        for x in PRIMITIVES
    )


@pytest.mark.parametrize("name", ["code", "transforms", "checkpoint"])
def test_files_of_format_2_still_open(name):
    """Never regenerate these files. The expected outputs are those of the engines before saving."""
    engine = jitnn.load(DATA / f"format2-{name}.jitnn", device="cpu")
    arrays = np.load(DATA / "format2-expected.npz")

    found = engine.run({spec.name: arrays[f"{name} {spec.name}"] for spec in engine.inputs})

    for spec in engine.outputs:
        assert_close(found[spec.name], arrays[f"{name} {spec.name}"], 1e-4)


def test_those_files_have_every_op():
    """A new op needs one more file."""
    archives = map(zipfile.ZipFile, DATA.glob("format2-*.jitnn"))
    text = b"".join(x.read(name) for x in archives for name in x.namelist() if ".json" in name)
    assert set(re.findall(r'"op":"(\w+)"', text.decode())) == {*OPERATORS, *CONTROL}


def first_case(graph):
    return graph["variants"][0]["cases"][0]


def changing(op, /, **fields):
    return lambda graph: next(x for x in first_case(graph)["nodes"] if x["op"] == op).update(fields)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda graph: graph.update(version=2), "later release: its graph has version 2"),
        (changing("slice", op="eval"), "later release: its graph has the op 'eval'"),
        (changing("slice", inputs=[7]), "damaged: inputs must be earlier values"),
        (changing("slice", start="s0"), "damaged: start of slice must be Size"),
        (changing("slice", mode="wrap"), "damaged: slice must have the attributes"),
        (changing("elementwise", function="system"), "must have a known function"),
        (changing("constant", array=9), "damaged: constant must have inputs and attributes"),
        (changing("slice", start=2, step=3), "3 steps of 3 from 2 do not fit axis 0"),
        (lambda graph: first_case(graph).update(results=[]), "must give 1 results"),
        (lambda graph: graph.update(arrays=[["float32", [1 << 40], 0]]), "damaged"),
        (lambda graph: graph.update(arrays=[["object", [3], 0]]), "damaged"),
        (lambda graph: graph["sources"][0].__setitem__(1, "a\nb"), "must be \\[kind, place\\]"),
    ],
)
def test_a_malformed_graph_is_refused(change, message, tmp_path):
    def changed(members):
        change(graph := json.loads(bytes(members["graph.json"])))
        members["graph.json"] = json.dumps(graph).encode()

    weights, path = np.float32([1, 2, 3]), tmp_path / "engine"
    jitnn.compile(lambda x: x[1:] * weights, np.ones(4, np.float32), device="cpu").save(path)
    rewrite(path, changed)

    with pytest.raises(jitnn.JitnnError, match=message):
        jitnn.load(path, device="cpu")


def test_any_change_to_a_graph_gives_a_result_or_an_error_of_ours():
    assert {mutate_and_trace(seed) for seed in range(60)} == {"traced", "refused"}
