"""Compile what the real launcher would, with no GPU, and read the compiler's report."""

import contextlib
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

SHARED_BYTES = {80: 166912, 86: 101376, 89: 101376, 90: 232448, 100: 232448, 120: 101376}


class Report:
    def __init__(self, kernel):
        self.kernel, self.name, self.ptx, self.shared = kernel, kernel.name, kernel.asm["ptx"], kernel.metadata.shared
        usage = self._dump("-res-usage")
        self.registers, self.spilled = (int(re.search(rf"{field}:(\d+)", usage)[1]) for field in ("REG", "STACK"))

    def __repr__(self):
        constants = [value for value in self.kernel.src.constants.values() if value is not None]
        return f"{self.name}: {self.shared} B shared, {self.registers} registers, {self.spilled} B spilled, {constants}"

    def _dump(self, option):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.kernel.asm["cubin"])
            file.flush()
            return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)

    @property
    def serialized(self):
        """Whether ptxas gave up overlapping `wgmma`, and waits for each before the next."""
        if "wgmma" not in self.ptx:
            return False
        code = self._dump("-sass")
        return code.count("WARPGROUP.DEPBAR.LE gsb0, 0x0") >= len(re.findall(r"\b[HIQ]GMMA", code)) > 2

    def loop_instructions(self):
        """Machine instructions in the innermost loop around the tensor-core ones."""
        code = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4})\*/\s+(.*?);", self._dump("-sass"))}
        products = [at for at, text in code.items() if "MMA" in text]
        jumps = ((int(to[1], 16), at) for at, text in code.items() if (to := re.search(r"BRA.*0x(\w+)", text)))
        return min((end - start) // 16 + 1 for start, end in jumps if start <= products[0] and products[-1] <= end)


@contextlib.contextmanager
def compiling(arch):
    """Inside, launches compile for `arch` and do not run. Yields the list of distinct kernels' reports."""
    reports, seen, run, previous = [], set(), JITFunction.run, driver._active

    class Driver:
        get_current_target = staticmethod(lambda: GPUTarget("cuda", arch, 32))
        get_current_device = staticmethod(lambda: f"sm_{arch}")  # Keys Triton's cache of kernels.
        get_current_stream = staticmethod(lambda device: 0)

    def compile_only(self, *arguments, grid, warmup, **options):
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
