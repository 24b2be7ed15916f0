"""The driver calls that need their arguments packed. Each uses the thread's current GPU."""

from __future__ import annotations

import ctypes
from typing import Any

from jitnn.devices.base import Launch
from jitnn.devices.tensor_map import TENSOR_MAP_BYTES, TensorMap
from jitnn.ir.errors import DeviceError


def launch_kernel(launch: Launch, stream: int) -> None:
    # The driver takes an array of pointers to arguments, and copies them before it returns.
    words = (ctypes.c_uint64 * 2)(0, launch.record)
    arguments = ctypes.addressof(words)
    words[0] = arguments + 8
    if launch.dependent:
        _launch_dependent(launch, stream, arguments)
        return
    from cupy.cuda import driver

    grid, block = (launch.blocks, 1, 1), (launch.threads, 1, 1)
    function, shared_bytes = launch.function.ptr, launch.shared_bytes
    driver.launchKernel(function, *grid, *block, shared_bytes, stream, arguments, 0)


def _launch_dependent(launch: Launch, stream: int, arguments: int) -> None:
    from cuda.bindings import driver

    overlap = driver.CUlaunchAttribute()
    overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
    config.sharedMemBytes, config.hStream = launch.shared_bytes, stream
    config.attrs, config.numAttrs = [overlap], 1
    (status,) = driver.cuLaunchKernelEx(config, launch.function.ptr, arguments, 0)
    _check(status, "a dependent launch")


def encode_tensor_map(tensor_map: TensorMap) -> bytes:
    from cuda.bindings import driver

    # Loads only move bits, so any type of the right size serves.
    kind = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}[tensor_map.element_bytes]
    swizzle = f"{tensor_map.swizzle}B" if tensor_map.swizzle else "NONE"
    status, encoded = driver.cuTensorMapEncodeTiled(
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}"),
        len(tensor_map.sizes),
        tensor_map.address,
        [driver.cuuint64_t(size) for size in tensor_map.sizes],
        [driver.cuuint64_t(stride) for stride in tensor_map.strides],
        [driver.cuuint32_t(side) for side in tensor_map.box],
        [driver.cuuint32_t(step) for step in tensor_map.all_steps],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    _check(status, f"encoding {tensor_map}")
    return ctypes.string_at(encoded.getPtr(), TENSOR_MAP_BYTES)


def _check(status: Any, what: str) -> None:
    if status:
        raise DeviceError(f"{what} failed with {status.name}")
