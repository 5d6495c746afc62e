"""The facts about a GPU that decide which code runs on it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

_OLDEST_SM = 80
_CDNA, _RDNA = ("gfx942", "gfx950"), ("gfx11", "gfx120")
_OCP_FLOAT8, _FNUZ_FLOAT8 = ("float8_e4m3fn", "float8_e5m2"), ("float8_e4m3fnuz", "float8_e5m2fnuz")


@dataclass(frozen=True)
class Gpu:
    name: str
    arch: int | str
    """As Triton names it: 90 for NVIDIA's sm_90, and "gfx942" for one of AMD's."""
    multiprocessors: int
    cuda_version: tuple[int, ...]
    """Empty on ROCm."""

    @property
    def is_amd(self) -> bool:
        return isinstance(self.arch, str)

    @property
    def is_rdna(self) -> bool:
        """A Radeon, as opposed to an Instinct."""
        return str(self.arch).startswith(_RDNA)

    @property
    def arch_name(self) -> str:
        return self.arch if isinstance(self.arch, str) else f"sm_{self.arch}"

    def has_sm(self, oldest: int) -> bool:
        return isinstance(self.arch, int) and self.arch >= oldest

    def why_unsupported(self) -> str | None:
        if self.has_sm(_OLDEST_SM) or self.arch in _CDNA or self.is_rdna:
            return None
        needed = "gfx942, gfx950, gfx11 or gfx120" if self.is_amd else f"sm_{_OLDEST_SM} or newer"
        return f"{self.name} is {self.arch_name}, and the kernels need {needed}"

    def reads_float8(self, element: str) -> bool:
        """Whether it converts from this fp8 type, and multiplies in it."""
        if self.arch == "gfx942":
            return element in _FNUZ_FLOAT8
        return element in _OCP_FLOAT8 and (self.has_sm(89) or str(self.arch).startswith(("gfx950", "gfx120")))

    def rounds_to_float8(self, element: str) -> bool:
        """On sm_89 Triton goes through fp16, and so rounds twice."""
        return self.has_sm(90) and self.reads_float8(element)

    def float8_operand(self, element: str) -> str | None:
        """The type as which the tensor cores take these codes. e4m3's bits, read as fnuz, mean half as much."""
        return next((name for name in (element, element.replace("fn", "fnuz")) if self.reads_float8(name)), None)


GpuOf = Callable[[torch.device], Gpu]


@functools.cache
def installed_gpu(device: torch.device) -> Gpu:
    found = torch.cuda.get_device_properties(device)
    if torch.version.hip:  # The name comes with features, as in "gfx942:sramecc+:xnack-".
        return Gpu(found.name, found.gcnArchName.partition(":")[0], found.multi_processor_count, ())
    version = tuple(map(int, str(torch.version.cuda).split(".")))
    return Gpu(found.name, 10 * found.major + found.minor, found.multi_processor_count, version)
