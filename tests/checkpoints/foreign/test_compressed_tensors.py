"""The compressed-tensors package writes, and is the oracle."""

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import QuantizationScheme
from torch import nn

import qruntime as qr
from tests.checkpoints.foreign.files import (
    E2M1,
    check_linear,
    codes,
    fp8,
    load_layer,
    nibbles,
    scales,
    spread,
    streams,
    write,
)

N, K = 40, 96
STATIC = dict(num_bits=8, type="int", strategy="tensor")


def config(weights, targets=("Linear",), **group):
    groups = {"group_0": dict(targets=list(targets), weights=weights, **group)}
    return dict(quant_method="compressed-tensors", config_groups=groups)


def compressed(grid, weights, inputs=None):
    scheme = QuantizationScheme(targets=["Linear"], weights=weights, input_activations=inputs)
    compressor = BaseCompressor.get_value_from_registry(infer_module_format(nn.Linear, scheme).value)
    bits = weights.get("num_bits", 8)
    tensors = dict(weight=torch.randn(N, K) * 0.02 * 2**bits, weight_scale=scales(*grid))
    if not weights.get("symmetric", True):
        tensors["weight_zero_point"] = (codes(bits, *grid) - (1 << (bits - 1))).to(torch.int8)
    tensors = compressor.compress(tensors, scheme)
    return tensors, compressor.decompress(tensors, scheme)["weight"]


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("symmetric", [True, False])
def test_packed_widths(tmp_path, bits, symmetric):
    weights = dict(num_bits=bits, symmetric=symmetric, group_size=32)
    tensors, weight = compressed((N, 3), weights)
    check_linear(write(tmp_path, tensors, config(weights)), weight)


@pytest.mark.parametrize(
    ("grid", "weights"),
    [((1,), {}), ((N, 1), dict(strategy="channel")), ((3, 2), dict(strategy="block", block_structure=[16, 64]))],
)
@pytest.mark.parametrize(
    ("element", "inputs", "input_format"),
    [
        (dict(num_bits=4, symmetric=False), None, None),
        (dict(type="float"), None, None),
        (dict(type="float"), dict(type="float", dynamic=True, group_size=32), "fp8-g32"),
        (dict(type="float"), dict(type="float", dynamic=True, group_size=64), None),
        (dict(num_bits=4), dict(type="float", dynamic=True, strategy="tensor"), "fp8-tensor"),
        ({}, dict(dynamic=True, strategy="token"), "int8"),
        (dict(symmetric=False), dict(dynamic=True, strategy="token", symmetric=False), None),
    ],
)
def test_strategies(tmp_path, grid, weights, element, inputs, input_format):
    tensors, weight = compressed(grid, weights | element, inputs)
    write(tmp_path, tensors, config(weights | element, input_activations=inputs))
    check_linear(tmp_path, weight, None, input_format)


def test_static_scales(tmp_path):
    tensors, weight = compressed((1,), {}, STATIC)
    tensors |= dict(input_scale=torch.tensor([0.5]), output_scale=torch.tensor([4.0]))
    write(tmp_path, tensors, config(STATIC, input_activations=STATIC, output_activations=STATIC))
    layer, x = check_linear(tmp_path, weight, "int8-tensor", "int8-tensor"), torch.randn(4, K)
    torch.testing.assert_close(layer(x), ((x * 2).round() / 2 @ weight.T / 4).round().clamp(-127, 127) * 4)


def test_microscaling(tmp_path):
    q, exponents = codes(4, N, K), (codes(3, N, 3) + 120).to(torch.uint8)
    scale = spread(2.0 ** (exponents - 127.0), (N, K), (1, 32))
    weights = dict(type="float", num_bits=4, group_size=32)
    write(tmp_path, dict(weight_packed=nibbles(q), weight_scale=exponents), config(weights))
    check_linear(tmp_path, E2M1[q] * scale, "mxfp4")
    write(tmp_path, dict(weight=(q := fp8(N, K)), weight_scale=exponents), config(weights | dict(num_bits=8)))
    check_linear(tmp_path, q.float() * scale, "fp8-g32")


def test_nvfp4_with_inputs_in_4_bits(tmp_path):
    q, scale = codes(4, N, K), fp8(N, 6).float().abs().to(torch.float8_e4m3fn)
    tensors = dict(weight_packed=nibbles(q), weight_scale=scale, weight_global_scale=torch.tensor([300.0]))
    weights = dict(type="float", num_bits=4, group_size=16, strategy="tensor_group")
    settings = config(weights, input_activations=weights | dict(dynamic="local"))
    write(tmp_path, tensors | dict(input_global_scale=torch.ones(1)), settings)
    check_linear(tmp_path, E2M1[q] * spread(scale, (N, K), (1, 16)) / 300, "nvfp4")


def test_older_releases(tmp_path):
    """Activation order, unpacked zero points, and ten 3-bit codes to a word."""
    q, zeros, scale, index = codes(3, N, K), codes(3, N, 3), scales(N, 3), torch.randperm(K) // 32
    words = streams(nn.functional.pad(q, (0, 4)).view(-1, 10), 3).view(N, 10)
    tensors = dict(weight_packed=words, weight_scale=scale, weight_zero_point=(zeros - 4).to(torch.int8))
    settings = config(dict(num_bits=3, group_size=32, symmetric=False, actorder="group"))
    write(tmp_path, tensors | dict(weight_g_idx=index.int()), files={"config.json": {"compression_config": settings}})
    check_linear(tmp_path, (q - zeros[:, index]) * scale[:, index])


@pytest.mark.parametrize("target", ["proj", "re:.*oj$"])
def test_a_name_or_pattern_wins_over_a_class(tmp_path, target):
    tensors, weight = compressed((N, 1), weights := dict(num_bits=5, strategy="channel"))
    settings = config(dict(num_bits=4, group_size=32))
    settings["config_groups"]["group_1"] = dict(targets=[target], weights=weights)
    check_linear(write(tmp_path, tensors, settings), weight, "int5")


@pytest.mark.parametrize(
    ("outer", "inner", "cause"),
    [
        (dict(transform_config={"config_groups": {"u": {}}}), {}, "transform_config"),
        (dict(sparsity_config={"format": "sparse-24-bitmask"}), {}, "sparsity_config"),
        (dict(format="marlin-24"), {}, "marlin-24"),
        ({}, dict(type="codebook"), "codebook"),
        ({}, dict(type="float", num_bits=6), "num_bits 6"),
        ({}, dict(num_bits=8), "weight_packed.*num_bits 8"),
        ({}, dict(group_size=16), "weight_scale.*int4-g16"),
        ({}, dict(symmetric=False), "weight_zero_point"),
    ],
)
def test_refusals(tmp_path, outer, inner, cause):
    tensors, _ = compressed((N, 3), weights := dict(num_bits=4, group_size=32))
    with pytest.raises(qr.CheckpointError, match=cause):
        load_layer(write(tmp_path, tensors, config(weights | inner) | outer), (N, K))


def test_a_claimed_shape_is_checked(tmp_path):
    tensors, _ = compressed((N, 3), weights := dict(num_bits=4, group_size=32))
    tensors["weight_shape"] = torch.tensor([2**40, 2**40])
    with pytest.raises(qr.CheckpointError, match="weight_shape"):
        load_layer(write(tmp_path, tensors, config(weights)), (N, K))
