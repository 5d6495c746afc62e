"""msModelSlim, on files that are written here as its two writers write them."""

import copy
import io
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import qruntime as qr
from tests.checkpoints.foreign.files import check_linear, codes, fp8, load_layer, relative_error, scales, spread, write
from tests.model.zoo import language_model

N, K = 192, 160
TOKENS = torch.arange(3, 21).view(2, 9)


def int8(*shape):
    return (codes(8, *shape) - 128).to(torch.int8)


def modelslim(folder, kind, tensors, **header):
    description = {f"proj.{name}": kind for name in tensors} | dict(version="1.0.0", model_quant_type=kind) | header
    write(folder, tensors, files={"quant_model_description.json": description})
    (folder / "model.safetensors").rename(folder / "quant_model_weights.safetensors")
    return folder


@pytest.mark.parametrize(
    ("kind", "make", "groups", "offsets", "format", "input_format"),
    [
        ("W8A8_DYNAMIC", int8, 1, torch.zeros, "int8", "int8"),
        ("W8A8_DYNAMIC", int8, 5, torch.zeros, "int8-g32", "int8"),
        ("WFP8AFP8_DYNAMIC", fp8, 1, torch.zeros, "fp8", "fp8"),
        ("W8A16", int8, 1, int8, "uint8", None),
        ("w8a16", int8, 5, torch.randn, "uint8-g32", None),
    ],
)
def test_eight_bits(tmp_path, kind, make, groups, offsets, format, input_format):
    q, scale, offset = make(N, K), scales(N, groups), offsets(N, groups).float()
    modelslim(tmp_path, kind, dict(weight=q, weight_scale=scale, weight_offset=offset), group_size=0, metadata={})
    scale, offset = (spread(grid, (N, K), (1, K // groups)) for grid in (scale, offset))
    check_linear(tmp_path, (q.float() - offset) * scale, format, input_format)


@pytest.mark.parametrize(
    ("kind", "header", "cause"),
    [
        ("W4A4_DYNAMIC", {}, "is W4A4_DYNAMIC,"),
        ("W8A8", {}, "input_scale is missing"),
        ("W4A8_DYNAMIC", {"version": None}, "outside -8..7"),
        ("W4A8_DYNAMIC", {}, "weight_scale"),
        (
            "W8A16",
            {"metadata": {"quarot": {"heads_rotation": {"layers": ["proj"]}}}},
            "heads_rotation acts at run time",
        ),
        ("W8A16", {"optional": {"quarot": {"rotation_map": {"other_rotation": "x"}}}}, "other_rotation"),
        ("W8A16", {"optional": {"flat": {"a": 1}}}, "flat"),
    ],
)
def test_refusals(tmp_path, kind, header, cause):
    with pytest.raises(qr.CheckpointError, match=cause):
        load_layer(modelslim(tmp_path, kind, dict(weight=int8(N, K), weight_scale=scales(N, 1)), **header), (N, K))


def test_the_scales_of_a_quantized_cache_are_dropped(tmp_path):
    q, scale = int8(N, K), scales(N, 1)
    spares = {name: scales(N) for name in ("kv_cache_scale", "kv_cache_offset", "fa_q.scale", "fa_k.offset")}
    header = {f"proj.{name}": "C8" for name in spares} | dict(kv_cache_type="C8", fa_quant_type="FAQuant")
    check_linear(modelslim(tmp_path, "W8A16", dict(weight=q, weight_scale=scale) | spares, **header), q * scale, "int8")


def test_mxfp8(tmp_path):
    q, exponents = fp8(N, K), (codes(3, N, 5) + 120).to(torch.uint8)
    modelslim(tmp_path, "W8A8_MXFP8", dict(weight=q, weight_scale=exponents), group_size=32)
    check_linear(tmp_path, q.float() * spread(2.0 ** (exponents - 127.0), (N, K), (1, 32)), "fp8-g32")


def static(q, scale, bias=None, *, is_bf16=True, input_scale=0.03, input_offset=-11.0):
    """The tensors of a W8A8 layer, less its float bias."""
    product = (input_scale * scale).flatten()
    quant_bias = ((0 if bias is None else bias) / product - q.float().sum(1) * input_offset).round().int()
    inputs = dict(input_scale=torch.tensor([input_scale]), input_offset=torch.tensor([input_offset]))
    deq_scale = product if is_bf16 else product.view(torch.int32).long()
    return dict(weight=q, deq_scale=deq_scale, quant_bias=quant_bias, **inputs)


@pytest.mark.parametrize("is_bf16", [False, True])
@pytest.mark.parametrize(("kind", "has_scale"), [("W8A8", False), ("W8A8", True), ("W8A8_MIX", True)])
def test_static_weights_get_dynamic_inputs_and_no_bias(tmp_path, kind, has_scale, is_bf16):
    q, scale = int8(N, K), scales(N, 1)
    own = dict(weight_scale=scale, weight_offset=torch.zeros(N, 1)) if has_scale else {}
    modelslim(tmp_path, kind, static(q, scale, is_bf16=is_bf16) | own)
    assert check_linear(tmp_path, q * scale, "int8", "int8").bias is None


@pytest.mark.parametrize("is_built_with_bias", [False, True])
@pytest.mark.parametrize("has_float_bias", [False, True])
def test_a_static_layer_computes_what_the_vendors_formula_does(tmp_path, has_float_bias, is_built_with_bias):
    q, scale, bias, x = int8(N, K), scales(N, 1) / 100, torch.randn(N) * 3, torch.randn(5, K).clamp(-3, 3)
    tensors = static(q, scale, bias)
    modelslim(tmp_path, "W8A8", tensors | (dict(bias=bias) if has_float_bias else {}))
    layer = load_layer(tmp_path, nn.Linear(K, N, bias=is_built_with_bias))
    assert ((layer.bias - bias).abs() <= (0 if has_float_bias else 0.51 * tensors["deq_scale"] + 1e-6)).all()
    vendors = ((x / 0.03 - 11).round() @ q.float().T + tensors["quant_bias"]) * tensors["deq_scale"]
    assert relative_error(layer(x).detach(), vendors) < 0.015  # Each side rounds x by about 0.9%.


def four_bits(q, is_packed=True):
    return dict(weight=(q[1::2] << 4) | (q[::2] & 15) if is_packed else q, scale_bias=torch.randn(len(q), 16))


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    ("groups", "offsets", "format"), [(0, None, "int4"), (5, torch.zeros, "int4-g32"), (5, torch.ones, "uint4-g32")]
)
def test_four_bits(tmp_path, groups, offsets, format, is_packed):
    q, scale = (codes(4, N, K) - 8).to(torch.int8), scales(N, 1)
    tensors, values = four_bits(q, is_packed) | dict(weight_scale=scale, weight_offset=torch.zeros(N, 1)), q
    if groups:
        second, offset = scales(N, groups), offsets(N, groups)
        tensors |= dict(weight_scale_second=second, weight_offset_second=offset)
        values = (q - spread(offset, (N, K), (1, 32))) * spread(second, (N, K), (1, 32))
    modelslim(tmp_path, "W4A8_DYNAMIC", tensors, version="1.0.0" if is_packed else None)
    assert check_linear(tmp_path, values * scale, format, "int8").bias is None


@pytest.mark.parametrize("name", ["heads_rotation", "kronecker_rotation_m", "kronecker_rotation_n"])
def test_rotations_at_run_time_are_refused_by_name(tmp_path, name):
    modelslim(tmp_path, "W8A16", {"weight": int8(N, K), "weight_scale": scales(N, 1), name: torch.eye(4)})
    with pytest.raises(qr.CheckpointError, match=f"proj.{name}.*at run time"):
        load_layer(tmp_path, (N, K))


def write_model(folder, twin, extra=None, **header):
    """Static attention and 4-bit MLPs. `twin` is left with the weights that the files stand for."""
    twin.save_pretrained(folder)
    floats, tensors, description = load_file(folder / "model.safetensors"), {}, {}
    for key, weight in floats.items():
        prefix, kind, parts = key.removesuffix("weight"), "FLOAT", {}
        if key.endswith("_proj.weight"):
            kind, largest = ("W8A8", 127) if "attn" in key else ("W4A8_DYNAMIC", 7)
            scale = weight.abs().amax(1, keepdim=True) / largest
            q = (weight / scale).round().to(torch.int8)
            floats[key] = q * scale
            parts = static(q, scale, floats.get(f"{prefix}bias")) if "attn" in key else four_bits(q)
            parts |= {} if "attn" in key else dict(weight_scale=scale)
        parts = {prefix + name: part for name, part in parts.items()} or {key: weight}
        tensors, description = tensors | parts, description | dict.fromkeys(parts, kind)
    exact = type(twin).from_pretrained(write(folder, floats, prefix="", metadata={"format": "pt"}))
    twin.load_state_dict(exact.state_dict(), strict=False)
    (folder / "model.safetensors").unlink()
    save_file(tensors | (extra or {}), folder / "quant_model_weights.safetensors")
    (folder / "quant_model_description.json").write_text(json.dumps(description | {"version": "1.0.0"} | header))
    return folder


def assert_same_model(model, twin):
    """Rounding the inputs costs about 1%. The median, since it can also send a token to another expert."""
    found, expected = model(TOKENS).logits, twin(TOKENS).logits
    assert ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.03


def test_experts_in_four_bits_with_a_folded_rotation(tmp_path):
    twin, rotation = language_model("qwen3_moe"), {"rotation_map": {"global_rotation": "optional/quarot.safetensors"}}
    write_model(tmp_path, twin, {"rot.weight": torch.eye(4)}, is_rot_used=True, optional={"quarot": rotation})
    model = qr.load(tmp_path)
    experts = model.model.layers[0].mlp.experts.gate_up_proj
    assert (experts.format, experts.input_format) == (qr.Format("int4"), qr.Format("int8"))
    assert_same_model(model, twin)


def smoothed(folder, is_old=False):
    """A Llama whose norms have biases, as have the layers after them. Returns the float model that it stands for."""
    twin, extra = language_model("llama"), {}
    norms = {name: layer for name, layer in twin.named_modules() if name.endswith("layernorm")}
    for name, norm in norms.items():
        bias = extra[f"{name}.bias"] = torch.randn_like(norm.weight) / 2
        norm.register_forward_hook(lambda norm, inputs, y, bias=bias: y + bias)
        if is_old:
            extra |= {f"{name}.module.weight": norm.weight.detach().clone(), f"{name}.module.bias": bias.clone()}
    extra["model.norm.bias"] = torch.zeros_like(bias)
    for layer in twin.model.layers:
        for linear in (layer.self_attn.v_proj, layer.mlp.up_proj):
            linear.bias = nn.Parameter(torch.randn(linear.out_features) / 4)
    write_model(folder, twin, extra, **{name: "W8A8" for name in extra if ".module." in name})
    return twin


@pytest.mark.parametrize("is_old", [False, True])
def test_added_biases_are_applied(tmp_path, is_old):
    twin, model = smoothed(tmp_path, is_old), qr.load(tmp_path)
    assert_same_model(model, twin)
    assert not hasattr(model.model.norm, "bias") and model.model.layers[0].self_attn.q_proj.bias is None
    model.model.layers[0].input_layernorm.bias.data.zero_()
    with pytest.raises(AssertionError):
        assert_same_model(model, twin)


def test_added_biases_survive_every_way_of_saving(tmp_path):
    twin, model = smoothed(tmp_path), qr.load(tmp_path)
    qr.save(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "hosts")
    torch.save(model, pickled := io.BytesIO())
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)]
    for folder in (tmp_path / "ours", tmp_path / "hosts"):
        assert json.loads((folder / "config.json").read_text())["quantization_config"]["format_version"] == 2
        copies += qr.load(folder), type(twin).from_pretrained(folder), qr.load_into(language_model("llama"), folder)
    copies[-2].save_pretrained(tmp_path / "again")
    for other in (*copies, qr.load(tmp_path / "again"), qr.load_into(copies[0], tmp_path)):
        assert torch.equal(other(TOKENS).logits, model(TOKENS).logits)
    with pytest.raises(qr.CheckpointError, match="bias cannot be exported"):
        qr.save(model, tmp_path / "export", format="compressed-tensors")


def test_optimize_applies_added_biases(tmp_path):
    twin, model = smoothed(tmp_path), qr.load(tmp_path)
    report = qr.optimize(model)
    assert report.path == "native", report.reason
    with torch.no_grad():
        assert_same_model(model, twin)


def test_a_failed_load_adds_no_bias(tmp_path):
    smoothed(tmp_path)
    file, model = tmp_path / "quant_model_weights.safetensors", language_model("llama")
    save_file(load_file(file) | {"model.layers.1.self_attn.o_proj.input_scale": torch.zeros(1)}, file)
    names, expected = list(model.state_dict()), model(TOKENS).logits
    with pytest.raises(qr.CheckpointError, match="input_scale"):
        qr.load_into(model, tmp_path)
    assert list(model.state_dict()) == names and torch.equal(model(TOKENS).logits, expected)
