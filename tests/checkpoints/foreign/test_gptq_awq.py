import zlib

import pytest
import torch
from safetensors.torch import load_file

import qruntime as qr
from tests.checkpoints.foreign.files import check_linear, load_layer, write
from tests.checkpoints.foreign.layers import awq, gptq
from tests.model.zoo import language_model

N, K = 32, 96


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize(("version", "shuffle"), [(1, False), (2, True)])
def test_gptq(tmp_path, bits, version, shuffle):
    tensors, weight = gptq(bits, version=version, shuffle=shuffle)
    config = dict(quant_method="gptq", bits=bits, group_size=32, sym=False, desc_act=shuffle)
    config |= {"checkpoint_format": "gptq_v2"} if version == 2 else {}
    check_linear(write(tmp_path, tensors, config), weight, f"uint{bits}-g32")


@pytest.mark.parametrize(("group", "format"), [(-1, "uint4"), (64, "uint4-g64"), (128, "uint4")])
def test_gptq_whole_rows_and_partial_groups(tmp_path, group, format):
    tensors, weight = gptq(4, group if group > 0 else K, shuffle=True)
    check_linear(write(tmp_path, tensors, dict(quant_method="gptq", group_size=group)), weight, format)


@pytest.mark.parametrize("bits", [3, 4, 8])
@pytest.mark.parametrize("version", [1, 2])
def test_symmetric_gptq_whatever_its_label(tmp_path, bits, version):
    tensors, weight = gptq(bits, version=version, zeros=1 << (bits - 1))
    del tensors["g_idx"]
    write(tmp_path, tensors | {"bias": torch.zeros(N)}, files={"quantize_config.json": dict(bits=bits, group_size=32)})
    check_linear(tmp_path, weight, f"int{bits}-g32")


def test_gptqmodel_borrows_across_zero_points(tmp_path):
    tensors, weight = gptq(4, version=2)
    tensors["qzeros"] -= 0x11111111
    config = dict(quant_method="gptq", group_size=32, sym=False, meta={"quantizer": ["gptqmodel:2.0.0"]})
    check_linear(write(tmp_path, tensors, config), weight)


def test_gptq_settings_for_one_layer(tmp_path):
    tensors, weight = gptq(8, 48)
    dynamic = {"-:.*head": {}, "+:pr.j": dict(bits=8, group_size=48)}
    check_linear(write(tmp_path, tensors, dict(quant_method="gptq", dynamic=dynamic)), weight, "uint8-g48")


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "gpt2"])
def test_gptq_activation_order_in_whole_models(tmp_path, name):
    twin = language_model(name)
    twin.save_pretrained(tmp_path)
    floats, tensors = load_file(tmp_path / "model.safetensors"), {}
    for key, weight in floats.items():
        if any(part in key for part in ("experts.", "attn.", "c_fc")) and weight.dim() == 2:
            # Gate and up have the same inputs, so the same order.
            order_seed = zlib.crc32(key.replace("up_proj", "gate_proj").replace("w3", "w1").encode())
            parts, values = gptq(4, 8, shuffle=order_seed, shape=weight.shape[:: -1 if name == "gpt2" else 1])
            floats[key] = values.T if name == "gpt2" else values
            tensors |= {key.removesuffix("weight") + part: value for part, value in parts.items()}
        else:
            tensors[key] = weight
    twin = type(twin).from_pretrained(write(tmp_path, floats, prefix="", metadata={"format": "pt"}))
    config = dict(bits=4, group_size=8, sym=False, desc_act=True)
    model = qr.load(write(tmp_path, tensors, prefix="", files={"quantize_config.json": config}))
    tokens = torch.randint(3, 96, (2, 9))
    with torch.no_grad():
        torch.testing.assert_close(model(tokens).logits, twin(tokens).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (dict(checkpoint_format="marlin"), "marlin"),
        (dict(is_marlin_format=True), "is_marlin_format"),
        (dict(rotation="hadamard"), "rotation"),
        (dict(bits=9), "bits 9"),
        (dict(bits=8), "qweight.*bits 8"),
        (dict(group_size=16), "scales.*group_size 16"),
        (dict(group_size=0), "group_size"),
        (dict(group_size=10**12), "group_size"),
    ],
)
def test_gptq_refusals(tmp_path, change, cause):
    write(tmp_path, gptq(4)[0], dict(quant_method="gptq", group_size=32) | change)
    with pytest.raises(qr.CheckpointError, match=cause):
        load_layer(tmp_path, (N, K))


def test_gptq_with_uneven_groups_is_refused(tmp_path):
    tensors, _ = gptq(4)
    tensors["g_idx"][0] = 7
    with pytest.raises(qr.CheckpointError, match="g_idx"):
        load_layer(write(tmp_path, tensors, dict(quant_method="gptq", group_size=32)), (N, K))


@pytest.mark.parametrize(
    ("group", "file", "config"),
    [
        (32, "config.json", {"quantization_config": dict(quant_method="AWQ", group_size=32, version="GEMM")}),
        (K, "quant_config.json", dict(w_bit=4, q_group_size=-1, zero_point=True)),
    ],
)
def test_awq(tmp_path, group, file, config):
    tensors, weight = awq(group)
    check_linear(write(tmp_path, tensors, files={file: config}), weight)


@pytest.mark.parametrize(("change", "cause"), [(dict(version="gemv"), "gemv"), (dict(bits=3), "bits 3")])
def test_awq_refusals(tmp_path, change, cause):
    write(tmp_path, awq(32)[0], dict(quant_method="awq", group_size=32) | change)
    with pytest.raises(qr.CheckpointError, match=cause):
        load_layer(tmp_path, (N, K))
