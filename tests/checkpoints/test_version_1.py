"""The folder version_1 was written by the first release, and has to open for ever. Never regenerate it."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import qruntime as qr
from tests.checkpoints.helpers import Plain, output

FOLDER = Path(__file__).parent / "version_1"


def test_it_opens():
    model = qr.load_into(Plain(), FOLDER)
    expected = load_file(FOLDER / "expected.safetensors")
    # The two layers share their codes, but only one reorders its inputs, and so each gets a weight of its own.
    assert torch.equal(model.tied.weight.codes, model.first.weight.codes)
    assert (str(model.last.weight.input_format), model.tied.extras.output_format) == ("int8-g8", "int8-tensor")
    for name, values in expected.items():
        if name not in ("x", "y"):
            assert isinstance(model.get_parameter(name), qr.QTensor)
            assert torch.equal(model.get_parameter(name).dequantize(), values)
    # Another order of summing may move a rounded activation by one step.
    torch.testing.assert_close(output(model, {"x": expected["x"]}), expected["y"], atol=0.01, rtol=0)


def test_saving_it_again_loses_nothing(tmp_path):
    model, inputs = qr.load_into(Plain(), FOLDER), {"x": load_file(FOLDER / "expected.safetensors")["x"]}
    qr.save(model, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["format_version"] == 2
    assert torch.equal(output(qr.load_into(Plain(), tmp_path), inputs), output(model, inputs))


@pytest.mark.parametrize("format", ["int8", "int3-g8", "uint4-g8", "uint8-g8", "int7"])
def test_the_reader_in_the_docs_agrees(format, tmp_path):
    page = (Path(__file__).parents[2] / "docs/checkpoints.md").read_text()
    names = {}
    exec(next(block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "def read_" in block), names)
    layer = torch.nn.Linear(21, 5)
    qr.quantize_model(layer, format)
    qr.save(layer, tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    assert json.loads(bytes(tensors["weight"].tolist()))["format"] == format
    torch.testing.assert_close(names["read_integers"](tensors, "weight"), layer.weight.dequantize())
