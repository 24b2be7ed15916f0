import os

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from jitnn.devices.cuda import cuda_problem, has_nvidia_driver

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")

if not has_nvidia_driver():
    # Any card is then a stand-in that the self-test's child process cannot see.
    os.environ["JITNN_SELFTEST"] = "0"

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
HARDWARE_ORDER = ("devices", "cuda", "ops", "onnx", "models")


def pytest_collection_modifyitems(items):
    on_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if on_gpu and (problem := cuda_problem()):
        for item in on_gpu:
            item.add_marker(pytest.mark.skip(reason=problem))

    def layer(item):
        """Lowest layer first, so that the first failure on new hardware is the cause."""
        folder = item.path.parent.name
        return HARDWARE_ORDER.index(folder) if folder in HARDWARE_ORDER else 2

    items.sort(key=layer)


@pytest.fixture(autouse=True, scope="session")
def _kernel_cache(tmp_path_factory):
    """Tests share kernels with each other, but not with the user unless asked to."""
    folder = os.environ.get("JITNN_CACHE_DIR") or str(tmp_path_factory.mktemp("cache"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JITNN_CACHE_DIR", folder)
        yield


@pytest.fixture(params=["cpu", "emulator", CUDA])
def device(request):
    return request.param


@pytest.fixture(params=["emulator", CUDA])
def gpu_device(request):
    """The devices that run CUDA text."""
    return request.param


@pytest.fixture(params=["native", "composed"])
def either_form(request, monkeypatch):
    """Also runs on the CPU the form of sorting and suppression that GPUs get."""
    if request.param == "composed":
        from jitnn.codegen.cpu import CpuGenerator

        monkeypatch.setattr(CpuGenerator, "optional_kernels", frozenset())


@pytest.fixture
def randn():
    rng = np.random.default_rng(0)
    return lambda *shape, dtype=np.float32: rng.standard_normal(shape).astype(dtype)
