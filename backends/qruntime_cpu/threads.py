"""Run on torch's own threads: a second pool would fight them for the cores, and ignore `torch.set_num_threads`."""

import ctypes
import functools
import sys
from collections.abc import Sequence

import torch

from qruntime_cpu import _native

_NO_LIMIT = 0


def torch_libraries() -> list[ctypes.CDLL]:
    """In the order in which torch's own calls are bound."""
    if sys.platform == "win32":  # A lookup there stays within one library.
        loaded = filter(ctypes.windll.kernel32.GetModuleHandleW, ("torch_cpu.dll", "libiomp5md.dll"))
        return list(map(ctypes.CDLL, loaded))
    own = ctypes.CDLL(torch._C.__file__)  # Lookups go on to the libraries that it has loaded.
    return [own] if sys.platform == "darwin" else [ctypes.CDLL(None), own]  # LD_PRELOAD may replace OpenMP.


def _address(libraries: Sequence[ctypes.CDLL], *names: str) -> int:
    """Of the first of these functions that there is, or 0."""
    functions = (getattr(library, name, None) for library in libraries for name in names)
    return next((ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions if function), 0)


def _sysctl(name: str) -> bytes:
    value, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
    failed = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def performance_cores() -> int:
    """Of a Mac. Every stage of a matmul would wait for the last task of an efficiency core. 0 if it does not say."""
    levels = (f"hw.perflevel{level}" for level in range(int.from_bytes(_sysctl("hw.nperflevels"), "little")))
    fast = (level for level in levels if not _sysctl(f"{level}.name").startswith(b"Efficiency"))
    return sum(int.from_bytes(_sysctl(f"{level}.logicalcpu"), "little") for level in fast)


def use_torch_interface(libraries: Sequence[ctypes.CDLL], limit: int = _NO_LIMIT) -> bool:
    functions = [_address(libraries, name) for name in ("torch_parallel_for", "torch_get_num_threads")]
    if all(functions):
        _native.use_threads(limit, *functions)
    return all(functions)


def use_openmp(libraries: Sequence[ctypes.CDLL], limit: int = _NO_LIMIT) -> bool:
    gomp, kmpc = _address(libraries, "GOMP_parallel"), _address(libraries, "__kmpc_fork_call")
    number = _address(libraries, "omp_get_thread_num")
    count = _address(libraries, "_ZN2at15get_num_threadsEv", "?get_num_threads@at@@YAHXZ")
    if found := bool((gomp or kmpc) and number and count):
        _native.use_openmp(limit, gomp, kmpc, number, count)
    return found


@functools.cache
def borrow_torch_threads() -> bool:
    """False if there is no way to, which leaves all the work to the calling thread."""
    libraries, limit = torch_libraries(), performance_cores() if sys.platform == "darwin" else _NO_LIMIT
    return use_torch_interface(libraries, limit) or use_openmp(libraries, limit)
