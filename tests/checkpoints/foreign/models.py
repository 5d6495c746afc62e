"""A tiny language model in each format that has a reader, written from the format's description."""

import json
from functools import partial

import torch
from safetensors.torch import load_file

from tests.checkpoints.foreign import layers, variants
from tests.checkpoints.foreign.files import write
from tests.model.zoo import language_model

FP8 = torch.float8_e4m3fn


def compressed(**weights):
    weights |= dict(num_bits=4, group_size=16)
    return dict(quant_method="compressed-tensors", config_groups={"group_0": dict(targets=["Linear"], weights=weights)})


def variant(family, make):
    def store(shape):
        stored = make(shape=shape)
        return stored.tensors, stored.weight

    return family, store, make().config


TORCHAO = partial(variants.torchao, "IntxUnpackedToInt8Tensor", [1, 16], "uint4-g16", 4)

# The family, how a layer of a given shape is stored, and the quantization_config.
FORMATS = {
    "auto_round": variant("llama", partial(variants.auto_round, "auto_round:auto_gptq")),
    "awq": ("llama", partial(layers.awq, 16), dict(quant_method="awq", group_size=16)),
    "awq_whole_rows": ("mixtral", partial(layers.awq, 64), dict(quant_method="awq", group_size=-1)),
    "bitsandbytes_int8": ("llama", layers.llm_int8, dict(load_in_8bit=True)),
    "bitsandbytes_nf4": ("llama", partial(layers.four_bits, "nf4", block=64, is_nested=True), dict(load_in_4bit=True)),
    "block_fp8": (
        "mixtral",
        partial(layers.scaled_bytes, dtype=FP8, scale_name="weight_scale_inv", block=(16, 16)),
        dict(quant_method="fp8", weight_block_size=[16, 16]),
    ),
    "comfyui": ("llama", layers.comfy_nvfp4, None),
    "comfyui_rotated": variant("llama", partial(variants.convrot, "convrot_w4a4")),
    "compressed_tensors_int4": ("mixtral", layers.compressed_int4, compressed(symmetric=False)),
    "compressed_tensors_nvfp4": ("llama", layers.compressed_nvfp4, compressed(type="float", strategy="tensor_group")),
    "gpt_oss": ("gpt_oss", layers.gpt_oss_experts, dict(quant_method="mxfp4")),
    "gptq": (
        "llama",
        partial(layers.gptq, 4, 16, shuffle=True),
        dict(quant_method="gptq", group_size=16, sym=False, desc_act=True),
    ),
    "gptq_whole_rows": (
        "mixtral",
        partial(layers.gptq, 4, 64),
        dict(quant_method="gptq", group_size=-1, sym=False, desc_act=True),
    ),
    "lightx2v": ("llama", partial(layers.scaled_bytes, dtype=torch.int8), None),
    "mlx": variant("llama", partial(variants.mlx, 4)),
    "modelopt": variant("mixtral", partial(variants.modelopt, "NVFP4_AWQ", smooths=True)),
    "modelslim": ("llama", partial(layers.scaled_bytes, dtype=torch.int8), None),
    "quanto": ("llama", layers.quanto_int4, dict(quant_method="quanto")),
    "sdnq": ("llama", layers.sdnq_with_low_rank, dict(quant_method="sdnq", weights_dtype="uint4")),
    "torchao": variant("llama", TORCHAO),
}


def write_model(name, folder):
    """Write the checkpoint, and return the float model that has the weights which it stands for."""
    family, store, quantization = FORMATS[name]
    twin = language_model(family, intermediate_size=64, num_hidden_layers=1)
    twin.save_pretrained(folder)
    floats, tensors = load_file(folder / "model.safetensors"), {}
    for key, weight in floats.items():
        is_matrix = weight.dim() == 2 and key.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight"))
        if weight.dim() == 3 if family == "gpt_oss" else is_matrix:
            parts, floats[key] = store(shape=tuple(weight.shape))
            tensors |= {key.removesuffix("weight") + part: value for part, value in parts.items()}
        else:
            tensors[key] = weight
    twin = type(twin).from_pretrained(write(folder, floats, prefix="", metadata={"format": "pt"}))
    files = {"config.json": json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization}}
    if name == "modelslim":
        files["quant_model_description.json"] = {key: "W8A16" if "_proj." in key else "FLOAT" for key in tensors}
    metadata = {"format": "mlx"} if name == "mlx" else None
    if name == "torchao":
        metadata = dict.fromkeys(floats.keys() - tensors.keys(), TORCHAO().metadata["proj.weight"])
    write(folder, tensors, prefix="", metadata=metadata, files=files)
    return twin
