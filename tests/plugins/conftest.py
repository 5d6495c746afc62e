import importlib
import itertools
import sys
import textwrap

import pytest

from qruntime._dispatch import registry, selection
from qruntime._ops.bound_calls import BOUND_CALLS

_PRELUDE = '''
import torch
from qruntime.backend import *

class Linear(Kernel):
    """Dequantizes and multiplies, for int8 weights unless it has a `reason` to decline."""

    op = "linear"

    def __init__(self, name="plain", reason=None):
        self.name, self.reason, self.calls = name, reason, 0

    def why_not(self, problem):
        takes = problem.format.element == "int8" and problem.input_format is None
        return self.reason or (None if takes else "only int8 weights and float inputs")

    def bind(self, problem):
        def run(x, w, bias, input_scale):
            self.calls += 1
            parts = w.parts if w.encoding.layout == CANONICAL else Flipped().unpack(w)
            y = x.float() @ Quantized(w.format, *parts).values().T
            return (y if bias is None else y + bias).to(problem.out_dtype)

        return run

class Flipped(Layout):
    def __init__(self, name="flipped"):
        self.name = name

    def accepts(self, encoding, shape, device):
        return encoding.format.element == "int8"

    def part_specs(self, encoding, shape):
        return list(encoding.canonical_parts(shape).values())

    def pack(self, packed):
        return [part.flip(0) for part in packed.parts]

    unpack = pack
'''
_numbers = itertools.count()


def _forget_choices():
    selection._choose.cache_clear()
    selection._owner_layout.cache_clear()
    BOUND_CALLS.clear()


@pytest.fixture
def install(tmp_path, monkeypatch):
    """`install(name, source)` adds a distribution with one plugin, which a fresh discovery then finds."""
    layouts = dict(registry.LAYOUTS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("QRUNTIME_BACKEND", raising=False)
    monkeypatch.setattr(registry._discovery, "backends", None)
    monkeypatch.setattr(registry._discovery, "plugins", [])
    monkeypatch.setattr(selection, "_warned", {})
    _forget_choices()
    modules = []

    def install(name, source):
        module = f"plugin_{next(_numbers)}"
        modules.append(module)
        (tmp_path / f"{module}.py").write_text(_PRELUDE + textwrap.dedent(source))
        info = tmp_path / f"{module}-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[qruntime]\n{name} = {module}\n")
        importlib.invalidate_caches()
        return module

    yield install
    for module in modules:
        sys.modules.pop(module, None)
    added = registry.LAYOUTS.keys() - layouts.keys()
    for name in [name for name in added if type(registry.LAYOUTS[name]).__module__ in modules]:
        del registry.LAYOUTS[name]
    registry.LAYOUTS.update(layouts)
    _forget_choices()


@pytest.fixture
def install_backend(install):
    """`install_backend(name, kernels="[Linear()]", ...)`: the options are the source of Backend's arguments."""

    def install_backend(name, **options):
        options = {"api_version": 1, "device_type": "'cpu'", "kernels": "[Linear()]", **options}
        arguments = ", ".join(f"{key}={value}" for key, value in options.items())
        return install(name, f"@hookimpl\ndef qruntime_backend():\n    return Backend({name!r}, {arguments})\n")

    return install_backend
