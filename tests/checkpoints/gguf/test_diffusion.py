"""`load_into`, for the files of diffusion models and their text encoders."""

import diffusers
import gguf
import numpy as np
import pytest
import torch
import transformers as tf
from torch import nn

import qruntime as qr
from tests.checkpoints.gguf import files
from tests.checkpoints.gguf.models import floats


def small_network():
    layers = dict(
        wide=nn.Linear(256, 8),
        crossing=nn.Linear(320, 8),
        odd=nn.Linear(40, 32),
        conv=nn.Conv2d(32, 8, 3),
        point=nn.Conv2d(64, 8, 1),
        video=nn.Conv3d(2, 4, (1, 2, 2)),
        norm=nn.LayerNorm(64),
    )
    network = nn.ModuleDict(layers)
    network.table = nn.Parameter(torch.randn(1, 2, 64))
    return network


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_shapes_as_comfyui_and_ggml_change_them(prefix, tmp_path):
    shapes = {name: tuple(tensor.shape) for name, tensor in small_network().state_dict().items()}
    tensors = {name: files.quantized(torch.randn(shape), "BF16") for name, shape in shapes.items()}
    reshaped = {"crossing.weight": "Q4_K", "odd.weight": "Q5_K", "conv.weight": "Q8_0"}
    tensors |= {
        name: files.random_blocks(type, (np.prod(shapes[name]) // 256, 256), 0.01) for name, type in reshaped.items()
    }
    tensors |= {
        "wide.weight": files.random_blocks("Q6_K", (8, 256), 0.01),
        "point.weight": files.random_blocks("Q4_0", (8, 64), 0.01),
        "video.weight": torch.randn(8, 1, 2, 2).numpy(),
        "norm.weight": files.random_blocks("Q8_0", (64,), 0.01),
        "table": files.random_blocks("Q8_0", (2, 64), 0.01),
    }
    keys = {f"comfy.gguf.orig_shape.{prefix}{name}": np.int32(shapes[name]) for name in reshaped}
    others = {"first_stage_model.weight": np.float32([1])} if prefix else {}
    file = files.write(tmp_path / "model.gguf", {prefix + name: each for name, each in tensors.items()} | others, keys)
    with torch.device("meta"):
        network = small_network()
    found = floats(qr.load_into(network, file))
    assert all(torch.equal(found[name], files.values_of(each).view(shapes[name])) for name, each in tensors.items())
    inputs = {name: str(q.input_format) for name, q in network.named_parameters() if isinstance(q, qr.QTensor)}
    assert inputs == {
        "wide.weight": "int8-g32",
        "crossing.weight": "int8-g32",
        "conv.weight": "None",
        "point.weight": "None",
    }
    x = torch.randn(1, 32, 4, 4)
    torch.testing.assert_close(network.conv(x), nn.functional.conv2d(x, found["conv.weight"], found["conv.bias"]))


def test_a_file_that_does_not_fit_leaves_the_model_as_it_was(tmp_path):
    layer = nn.Linear(64, 32, bias=False)
    before, tensors = layer.weight.clone(), {"weight": files.random_blocks("Q4_0", (64, 32))}
    with pytest.raises(qr.CheckpointError, match=r"a\.gguf: weight: has the shape \(64, 32\)"):
        qr.load_into(layer, files.write(tmp_path / "a.gguf", tensors))
    with pytest.raises(qr.CheckpointError, match=r"orig_shape\.weight is no shape"):
        qr.load_into(
            layer, files.write(tmp_path / "a.gguf", tensors, {"comfy.gguf.orig_shape.weight": np.int32([32, 32])})
        )
    with pytest.raises(qr.CheckpointError, match=r"'flux' is not supported.*load_into"):
        qr.load(files.write(tmp_path / "a.gguf", tensors, {"general.architecture": "flux"}))
    assert torch.equal(layer.weight, before)


def sd3():
    sizes = dict(attention_head_dim=16, num_attention_heads=2, joint_attention_dim=32, caption_projection_dim=32)
    return diffusers.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=1,
        pooled_projection_dim=32,
        pos_embed_max_size=4,
        **sizes,
    )


SD3_LAYERS = {
    "t_embedder.mlp.0": (32, 256),
    **dict.fromkeys(("t_embedder.mlp.2", "y_embedder.mlp.0", "y_embedder.mlp.2", "context_embedder"), (32, 32)),
    "joint_blocks.0.x_block.attn.qkv": (96, 32),
    "joint_blocks.0.context_block.attn.qkv": (96, 32),
    "joint_blocks.0.x_block.attn.proj": (32, 32),
    "joint_blocks.0.x_block.adaLN_modulation.1": (192, 32),
    "joint_blocks.0.context_block.adaLN_modulation.1": (64, 32),
    "joint_blocks.0.x_block.mlp.fc1": (128, 32),
    "joint_blocks.0.x_block.mlp.fc2": (32, 128),
    "final_layer.linear": (16, 32),
    "final_layer.adaLN_modulation.1": (64, 32),
}


def test_original_names_and_fused_layers_go_into_a_diffusers_model(tmp_path):
    tensors = {"pos_embed": torch.randn(1, 16, 32).numpy(), "x_embedder.proj.bias": torch.randn(32).numpy()}
    tensors["x_embedder.proj.weight"] = torch.randn(32, 4, 2, 2).numpy()
    for seed, (name, shape) in enumerate(SD3_LAYERS.items()):
        tensors[f"{name}.weight"] = files.random_blocks("Q5_1", shape, 0.01, seed)
        tensors[f"{name}.bias"] = torch.randn(shape[0]).numpy()
    model = qr.load_into(sd3(), files.write(tmp_path / "model.gguf", tensors, {"general.architecture": "sd3"}))
    rename = diffusers.loaders.single_file_utils.convert_sd3_transformer_checkpoint_to_diffusers
    expected = rename({name: files.values_of(tensor) for name, tensor in tensors.items()})
    found = floats(model)
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[name], expected[name]) for name in found)
    assert all(isinstance(layer.weight, qr.QTensor) for layer in model.modules() if isinstance(layer, nn.Linear))


def test_a_t5_encoder_under_the_names_of_llama_cpp(tmp_path):
    config = tf.T5Config(
        vocab_size=40, d_model=32, d_kv=16, d_ff=64, num_layers=2, num_heads=2, feed_forward_proj="gated-gelu"
    )
    names, weights = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.T5ENCODER, 2),
        dict(tf.T5EncoderModel(config).named_parameters()),
    )
    tensors = {
        name: files.quantized(w + torch.rand_like(w), "Q8_0" if w.shape[-1] > 2 else "F32")
        for name, w in weights.items()
    }
    stored = {names.get_name(name, (".weight",)): tensor for name, tensor in tensors.items()}
    model = qr.load_into(
        tf.T5EncoderModel(config), files.write(tmp_path / "t5.gguf", stored, {"general.architecture": "t5encoder"})
    )
    assert all(torch.equal(floats(model)[name], files.values_of(tensor)) for name, tensor in tensors.items())
    assert isinstance(model.encoder.block[1].layer[1].DenseReluDense.wi_0.weight, qr.QTensor)
    assert model(torch.tensor([[1, 2, 3]])).last_hidden_state.isfinite().all()
