"""CPU models of the vendor's operators, written from torch-npu's and CANN's sources and documentation.

The sources are op-plugin's wrappers; ops-nn's `matmul/` and `quant/`; and ops-transformer's `gmm/` and `moe/`.
Those of norms, RoPE, routers and attention follow op-plugin's documentation and wrappers alone.

The models stand behind the real `npu::` schemas. Each refuses what the vendor refuses or excludes, misreads what it
misreads, and fills what it leaves undefined with NaN or junk. Their numbers are ours: no NPU has confirmed them.
"""

import torch

from tests.ascend.vendor_models import attention, dense, grouped, quantizers, routing, rows, rules
from tests.ascend.vendor_models.rules import MODELS, RefusedError, calls

__all__ = [
    "RefusedError",
    "attention",
    "calls",
    "dense",
    "grouped",
    "install",
    "quantizers",
    "routing",
    "rows",
    "rules",
]


def install():
    """The registration lasts as long as the library that this returns."""
    library = torch.library.Library("npu", "IMPL")
    for name, function in MODELS.items():
        library.impl(name, function, "CPU")
    return library
