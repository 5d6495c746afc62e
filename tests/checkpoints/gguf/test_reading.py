"""Language models, as llama.cpp's tools and others write them."""

import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers as tf

import qruntime as qr
from tests.checkpoints.gguf import files
from tests.checkpoints.gguf.models import (
    OPTIONS,
    PLAIN_NAMES,
    WIDE,
    assert_same_weights,
    exported,
    logits,
    tiny,
)

OPENS_AS = {
    "mistral": "LlamaForCausalLM",
    "qwen4-exp": "Qwen4MoeForCausalLM",
    "gemma4-unified": "Gemma4ForCausalLM",
    "granite4-attention": "GraniteForCausalLM",
    "qwen3_vl": "Qwen3ForCausalLM",
    "qwen3_vl_moe": "Qwen3MoeForCausalLM",
    "qwen2_5_vl": "Qwen2ForCausalLM",
    "glm4_moe_lite": "DeepseekV3ForCausalLM",  # Only the vocabulary of the published model tells them apart.
}
pytestmark = pytest.mark.filterwarnings("ignore:.*only the language model")


def assert_same_logits(found, expected):
    torch.testing.assert_close(logits(found), logits(expected), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", OPTIONS)
def test_each_family_comes_back_from_its_file_alone(name, tmp_path):
    model = tiny(name)
    (tmp_path / "config.json").write_text("not this")
    found = qr.load(exported(model, tmp_path / "model.gguf"))
    assert type(found).__name__ == OPENS_AS.get(name, type(model).__name__)
    assert not found.training
    assert_same_logits(found, model)


USUAL = ("llama", "gpt2", "gpt_oss", "qwen3_5_moe", "gemma4", "lfm2", "granite4", "glm4_moe_lite")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in USUAL else pytest.mark.full) for name in PLAIN_NAMES]
)
def test_each_family_stays_packed_and_takes_the_native_path(name, tmp_path):
    model = tiny(name, "int4-g32")
    found = qr.load(exported(model, tmp_path / "model.gguf"))
    theirs = {name.replace("language_model.", ""): each for name, each in found.named_parameters()}
    for key, weight in model.named_parameters():
        if isinstance(weight, qr.QTensor) and not re.search("conv|visual|vision", key):
            assert isinstance(same := theirs[key.replace("language_model.", "")], qr.QTensor), key
            if weight.format.bits == 4 and "kv_b_proj" not in key:
                assert torch.equal(same.dequantize(), weight.dequantize()), key
    assert qr.optimize(found).path == "native"


def test_the_conventions_of_llama_cpp(tmp_path):
    """Stated here once more, for the machines that lack llama.cpp."""
    llama, gemma, gpt2, gpt_oss = models = [tiny(name) for name in ("llama", "gemma3", "gpt2", "gpt_oss")]
    stored = [files.read(exported(model, tmp_path / "model.gguf"))[0] for model in models]
    key, experts = llama.model.layers[1].self_attn.k_proj, gpt_oss.model.layers[0].mlp.experts
    rows = [head * 32 + half * 16 + pair for head in range(2) for pair in range(16) for half in range(2)]
    for found, expected in [
        (stored[0]["blk.1.attn_k.weight"], key.weight[rows]),
        (stored[0]["blk.1.attn_k.bias"], key.bias[rows]),
        (stored[1]["blk.0.post_ffw_norm.weight"], gemma.model.layers[0].post_feedforward_layernorm.weight + 1),
        (stored[2]["blk.0.ffn_up.weight"], gpt2.transformer.h[0].mlp.c_fc.weight.T),
        (stored[3]["blk.0.ffn_up_exps.weight"], experts.gate_up_proj[..., 1::2].mT),
        (stored[3]["blk.0.ffn_gate_exps.bias"], experts.gate_up_proj_bias[:, ::2]),
    ]:
        assert torch.equal(files.values_of(found), expected)
    assert "output.weight" not in stored[0]


def test_qwen4_keeps_all_its_end_tokens(tmp_path):
    file = exported(tiny("qwen4"), tmp_path / "model.gguf", "bytes")
    model = qr.load(files.changed(file, file, keys={"qwen4exp.ple.eos_token_id": 7}))
    assert model.config.eos_token_id == model.generation_config.eos_token_id == [7, 2]


def test_a_router_that_llama_cpp_takes_for_another(tmp_path):
    file = exported(model := tiny("glm4_moe_lite"), tmp_path / "model.gguf")
    with pytest.warns(UserWarning, match="llama.cpp scores its experts by softmax"):
        assert_same_logits(qr.load(files.changed(file, file, keys={"deepseek2.expert_gating_func": None})), model)
    with pytest.raises(qr.CheckpointError, match="temperature_scale is set"):
        qr.load(files.changed(file, file, keys={"deepseek2.attention.temperature_scale": 0.1}))
    with pytest.raises(qr.CheckpointError, match="DeepSeek V2 is not supported"):
        keys = {"deepseek2.attention.temperature_scale": None}
        qr.load(files.changed(file, file, {"blk.1.exp_probs_b.bias": None}, keys))


def test_the_blocks_that_draft_tokens_are_skipped(tmp_path):
    file = exported(model := tiny("qwen3_5"), tmp_path / "model.gguf")
    draft = {"blk.2.nextn.enorm.weight": np.ones(64, np.float32)}
    keys = {"qwen35.block_count": 3, "qwen35.nextn_predict_layers": 1}
    assert_same_logits(qr.load(files.changed(file, file, draft, keys)), model)


def test_a_tied_head_is_one_packed_tensor(tmp_path):
    model = qr.load(exported(tiny("llama", "w4a8"), tmp_path / "model.gguf"))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert (model.dtype, str(model.lm_head.weight.input_format)) == (torch.float32, "int8-g32")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_float_file_keeps_its_dtype_unless_told(dtype, tmp_path):
    file = exported(model := tiny("qwen3").to(dtype), tmp_path / "model.gguf")
    assert qr.load(file).dtype == dtype
    assert qr.load(file).model.rotary_emb.inv_freq.dtype == torch.float32
    assert_same_weights(wide := qr.load(file, dtype=torch.float32), model)
    assert wide.dtype == torch.float32


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("types", [("Q4_K", "Q4_K"), ("Q4_K", "Q6_K"), ("IQ4_XS", "MXFP4"), ("Q8_0", "F16")], ids=str)
def test_the_gates_and_ups_of_experts_may_differ_in_type(name, types, tmp_path):
    shape = (4, 256, 256)
    gate, up = (
        files.quantized(torch.randn(shape), type) if type == "F16" else files.random_blocks(type, shape, 2**-14, seed)
        for seed, type in enumerate(types)
    )
    file = exported(tiny(name, **WIDE, num_hidden_layers=1), tmp_path / "model.gguf")
    model = qr.load(files.changed(file, file, {"blk.0.ffn_gate_exps.weight": gate, "blk.0.ffn_up_exps.weight": up}))
    found, halves = model.model.layers[0].mlp.experts.gate_up_proj, [files.values_of(gate), files.values_of(up)]
    assert isinstance(found, qr.QTensor) == ("F16" not in types)
    expected = torch.stack(halves, 2).flatten(1, 2).mT if name == "gpt_oss" else torch.cat(halves, 1)
    assert torch.equal(found.dequantize(), expected)
    assert logits(model).isfinite().all()


def fused(tensors, whole, *pieces):
    """The changes that put the rows of these tensors into one."""
    arrays = [tensors[name][0] if isinstance(tensors[name], tuple) else tensors[name] for name in pieces]
    data = np.concatenate(arrays, -2 if whole.endswith("weight") else -1)
    return dict.fromkeys(pieces) | {whole: (data, tensors[pieces[0]][1]) if whole.endswith("weight") else data}


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_tensors_that_the_converter_may_fuse(name, tmp_path):
    tensors, _ = files.read(file := exported(tiny(name, "int4-g32"), tmp_path / "model.gguf"))
    changes = fused(tensors, "blk.0.attn_qkv.weight", *(f"blk.0.attn_{x}.weight" for x in "qkv"))
    if name == "llama":
        changes |= fused(tensors, "blk.0.attn_qkv.bias", *(f"blk.0.attn_{x}.bias" for x in "qkv"))
    else:
        changes |= fused(
            tensors, "blk.1.ffn_gate_up_exps.weight", *(f"blk.1.ffn_{x}_exps.weight" for x in ("gate", "up"))
        )
    assert_same_weights(qr.load(files.changed(file, tmp_path / "fused.gguf", changes)), qr.load(file))


def test_nvfp4_has_its_overall_scales_in_tensors_of_their_own(tmp_path):
    file = exported(tiny("mixtral"), tmp_path / "model.gguf")
    down, scales = files.random_blocks("NVFP4", (4, 96, 64)), np.float32([1, 2, 4, 8]) / 4096
    changes = {
        f"blk.0.ffn_{x}_exps.{y}": each for x in ("gate", "up") for y, each in [("weight", down), ("scale", scales)]
    }
    found = qr.load(files.changed(file, file, changes)).model.layers[0].mlp.experts.gate_up_proj
    assert torch.equal(found.dequantize()[:, 96:], files.values_of(down) * torch.tensor(scales)[:, None, None])


def test_biases_on_only_some_layers(tmp_path):
    model = tiny("llama")
    for layer in model.model.layers:
        layer.self_attn.o_proj.bias.data.zero_()
    file = exported(model, tmp_path / "model.gguf")
    found = qr.load(files.changed(file, file, {f"blk.{index}.attn_output.bias": None for index in range(2)}))
    assert_same_logits(found, model)
    assert_same_logits(qr.load(exported(found, tmp_path / "again.gguf")), model)


def test_files_with_fewer_keys_or_other_ones(tmp_path):
    file = exported(model := tiny("llama-linear"), tmp_path / "model.gguf")
    optional = (
        "vocab_size",
        "rope.dimension_count",
        "rope.scaling.type",
        "rope.scaling.factor",
        "attention.key_length",
    )
    keys = {f"llama.{key}": None for key in optional} | {"llama.rope.scale_linear": 3.0, "general.alignment": 64}
    keys |= {"llama.attention.head_count": np.int32([4, 4]), "quantize.imatrix.file": "somebody's"}
    assert_same_logits(qr.load(files.changed(file, file, keys=keys)), model)


@pytest.mark.parametrize("name", ["llama-3", "phi3"])
def test_the_settings_for_long_contexts_come_back(name, tmp_path):
    model = tiny(name)
    found = qr.load(exported(model, tmp_path / "model.gguf")).config.rope_parameters
    assert all(found[key] == pytest.approx(value) for key, value in model.config.rope_parameters.items())


@pytest.fixture
def splits(tmp_path):
    """The first has only metadata."""
    file = exported(tiny("llama", "int4-g32"), tmp_path / "whole.gguf")
    (tmp_path / "splits").mkdir()
    files.changed(file, tmp_path / "splits/model.gguf", split_max_tensors=20, small_first_shard=True)
    return file, sorted((tmp_path / "splits").iterdir())


def test_splits_open_from_any_of_them_or_their_folder(splits):
    whole, (first, second, last) = splits
    for model in (qr.load(first), qr.load(last), qr.load(first.parent), qr.load(first.parent, gguf_file=second.name)):
        assert_same_weights(model, qr.load(whole))


def test_splits_that_are_missing_or_mixed_up(splits):
    _, (first, second, last) = splits
    shutil.copy(first, first.with_name("model.gguf"))
    with pytest.raises(qr.CheckpointError, match=r"split\.count is 3, so the file must be named"):
        qr.load(first.with_name("model.gguf"))
    with pytest.raises(qr.CheckpointError, match="several GGUF models"):
        qr.load(first.parent)
    last.replace(second)
    with pytest.raises(qr.CheckpointError, match=f"{second.name}: .*split 2 of 3"):
        qr.load(first)
    second.unlink()
    with pytest.raises(qr.CheckpointError, match=f"{second.name}: the file is missing"):
        qr.load(first)


def test_a_file_on_the_hub_is_fetched_alone_with_its_splits(splits, monkeypatch, tmp_path):
    whole, parts = splits
    asked = []

    def snapshot_download(repository, allow_patterns, ignore_patterns):
        asked.append((repository, allow_patterns))
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    assert_same_weights(qr.load("owner/repo", gguf_file="whole.gguf"), qr.load(f"owner/repo/splits/{parts[0].name}"))
    assert asked == [("owner/repo", [whole.name]), ("owner/repo", [f"splits/{part.name}" for part in parts])]
    with pytest.raises(qr.CheckpointError, match=r"has no file other\.gguf"):
        qr.load("owner/repo", gguf_file="other.gguf")


def test_a_file_is_known_by_its_first_bytes(tmp_path):
    file = exported(model := tiny(), tmp_path / "model.gguf")
    assert_same_weights(qr.load(file.rename(tmp_path / "sha256-0123")), model)


def test_load_into_a_language_model(tmp_path):
    file = exported(model := tiny("qwen3", "uint4-g32"), tmp_path / "model.gguf")
    with torch.device("meta"):
        empty = tf.Qwen3Model(model.config)
    assert_same_weights(qr.load_into(empty, file), qr.load(file).model)


@pytest.mark.full
def test_the_gguf_package_is_imported_only_for_such_a_file(tmp_path):
    file = exported(tiny(), tmp_path / "model.gguf")
    script = f"import sys, qruntime._cli.main; sys.modules['gguf'] = None; qruntime.load({str(file)!r})"
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert 'pip install ".[gguf]"' in error.splitlines()[-1]


def test_a_files_own_tokenizer_reads_the_text_that_guides_quantizing(tmp_path):
    exported(tiny(), tmp_path / "float.gguf", "bytes")
    assert "built-in text" in qr.quantize_model(qr.load(tmp_path / "float.gguf"), "w8a8").summary()
