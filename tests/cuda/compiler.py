"""Compile what the real launcher would, with no GPU, and read the compiler's report."""

import contextlib
import functools
import re
import subprocess
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.driver import driver
from triton.runtime.jit import JITFunction

from qruntime.backend import Encoding, Format, Packed
from qruntime_cuda.layout import Planes
from tests.cuda import sass

SHARED_BYTES = {80: 166912, 86: 101376, 89: 101376, 90: 232448, 100: 232448, 120: 101376}
SHARED_BYTES |= {"gfx942": 65536, "gfx950": 163840, "gfx1100": 65536, "gfx1201": 65536}


class Report:
    """`text` is the PTX, or AMD's assembly. `spilled` is each thread's bytes of stack."""

    def __init__(self, kernel):
        self.kernel, self.name, self.shared = kernel, kernel.name, kernel.metadata.shared
        if "amdgcn" in kernel.asm:
            self.text = usage = kernel.asm["amdgcn"]
            fields = (r"\.vgpr_count:", r"\.private_segment_fixed_size:")
        else:
            self.text, usage, fields = kernel.asm["ptx"], self._dump("-res-usage"), ("REG:", "STACK:")
        self.registers, self.spilled = (int(re.search(rf"{field}\s*(\d+)", usage)[1]) for field in fields)

    def __repr__(self):
        constants = [value for value in self.kernel.src.constants.values() if value is not None]
        return f"{self.name}: {self.shared} B shared, {self.registers} registers, {self.spilled} B spilled, {constants}"

    def _dump(self, option):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.kernel.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    @functools.cached_property
    def code(self):
        return sass.parse(self._dump("-sass"))

    @property
    def loop(self):
        return [self.code[at] for at in sass.main_loop(self.code)]

    @property
    def serialized(self):
        """Whether ptxas gave up overlapping `wgmma`, and waits for each before the next."""
        drains = sum(one.name == "WARPGROUP.DEPBAR.LE" and one.operands.endswith("0x0") for one in self.loop)
        return drains >= sum(one.is_matmul for one in self.loop) > 2

    @property
    def instructions_a_weight(self):
        """In the main loop of `matmul`, with each thread's counted."""
        source = self.kernel.src
        rows, columns = (source.constants[(source.fn.arg_names.index(name),)] for name in ("BN", "BK"))
        return len(self.loop) * 32 * self.kernel.metadata.num_warps / (rows * columns)

    @property
    def resident_programs(self):
        """On a multiprocessor of sm_90, which has 228 KiB and 65,536 registers, and hands those out in eights."""
        registers = -(-self.registers // 8) * 8 * 32 * self.kernel.metadata.num_warps
        return min(228 * 1024 // (self.shared + 1024), 65536 // registers)


def _target(arch):
    if isinstance(arch, int):
        return GPUTarget("cuda", arch, 32)
    return GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)


@contextlib.contextmanager
def compiling(arch, leaving_out=()):
    """Inside, launches compile for `arch` and do not run. Yields the list of distinct kernels' reports."""
    reports, seen, run, previous = [], set(), JITFunction.run, driver._active

    class Driver:
        get_current_target = staticmethod(lambda: _target(arch))
        get_current_device = staticmethod(lambda: str(arch))  # Keys Triton's cache of kernels.
        get_current_stream = staticmethod(lambda device: 0)

    def compile_only(self, *arguments, grid, warmup, **options):
        if self.fn.__name__ in leaving_out:
            return
        kernel = run(self, *arguments, grid=grid, warmup=True, **options)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            reports.append(Report(kernel))

    driver.set_active(Driver())
    try:
        with mock.patch.object(JITFunction, "run", compile_only):
            yield reports
    finally:
        driver.set_active(previous)


def blank_weight(format, *shape, scale_dtype=None, zero_point=False):
    """A weight in the backend's layout. Its memory is never touched, so any size is free."""
    encoding = Encoding.default(Format.parse(format), scale_dtype)
    if zero_point:
        encoding = Encoding(encoding.format, encoding.scale_dtype, torch.uint8)
    specs = encoding.canonical_parts(shape).values()
    if encoding.format.bits < 8:
        encoding, specs = encoding.in_layout(Planes.name), Planes(None).part_specs(encoding, shape)
    return Packed(encoding, shape, tuple(torch.empty(size, dtype=dtype) for size, dtype in specs))
