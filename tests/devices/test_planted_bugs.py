"""Right kernels pass on the emulator, and each fails, for the right reason, with one edit."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jitnn.devices import nvrtc
from jitnn.devices.base import Launch
from jitnn.devices.emulator import EmulatorDevice
from jitnn.ir.errors import DeviceError
from jitnn.ir.target import gpu_target
from tests.devices.harness import REAL_GPU, device_for, kernel, load, run, workspace
from tests.devices.test_wrappers import CASES
from tests.devices.wrapper_cases import Case

X = np.arange(4 * 256, dtype=np.float32).reshape(4, 256)

REVERSE_AND_SUM = Case(
    kernel(
        "const float* x; i64 rows; float* out",
        """// Rows pass through two stages, and each thread sums its mirror image's columns.
        auto fetch = [&, x = x, rows = rows](int row) {
          if (row < rows) cp_async(base + row % 2 * 1024 + 16 * tid, x + 256 * row + 4 * tid);
          cp_async_commit();
        };
        float sums[4] = {};
        fetch(0);
        for (int row = 0; row < rows; ++row) {
          fetch(row + 1);
          cp_async_wait<1>();
          __syncthreads();  // landed
          auto mirror = load_vec<4>(shared_memory<float>() + row % 2 * 256 + 252 - 4 * tid);
          for (int i = 0; i < 4; ++i) sums[i] += mirror[3 - i];
          __syncthreads();  // consumed
        }
        store_vec(out + 4 * tid, Vec<float, 4>{sums[0], sums[1], sums[2], sums[3]});""",
    ),
    [X, 4],
    X.sum(0)[::-1],
    {80: ""},
    {"threads": 64, "shared_bytes": 2048},
)

NEIGHBOURS = Case(
    kernel(
        "i64 one; int* out",
        """u8* bytes = shared_memory();
        bytes[tid] = tid;
        __syncwarp();
        int next = bytes[tid ^ 1];
        int other = shuffle_xor(next, 2);
        out[tid] = other / one;""",
    ),
    [1],
    np.arange(64, dtype=np.int32) ^ 3,
    {80: ""},
    {"threads": 64, "shared_bytes": 64},
)

TWINS = CASES | {"staged": REVERSE_AND_SUM, "neighbours": NEIGHBOURS}
PIPELINE = "pipelined_matmul"
POISONED = None

# The right kernel, the edit that breaks it, and the fault.
BUGS = [
    ("staged", "__syncthreads();  // landed", "", "race|in flight"),
    ("staged", "__syncthreads();  // consumed", "", "race|in flight"),
    ("staged", "cp_async_wait<1>();", "", "wait is missing or too lax"),
    ("staged", "cp_async_wait<1>", "cp_async_wait<2>", "wait is missing or too lax"),
    ("staged", "cp_async_commit();", "", "wait is missing or too lax"),
    ("staged", "if (row < rows) cp", "cp", "overrun: reads 16 bytes at .* a buffer of 4096 bytes"),
    ("staged", "out + 4 * tid", "out + 4 * tid + 4", "overrun: writes .* offset 1024 of .* 1024"),
    ("staged", "out + 4 * tid", "out + 4 * tid - 4", "overrun: writes .* offset -16"),
    ("staged", "row % 2 * 1024", "row % 2 * 1040", "shared memory overrun"),
    ("staged", "+ 252 - 4", "+ 248 - 4", "shared memory overrun"),
    ("staged", "+ 252 - 4", "+ 253 - 4", "misaligned"),
    ("staged", "256 * row + 4", "255 * row + 4", "misaligned"),
    ("staged", "out + 4 * tid", "out + 2 * tid", "misaligned"),
    ("staged", "sums[i] +=", "sums[i + row] +=", "offset 16 of a local array of 16 bytes"),
    ("staged", "row < rows; ++row", "row < rows - tid / 32; ++row", "divergent barrier"),
    ("staged", "fetch(0);", "fetch(0); if (tid >= 32) return;", "deadlock.*__syncthreads"),
    ("staged", "fetch(0);", "fetch(0); if (tid == 7) return;", "divergent warp"),
    ("staged", "fetch(0);", "if (tid < 32) __syncthreads(); fetch(0);", "divergent barrier"),
    ("staged", "out + 4 * tid", "(float*)16 + 4 * tid", "outside its device buffers"),
    ("staged", "if (row < rows) cp", "if (row < rows && row) cp", POISONED),
    ("neighbours", "__syncwarp();", "", "race: .* no barrier in between"),
    ("neighbours", "bytes[tid ^ 1]", "bytes[tid ^ 32]", "race: .* no barrier in between"),
    ("neighbours", "bytes[tid] = tid", "bytes[tid % 32] = tid", "race: writes .* wrote"),
    ("neighbours", "int other =", "bytes[tid] += 1; int other =", "race"),
    ("neighbours", "int other =", "if (tid % 2) __syncwarp(); int other =", "divergent warp"),
    ("neighbours", "other / one", "other / (one - 1)", "division by zero"),
    (
        "neighbours",
        "out[tid] =",
        "memcpy(out, (void*)one, 99 * one); out[tid] =",
        "outside its device",
    ),
    ("neighbours", "out[tid] =", "if (tid == 40) __trap(); out[tid] =", "thread 40: .*trapped"),
    ("ldmatrix_x4", "(r, base + 16", "(r, base + 8", "misaligned"),
    ("mma_F16", "mma<", "if (tid < 16) mma<", "divergent warp: mma"),
    ("atomics", "*counter = 0;", "", "counter is not back at zero"),
    ("tma_2d", "mbarrier_wait(barrier, 0)", "__syncwarp()", "without waiting for the mbarrier"),
    ("tma_2d", "barrier, 12, 6", "barrier, 13, 6", "misaligned"),
    ("tma_2d", "acquire_tensor_map(map);", "", "without acquire_tensor_map"),
    ("cluster", "cluster_sync();", "__syncthreads();", "before it is initialised|race"),
    ("cluster", "if (tid == 0) mbarrier_wait(empty, lap);", "", "race|mbarrier"),
    ("cluster", "0) mbarrier_wait(empty", "0 && !lap) mbarrier_wait(empty", "which has ended"),
    ("wgmma_swizzle_128", "fence_proxy_async();", "", "no fence.proxy.async"),
    ("wgmma_swizzle_128", "__syncthreads();", "", "race"),
    (PIPELINE, "__syncthreads();", "", "race|before it is initialised"),
    (PIPELINE, "k / 2 % 2);", "0);", "race|mbarrier"),
    (PIPELINE, "(k / 2 + 1) % 2", "k / 2 % 2", "deadlock.*mbarrier"),
    (PIPELINE, "(landed, STAGE)", "(landed, STAGE + 16)", "deadlock.*mbarrier"),
    (PIPELINE, "(landed, STAGE)", "(landed, A_BYTES)", "mbarrier"),
    (PIPELINE, "8 * i, 8)", "8 * i, 4)", "race|mbarrier"),
    (PIPELINE, "wgmma_wait<1>(d);", "", "overwritten before its wait"),
    (PIPELINE, "wgmma_fence(d);", "", "no wgmma.fence"),
    (PIPELINE, "wgmma_wait<0>(d);", "", POISONED),
    (PIPELINE, "<232>", "<240>", "claims more registers"),
    (PIPELINE, "<40>", "<176>", "wrong way"),
]


@pytest.mark.parametrize(("name", "right", "wrong", "fault"), BUGS)
def test_planted_bug_is_caught(name, right, wrong, fault):
    device, twin = device_for("sm_90a"), TWINS[name]
    assert twin.source.count(right) == 1
    broken = replace(twin, source=twin.source.replace(right, wrong))

    if fault is POISONED:
        assert np.isnan(broken.run(device)).all()
    else:
        with pytest.raises(DeviceError, match=f"^kernel kernel.*({fault})"):
            broken.run(device)

    assert_array_equal(twin.run(device), twin.expected)


def test_a_wrong_swizzle_gives_a_wrong_result():
    twin = TWINS[PIPELINE]
    broken = replace(twin, source=twin.source.replace("descriptor<128>", "descriptor<64>"))

    assert not np.array_equal(broken.run(device_for("sm_90a")), twin.expected)


def test_a_fault_names_its_line_block_and_thread():
    source = kernel("int* out", "int i = 32 * blockIdx.x + tid;\nout[i] = 0;")
    line = source.splitlines().index("out[i] = 0;") + 1

    with pytest.raises(DeviceError, match=f"kernel kernel, line {line}, block 2, thread 6: "):
        run(device_for("sm_80"), source, np.zeros(70, np.int32), blocks=3)


def test_a_counter_that_starts_as_fresh_memory_is_caught():
    twin = TWINS["atomics"]
    broken = replace(twin, inputs=[lambda space: space.allocate(4)])

    with pytest.raises(DeviceError, match="never set to zero"):
        broken.run(device_for("sm_80"))


def test_an_unpinned_host_pointer_is_a_fault():
    broken = replace(REVERSE_AND_SUM, inputs=[lambda _: X.ctypes.data, 4])

    with pytest.raises(DeviceError, match="host memory"):
        broken.run(device_for("sm_80"))


SCALE = kernel(
    "const float* weights; const float* x; float* y",
    """allow_next_grid();
    float weight = weights[tid];
    wait_for_earlier_grid(); float value = x[tid];
    y[tid] = weight * value;""",
    "hopper.cuh",
)


def scale_three_times(device, source):
    """Three launches that may all overlap, where the last overwrites the input of the second."""
    with workspace(device) as space:
        weights, x, y = space.put(X[0]), space.put(X[1]), space.allocate(X[0].nbytes)
        records = [space.record(weights, *pair) for pair in [(x, y), (y, x), (x, y)]]
        launches = [Launch(load(device, source), 1, 256, 0, record, True) for record in records]
        graph = space.stream.capture(launches)
        space.stream.replay(graph)
        return space.get(y, X[0])


@pytest.mark.parametrize("where", ["sm_90a", REAL_GPU])
def test_dependent_launches_may_read_weights_before_they_wait(where):
    if device_for(where).target.capability < 90:
        pytest.skip("dependent launch needs sm_90")

    assert_array_equal(scale_three_times(device_for(where), SCALE), X[0] * (X[0] * (X[0] * X[1])))


@pytest.mark.parametrize(
    ("wrong", "fault"),
    [
        ("float value = x[tid];", "reads .* before griddepcontrol.wait"),
        ("float value = x[tid]; wait_for_earlier_grid();", "reads .* before griddepcontrol.wait"),
        ("if (tid % 32 == 0) wait_for_earlier_grid(); float value = x[tid];", "thread .*: reads"),
        ("float value = 1;", "writes .* before griddepcontrol.wait"),
        ("float value; return;", "no thread .* ran griddepcontrol.wait"),
    ],
)
def test_a_missing_grid_dependency_wait_is_caught(wrong, fault):
    broken = SCALE.replace("wait_for_earlier_grid(); float value = x[tid];", wrong)

    with pytest.raises(DeviceError, match=fault):
        scale_three_times(device_for("sm_90a"), broken)


# The right kernel, the header, the edit to a wrapper there, and the fault or else a wrong result.
WRAPPER_BUGS = [
    ("pack_f16", "types.cuh", "f16x2.f32 %0, %1, %2", "f16x2.f32 %0, %2, %1", None),
    ("mma_F16", "mma.cuh", "{%4, %5, %6, %7}, {%8", "{%4, %6, %5, %7}, {%8", None),
    ("tma_2d", "hopper.cuh", 'BOX(2, "%3, %4")', 'BOX(2, "%4, %3")', "misaligned"),
    ("tma_windows", "hopper.cuh", "[%2], {%7, %8}", "[%2], {%8, %7}", None),
    ("cluster", "hopper.cuh", "remote, %0, %1", "remote, %1, %0", "overrun|lacks"),
    ("wgmma_registers", "wgmma.cuh", '"{%" #R0 ", %" #R1', '"{%" #R1 ", %" #R0', None),
    ("wgmma_swizzle_128", "wgmma.cuh", "mode << 62", "mode << 61", "reserved bit"),
    ("wgmma_swizzle_64", "wgmma.cuh", "SWIZZLE == 64 ? 2", "SWIZZLE == 64 ? 3", None),
    (
        "wgmma_swizzle_0",
        "wgmma.cuh",
        "(leading >> 4) << 16",
        "(leading >> 4) << 17",
        "fence|overrun",
    ),
    ("wgmma_swizzle_32", "hopper.cuh", "fence.proxy.async.shared::cta;", "", "no fence.proxy"),
    ("wgmma_tf32", "wgmma.cuh", "wgmma.fence.sync.aligned;", "", "no wgmma.fence"),
    ("atomics", "ptx.cuh", "atom.acq_rel.gpu", "atom.relaxed.gpu", "global memory race"),
]


@pytest.mark.parametrize(("name", "header", "right", "wrong", "fault"), WRAPPER_BUGS)
def test_a_bug_in_a_wrapper_is_caught(monkeypatch, name, header, right, wrong, fault):
    twin, headers = TWINS[name], dict(nvrtc.kernel_headers())
    assert right.encode() in headers[header]
    headers[header] = headers[header].replace(right.encode(), wrong.encode())
    monkeypatch.setattr(nvrtc, "kernel_headers", lambda: headers)
    device = EmulatorDevice(gpu_target("sm_90a"))  # One that has compiled nothing yet.

    if fault:
        with pytest.raises(DeviceError, match=fault):
            twin.run(device)
    else:
        assert not np.array_equal(twin.run(device), twin.expected, equal_nan=True)
