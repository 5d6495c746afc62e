"""`save(format="gguf")`, and the commands."""

import json

import gguf
import pytest
import torch
import transformers as tf
from torch import nn

import qruntime as qr
from qruntime._cli.main import main
from qruntime._frontend import StoredModel
from qruntime._model.added_bias import add_bias
from tests.checkpoints.gguf import files
from tests.checkpoints.gguf.models import (
    TEXT,
    WIDE,
    assert_same_weights,
    exported,
    layers,
    logits,
    rope,
    tiny,
    tiny_encoder,
    tokenizer,
)
from tests.tensor.transforms import set_transform

DOWN = "blk.1.ffn_down.weight"


def stored(file, name=DOWN):
    """As the gguf package reads it."""
    tensor = next(tensor for tensor in gguf.GGUFReader(file).tensors if tensor.name == name)
    return tensor.tensor_type.name, files.values_of((tensor.data, tensor.tensor_type.name))


@pytest.mark.parametrize(
    ("scheme", "type"),
    [
        *[("w4a16", "Q4_1"), ("w4a8", "Q4_1"), ("int4-g32", "Q4_0"), ("int4-g128", "Q4_0"), ("int3-g64", "Q4_0")],
        *[("uint2-g32", "Q4_1"), ("int5-g32", "Q5_0"), ("uint5-g64", "Q5_1"), ("int6-g32", "Q8_0")],
        *[("iq4", "IQ4_NL"), ("mxfp4", "MXFP4")],
    ],
)
def test_a_format_is_written_without_loss(scheme, type, tmp_path):
    model = tiny("mistral", scheme)
    found, values = stored(exported(model, tmp_path / "model.gguf"))
    assert found == type
    assert torch.equal(values, model.model.layers[1].mlp.down_proj.weight.dequantize())


@pytest.mark.parametrize("scheme", ["w8a16", "w8a8", "int8-b32x32", "int8-tensor"])
def test_fp32_scales_are_rounded_to_fp16_and_the_codes_stay(scheme, tmp_path):
    model = tiny("mistral", scheme)
    found, values = stored(exported(model, tmp_path / "model.gguf"))
    assert found == "Q8_0"
    torch.testing.assert_close(values, model.model.layers[1].mlp.down_proj.weight.dequantize(), rtol=2**-11, atol=0)


def test_rounding_the_scales_of_narrow_codes_is_told(tmp_path):
    with pytest.warns(UserWarning, match="fp32 scales of .* were rounded"):
        exported(tiny("mistral", "int4"), tmp_path / "model.gguf")


def test_zero_points_go_into_the_codes(tmp_path):
    model, codes = tiny("mistral"), torch.randint(0, 16, (64, 96), dtype=torch.uint8)
    zeros, scale = torch.randint(0, 16, (64, 3), dtype=torch.uint8), torch.rand(64, 3).half()
    weight = qr.QTensor.from_codes(codes, scale, "uint4-g32", zero_point=zeros, dtype=torch.float32)
    model.model.layers[1].mlp.down_proj.weight = nn.Parameter(weight, requires_grad=False)
    found, values = stored(exported(model, tmp_path / "model.gguf"))
    assert found == "Q5_0"
    assert torch.equal(values, weight.dequantize())


def with_permutation():
    model = tiny("mistral", "w4a16")
    set_transform(model.lm_head, permutation=torch.arange(64).flip(0))
    return model


def with_norm_bias():
    add_bias((model := tiny()).model.norm, nn.Parameter(torch.ones(64)))
    return model


def with_huge_weights():
    (model := tiny("mistral")).lm_head.weight.data *= 1e9
    qr.quantize_model(model, "w8a16")
    return model


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: tiny("llama", "nf4"), "q_proj.weight .*nf4"),
        (lambda: tiny("llama", "w8a8-fp8"), "float8_e4m3fn"),
        (lambda: tiny("llama", "int4-g16"), "int4-g16"),
        (lambda: tiny("llama", "uint8"), "uint8"),
        (lambda: tiny("llama", "w4a16", intermediate_size=80), "down_proj.weight .*80 values"),
        (with_permutation, "lm_head.weight .*permutation"),
        (with_norm_bias, "model.norm.bias .*no such tensor"),
        (with_huge_weights, "fp16 scales"),
        (lambda: tiny().to("meta"), "meta device"),
        (lambda: nn.Linear(32, 32), "Linear .*only these models"),
        (lambda: tiny("llama", hidden_act="gelu"), "hidden_act"),
        (lambda: tiny("qwen3_moe", norm_topk_prob=False), "norm_topk_prob"),
        (lambda: tiny("qwen3", attention_bias=True), "bias"),
        (lambda: tiny("olmoe", num_key_value_heads=2), "num_key_value_heads"),
        (lambda: tiny("olmoe", clip_qkv=1.0), "clip_qkv"),
        (lambda: tiny("qwen2", use_sliding_window=True, sliding_window=8, max_window_layers=1), "sliding window"),
        (lambda: tiny("llama", **rope(rope_type="dynamic", factor=2.0)), "dynamic"),
        (lambda: tiny("qwen4", ple_embed_dim=128), "ple_embed_dim"),
        (lambda: tiny("qwen4", ngram_size=9), "ngram_size"),
        (lambda: tiny("lfm2", conv_L_cache=1), "conv_L_cache"),
        (lambda: tiny("qwen3_5", layer_types=["full_attention"] * 2), "type linear_attention"),
        (lambda: tiny("lfm2", layer_types=["full_attention"] * 2), "type conv"),
        (lambda: tiny("lfm3", **layers("conv", "sliding_attention")), "a layer of full attention"),
        (lambda: tiny_encoder("modernbert", **layers("sliding_attention")), "a layer of full attention"),
        (lambda: tiny("granite4", mamba_conv_bias=False), "mamba_conv_bias"),
        (lambda: tiny("nemotron_h", use_conv_bias=False), "use_conv_bias"),
    ],
)
def test_what_llama_cpp_would_not_run_is_refused_by_name(make, cause, tmp_path):
    (file := tmp_path / "model.gguf").write_bytes(b"old")
    with pytest.raises(qr.CheckpointError, match=cause):
        qr.save(make(), file, format="gguf")
    assert [(each, each.read_bytes()) for each in tmp_path.iterdir()] == [(file, b"old")]


def test_granite_with_experts_and_no_rope_gets_the_architecture_that_can_leave_it_out(tmp_path):
    file = exported(model := tiny("granite4_moe-attention"), tmp_path / "model.gguf")
    assert gguf.GGUFReader(file).fields["general.architecture"].contents() == "granite"
    torch.testing.assert_close(logits(qr.load(file)), logits(model))


def test_what_llama_cpp_ignores_is_recorded_and_told(tmp_path):
    model = tiny("mistral", sliding_window=12)
    with pytest.warns(UserWarning, match="llama.cpp ignores the sliding window"):
        file = exported(model, tmp_path / "model.gguf")
    assert torch.equal(logits(qr.load(file)), logits(model))
    with pytest.warns(UserWarning, match="no tokenizer was found"):
        qr.save(tiny(), file, format="gguf")


def test_of_a_gemma_that_sees_only_the_language_is_written(tmp_path):
    vision = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1, image_size=32)
    model = tf.Gemma3ForConditionalGeneration(
        tf.Gemma3Config(text_config=tiny("gemma3").config, vision_config=vision, mm_tokens_per_image=4)
    )
    with pytest.warns(UserWarning, match="not the vision tower"):
        found = qr.load(exported(model.eval(), tmp_path / "model.gguf"))
    torch.testing.assert_close(logits(found), logits(model), rtol=1e-4, atol=1e-4)


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    old = exported(tiny(), tmp_path / "model.gguf").read_bytes()

    def fail(self, data):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", fail)
    with pytest.raises(OSError, match="No space"):
        exported(tiny("qwen2"), tmp_path / "model.gguf")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [old]


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        assert main([*map(str, arguments), "--json"]) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out)

    return run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny("granitemoe").save_pretrained(folder := tmp_path_factory.mktemp("float"))
    tokenizer().save_pretrained(folder)
    return folder


def test_the_commands_write_and_take_gguf(folder, run, tmp_path):
    flags = ("--scheme", "int4-g32", "--method", "round")
    file = tmp_path / "new/model.gguf"
    assert run("quantize", folder, *flags, "--format", "gguf", "-o", file)["output"] == str(file)
    assert stored(file, "blk.0.ffn_up_exps.weight")[0] == "Q4_0"
    answer = run("generate", file, "--max-new-tokens", "4")
    assert (answer["path"], answer["new_tokens"]) == ("native", 4)

    first = run("quantize", file, "--format", "gguf", "--max-shard-size", "60KB", "-o", tmp_path / "split.gguf")[
        "output"
    ]
    assert "split-00001-of-" in first
    assert run("generate", first, "--max-new-tokens", "4")["text"] == answer["text"]

    floats = exported(qr.load(folder), tmp_path / "float.gguf")
    run("quantize", floats, *flags, "--format", "gguf", "-o", tmp_path / "again.gguf")
    assert (tmp_path / "again.gguf").read_bytes() == file.read_bytes()
    assert run("compare", floats, *flags, "--windows", "1", "--no-speed", "--worst", "0")["results"][0]["kl"] > 0


def test_the_command_refuses_before_it_works(folder, run, tmp_path, monkeypatch):
    file = exported(tiny("llama", "w4a8"), tmp_path / "model.gguf")
    monkeypatch.delattr(StoredModel, "load_converting")
    flags = ("--format", "gguf", "-o")
    assert "nf4" in run("quantize", folder, "--scheme", "nf4", *flags, tmp_path / "new.gguf", status=1)
    assert "is a folder" in run("quantize", folder, "--scheme", "w4a8", *flags, tmp_path, status=1)
    flags_for_a_folder = ("--scheme", "w4a8", "--format", "qruntime", "-o")
    assert "names a GGUF file" in run("quantize", folder, *flags_for_a_folder, tmp_path / "new.gguf", status=1)
    floats = exported(tiny(), tmp_path / "float.gguf")
    assert "holds float weights" in run("quantize", folder, "--scheme", "w4a8", "-o", floats, status=1)
    assert "would destroy" in run("quantize", file, *flags, file, status=1)


def test_k_types_survive_our_format_and_the_way_back(run, tmp_path):
    file = exported(tiny("granitemoe", **WIDE, num_hidden_layers=1), tmp_path / "model.gguf", "pieces")
    tensors, _ = files.read(file)
    types = {"token_embd": "Q6_K", "blk.0.attn_q": "Q2_K", "blk.0.attn_k": "Q3_K", "blk.0.attn_v": "Q5_K"}
    types |= {"blk.0.attn_output": "IQ4_XS", **{f"blk.0.ffn_{x}_exps": "Q4_K" for x in ("gate", "up", "down")}}
    blocks = {
        f"{x}.weight": files.random_blocks(type, tensors[f"{x}.weight"].shape, 2**-14) for x, type in types.items()
    }
    (tmp_path / "LICENSE").write_text("of another model")
    run("quantize", files.changed(file, file, blocks), "-o", ours := tmp_path / "ours")
    assert not (ours / "LICENSE").exists()
    assert_same_weights(qr.load(ours), qr.load(file))
    assert torch.equal(logits(qr.load(ours)), logits(qr.load(file)))
    for origin in (ours, file):
        qr.save(qr.load(origin), back := tmp_path / "back.gguf", format="gguf")
        written, _ = files.read(back)
        assert all(
            (written[name][0] == data).all() and written[name][1] == type for name, (data, type) in blocks.items()
        )
        for path in (origin, back):
            found = StoredModel(path).tokenizer()
            assert found(TEXT).input_ids == tokenizer("pieces")(TEXT).input_ids
            assert found.chat_template == tokenizer("pieces").chat_template


@pytest.mark.filterwarnings("ignore:.*are widened")
def test_widened_weights_get_their_own_blocks_back_until_they_change(tmp_path):
    file = exported(tiny("mixtral", **WIDE, num_hidden_layers=1), tmp_path / "model.gguf", "bytes")
    tensors, _ = files.read(file)
    types = {"attn_q": "IQ2_XS", "attn_k": "IQ1_S", "attn_v": "TQ2_0", "attn_output": "NVFP4"}
    types |= {"ffn_gate_exps": "IQ3_XXS", "ffn_up_exps": "Q4_K"}
    names = {f"blk.0.{layer}.weight": type for layer, type in types.items()}
    blocks = {name: files.random_blocks(type, tensors[name].shape, 2**-14) for name, type in names.items()}
    model = qr.load(files.changed(file, file, blocks | {"blk.0.attn_output.scale": torch.tensor([0.001]).numpy()}))
    qr.save(model, file, format="gguf")
    assert {name: files.read(file)[0][name][1] for name in names} == names
    assert_same_weights(qr.load(file), model)
    model.model.layers[0].self_attn.q_proj.weight.mul_(2)
    with pytest.raises(qr.CheckpointError, match=r"q_proj\.weight .*int7-g16"):
        qr.save(model, file, format="gguf")
