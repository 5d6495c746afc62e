"""The facts about a GPU that decide which code runs on it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

OLDEST_ARCH = 80


@dataclass(frozen=True)
class Gpu:
    name: str
    arch: int
    """The compute capability: 90 for sm_90."""
    multiprocessors: int
    cuda_version: tuple[int, ...]

    def reads_float8(self, element: str) -> bool:
        """Whether it converts from this fp8 type, and multiplies in it."""
        return self.arch >= 89 and element in ("float8_e4m3fn", "float8_e5m2")

    def rounds_to_float8(self, element: str) -> bool:
        """On sm_89 Triton goes through fp16, and so rounds twice."""
        return self.arch >= 90 and self.reads_float8(element)


GpuOf = Callable[[torch.device], Gpu]


@functools.cache
def installed_gpu(device: torch.device) -> Gpu:
    found = torch.cuda.get_device_properties(device)
    version = tuple(map(int, str(torch.version.cuda).split(".")))
    return Gpu(found.name, 10 * found.major + found.minor, found.multi_processor_count, version)
