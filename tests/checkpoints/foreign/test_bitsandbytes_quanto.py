import pytest
import torch
from torch import nn

import qruntime as qr
from tests.checkpoints.foreign.files import check_linear, codes, fp8, json_tensor, load_layer, scales, write
from tests.checkpoints.foreign.layers import TABLES, four_bits


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize(("shape", "block"), [((8, 128), 64), ((9, 96), 128), ((5, 33), 64)])
@pytest.mark.parametrize("is_nested", [False, True])
def test_four_bits(tmp_path, kind, shape, block, is_nested):
    tensors, weight = four_bits(kind, shape, block, is_nested)
    check_linear(write(tmp_path, tensors, dict(load_in_4bit=True)), weight)


def test_codes_stored_as_bf16(tmp_path):
    tensors, weight = four_bits("nf4", (8, 128), 64, False)
    tensors["weight"] = tensors["weight"].flatten().view(torch.bfloat16)[:, None]
    check_linear(write(tmp_path, tensors), weight, "nf4")


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("quant_map", torch.linspace(-1, 1, 16), "quant_map"),
        ("absmax", scales(3), "absmax"),
        ("quant_state.bitsandbytes__nf4", json_tensor(quant_type="nf4", blocksize=64, shape=[10**9] * 2), "bytes"),
    ],
)
def test_bitsandbytes_refusals(tmp_path, name, value, cause):
    write(tmp_path, four_bits("nf4", (8, 128), 64, False)[0] | {f"weight.{name}": value})
    with pytest.raises(qr.CheckpointError, match=cause):
        load_layer(tmp_path, (8, 128))


def test_llm_int8(tmp_path):
    q, absmax = fp8(8, 33, dtype=torch.int8), scales(8)
    write(tmp_path, dict(weight=q, SCB=absmax, weight_format=torch.tensor(0, dtype=torch.uint8)))
    check_linear(tmp_path, q * absmax[:, None] / 127, "int8")


def quanto(folder, weights, parts, activations="none", input_scale=1.0, output_scale=1.0):
    tensors = {f"weight._{name}": part for name, part in parts.items()}
    tensors |= dict(input_scale=torch.tensor(input_scale), output_scale=torch.tensor(output_scale))
    return write(folder, tensors, files={"quanto_qmap.json": {"proj": dict(weights=weights, activations=activations)}})


@pytest.mark.parametrize("bits", [2, 4])
@pytest.mark.parametrize(("shape", "group"), [((5, 96), 32), ((7, 50), 50), ((6, 16, 2, 2), 32)])
@pytest.mark.parametrize("has_zero_points", [False, True])
def test_quanto_slabs(tmp_path, bits, shape, group, has_zero_points):
    q = codes(bits, *shape).view(-1, group)
    scale, zeros = scales(len(q), 1), codes(bits, len(q), 1)
    slabs = nn.functional.pad(q, (0, 0, 0, -len(q) % (8 // bits))).view(8 // bits, -1, group)
    data = sum(slab << (bits * at) for at, slab in enumerate(slabs)).to(torch.uint8)
    shift = zeros.to(torch.uint8) if has_zero_points else zeros * scale
    quanto(tmp_path, f"qint{bits}", {"data._data": data, "scale": scale, "shift": shift})
    layer = load_layer(tmp_path, shape if len(shape) == 2 else nn.Conv2d(16, 6, 2, bias=False))
    torch.testing.assert_close(layer.weight.dequantize(), ((q - zeros) * scale).view(shape))


@pytest.mark.parametrize(("name", "dtype"), [("qint8", torch.int8), ("qfloat8", torch.float8_e4m3fn)])
def test_quanto_static_activations(tmp_path, name, dtype):
    def rounded(values, scale):
        return ((values / scale).round() if dtype == torch.int8 else values / scale).to(dtype).float() * scale

    q, scale, x = fp8(8, 16, dtype=dtype), torch.full((8, 1), 2.0**-5), torch.randn(4, 16)
    check_linear(quanto(tmp_path, name, dict(data=q, scale=scale)), q.float() * scale)
    layer = load_layer(quanto(tmp_path, name, dict(data=q, scale=scale), name, 0.125, 0.25), (8, 16))
    torch.testing.assert_close(layer(x), rounded(rounded(x, 0.125) @ (q.float() * scale).T, 0.25))
    (tmp_path / "quanto_qmap.json").unlink()
    with pytest.raises(qr.CheckpointError, match=r"quanto_qmap\.json"):
        load_layer(tmp_path, (8, 16))
