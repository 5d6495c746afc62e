"""The language model inside a vision-language model takes prompts with images natively."""

import pytest
import torch
import transformers as tf

import qruntime as qr
from qruntime._optimize.language_model import LanguageModel
from tests.optimize.families import (
    CLOSE,
    CONFIGS,
    EXPERTS,
    MIXED_LAYERS,
    SIZES,
    THREE_AXES,
    errors,
    optimized_and_plain,
    padded_batch,
    randomized,
)

IMAGE = 2
TOWER = dict(hidden_size=16, intermediate_size=16, patch_size=2)


def with_images(count):
    """A padded batch with room for one image in each sequence, at different places."""
    batch = padded_batch()
    for row, start in enumerate((3, 20, 27)):
        batch["input_ids"][row, start : start + count] = IMAGE
    return batch | {"mm_token_type_ids": (batch["input_ids"] == IMAGE).long()}


def patches_on_a_grid():
    return with_images(6) | dict(pixel_values=torch.randn(72, 24), image_grid_thw=torch.tensor([[1, 4, 6]] * 3))


def qwen(config_class, text, **tower):
    vision = TOWER | dict(depth=2, num_heads=2, out_hidden_size=64) | tower
    ids = dict(image_token_id=IMAGE, video_token_id=1, vision_start_token_id=1, vision_end_token_id=1)
    return config_class(text_config=text, vision_config=vision, **ids), patches_on_a_grid()


def gemma(config_class, name, vision, side):
    text = CONFIGS[name]().to_dict() | {"use_bidirectional_attention": None if name == "gemma4" else "vision"}
    ids = dict(image_token_id=IMAGE, video_token_id=1, audio_token_id=1)
    places = torch.cartesian_prod(torch.arange(side), torch.arange(side)).expand(3, -1, -1)
    images = dict(pixel_values=torch.rand(3, side * side, 12), image_position_ids=places)
    return config_class(text_config=text, vision_config=vision, **ids), with_images(9) | images


def mistral3():
    vision = TOWER | dict(model_type="pixtral", num_hidden_layers=1, num_attention_heads=2, head_dim=8, image_size=16)
    config = tf.Mistral3Config(text_config=CONFIGS["ministral3"](), vision_config=vision, image_token_index=IMAGE)
    inputs = with_images(6) | dict(pixel_values=torch.randn(3, 3, 8, 12), image_sizes=torch.tensor([[8, 12]] * 3))
    del inputs["mm_token_type_ids"]
    return config, inputs


def muse_glimmer():
    vision = TOWER | dict(num_hidden_layers=1, num_attention_heads=2, pos_emb_height=4, pos_emb_width=4)
    sizes = dict(out_hidden_size=64, projector_hidden_size=32, image_token_id=IMAGE, video_token_id=1)
    text, inputs = SIZES | MIXED_LAYERS | dict(head_dim=16, layer_rope_theta=[500.0, 0]), patches_on_a_grid()
    del inputs["mm_token_type_ids"]
    return tf.MuseGlimmerConfig(text_config=text, vision_config=vision, **sizes), inputs


QWEN3_VL = SIZES | THREE_AXES | dict(head_dim=16)
POSITIONS = dict(num_position_embeddings=16)
GEMMA_TOWER = TOWER | dict(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2, head_dim=8)
GEMMA_TOWER |= dict(pooling_kernel_size=2, position_embedding_size=8)
GEMMA_PATCHES = dict(patch_size=2, pooling_kernel_size=1, mm_embed_dim=16, mm_posemb_size=8, output_proj_dims=16)
MODELS = {
    "qwen3_vl": lambda: qwen(tf.Qwen3VLConfig, QWEN3_VL, **POSITIONS, deepstack_visual_indexes=[0, 1]),
    "qwen3_vl_moe": lambda: qwen(tf.Qwen3VLMoeConfig, QWEN3_VL | EXPERTS, **POSITIONS, deepstack_visual_indexes=[1]),
    "qwen2_5_vl": lambda: qwen(tf.Qwen2_5_VLConfig, SIZES | THREE_AXES, window_size=8, fullatt_block_indexes=[1]),
    "qwen2_vl": lambda: qwen(tf.Qwen2VLConfig, SIZES | THREE_AXES, embed_dim=16, hidden_size=64),
    "qwen3_5": lambda: qwen(tf.Qwen3_5Config, CONFIGS["qwen3_5"](), **POSITIONS),
    "qwen3_5_moe": lambda: qwen(tf.Qwen3_5MoeConfig, CONFIGS["qwen3_5_moe"](), **POSITIONS),
    "qwen4": lambda: qwen(tf.Qwen4Config, CONFIGS["qwen4"](), **POSITIONS),
    "qwen4_moe": lambda: qwen(tf.Qwen4MoeConfig, CONFIGS["qwen4_moe"](), **POSITIONS),
    "gemma4": lambda: gemma(tf.Gemma4Config, "gemma4", GEMMA_TOWER, 6),
    "gemma4_moe": lambda: gemma(tf.Gemma4Config, "gemma4_moe", GEMMA_TOWER, 6),
    "gemma4_unified": lambda: gemma(tf.Gemma4UnifiedConfig, "gemma4_unified", GEMMA_PATCHES, 3),
    "mistral3": mistral3,
    "muse_glimmer": muse_glimmer,
}
USUAL = ("qwen3_vl", "gemma4_moe")


@pytest.mark.parametrize("name", [n if n in USUAL else pytest.param(n, marks=pytest.mark.full) for n in MODELS])
def test_a_padded_batch_with_images(name, monkeypatch):
    config, inputs = MODELS[name]()
    model = randomized(tf.AutoModelForImageTextToText.from_config(config))
    qr.quantize_model(model, "w4a16", method="round")
    (model, plain), steps, run = optimized_and_plain(model), [], LanguageModel.run
    monkeypatch.setattr(LanguageModel, "run", lambda *arguments: (steps.append(1), run(*arguments))[1])

    found, expected = (each(**inputs).logits[inputs["attention_mask"].bool()] for each in (model, plain))
    assert len(steps) == 1 and errors(found, expected).quantile(0.95) < CLOSE  # A token may tip to another expert.
    options = dict(max_new_tokens=4, suppress_tokens=[0, 1, IMAGE], eos_token_id=None, do_sample=False)
    for beams in (1, 2):
        assert torch.equal(*(each.generate(**inputs, **options, num_beams=beams) for each in (model, plain)))
    assert len(steps) == 9
