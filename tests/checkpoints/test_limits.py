"""Absurd sizes are refused before they cost time or memory."""

import json

import pytest
import transformers as tf

import qruntime as qr
from tests.checkpoints.helpers import Plain, edit_json, float_model

MODELS = {
    "llama": lambda: float_model("llama")[0],
    "dit": lambda: float_model("dit")[0],
    "swin": lambda: tf.SwinModel(tf.SwinConfig(image_size=32, embed_dim=8, depths=[1, 1], num_heads=[1, 2])),
    "gptj": lambda: tf.GPTJModel(tf.GPTJConfig(vocab_size=96, n_embd=32, n_layer=1, n_head=2, rotary_dim=8)),
    "musicgen": lambda: tf.MusicgenForCausalLM(
        tf.MusicgenDecoderConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, ffn_dim=8)
    ),
}


def empty(shape):
    return {"dtype": "U8", "shape": shape, "data_offsets": [0, 0]}


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        (lambda: {"w": empty([2**62] * 100_000)}, "100000 axes"),
        (lambda: {"w": empty([0, 2**62, 2**62])}, "limit of 2..40 elements"),
        (lambda: {"w." * 100_000: empty([0])}, "limit of 1024 characters"),
        (lambda: {"w": [0] * 2_000_001}, "2,000,000 values"),
    ],
)
def test_headers(header, cause, tmp_path):
    text = json.dumps(header()).encode()
    (tmp_path / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    with pytest.raises(qr.CheckpointError, match=cause) as refused:
        qr.load_into(Plain(), tmp_path)
    assert len(str(refused.value)) < 500


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("llama", dict(num_labels=10**8), "num_labels is 100000000"),
        ("llama", dict(text_config=dict(num_labels=1e9)), "num_labels is"),
        ("llama", dict(layer_types=[0] * 2_000_001), "2,000,000 values"),
        ("swin", dict(depths=[1, 10**9]), "depths is"),
        ("musicgen", dict(num_codebooks=10**9), "parameters or more"),
        ("gptj", dict(n_positions=10**9), "tables such as .*embed_positions"),
        ("dit", dict(sample_size=10**5), "tables such as pos_embed"),
        ("dit", dict(num_attention_heads=10**8), "overflow"),
    ],
)
def test_configs(name, changes, cause, tmp_path):
    qr.save(MODELS[name](), tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(qr.CheckpointError, match=f"config.json: .*{cause}"):
        qr.load(tmp_path)


def test_a_count_that_the_files_bear_out_is_no_fault(tmp_path):
    sizes = dict(vocab_size=8, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4)
    qr.save(tf.BertForSequenceClassification(tf.BertConfig(**sizes, num_labels=3000)), tmp_path)
    edit_json(tmp_path / "config.json", num_labels=3000)
    assert qr.load(tmp_path).classifier.out_features == 3000
