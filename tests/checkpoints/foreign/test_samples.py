"""Checkpoints that the other libraries wrote themselves, where there are any beside the checkout."""

import pytest
import torch
from safetensors.torch import load_file

import qruntime as qr
from tests.checkpoints.foreign.files import relative_error

FLOAT_INPUTS = """
    awq_int4 bnb_int8 bnb_nf4_double comfy_fp8_header comfy_fp8_legacy comfy_nvfp4 ct_moe_w4a16 ct_nvfp4 ct_w4a16_asym
    ct_w4a16_sym ct_w8a16 gptoss_mxfp4 gptq_int4_actorder gptq_int4_sym hf_fp8_block hf_fp8_block_moe quanto_int4
    quanto_int8 sdnq_int4 sdnq_int6 sdnq_int8 sdnq_uint3 sdnq_uint4_svd ct_fp8_block_ragged
"""
ROUNDED_INPUTS = "ct_fp8_block ct_fp8_dynamic ct_w8a8 sdnq_int8_matmul"


def run(folder):
    expected, model = load_file(folder / "expected.safetensors"), qr.load(folder, dtype=torch.float32)
    with torch.no_grad():
        logits = model(expected["input_ids"]).logits
    weights = [weight for name, weight in model.named_parameters() if "down_proj" in name and "bias" not in name]
    assert weights and all(isinstance(weight, qr.QTensor) for weight in weights)
    return model, logits, expected


@pytest.mark.parametrize("name", FLOAT_INPUTS.split())
def test_logits(shared_data, name):
    _, logits, expected = run(shared_data / "checkpoints" / name)
    is_coarse = name == "ct_nvfp4"  # Its package decodes the reference weights in bf16.
    assert relative_error(logits, expected["logits"]) < (2**-8 if is_coarse else 1e-5)


@pytest.mark.parametrize("name", ROUNDED_INPUTS.split())
def test_quantized_inputs(shared_data, name):
    model, logits, expected = run(shared_data / "checkpoints" / name)
    weight = model.model.layers[0].mlp.down_proj.weight
    torch.testing.assert_close(weight.dequantize()[:8], expected["down_proj_rows"], rtol=1e-6, atol=0)
    # A layer's inputs are rounded to half a step of 3 mantissa bits, or of 7 bits at a third of their range.
    assert relative_error(logits, expected["logits"]) < (2**-4 if weight.input_format.kind == "float8" else 2**-6)


def test_diffusion_model(shared_data):
    folder = shared_data / "checkpoints/sdnq_flux_uint4"
    inputs, model = load_file(folder / "expected.safetensors"), qr.load(folder)
    expected = inputs.pop("sample")
    with torch.no_grad():
        assert relative_error(model(**inputs).sample, expected) < 1e-5
    assert isinstance(model.transformer_blocks[0].attn.to_q.weight, qr.QTensor)


PUBLISHED = """
    autoround_int4 autoround_mxfp4 ct_dense_sparsity ct_kv_cache fp8_fmt_minimax fp8_kimi_k2 fp8_mtp_layer
    fp8_qwen3_vl_moe gptq_mixtral_whole_rows mlx_affine_4bit modelopt_fp8 modelopt_fp8_side_file modelopt_nvfp4
    torchao_fp8 torchao_int4
"""


@pytest.mark.parametrize("name", PUBLISHED.split())
def test_published_layouts(shared_data, name):
    model, logits, expected = run(shared_data / "published" / name)
    assert relative_error(logits, expected.get("logits_peer", expected["logits"])) < 1e-5
    with torch.no_grad():
        assert relative_error(qr.dequantize_model(model)(expected["input_ids"]).logits, expected["logits"]) < 1e-5
