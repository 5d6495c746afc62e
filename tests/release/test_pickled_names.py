"""The names that pickles of quantized models hold. Each must stay importable, wherever its code moves."""

import importlib
import pickletools
import zipfile
from pathlib import Path

import pytest

PICKLED_NAMES = {
    "qruntime": ["_rebuild_qtensor"],
    "qruntime._blocks.optimizing": ["Optimization"],
    "qruntime._model.added_bias": ["add_bias_hook"],
    "qruntime._model.experts": ["_Adoption"],
    "qruntime._model.extras": [
        "Extras",
        "LayerExtras",
        "_conv_forward",
        "_forward",
        "_transposed_conv_forward",
        "_upgrade_state_dict",
    ],
    "qruntime._model.layers": ["Linear"],
    "qruntime._model.report": ["Report", "WeightReport"],
    "qruntime._model.stacks": ["Dbrx", "JetMoe", "Llama4", "stack_forward"],
    "qruntime._quant.format": ["Format"],
    "qruntime.integrations.diffusers": ["QRuntimeConfig", "_Quantizer"],
    "qruntime.integrations.transformers": ["QRuntimeConfig", "_Quantizer"],
    "qruntime.nn": ["Experts"],
}


@pytest.mark.parametrize("module", PICKLED_NAMES)
def test_each_name_can_be_imported(module):
    for name in PICKLED_NAMES[module]:
        assert callable(getattr(importlib.import_module(module), name))


def test_the_list_has_every_name_that_a_release_pickled():
    found = set()
    for file in Path(__file__).parent.glob("*/*.pt"):
        with zipfile.ZipFile(file) as archive:
            pickled = archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))
        found |= {name for op, name, _ in pickletools.genops(pickled) if op.name == "GLOBAL"}
    listed = {f"{module} {name}" for module, names in PICKLED_NAMES.items() for name in names}
    assert {name for name in found if name.startswith("qruntime")} == listed
