"""auto-round's own format. It borrows GPTQ's or AWQ's tensors, and `packing_format` says which.

auto_round:auto_gptq             GPTQ version 1, whose zero points are stored less 1
auto_round, auto_round:gptqmodel GPTQ version 2
auto_round:auto_awq              AWQ's "gemm"
"""

import contextlib
import re

from qruntime._checkpoints.files.entries import Entry
from qruntime._checkpoints.files.source import Source
from qruntime._checkpoints.foreign import awq, gptq
from qruntime._checkpoints.foreign.catalog import Catalog
from qruntime._checkpoints.foreign.settings import Settings

# Older releases call the key `backend`, and add the name of a kernel.
_PACKING = re.compile(r"(auto_round|gptq|awq)(:(auto_gptq|gptq|gptqmodel|auto_awq|awq|exllamav2|tritonv2|gemm))*")


class _Overrides:
    """`extra_config`: settings by a layer's name, or else by the last pattern that is found in it."""

    def __init__(self, settings: Settings) -> None:
        self.by_name = {
            name: Settings(values, f"{settings.origin}: extra_config: {name}")
            for name, values in settings.table("extra_config").items()
        }
        self.patterns = []
        for name, own in self.by_name.items():
            with contextlib.suppress(re.error):  # The writer passes over such a pattern too.
                self.patterns.append((re.compile(name), own))

    def find(self, name: str) -> Settings | None:
        found = (own for pattern, own in reversed(self.patterns) if own.values and pattern.search(name))
        return self.by_name.get(name) or next(found, None)


def read(source: Source, settings: Settings) -> list[Entry]:
    packing = settings.text("packing_format", settings.text("backend", "auto_round:auto_gptq"))
    packing = "auto_round:auto_gptq" if packing == "auto" else packing
    gptq.check_integer_type(settings)
    if not _PACKING.fullmatch(packing):
        raise settings.error(f"packing_format {packing!r} is not supported, only those of GPTQ and AWQ")
    default = gptq.GptqScheme(is_version_1="gptq" in packing and "gptqmodel" not in packing).updated(settings)
    overrides = _Overrides(settings)
    settings.refuse_others("scale_dtype")
    catalog = Catalog(source)
    for layer in catalog.layers("qweight"):
        scheme = default
        if own := overrides.find(layer.name):
            gptq.check_integer_type(own)
            scheme = default.updated(own)
            own.refuse_others("scale_dtype")
        if "awq" not in packing:
            gptq.offer(layer, scheme)
        elif scheme.bits == 4:
            awq.offer(layer, scheme.group_size)
        else:
            raise settings.error(f"{layer.name} has bits {scheme.bits}, and AWQ's packing is supported only with 4")
    return catalog.entries()
