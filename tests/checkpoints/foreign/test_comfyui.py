import json

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import qruntime as qr
from tests.checkpoints.foreign.files import (
    E2M1,
    check_linear,
    codes,
    fp8,
    json_tensor,
    load_layer,
    nibbles,
    scales,
    spread,
    write,
)
from tests.checkpoints.foreign.layers import tiled
from tests.model.zoo import language_model

N, K = 24, 40
PREFIX = "model.diffusion_model."


def header(name, **values):
    return {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": {name: values}})}


@pytest.mark.parametrize(
    ("marker", "scale_input", "input_format"), [(2, 0.5, None), (0, 1, None), (0, 0.5, "fp8-tensor")]
)
def test_legacy(tmp_path, marker, scale_input, input_format):
    q, bias, x = fp8(N, K), fp8(N), torch.randn(3, K)
    layer = dict(weight=q, bias=bias, scale_weight=torch.tensor(0.25), scale_input=torch.tensor([float(scale_input)]))
    write(tmp_path, {f"proj.{name}": t for name, t in layer.items()} | {"scaled_fp8": fp8(marker)}, prefix=PREFIX)
    loaded = load_layer(tmp_path / "model.safetensors", nn.Linear(K, N))
    rounded = (x * 2).to(q.dtype).float() / 2 if input_format else x
    torch.testing.assert_close(loaded(x), rounded @ q.float().T / 4 + bias.float(), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("make", [lambda: nn.Linear(K, N, False), lambda: nn.ConvTranspose2d(4, 6, 3, bias=False)])
def test_plain_casts_stay_in_8_bits(tmp_path, make):
    q = fp8(*make().weight.shape, dtype=torch.float8_e5m2)
    assert torch.equal(load_layer(write(tmp_path, dict(weight=q)), make()).weight.dequantize(), q.float())


@pytest.mark.parametrize(
    ("format", "dtype", "grid"),
    [
        ("float8_e4m3fn", torch.float8_e4m3fn, ()),
        ("float8_e5m2", torch.float8_e5m2, (1,)),
        ("int8_tensorwise", torch.int8, ()),
        ("int8_tensorwise", torch.int8, (N, 1)),
    ],
)
@pytest.mark.parametrize("listed_as", [None, "proj", f"{PREFIX}proj"])
def test_current(tmp_path, format, dtype, grid, listed_as):
    tensors = dict(weight=fp8(N, K, dtype=dtype), weight_scale=torch.rand(grid) + 1, input_scale=torch.tensor(0.5))
    values = dict(format=format, full_precision_matrix_mult=True)
    marker = {} if listed_as else {"comfy_quant": json_tensor(**values)}
    write(tmp_path, tensors | marker, prefix=f"{PREFIX}proj.", metadata=listed_as and header(listed_as, **values))
    check_linear(tmp_path, tensors["weight"].float() * tensors["weight_scale"])


@pytest.mark.parametrize(("rows", "columns"), [(128, 64), (150, 71)])
def test_nvfp4(tmp_path, rows, columns):
    q = codes(4, -(-rows // 16) * 16, -(-columns // 16) * 16)
    scale = fp8(len(q), q.shape[1] // 16)
    tensors = dict(weight=nibbles(q, high_first=True), weight_scale=tiled(scale), weight_scale_2=torch.tensor(0.01))
    write(tmp_path, tensors | dict(comfy_quant=json_tensor(format="nvfp4"), input_scale=torch.tensor(0.1)))
    check_linear(tmp_path, (E2M1[q] * spread(scale, q.shape, (1, 16)) * 0.01)[:rows, :columns], "nvfp4")


def test_mxfp8(tmp_path):
    q, exponents = fp8(32, 64), (codes(3, 32, 2) + 120).to(torch.uint8)
    write(tmp_path, dict(weight=q, weight_scale=tiled(exponents)), metadata=header("proj", format="mxfp8"))
    check_linear(tmp_path, (q.float() * spread(2.0 ** (exponents - 127.0), q.shape, (1, 32)))[:N, :K], "fp8-g32")


@pytest.mark.parametrize(
    ("values", "more", "cause"),
    [
        (dict(convrot=True, convrot_groupsize=256), {}, "convrot"),
        (dict(format="svdquant_w4a4"), {}, "svdquant_w4a4"),
        (dict(format="float8_e5m2"), {}, "must be float8_e5m2"),
        (dict(shuffle=3), {}, "shuffle"),
        ({}, dict(pre_quant_scale=torch.ones(N)), "pre_quant_scale"),
        ({}, dict(input_scale=torch.tensor(0.0)), "input_scale.*positive"),
        ({}, dict(weight_scale=scales(K)), "weight_scale"),
    ],
)
def test_refusals(tmp_path, values, more, cause):
    marker = json_tensor(**dict(format="float8_e4m3fn") | values)
    write(tmp_path, dict(weight=fp8(N, K), weight_scale=torch.tensor(1.0), comfy_quant=marker) | more)
    with pytest.raises(qr.CheckpointError, match=cause):
        load_layer(tmp_path, (N, K))


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3_moe"])
def test_a_whole_model_cast_to_fp8(tmp_path, name):
    twin, tokens = language_model(name), torch.randint(3, 96, (2, 9))
    twin.save_pretrained(tmp_path)
    tensors = {key: tensor.to(torch.float8_e4m3fn) for key, tensor in load_file(tmp_path / "model.safetensors").items()}
    model = qr.load(write(tmp_path, tensors, prefix=""), dtype=torch.float32)
    assert any(isinstance(weight, qr.QTensor) for weight in model.parameters())
    twin = type(twin).from_pretrained(tmp_path, dtype=torch.float32)
    torch.testing.assert_close(model(tokens).logits, twin(tokens).logits, rtol=1e-4, atol=1e-4)
