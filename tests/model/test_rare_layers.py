"""Weights that are no plain layer's `weight`: stacks outside the experts interface, attention's, and normed ones."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import transformers as tf
from torch import nn
from torch.nn.utils import parametrizations

import qruntime as qr
from qruntime._api import conv, linear
from qruntime._ops.kernel_log import KernelLog
from qruntime.integrations.transformers import QRuntimeConfig
from tests.model.zoo import SIZES, quantized_with_twin

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning", "error:large weights:UserWarning")

STACKS = {
    "llama4": lambda: tf.Llama4TextConfig(**SIZES, num_local_experts=4, intermediate_size_mlp=48, head_dim=16),
    "jetmoe": lambda: tf.JetMoeConfig(
        **{key: size for key, size in SIZES.items() if key != "num_attention_heads"}, kv_channels=8, num_local_experts=4
    ),
    "dbrx": lambda: tf.DbrxConfig(
        d_model=64,
        n_heads=4,
        n_layers=2,
        max_seq_len=64,
        vocab_size=96,
        initializer_range=0.1,
        attn_config=dict(kv_n_heads=2, rope_theta=1e4, clip_qkv=8.0),
        ffn_config=dict(ffn_hidden_size=40, moe_num_experts=4, moe_top_k=2),
    ),
}


def stacked_model(name):
    return tf.AutoModelForCausalLM.from_config(STACKS[name]()).eval(), torch.randint(3, 96, (2, 9))


def ops_of(model, *inputs, **options):
    with torch.no_grad(), KernelLog() as log:
        model(*inputs, **options)
    return [call["op"] for call in log.as_records()]


def kernels_of(model, *inputs):
    """These run inside torch's own operators, where no log sees them."""
    with (
        mock.patch.object(linear, "packed_linear", wraps=linear.packed_linear) as matmuls,
        mock.patch.object(conv, "packed_conv", wraps=conv.packed_conv) as convolutions,
    ):
        model(*inputs)
    return ["linear"] * matmuls.call_count + ["conv"] * convolutions.call_count


def distance(found, exact):
    return (found - exact).norm() / exact.norm()


@pytest.mark.parametrize("name", STACKS)
def test_stacks_run_on_the_grouped_kernels(name):
    model, ids = stacked_model(name)
    twin = quantized_with_twin(model)
    left = [n for n, p in model.named_parameters() if p.dim() > 1 and not isinstance(p, qr.QTensor)]
    assert all("router" in n or n.endswith(("embed_tokens.weight", "wte.weight")) for n in left)
    assert set(ops_of(model, ids)) - {"dequantize"} == {"linear", "moe" if name == "llama4" else "grouped_gemm"}
    assert ops_of(model, ids).count("dequantize") <= 1  # A tied embedding's rows.
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(each(ids).logits, twin(ids).logits, atol=2e-4, rtol=2e-4)
    x = torch.randn(2, 9, 64, requires_grad=True)
    mine, theirs = (torch.autograd.grad(m(inputs_embeds=x).logits.square().sum(), x)[0] for m in (model, twin))
    assert distance(mine, theirs) < 1e-4
    qr.dequantize_model(model)
    assert not any("forward" in vars(layer) for layer in model.modules())
    assert torch.equal(model(ids).logits, twin(ids).logits)


@pytest.mark.parametrize(("name", "skip"), [("llama4", "down_proj"), ("dbrx", "v1")])
def test_one_stack_may_stay_float(name, skip):
    model, ids = stacked_model(name)
    twin = quantized_with_twin(model, skip=skip)
    torch.testing.assert_close(model(ids).logits, twin(ids).logits, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("name", STACKS)
def test_stacks_are_calibrated(name):
    model, _ = stacked_model(name)
    samples = [torch.randint(3, 96, (32, 60))]
    exact, rounded = model(samples[0]).logits, copy.deepcopy(model)
    report = qr.quantize_model(model, "w4a16", calibration=samples)
    qr.quantize_model(rounded, "w4a16", method="round")
    assert {w.method for w in report.converted if w.reason.startswith("experts")} == {"gptq"}
    assert distance(model(samples[0]).logits, exact) < distance(rounded(samples[0]).logits, exact)


def speech_model():
    sizes = dict(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32, vocab_size=9)
    convolutions = dict(conv_dim=(16, 16), conv_stride=(5, 2), conv_kernel=(10, 3), num_conv_pos_embeddings=8)
    config = tf.Wav2Vec2Config(**sizes, **convolutions, num_conv_pos_embedding_groups=2)
    return tf.Wav2Vec2ForCTC(config).eval(), torch.randn(1, 400)


@pytest.mark.parametrize("name", [*STACKS, "wav2vec2"])
def test_they_survive_every_way_of_saving_and_loading(name, tmp_path):
    model, x = speech_model() if name == "wav2vec2" else stacked_model(name)
    model.save_pretrained(tmp_path / "float")
    report = qr.quantize_model(model, "w4a8")
    qr.save(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    for loaded in (
        qr.load(tmp_path / "theirs"),
        type(model).from_pretrained(tmp_path / "ours"),
        type(model).from_pretrained(tmp_path / "float", quantization_config=QRuntimeConfig("w4a8")),
    ):
        assert all(isinstance(loaded.get_parameter(w.name), qr.QTensor) for w in report.converted)
        assert torch.equal(loaded(x).logits, model(x).logits)
    qr.dequantize_model(loaded).save_pretrained(tmp_path / "back")
    torch.testing.assert_close(type(model).from_pretrained(tmp_path / "back")(x).logits, loaded(x).logits)


def test_a_stack_that_is_shown_as_a_matrix_reads_and_writes_as_one():
    model, _ = stacked_model("dbrx")
    qr.quantize_model(model, "int8")
    for w in model.transformer.blocks[0].ffn.experts.mlp.parameters():
        values = w.dequantize()
        assert torch.equal(w.codes.view(4, 40, 64) * w.scale.view(4, -1, w.scale.shape[-1]), values.view(4, 40, 64))
        for read in (lambda t: t[50:90], lambda t: t.T, lambda t: torch.cat([t, t]), lambda t: t.view(2, 80, 64)[1]):
            assert torch.equal(read(w) + 0, read(values))
        w.view(4, 40, 64)[1].zero_()
        values[40:80] = 0
        assert torch.equal(w.dequantize(), values)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(("kind", "matmuls"), [("self", 2), ("cross", 3), ("apart", 4), ("other sizes", 4)])
def test_attention_runs_on_the_kernels(kind, matmuls, batch_first):
    size = 48 if kind == "other sizes" else 32
    layer = nn.MultiheadAttention(32, 4, batch_first=batch_first, kdim=size, vdim=size).eval()
    q, k, v = torch.randn(5, 5, 32), torch.randn(5, 5, size), torch.randn(5, 5, size)
    inputs = {"self": (q, q, q), "cross": (q, k, k)}.get(kind, (q, k, v))
    twin = quantized_with_twin(layer)
    assert kernels_of(layer, *inputs) == ["linear"] * matmuls
    torch.testing.assert_close(layer(*inputs), twin(*inputs))
    with torch.inference_mode():
        torch.testing.assert_close(layer(*inputs), twin(*inputs))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("skip", [(), "layers.0"])
def test_torchs_encoder_leaves_its_fast_paths(skip, tmp_path):
    def build():
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2).eval()

    model, x, padding = build(), torch.randn(2, 5, 32), torch.arange(5) >= torch.tensor([[5], [3]])
    twin = quantized_with_twin(model, "int8", skip=skip)
    qr.save(model, tmp_path)
    with torch.no_grad():
        exact = twin(x, src_key_padding_mask=padding)[~padding]
        for each in (model, qr.load_into(build(), tmp_path), torch.compile(model, backend="aot_eager")):
            torch.testing.assert_close(each(x, src_key_padding_mask=padding)[~padding], exact)
    assert qr.dequantize_model(model).use_nested_tensor


def test_attention_is_calibrated():
    layer, x = nn.MultiheadAttention(32, 4), torch.randn(300, 2, 32)
    report = qr.quantize_model(layer, "w4a16", calibration=[(x, x, x), dict(query=x, key=-x, value=x)])
    assert report.converted[0].method == "gptq"


NORMED = {
    "conv": (lambda: nn.Conv1d(32, 32, 3), 0, ["conv"]),
    "by tap": (lambda: nn.Conv1d(32, 32, 3), 2, []),
    "whole": (lambda: nn.Conv1d(32, 32, 3), None, []),
    "transposed": (lambda: nn.ConvTranspose1d(32, 16, 4, 2), 0, []),
    "linear": (lambda: nn.Linear(64, 16), 0, ["linear"]),
}


@pytest.mark.parametrize("norm", [parametrizations.weight_norm, nn.utils.weight_norm], ids=["new", "old"])
@pytest.mark.parametrize("name", NORMED)
def test_weight_normed_layers(name, norm, tmp_path):
    layer, dim, kernels = NORMED[name]

    def build():
        model = nn.Sequential(norm(layer(), dim=dim))
        with torch.no_grad():
            g = list(model.parameters())[1]
            g.mul_(torch.randn_like(g))
        return model

    model, x = build(), torch.randn(2, 32, 64)
    exact, names = model(x), list(model.state_dict())
    report = qr.quantize_model(model, "w8a8", calibration=[x])
    assert len(report.converted) == 1 and list(model.state_dict()) == names
    assert isinstance(model[0].weight, qr.QTensor) == bool(kernels)
    assert kernels_of(model, x) == kernels
    y = model(x)
    assert distance(y, exact) < 0.02

    qr.save(model, tmp_path)
    with torch.device("meta"):
        empty = build()
    with torch.inference_mode():
        assert torch.equal(qr.load_into(empty, tmp_path)(x), y)
    y.square().sum().backward()
    g = list(model.parameters())[1]
    gradient, g.grad = g.grad, None
    qr.dequantize_model(model)(x).square().sum().backward()
    assert distance(gradient, g.grad) < 0.02 and distance(model(x), exact) < 0.02


@pytest.mark.parametrize("scheme", ["w4a8", "nvfp4", "mxfp4", "fp8", "int8-tensor"])
def test_a_weight_norm_can_be_removed_afterwards(scheme):
    layer, x = nn.utils.weight_norm(nn.Conv1d(64, 32, 3)), torch.randn(1, 64, 9)
    qr.quantize_model(layer, scheme)
    layer.weight_g.data.mul_(torch.randn(32, 1, 1))
    y, exact = layer(x), torch._weight_norm(layer.weight_v.dequantize(), layer.weight_g)
    torch.testing.assert_close(layer.weight + 0, exact)
    assert torch.equal(nn.utils.remove_weight_norm(layer)(x), y)
