import numpy as np
import pytest

from tests.onnx.models import Fixed, check_node


def check(kind, *arguments, **attributes):
    check_node(f"com.microsoft.{kind}", *arguments, **attributes)


@pytest.mark.parametrize(
    ("kind", "count"), [("Gelu", 1), ("QuickGelu", 1), ("BiasGelu", 2), ("FastGelu", 2)]
)
def test_gelus(randn, kind, count):
    check(kind, [3 * randn(2, 3, 7), randn(7)][:count])


def test_skip_norms(randn):
    x, skip, outputs = randn(2, 3, 8), randn(2, 3, 8), ["f4", None, None, "f4"]
    check("SkipLayerNormalization", [x, skip, randn(8), randn(8), randn(8)], outputs)
    check("SkipSimplifiedLayerNormalization", [x, skip, randn(8)], outputs, epsilon=0.1)


def test_norms_in_the_default_domain_before_their_opset(randn):
    check_node("LayerNormalization", [randn(3, 8), randn(8), randn(8)], version=11)
    check_node("SimplifiedLayerNormalization", [randn(3, 8), randn(8)], version=14)


def test_embedding_norm(randn):
    words, flags = np.int32([[3, 1, 4], [1, 5, 0]]), np.int32([[1, 1, 1], [1, 1, 0]])
    tables = [Fixed(randn(*shape)) for shape in [(6, 8), (5, 8), (2, 8), (8,), (8,)]]
    check("EmbedLayerNormalization", [words, flags, *tables, flags], ["f4", "i4", "f4"])


def test_fused_products(randn):
    check(
        "FusedMatMul",
        [randn(4, 2, 3), randn(2, 5, 4)],
        alpha=0.5,
        transBatchA=1,
        transA=1,
        transB=1,
    )
    check(
        "FusedGemm",
        [randn(3, 4), randn(5, 4), randn(5)],
        transB=1,
        activation="LeakyRelu",
        activation_alpha=0.3,
    )
    inputs = [randn(1, 2, 5, 5), randn(3, 2, 3, 3), randn(3), randn(1, 3, 3, 3)]
    check("FusedConv", inputs, activation="Clip", activation_params=[-1.0, 2.0])


MASKS = [
    None,
    np.int32([5, 3]),
    np.int32([5, 4, 0, 0]),
    np.int32([[1, 1, 1, 1, 1], [1, 0, 1, 1, 0]]),
]


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("causal", [0, 1])
def test_attention_with_its_projection(randn, mask, causal):
    inputs = [randn(2, 3, 6), Fixed(randn(6, 24)), Fixed(randn(24)), mask, randn(2, 2, 2, 2, 4)]
    check("Attention", inputs, ["f4", "f4"], num_heads=2, unidirectional=causal)


@pytest.mark.parametrize("mask", MASKS[::3])
def test_multi_head_attention(device, randn, mask):
    inputs = [*randn(3, 2, 3, 16), randn(48), mask, randn(1, 2, 3, 5), *randn(2, 2, 2, 2, 8)]
    check("MultiHeadAttention", inputs, ["f4"] * 3, num_heads=2, scale=0.3, device=device)


def test_cross_attention_takes_keys_in_heads(randn):
    check("MultiHeadAttention", [randn(2, 3, 16), *randn(2, 2, 2, 7, 8)], num_heads=2)


@pytest.mark.parametrize(("batch", "new", "past"), [(2, 5, 0), (2, 1, 6), (1, 3, 4)])
@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"do_rotary": 1},
        {"do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 3, "softcap": 2.0},
    ],
)
def test_group_query_attention(randn, batch, new, past, attributes):
    inputs = [randn(batch, new, 64), *randn(2, batch, new, 32), *randn(2, batch, 2, past, 16)]
    inputs += [np.full(batch, past + new - 1, "i4"), np.int32(past + new)]
    inputs += [Fixed(table) for table in randn(2, 9, 8)] if attributes else []
    check("GroupQueryAttention", inputs, ["f4"] * 3, num_heads=4, kv_num_heads=2, **attributes)


def test_group_query_attention_appends_after_each_rows_own_length(device, randn):
    past = randn(2, 2, 2, 6, 16)
    past[:, 1, :, 3:] = 0
    inputs = [randn(2, 1, 128), None, None, *past, np.int32([6, 3]), np.int32(7)]
    check("GroupQueryAttention", inputs, ["f4"] * 3, num_heads=4, kv_num_heads=2, device=device)


@pytest.mark.parametrize("positions", [np.array([2]), np.array([[0, 1, 2], [4, 0, 7]])])
@pytest.mark.parametrize(
    "attributes", [{}, {"interleaved": 1, "num_heads": 2, "rotary_embedding_dim": 8}]
)
def test_rotary_embedding(randn, positions, attributes):
    check("RotaryEmbedding", [randn(2, 3, 32), positions, *randn(2, 9, 4)], **attributes)
