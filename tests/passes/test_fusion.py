"""Which kernels a graph becomes."""

import numpy as np
import pytest

import jitnn
from jitnn import ops
from jitnn.ir.plan import Role
from tests import support
from tests.support import run
from tests.tolerances import assert_close


def stored_types(kernel):
    return sorted(store.buffer.dtype.name for store in kernel.loops.stores)


@pytest.mark.parametrize("rows", [1, 33, 128])
def test_bias_and_relu_join_the_matmul(device, randn, rows):
    x, w, bias = randn(rows, 70), randn(70, 45), randn(45)
    result, kernels = run(lambda x: ops.relu(x @ w + bias), x, device=device)
    assert [kernel.ops for kernel in kernels] == [("matmul", "add", "relu")]
    assert_close(result, np.maximum(x.astype(np.float64) @ w + bias, 0))


def test_matmuls_of_constants_are_no_part_of_a_call(device, randn):
    x, w, down, up, table = randn(33, 70), randn(70, 45), randn(70, 3), randn(3, 45), randn(33, 70)

    def model(x, constant=ops.constant):
        merged = w + constant(down) @ up
        return x @ merged + np.tanh(constant(table) @ merged)

    result, kernels = run(model, x, device=device)

    assert [kernel.ops for kernel in kernels] == [("matmul", "add")]
    assert_close(result, model(x, lambda array: array.astype(np.float64)))


def test_a_long_chain_of_constant_matmuls_is_left_to_kernels(randn):
    x, w = randn(3, 300), randn(300, 300) / 17

    def model(x, constant=ops.constant):
        state = constant(w[:3])
        for _ in range(20):
            x = x + (state := np.tanh(state @ w))
        return x

    result, kernels = run(model, x, device="cpu")

    assert sum("matmul" in kernel.ops for kernel in kernels) == 12
    assert_close(result, model(x, lambda array: array.astype(np.float64)))


@pytest.mark.parametrize(("last", "is_checked"), [(20, False), (-1, True), (21, True)])
def test_constant_indices_in_range_need_no_check(device, randn, last, is_checked):
    x, indices = randn(5, 21), np.random.default_rng(0).integers(0, 21, (5, 77))
    indices[4, 76] = last

    engine = jitnn.compile(lambda x: ops.take_along_axis(x, indices, 1), x, device=device)

    assert ("checked" in engine.plan({"x": x}).kernels[0].pseudocode) == is_checked
    if last == 21:
        with pytest.raises(jitnn.InputError, match="21"):
            engine(x)
    else:
        np.testing.assert_array_equal(engine(x), np.take_along_axis(x, indices, 1))


def test_unfused_gives_a_kernel_to_each_operation_that_moves_data(randn):
    def model(x):
        return ops.tanh((x.reshape(6, 4).T @ x.reshape(6, 4) + 1).reshape(16))

    x = randn(24)
    result, kernels = run(model, x, device="cpu", fuse=False)
    moving = [[op for op in kernel.ops if op != "reshape"] for kernel in kernels]
    assert moving == [["transpose"], ["matmul"], ["add"], ["tanh"]]
    assert kernels[1].refusals[0].endswith("fusion is turned off")
    assert_close(result, np.tanh(x.reshape(6, 4).T @ x.reshape(6, 4) + 1).reshape(16))


def test_an_epilogue_writes_several_outputs_through_views(device, randn):
    def model(x, y):
        product = x @ w
        return product, (product.reshape(9, 3, 8).transpose(1, 0, 2) + y) * 2

    x, w, y = randn(9, 16), randn(16, 24), randn(3, 9, 8)
    results, kernels = run(model, x, y, device=device)
    assert len(kernels) == 1
    for result, expected in zip(results, model(x.astype(np.float64), y), strict=True):
        assert_close(result, expected)


def test_a_cheap_producer_folds_into_the_loader_of_a_narrow_matmul_only(randn):
    x, narrow, wide = randn(40, 32), randn(32, 16), randn(32, 1024)
    assert len(run(lambda x: ops.relu(x) @ narrow, x, device="cpu")[1]) == 1
    first, _ = run(lambda x: ops.relu(x) @ wide, x, device="cpu")[1]
    assert "would compute it again for each tile" in first.refusals[0]


def test_projections_merge_and_attention_reads_them_in_place(device, randn):
    def block(f, x):
        q, k, v = ((x @ w + b).reshape(2, 11, 3, 8).swapaxes(1, 2) for w, b in projections)
        return (f.softmax(q @ k.mT) @ v).swapaxes(1, 2).reshape(2, 11, 24) @ projections[0][0] + x

    x, projections = randn(2, 11, 24), [(randn(24, 24) / 5, randn(24)) for _ in range(3)]
    result, kernels = run(lambda x: block(ops, x), x, device=device)
    assert [kernel.name for kernel in kernels] == ["k_matmul_add", "k_attention", "k_matmul_add"]
    assert_close(result, block(support, x.astype(np.float64)))


def test_reductions_over_the_same_rows_share_a_kernel(device, randn):
    def model(x):
        mean = x.mean(-1, keepdims=True)
        return (x - mean) / ((x * x).mean(-1, keepdims=True) - mean * mean + 1), mean

    x = randn(5, 300)
    results, kernels = run(model, x, device=device)
    assert len(kernels) == 1
    for result, expected in zip(results, model(x.astype(np.float64)), strict=True):
        assert_close(result, expected)


def test_branches_write_into_their_concatenation_channels_last(device, randn):
    def model(f, x):
        stem = f.conv(x, w0)
        return f.conv(join([f.conv(stem, w1, padding=1), stem], 1), w2)

    x, w0, w1, w2 = randn(2, 3, 9, 7), randn(8, 3, 1, 1), randn(16, 8, 3, 3), randn(5, 24, 1, 1)
    join = ops.concat
    result, kernels = run(lambda x: model(ops, x), x, device=device)
    assert [kernel.name for kernel in kernels] == ["k_conv"] * 3
    last = kernels[-1].loops
    assert last.left.offset is last.row * 24 + last.depth
    join = np.concatenate
    assert_close(result, model(support, x))


def test_batch_norm_folds_into_the_convolution(randn):
    x, w, (bias, mean, gain, shift), variance = (
        randn(1, 3, 6, 6),
        randn(4, 3, 3, 3),
        randn(4, 4),
        randn(4) ** 2,
    )
    result, (kernel,) = run(
        lambda x: ops.batch_norm(ops.conv(x, w, bias), mean, variance, gain, shift), x, device="cpu"
    )
    assert kernel.name == "k_conv_add" and kernel.ops == ("conv", "batch_norm")
    assert sum(slot.role is Role.WEIGHT for slot in kernel.step.slots) == 2
    plain = support.conv(x, w).transpose(0, 2, 3, 1) + bias
    expected = (plain - mean) / np.sqrt(variance + 1e-5) * gain + shift
    assert_close(result, expected.transpose(0, 3, 1, 2))


def test_a_very_long_chain_is_cut_into_kernels_that_repeat(randn):
    def chain(x):
        for _ in range(1500):
            x = x * 0.999 + 0.001
        return x

    x = randn(10)
    engine = jitnn.compile(chain, x, device="cpu", cache=False)
    assert engine.stats.kernels_compiled <= 3 < len(engine.plan({"x": x}).kernels) < 40
    assert_close(engine(x), chain(x), 1e-4)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_precision_narrows_operands_and_keeps_the_residual_stream(device, randn, precision):
    def block(f, x):
        x = f.layer_norm(x)
        return f.layer_norm(x + (x @ up) ** 2 @ down)

    x, up, down = randn(19, 32), randn(32, 300) / 6, randn(300, 32) / 99
    result, kernels = run(lambda x: block(ops, x), x, device=device, precision=precision)
    written = [stored_types(kernel) for kernel in kernels]
    assert written == [[precision, "float32"], [precision], ["float32"], ["float32"]]
    assert result.dtype == np.float32
    assert_close(result, block(support, x.astype(np.float64)), precision)


@pytest.mark.parametrize("culprit", ["activation", "weight"])
def test_float16_overflow_widens_that_operation_and_says_so(device, randn, culprit):
    def model(x):
        hidden = x @ first
        return hidden @ second

    x, first, second = randn(5, 16), randn(16, 300), randn(300, 8)
    if culprit == "weight":
        second[7, 3] = 1e6
    else:
        x *= 15_000
    with pytest.warns(
        UserWarning, match=r"matmul \(test_fusion.py:\d+\) does not fit in float16.*keep_wide"
    ) as seen:
        result, kernels = run(model, x, device=device, precision="float16")
    assert len(seen) == 1
    assert [kernel.loops.left.dtype.name for kernel in kernels[-2:]] == ["float16", "float32"]
    assert_close(result, model(x.astype(np.float64)), "float16")
    remedy = [kernels[-1].nodes[0]]
    again = run(model, x, device=device, precision="float16", keep_wide=remedy)[0]
    np.testing.assert_array_equal(again, result)


def test_a_misaligned_read_of_the_same_kernel_stays_out_of_it(device, randn):
    def model(f, x, y):
        product = x @ w
        return f.where(product > 0, product.T, y.sum(-1, keepdims=True))

    x, y, w = randn(8, 8), randn(8, 40), randn(8, 8)
    assert_close(run(lambda x, y: model(ops, x, y), x, y, device=device)[0], model(np, x, y))


def test_an_outer_product_is_never_narrowed(device):
    positions, rates = np.arange(2000, dtype=np.float32)[None], np.float32([[1], [0.37]])
    result, _ = run(lambda x: ops.cos(rates @ x), positions, device=device, precision="bfloat16")
    assert_close(result, np.cos(rates * positions))


def test_a_long_run_of_shuffles_keeps_its_indices_small(randn):
    def shuffled(x):
        for rows in (2, 7, 3, 5, 6, 35) * 5:
            x = x.reshape(rows, -1).T
        return x

    x = randn(210)
    result, kernels = run(shuffled, x, device="cpu")
    assert max(len(kernel.loops.terms) for kernel in kernels) < 500
    np.testing.assert_array_equal(result, shuffled(x))


def test_a_norm_of_a_large_constant_is_folded(randn):
    table, x = randn(512, 768), randn(768)
    result, (kernel,) = run(lambda x: ops.layer_norm(table) + x, x, device="cpu")
    assert kernel.name == "k_add"
    assert_close(result, support.layer_norm(table.astype(np.float64)) + x)


def test_row_ops_follow_each_other_when_sizes_are_equal_only_by_a_guard(device, randn):
    def model(f, x):
        return f.layer_norm(f.layer_norm(x) * gain).max(1)

    x, gain = randn(3, 40), randn(40)
    result, _ = run(lambda x: model(ops, x), x, device=device, shapes={"x": ["n", "width"]})
    assert_close(result, model(support, x.astype(np.float64)))


def test_only_a_large_image_is_copied_channels_last(randn):
    w = randn(8, 16, 3, 3)
    for side, names in ((9, ["k_conv"]), (48, ["k_copy", "k_conv"])):
        x = randn(1, 16, side, side)
        result, kernels = run(lambda x: ops.conv(x, w), x, device="cpu")
        assert [kernel.name for kernel in kernels] == names
        assert_close(result, support.conv(x, w))


def test_a_concatenation_of_very_many_parts_is_done_in_blocks(device, randn):
    def model(f, x):
        return f.concat([x[:, part % 3 :] * part for part in range(70)], axis=1)

    x = randn(2, 4)
    result, kernels = run(lambda x: model(ops, x), x, device=device)
    assert 1 < len(kernels) <= 3
    assert_close(result, model(np, x))


def test_a_short_range_is_worked_out_rather_than_loaded(device, randn):
    def model(f, x):
        rows = f.arange(20).reshape(20, 1)
        return f.where(f.arange(3, 43, 2) <= rows, x[19 - f.arange(20)], 0)

    x = randn(20, 20)
    result, (kernel,) = run(lambda x: model(ops, x), x, device=device)
    assert len(kernel.loops.buffers) == 2
    assert_close(result, model(np, x))


@pytest.mark.parametrize(("length", "launches"), [(300, 1), (40_000, 2)])
def test_a_long_tensor_is_scaled_by_its_peak_in_a_launch_of_its_own(randn, length, launches):
    x = randn(length)
    result, kernels = run(lambda x: x / abs(x).max(keepdims=True), x, device="cpu")
    assert len(kernels) == launches
    assert_close(result, x / abs(x).max())
