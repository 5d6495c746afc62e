"""The native CPU backend: SIMD kernels for every format. docs/cpu.md describes them."""

import os

from qruntime.backend import Backend, Unavailable, hookimpl


@hookimpl
def qruntime_backend() -> Backend | Unavailable:
    try:
        from qruntime_cpu.backend import make_backend  # Deferred: the extension may be missing.
        from qruntime_cpu.bit_planes import register_bit_planes
        from qruntime_cpu.handoff import has_bf16_matrix_unit
        from qruntime_cpu.search import register_search
    except ImportError as error:
        reason = (
            f"the native CPU kernels did not load ({error}), so matmuls run on the much slower reference. "
            "They need GCC or Clang as the compiler; reinstall qruntime with QRUNTIME_REQUIRE_NATIVE=1 to see the error"
        )
        return Unavailable("cpu", reason, device_type="cpu")
    register_bit_planes()
    cap = os.environ.get("QRUNTIME_CPU_ISA", "")
    try:
        register_search(cap.strip().lower())
        return make_backend(cap.strip().lower(), bf16_handoff=not cap and has_bf16_matrix_unit())
    except ValueError as error:
        return Unavailable("cpu", f"QRUNTIME_CPU_ISA is {cap!r}: {error}", device_type="cpu")
