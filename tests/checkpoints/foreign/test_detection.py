"""Which reader a checkpoint gets, and what happens when none will do."""

import json

import pytest
import torch

import qruntime as qr
from tests.checkpoints.foreign.files import check_linear, fp8, load_layer, scales, write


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
