"""Which reader a checkpoint gets, and what happens when none will do."""

import json
import sys

import pytest
import torch

import qruntime as qr
from qruntime._checkpoints.foreign import plugins
from tests.checkpoints.foreign.files import check_linear, fp8, load_layer, scales, write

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


@pytest.fixture
def plugin(tmp_path_factory, monkeypatch):
    site = tmp_path_factory.mktemp("site")
    (site / "halves.py").write_text(PLUGIN)
    (info := site / "halves-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: halves\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[qruntime]\nhalves = halves\n")
    qr.list_backends()  # Discovered before the plugin appears, so that other tests never see it.
    monkeypatch.syspath_prepend(site)
    plugins._hooks.cache_clear()
    yield
    plugins._hooks.cache_clear()
    sys.modules.pop("halves", None)


def test_a_plugin_adds_a_format(tmp_path, plugin):
    q = fp8(8, 16, dtype=torch.int8)
    check_linear(write(tmp_path, dict(halves=q), dict(quant_method="halves")), q / 2, "int8-tensor")


def test_a_plugin_that_fails_breaks_nothing_else(tmp_path, plugin):
    q = fp8(8, 16)
    with pytest.warns(UserWarning, match="halves.*KeyError"):
        check_linear(write(tmp_path, dict(weight=q)), q.float())


def test_configs_as_people_save_them(tmp_path):
    q, scale = fp8(8, 16), scales(1, 1)
    write(tmp_path, dict(weight=q, weight_scale_inv=scale))
    values = {"Quant_Method": " FP8", "WEIGHT_BLOCK_SIZE": ["8", 16], "fmt": None, "_note": "mine", "later": False}
    text = json.dumps({"text_config": {"quantization_config": values}}, indent=2)
    (tmp_path / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    check_linear(tmp_path, q.float() * scale, "fp8-b8x16")


@pytest.mark.parametrize(
    ("names", "config", "cause"),
    [
        (["weight"], dict(quant_method="HQQ"), "HQQ"),
        (["weight"], dict(bits=4, group_size=64), "quant_method is missing"),
        (["weight"], dict(quant_method="fp8", interleave=2), "interleave"),
        (["weight"], dict(quant_method="fp8"), "no scale"),
        (["weight"], "fp8", "JSON object"),
        (["qweight"], None, "qweight.*no quantization_config"),
        (["weight", "mystery"], None, "mystery"),
    ],
)
def test_the_unknown_is_refused_by_name(tmp_path, names, config, cause):
    with pytest.raises(qr.CheckpointError, match=cause):
        load_layer(write(tmp_path, {name: fp8(8, 16) for name in names}, config), (8, 16))


def test_a_float_checkpoint_may_use_any_name(tmp_path):
    layer = torch.nn.Linear(4, 4, bias=False)
    layer.scale_weight, layer.weight_scale = (torch.nn.Parameter(torch.zeros(4)) for _ in range(2))
    tensors = {name: torch.randn_like(tensor) for name, tensor in layer.state_dict().items()}
    qr.load_into(layer, write(tmp_path, tensors, prefix=""))
    torch.testing.assert_close(dict(layer.state_dict()), tensors)
