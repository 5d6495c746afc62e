"""Block fp8 and LightX2V; and gpt-oss, which shares its 4-bit codes with the first."""

import pytest
import torch
from safetensors.torch import load_file

import qruntime as qr
from tests.checkpoints.foreign.files import E2M1, check_linear, codes, fp8, load_layer, nibbles, scales, spread, write
from tests.model.zoo import language_model

N, K = 192, 160


def int8(*shape):
    return (codes(8, *shape) - 128).to(torch.int8)


@pytest.mark.parametrize("block", [None, [128, 128], [64, 32], [1, 32]])
@pytest.mark.parametrize("as_exponents", [False, True])
def test_partial_blocks(tmp_path, block, as_exponents):
    rows, columns = block or (128, 128)
    q, exponents = fp8(N, K), (codes(3, -(-N // rows), -(-K // columns)) + 120).to(torch.uint8)
    scale = 2.0 ** (exponents - 127.0)
    tensors = dict(weight=q, weight_scale_inv=exponents if as_exponents else scale)
    write(tmp_path, tensors, dict(quant_method="fp8", weight_block_size=block))
    check_linear(tmp_path, q.float() * spread(scale, (N, K), (rows, columns)))


@pytest.mark.parametrize("names", [("weight_scale", "input_scale"), ("weight_scale_inv", "activation_scale")])
def test_fp8_with_static_scales(tmp_path, names):
    tensors = {"weight": fp8(N, K), names[0]: torch.tensor(0.25), names[1]: torch.tensor(0.5)}
    write(tmp_path, tensors, dict(quant_method="fp8", activation_scheme="static"))
    assert check_linear(tmp_path, tensors["weight"].float() / 4, "fp8-tensor", "fp8-tensor").extras.input_scale == 0.5


def test_four_bits_among_block_fp8(tmp_path):
    q, exponents = codes(4, N, K), (codes(3, N, 5) + 120).to(torch.uint8)
    tensors = dict(weight=nibbles(q).view(torch.int8), weight_scale_inv=exponents.view(torch.float8_e8m0fnu))
    write(tmp_path, tensors, dict(quant_method="fp8", weight_block_size=[128, 128], scale_fmt="ue8m0"))
    check_linear(tmp_path, E2M1[q] * spread(2.0 ** (exponents - 127.0), (N, K), (1, 32)), "mxfp4")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (dict(weight_block_size=[64, 64]), "weight_scale_inv.*b64x64"),
        (dict(weight_block_size=[0, 128]), "weight_block_size"),
        (dict(activation_scheme="static"), "input_scale"),
    ],
)
def test_block_fp8_refusals(tmp_path, change, cause):
    write(tmp_path, dict(weight=fp8(N, K), weight_scale_inv=scales(2, 2)), dict(quant_method="fp8") | change)
    with pytest.raises(qr.CheckpointError, match=cause):
        load_layer(tmp_path, (N, K))


@pytest.mark.parametrize(("make", "format"), [(int8, "int8"), (fp8, "fp8")])
def test_lightx2v(tmp_path, make, format):
    q, scale = make(N, K), scales(N, 1, dtype=torch.bfloat16)
    check_linear(write(tmp_path, dict(weight=q, weight_scale=scale)), q.float() * scale, format, format)


def test_lightx2v_blocks_need_their_scheme(tmp_path):
    q, scale = fp8(N, K), scales(2, 2)
    with pytest.raises(qr.CheckpointError, match="weight_scale"):
        load_layer(write(tmp_path, dict(weight=q, weight_scale=scale)), (N, K))
    (tmp_path / "config.json").write_text('{"dit_quant_scheme": "fp8-b128-deepgemm"}')
    check_linear(tmp_path, q.float() * spread(scale, (N, K), (128, 128)), "fp8-b128x128", "fp8-g128")


@pytest.mark.parametrize("is_fused", [False, True])
def test_fp8_experts_in_partial_blocks(tmp_path, is_fused):
    twin, tokens = language_model("qwen3_moe"), torch.randint(3, 96, (2, 9))
    twin.save_pretrained(tmp_path, save_original_format=not is_fused)
    floats = load_file(tmp_path / "model.safetensors")
    tensors = dict(floats)
    for name in [name for name in floats if ".experts." in name]:
        shape = floats[name].shape
        q, scale = fp8(*shape), scales(*shape[:-2], -(-shape[-2] // 32), 2) / 10
        tensors |= {name: q, f"{name}_scale_inv": scale}
        floats[name] = q.float() * spread(scale, shape, (32, 32))
    twin = type(twin).from_pretrained(write(tmp_path, floats, prefix="", metadata={"format": "pt"}))
    config = dict(quant_method="fp8", weight_block_size=[32, 32])
    model = qr.load(write(tmp_path, tensors, prefix="", files={"quantization_config.json": config}))
    assert isinstance(model.model.layers[0].mlp.experts.gate_up_proj, qr.QTensor)
    torch.testing.assert_close(model(tokens).logits, twin(tokens).logits, rtol=1e-4, atol=1e-4)
