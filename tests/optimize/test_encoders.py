"""Encoders on the native path."""

import pytest
import torch
import transformers as tf

import qruntime as qr
from tests.optimize.families import (
    MIXED_LAYERS,
    errors,
    falls_back,
    native_calls,
    optimized_and_plain,
    randomized,
    tokens,
)

SIZES = dict(hidden_size=64, num_hidden_layers=2, num_attention_heads=4, initializer_range=0.12)
TEXT = SIZES | dict(vocab_size=96, intermediate_size=96, max_position_embeddings=400)
IMAGE = SIZES | dict(intermediate_size=96, image_size=24, patch_size=4)
WHISPER = dict(d_model=64, encoder_layers=2, encoder_attention_heads=4, encoder_ffn_dim=96, max_source_positions=40)
CLIP_TEXT = TEXT | dict(bos_token_id=0, eos_token_id=2)
SPECIAL_IDS = dict(pad_token_id=1, bos_token_id=0, eos_token_id=2, cls_token_id=0, sep_token_id=2)
MODERNBERT = TEXT | SPECIAL_IDS | dict(local_attention=10, global_attn_every_n_layers=2, norm_bias=True, mlp_bias=True)
GEMMA = (
    TEXT | MIXED_LAYERS | dict(use_bidirectional_attention=True, num_key_value_heads=2, head_dim=24, use_cache=False)
)
GEMMA |= dict(query_pre_attn_scalar=20)
TOWER = dict(hidden_size=64, depth=2, num_heads=4, intermediate_size=96, patch_size=4, out_hidden_size=32)
TOWER |= dict(num_position_embeddings=16, initializer_range=0.12)
MODELS = {
    "bert": lambda: tf.BertModel(tf.BertConfig(**TEXT)),
    "roberta": lambda: tf.RobertaModel(tf.RobertaConfig(**TEXT)),
    "xlm-r": lambda: tf.XLMRobertaModel(tf.XLMRobertaConfig(**TEXT), add_pooling_layer=False),
    "distilbert": lambda: tf.DistilBertModel(tf.DistilBertConfig(**TEXT, hidden_dim=96)),
    "mpnet": lambda: tf.MPNetModel(tf.MPNetConfig(**TEXT)),
    "nomic": lambda: tf.NomicBertModel(tf.NomicBertConfig(**TEXT), add_pooling_layer=True),
    "modernbert": lambda: tf.ModernBertModel(tf.ModernBertConfig(**MODERNBERT)),
    "embedding gemma": lambda: tf.Gemma3TextModel(tf.Gemma3TextConfig(**GEMMA)),
    "siglip text": lambda: tf.SiglipTextModel(tf.SiglipTextConfig(**CLIP_TEXT)),
    "siglip vision": lambda: tf.SiglipVisionModel(tf.SiglipVisionConfig(**IMAGE)),
    "qwen3-vl vision": lambda: tf.Qwen3VLVisionModel(tf.Qwen3VLVisionConfig(**TOWER, deepstack_visual_indexes=[0])),
    "qwen3.5 vision": lambda: tf.Qwen3_5VisionModel(tf.Qwen3_5VisionConfig(**TOWER)),
    "clip text": lambda: tf.CLIPTextModel(tf.CLIPTextConfig(**CLIP_TEXT)),
    "clip vision": lambda: tf.CLIPVisionModel(tf.CLIPVisionConfig(**IMAGE)),
    "vit": lambda: tf.ViTModel(tf.ViTConfig(**IMAGE)),
    "dinov2": lambda: tf.Dinov2Model(tf.Dinov2Config(**IMAGE, layerscale_value=0.5)),
    "dinov2 swiglu": lambda: tf.Dinov2Model(tf.Dinov2Config(**IMAGE, use_swiglu_ffn=True)),
    "whisper": lambda: tf.models.whisper.modeling_whisper.WhisperEncoder(tf.WhisperConfig(**WHISPER, init_std=0.12)),
}
FP32_ERROR = 2**-16  # Keys and values stay in fp32 here.


def padded_text(batch=3, length=70, filler=95):
    """The usual filler is no padding token, so the outputs are computed there too."""
    mask = (torch.arange(length) < torch.randint(1, length, (batch, 1))).long()
    return dict(input_ids=tokens(batch, length).masked_fill(mask == 0, filler), attention_mask=mask)


def inputs_for(model):
    if hasattr(model, "merger"):  # Two frames of a video, and a picture.
        return dict(hidden_states=torch.randn(1280, 96), grid_thw=torch.tensor([[2, 4, 10], [1, 30, 40]]))
    if model.main_input_name == "input_ids":
        return padded_text()
    return {
        model.main_input_name: torch.randn((2, 3, 24, 24) if model.main_input_name == "pixel_values" else (2, 80, 80))
    }


def pair(model, scheme="w8a16"):
    qr.quantize_model(torch.nn.Sequential(randomized(model)), scheme, method="round")
    return optimized_and_plain(model)


def largest_error(model, plain, inputs, native=True):
    with native_calls() as calls, falls_back(not native):
        found, expected = model(**inputs), plain(**inputs)
    assert bool(calls) == native and found.keys() == expected.keys() and type(found) is type(expected)
    return max(errors(found[key], value).max() for key, value in expected.items() if isinstance(value, torch.Tensor))


@pytest.mark.parametrize("name", MODELS)
def test_matches_its_own_forward(name):
    model, plain = pair(MODELS[name]())
    assert largest_error(model, plain, inputs_for(model)) < FP32_ERROR
    inputs = inputs_for(model) | {"output_hidden_states": True}
    assert largest_error(model, plain, inputs) < FP32_ERROR
    for found, expected in zip(model(**inputs).hidden_states, plain(**inputs).hidden_states, strict=True):
        assert errors(found, expected).max() < FP32_ERROR


@pytest.mark.parametrize("name", ["roberta", "modernbert"])
def test_padding_at_the_end_is_not_computed(name):
    model, plain = pair(MODELS[name]())
    inputs = padded_text(40, filler=1)
    inputs["input_ids"][0], inputs["attention_mask"][0] = 5, 1
    inputs["input_ids"][0, :9], inputs["attention_mask"][0, :9] = 1, 0
    is_computed = inputs["attention_mask"].bool().index_fill(0, torch.tensor(0), True)
    with native_calls() as calls:
        found, expected = (each(**inputs, output_hidden_states=True) for each in (model, plain))
    assert sum(sum(call[1][0]) for call in calls) == is_computed.sum()
    for ours, own in zip(found.hidden_states, expected.hidden_states, strict=True):
        assert errors(ours, own)[is_computed].max() < FP32_ERROR and not ours[~is_computed].any()
    assert name != "roberta" or errors(found.pooler_output, expected.pooler_output).max() < FP32_ERROR


def test_t5_with_no_decoder_computes_its_padding():
    config = tf.T5Config(vocab_size=96, d_model=64, d_kv=16, d_ff=96, num_layers=2, num_heads=4)
    assert largest_error(*pair(tf.T5EncoderModel(config)), padded_text(length=200, filler=0)) < FP32_ERROR


def test_quantized_inputs_16_bits_and_a_large_batch():
    model, plain = pair(MODELS["bert"](), "w8a8")
    inputs = padded_text(9, 300) | {"token_type_ids": torch.randint(2, (9, 300))}
    assert largest_error(model, plain, inputs) < 8 / 127
    assert largest_error(model.bfloat16(), plain.bfloat16(), inputs) < 16 * torch.finfo(torch.bfloat16).eps


def test_models_that_hold_encoders():
    config = tf.CLIPConfig(text_config=CLIP_TEXT, vision_config=IMAGE, projection_dim=16)
    (model, plain), inputs = pair(tf.CLIPModel(config)), padded_text() | {"pixel_values": torch.randn(2, 3, 24, 24)}
    with native_calls() as calls:
        assert largest_error(model, plain, inputs) < 4 * FP32_ERROR
    assert len(calls) == 2
    assert (
        largest_error(*pair(tf.BertForTokenClassification(tf.BertConfig(**TEXT, num_labels=9))), padded_text())
        < FP32_ERROR
    )


def test_unusual_masks_and_changes():
    model, plain = pair(MODELS["bert"]())
    inputs = padded_text()
    own_mask = torch.rand(3, 1, 70, 70) < 0.7
    assert largest_error(model, plain, inputs | {"attention_mask": own_mask}, native=False) == 0
    for each in (model, plain):
        each.pooler = None
        each.encoder.layer[1].output.LayerNorm.eps = 0.5
    assert largest_error(model, plain, inputs) < FP32_ERROR
    for each in (model, plain):
        each.encoder.layer[0].register_forward_hook(lambda *call: call[2] * 2)
    assert largest_error(model, plain, inputs, native=False) == 0
    assert "decoder" in qr.optimize(tf.BertModel(tf.BertConfig(**TEXT, is_decoder=True))).reason
