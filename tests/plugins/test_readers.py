"""A plugin that reads another checkpoint format."""

import pytest
import torch

import qruntime as qr
from tests.checkpoints.foreign.files import check_linear, fp8, write

PLUGIN = """
import torch
from qruntime import Format
from qruntime.readers import Packed, Quantized, QuantizedEntry, QuantizedWeight, hookimpl

def read(source):
    def decode(expected):
        values = Quantized(Format.parse("int8-tensor"), source.read("proj.halves"), torch.full((1, 1), 0.5))
        return QuantizedWeight(Packed.from_quantized(values))

    yield QuantizedEntry("proj.weight", source["proj.halves"].file, decode)

@hookimpl
def qruntime_reader(source):
    return read if source.config["quantization_config"]["quant_method"] == "halves" else None
"""


def test_a_plugin_adds_a_format(tmp_path, install):
    install("halves", PLUGIN)
    q = fp8(8, 16, dtype=torch.int8)
    check_linear(write(tmp_path, dict(halves=q), dict(quant_method="halves")), q / 2, "int8-tensor")


def test_a_plugin_that_fails_breaks_nothing_else(tmp_path, install):
    install("halves", PLUGIN)
    q = fp8(8, 16)
    with pytest.warns(UserWarning, match="halves.*KeyError"):
        check_linear(write(tmp_path, dict(weight=q)), q.float())


def test_a_reader_outlives_its_plugins_broken_backend(tmp_path, install):
    install("halves", PLUGIN + "@hookimpl\ndef qruntime_backend():\n    raise OSError('no driver')\n")
    q = fp8(8, 16, dtype=torch.int8)
    check_linear(write(tmp_path, dict(halves=q), dict(quant_method="halves")), q / 2)
    assert "no driver" in {backend.name: backend.reason for backend in qr.list_backends()}["halves"]
