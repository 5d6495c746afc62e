import pytest

from qruntime_cpu.backend import make_backend

CAPS = ("scalar", "neon", "i8mm", "avx2", "avxvnni", "avx512", "avx512vnni", "amx")


@pytest.fixture(scope="module", params=[cap for cap in CAPS if make_backend(cap).note == cap])
def backend(request):
    """The CPU backend, once for each instruction set that this processor has."""
    return make_backend(request.param)
