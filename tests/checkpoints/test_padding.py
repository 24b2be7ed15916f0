"""A padded batch's matmuls run on its tokens alone, wherever that changes no result."""

import copy

import numpy as np
import pytest
import torch

import jitnn
from jitnn import ops
from jitnn.ir.kernel import MatmulKernel
from jitnn.ir.sizes import SizeValues
from jitnn.runtime.scheduler import Scheduler
from tests.checkpoints.tiny import VOCABULARY, tiny

LENGTHS = [37, 2, 9, 1]
TOKENS, PADDED = sum(LENGTHS), len(LENGTHS) * max(LENGTHS)
RNG = np.random.default_rng(0)
TABLE, WEIGHTS = RNG.standard_normal((VOCABULARY, 8), "f"), RNG.standard_normal((8, 8), "f") / 3
EXAMPLES = [
    {"input_ids": RNG.integers(3, VOCABULARY, n), "attention_mask": np.ones(n, np.int64)}
    for n in LENGTHS
]
TOGETHER = jitnn.ByLength([64], max_wait=60, batch_sizes=len(LENGTHS))


@pytest.fixture
def matmul_rows(monkeypatch):
    """Of each matmul that has run."""
    rows, run = set(), Scheduler.run

    def recorded(self, placement, *arguments):
        size_of = SizeValues(placement.size_of.symbols)
        for kernel in placement.stage.kernels:
            layers = getattr(kernel.loops, "layers", [kernel.loops])
            rows.update(size_of(x.row.extent) for x in layers if isinstance(x, MatmulKernel))
        return run(self, placement, *arguments)

    monkeypatch.setattr(Scheduler, "run", recorded)
    return rows


def assert_each_as_alone(results, model):
    for result, example in zip(results, EXAMPLES, strict=True):
        with torch.no_grad():
            expected = model(**{name: torch.tensor(x)[None] for name, x in example.items()})
        for name, x in result.items():
            np.testing.assert_allclose(x, expected[name][0], atol=1e-4, rtol=1e-4)


def test_a_checkpoint_s_batch_skips_its_padding(device, tmp_path, matmul_rows):
    (model := tiny("RobertaModel")).save_pretrained(tmp_path)
    engine = jitnn.compile(tmp_path, device=device)

    mapped = list(engine.map(EXAMPLES, TOGETHER))
    futures = [engine.submit(x, batching=TOGETHER) for x in EXAMPLES]

    assert_each_as_alone(mapped, model)
    assert_each_as_alone([future.result() for future in futures], model)
    assert TOKENS in matmul_rows and PADDED not in matmul_rows


def test_unpadding_is_dumped_among_the_other_passes(tmp_path, monkeypatch):
    tiny("RobertaModel").save_pretrained(tmp_path)
    engine = jitnn.compile(tmp_path, device="cpu")
    monkeypatch.setenv("JITNN_DUMP_DIR", str(tmp_path / "dumps"))

    list(engine.map(EXAMPLES, TOGETHER))

    dumps = {x.stem.split("-")[2]: x.read_text() for x in sorted((tmp_path / "dumps").iterdir())}
    assert [*dumps][:3] == ["traced", "quantised_constants", "unpadding"]
    assert "takerows(" in dumps["unpadding"] and "takerows(" not in dumps["traced"]


def attended(x, mask):
    """Spelt as exporters do."""
    bias = (1 - mask[:, None].astype(np.float32)) * np.finfo(np.float32).min
    return ops.softmax(x @ x.swapaxes(1, 2) + bias, -1) @ x


@pytest.mark.parametrize(
    ("ending", "skips"),
    [
        (attended, True),
        (lambda x, mask: (x * mask[..., None].astype(np.float32)).sum(1), True),
        (lambda x, mask: ops.where(mask[..., None] == 0, -1e9, x).max(1), True),
        (lambda x, mask: x.sum(1), False),  # The padding is zeros until it is packed.
        (lambda x, mask: ops.attention(x, x, x), False),
        (lambda x, mask: attended(x, mask[:, ::-1]), False),
        (lambda x, mask: ops.cumsum(x[:, ::-1], 1)[:, -1], False),
    ],
)
def test_padding_is_skipped_only_where_the_mask_hides_it(ending, skips, matmul_rows):
    def model(input_ids, attention_mask):
        x = ops.take(TABLE, input_ids) * attention_mask[..., None].astype(np.float32)
        return ending(ops.tanh(x @ WEIGHTS), attention_mask)

    shapes = dict.fromkeys(EXAMPLES[0], ("batch", "length"))
    engine = jitnn.compile(model, *[np.ones((2, 3), np.int64)] * 2, shapes=shapes, device="cpu")
    packer, feed = engine._packer, padded()

    (packed,) = packer.engine.run(feed | packer.tables(LENGTHS, max(LENGTHS))).values()

    assert (TOKENS in matmul_rows) == skips
    for found, expected, length in zip(packed, engine(**feed), LENGTHS, strict=True):
        own = slice(length if found.ndim > 1 else None)
        np.testing.assert_allclose(found[own], expected[own], atol=1e-5, rtol=1e-5)


def padded():
    return {
        name: np.array([np.pad(x[name], (0, max(LENGTHS) - len(x[name]))) for x in EXAMPLES])
        for name in EXAMPLES[0]
    }


@pytest.mark.parametrize(
    ("name", "skips"), [("BertForSequenceClassification", True), ("BertModel", False)]
)
def test_accelerate_skips_padding_unless_the_results_show_it(name, skips, matmul_rows):
    model, feed = tiny(name), {name: torch.tensor(x) for name, x in padded().items()}
    fast = jitnn.accelerate(copy.deepcopy(model), device="cpu")

    with torch.no_grad():
        torch.testing.assert_close(fast(**feed), model(**feed), atol=1e-4, rtol=1e-4)

    assert (TOKENS in matmul_rows, PADDED in matmul_rows) == (skips, not skips)
