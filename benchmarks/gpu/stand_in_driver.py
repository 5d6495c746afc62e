"""Triton's real loader and launcher with no GPU, against a stand-in for NVIDIA's driver that computes nothing.

It stands in for an sm_90. Use CPU tensors; results are garbage.
"""

import contextlib
import ctypes
import functools
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

_SOURCE = r"""
#include <stdint.h>
void (*on_launch)(void *config, void *function, void **parameters);
static intptr_t functions;
int cuLaunchKernelEx(void *config, void *function, void **parameters, void **extra) {
  if (on_launch) on_launch(config, function, parameters);
  return 0;
}
int cuPointerGetAttribute(uint64_t *address, int attribute, uint64_t pointer) { *address = pointer; return 0; }
int cuCtxGetCurrent(intptr_t *context) { *context = 1; return 0; }
int cuModuleLoadData(intptr_t *module, void *binary) { *module = 1; return 0; }
int cuModuleGetFunction(intptr_t *function, void *module, char *name) { *function = ++functions; return 0; }
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
/* A function's attribute 0 is its most threads, and a device's attribute 97 its most shared memory. */
int cuFuncGetAttribute(int *value, int attribute, void *function) { *value = attribute ? 0 : 1024; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = attribute == 97 ? 232448 : 1; return 0; }
"""
_IDLE_FUNCTIONS = (
    *("cuCtxGetDevice", "cuCtxGetLimit", "cuCtxSetCurrent", "cuCtxSetLimit", "cuDeviceGet", "cuDevicePrimaryCtxRetain"),
    *("cuFuncSetAttribute", "cuFuncSetCacheConfig", "cuGetErrorString", "cuModuleUnload", "cuPointerGetAttributes"),
    "cuStreamIsCapturing",
)


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_size_t),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


class Launch(NamedTuple):
    """What reached the driver. The parameters are read as the kernel's PTX declares them."""

    kernel: Any
    grid: tuple[int, ...]
    stream: int
    attribute_count: int
    parameters: tuple[int, ...]


class StandIn:
    stream = 0
    """What Triton is told is torch's current stream."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory()
        path = Path(self._folder.name, "libcuda.so.1")
        source = _SOURCE + "".join(f"int {name}() {{ return 0; }}\n" for name in _IDLE_FUNCTIONS)
        command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-xc", "-", "-o", path]
        subprocess.run(command, input=source, text=True, check=True)
        os.environ["TRITON_LIBCUDA_PATH"] = self._folder.name
        self._library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
        self._activate()

    def _activate(self) -> None:
        import triton
        from triton.backends.nvidia.driver import CudaDriver
        from triton.compiler import CompiledKernel

        driver, load = CudaDriver(), CompiledKernel._init_handles
        driver.get_current_device, driver.get_current_stream = lambda: 0, lambda device: self.stream
        driver.get_device_capability = lambda device: (9, 0)
        triton.runtime.driver.set_active(driver)
        self.kernels: dict[int, Any] = {}

        def load_and_remember(kernel: Any) -> None:
            load(kernel)
            self.kernels[kernel.function] = kernel

        CompiledKernel._init_handles = load_and_remember

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[Launch]]:
        launches = []

        @ctypes.CFUNCTYPE(None, ctypes.POINTER(_LaunchConfig), ctypes.c_size_t, ctypes.POINTER(ctypes.c_void_p))
        def record(pointer: Any, function: int, addresses: Any) -> None:
            kernel, config = self.kernels[function], pointer.contents
            widths = re.findall(rf"\.param \.\w(\d+) .*{kernel.name}_param_\d+", kernel.asm["ptx"])
            values = (getattr(ctypes, f"c_int{bits}").from_address(addresses[i]).value for i, bits in enumerate(widths))
            launches.append(Launch(kernel, tuple(config.grid), config.stream, config.attribute_count, tuple(values)))

        hook = ctypes.c_void_p.in_dll(self._library, "on_launch")
        hook.value = ctypes.cast(record, ctypes.c_void_p).value
        try:
            yield launches
        finally:
            hook.value = None


@functools.cache
def stand_in() -> StandIn:
    """From now on it is this process's driver."""
    return StandIn()
