import pytest

from tests.passes.random_graphs import check


@pytest.mark.parametrize("seed", range(60))
def test_fused_and_unfused_graphs_match_numpy_on_the_cpu(seed):
    check(seed, "cpu", "float16" if seed % 5 == 0 else None)


@pytest.mark.parametrize("seed", range(100, 112))
def test_fused_and_unfused_graphs_match_numpy_in_cuda(gpu_device, seed):
    check(seed, gpu_device, "float16" if seed % 5 == 0 else None)
