"""Files that llama.cpp's own converter and quantizer have made from tiny models."""

import json
from pathlib import Path

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from torch import nn

import qruntime as qr
from tests.checkpoints.gguf import peer
from tests.checkpoints.gguf.models import (
    ENCODERS,
    IDS,
    OPTIONS,
    PLAIN_NAMES,
    VOCABULARY,
    WIDE,
    divergence,
    exported,
    hidden_states,
    logits,
    tiny,
    tiny_encoder,
    wide,
)

pytestmark = [pytest.mark.full, peer.needs_source]


@pytest.fixture(scope="module")
def convert():
    with peer.converter() as convert:
        yield convert


def published(model, folder):
    """The converter knows some settings only as the published checkpoints spell them."""
    model.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    kind = config["model_type"]
    if kind == "granitemoehybrid":
        config["layer_types"] = ["mamba" if "linear" in each else "attention" for each in config["layer_types"]]
    if kind in ("deepseek_v3", "glm4_moe_lite", "minimax_m2"):
        config["scoring_func"] = "sigmoid"
    if kind == "glm4_moe_lite":
        config["first_k_dense_replace"] = 1
    if kind == "qwen4_moe_text":
        config["architectures"] = ["Qwen4ExpForCausalLM"]
    if kind.startswith("qwen4"):
        config["layer_types"] = [each.replace("indexed", "full") for each in config["layer_types"]]
        config["model_type"] = "unknown"  # Or transformers would respell them for the converter.
    if kind == "gemma4_unified_text":
        config["architectures"] = ["Gemma4UnifiedForConditionalGeneration"]
    if kind == "nemotron_h" and "mlp" in config["layers_block_type"]:
        config |= {"hybrid_override_pattern": model.config.hybrid_override_pattern, "model_type": "unknown"}
        config["num_hidden_layers"] = len(config.pop("layers_block_type"))
        for name in ("num_experts_per_tok", "n_routed_experts", "n_group", "topk_group"):
            del config[name]
    if kind == "modernbert":
        config["layer_norm_eps"] = config["norm_eps"]
    if kind == "nomic_bert":
        config |= dict(
            n_positions=2048, activation_function="swiglu", rotary_emb_fraction=1.0, layer_norm_epsilon=1e-12
        )
        config |= dict.fromkeys(("causal", "prenorm", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), False)
        config |= dict(rotary_emb_interleaved=False, rotary_emb_scale_base=None)
    if kind.startswith("qwen3_vl_moe"):
        tensors = load_file(folder / "model.safetensors")
        save_file(
            {name: each.mT.contiguous() if ".experts." in name else each for name, each in tensors.items()},
            folder / "model.safetensors",
        )
    (folder / "config.json").write_text(json.dumps(config))
    # Gemma's converter cuts the embedding to this vocabulary.
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": [0] * VOCABULARY}, "added_tokens": []}))
    return folder


def bytes_of(model):
    return sum(each.nbytes for each in {id(each): each for each in model.state_dict(keep_vars=True).values()}.values())


NAMES = [name for name in OPTIONS if name not in list(OPTIONS)[: list(OPTIONS).index("qwen3_5")]]
NAMES.remove("granite4_moe-attention")  # The converter gives RoPE to every Granite 4 that has no Mamba-2 layer.


@pytest.mark.parametrize("name", NAMES)
def test_a_float_file_is_the_model(name, convert, tmp_path):
    model = tiny(name)
    found = logits(qr.load(file := convert(published(model, tmp_path))))
    if name == "gemma4-unified":  # The converter writes no key for a model with no cap, and llama.cpp then takes 30.
        model.config.final_logit_softcapping = 30.0
    torch.testing.assert_close(found, logits(model), rtol=1e-3, atol=1e-3)
    peer.assert_close(peer.their_logits(file), found)


@pytest.mark.parametrize("name", [name for name in PLAIN_NAMES if name in NAMES])
def test_a_quantized_file_gives_its_logits_in_about_its_bytes(name, convert, tmp_path):
    floats = convert(
        published(tiny(name, **wide(name)), tmp_path), "--fuse-gate-up-exps" if name == "qwen3_5_moe" else "--no-lazy"
    )
    for kind in ("Q4_0", "Q4_K_M"):
        model = qr.load(file := peer.their_quantization(floats, kind))
        expected = peer.their_logits(file)
        assert bytes_of(model) <= 1.1 * file.stat().st_size
        assert divergence(logits(model), expected) < 0.005
        assert divergence(peer.their_logits(exported(model, tmp_path / "ours.gguf")), expected) < 1e-4


@pytest.mark.parametrize("name", ["qwen35", "gemma-4", "deepseek-llm", "qwen2", "llama-bpe", "llama-spm", "gpt-2"])
def test_a_vocabulary_gives_the_tokens_that_come_with_it(name):
    file = peer.SOURCE / f"models/ggml-vocab-{name}.gguf"
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{file}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    expected = [list(map(int, line.split())) for line in Path(f"{file}.out").read_text().splitlines()]
    tokenizer = qr.load_tokenizer(file)
    assert tokenizer(texts, add_special_tokens=False).input_ids == expected
    assert tokenizer.batch_decode(expected) == texts


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder_gives_its_hidden_states(name, convert, tmp_path):
    options = {"num_hidden_layers": 6, "layer_types": None} if name == "embedding_gemma" else {}
    model = tiny_encoder(name, **WIDE | options)
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    (tmp_path / "modules.json").write_text('[{"type": "Pooling", "path": "1_Pooling"}]')
    found = qr.load(floats := convert(published(model, tmp_path)))
    assert (type(found), found.config.pooling_mode) == (type(model), "mean")
    torch.testing.assert_close(hidden_states(found), hidden_states(model), rtol=1e-3, atol=1e-3)
    peer.assert_close(peer.their_hidden_states(floats), hidden_states(found))

    model.name_or_path = str(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    peer.assert_close(peer.their_pooled(exported(model, tmp_path / "ours.gguf"), 256), hidden_states(model).mean(0))

    found = qr.load(file := peer.their_quantization(floats, "Q4_K_M"))
    assert bytes_of(found) <= 1.1 * file.stat().st_size
    assert torch.cosine_similarity(hidden_states(found), peer.their_hidden_states(file)).min() > 0.995
    assert torch.equal(peer.their_pooled(exported(found, tmp_path / "again.gguf"), 256), peer.their_pooled(file, 256))


def test_embedding_gemma_has_dense_layers_after_its_pooling(convert, tmp_path):
    modules = [{"type": "Pooling", "path": "1_Pooling"}]
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text('{"pooling_mode": "mean"}')
    for path, (rows, columns) in {"2_Dense": (96, 64), "3_Dense": (64, 96)}.items():
        (tmp_path / path).mkdir()
        (tmp_path / path / "config.json").write_text(json.dumps({"in_features": columns, "out_features": rows}))
        save_file({"linear.weight": torch.randn(rows, columns)}, tmp_path / path / "model.safetensors")
        modules.append({"type": "Dense", "path": path})
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    folder = published(tiny_encoder("embedding_gemma", num_hidden_layers=6, layer_types=None), tmp_path)
    with pytest.warns(UserWarning, match="dense layers"):
        model = qr.load(file := convert(folder, "--sentence-transformers-dense-modules"))
    dense = qr.load_into(nn.Sequential(*(nn.Linear(*each, bias=False) for each in model.config.dense_layers)), file)
    for each in (file, exported(model, tmp_path / "ours.gguf")):
        peer.assert_close(peer.their_pooled(each, 64), dense(hidden_states(model).mean(0)))


@pytest.mark.parametrize("pooling", ["cls", "mean"])
@torch.no_grad()
def test_a_modernbert_reranker(pooling, convert, tmp_path):
    options = dict(id2label={0: "score"}, classifier_pooling=pooling, pad_token_id=0)
    model = tiny_encoder("modernbert", tf.AutoModelForSequenceClassification, **options)
    found = qr.load(file := convert(published(model, tmp_path)))(IDS).logits[0]
    torch.testing.assert_close(found, model(IDS).logits[0])
    peer.assert_close(peer.their_pooled(file, 1, pooling_type=peer.llama_cpp.LLAMA_POOLING_TYPE_RANK), found)
