"""One linear layer in each layout of packed codes, written from its description, for exact checks and for fuzzing."""

import json
from dataclasses import dataclass, field
from functools import partial

import torch

from tests.checkpoints.foreign import layers
from tests.checkpoints.foreign.files import E2M1, codes, fp8, json_tensor, nibbles, scales, spread, streams, write

SHAPE = (32, 64)


@dataclass
class Stored:
    tensors: dict
    weight: torch.Tensor
    format: str
    config: dict | None = None
    inputs: str | None = None
    metadata: dict | None = None
    files: dict = field(default_factory=dict)

    def write(self, folder):
        return write(folder, self.tensors, self.config, metadata=self.metadata, files=self.files)


def signed(bits, *shape):
    return (codes(bits, *shape) - (1 << (bits - 1))).to(torch.int8)


def exponents(shape):
    """The bytes for groups of 32, and the scale of each weight."""
    stored = (codes(3, shape[0], shape[1] // 32) + 120).to(torch.uint8)
    return stored, spread(2.0 ** (stored - 127.0), shape, (1, 32))


def rotated(weight, size):
    """ConvRot's matrix for a power of 4, and Sylvester's for the others."""
    step = torch.ones(4, 4) - 2 * torch.eye(4).flip(0) if size in (4, 16, 64) else torch.tensor([[1.0, 1], [1, -1]])
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(matrix, step)
    return (weight.float().unflatten(-1, (-1, size)) @ matrix).flatten(-2) / size**0.5


def auto_round(packing, bits=4, shape=SHAPE, **more):
    version = 1 if packing == "auto_round:auto_gptq" else 2
    tensors, weight = layers.awq(32, shape) if "awq" in packing else layers.gptq(bits, version=version, shape=shape)
    tensors.pop("g_idx", None)
    config = dict(quant_method="auto-round", bits=4, group_size=32, sym=False, data_type="int", packing_format=packing)
    return Stored(tensors, weight, f"uint{bits}-g32", config | dict(autoround_version="0.16.1", iters=200) | more)


def modelopt(algorithm, shape=SHAPE, smooths=False):
    rows, columns = shape
    config, inputs = dict(quant_method="modelopt", quant_algo=algorithm, producer={"name": "modelopt"}), None
    if "NVFP4" in algorithm:
        q, scale, overall = codes(4, *shape), fp8(rows, columns // 16), scales() / 20
        tensors = dict(weight=nibbles(q), weight_scale=scale, weight_scale_2=overall, input_scale=scales())
        weight, format = E2M1[q] * spread(scale, shape, (1, 16)) * overall, "nvfp4"
    elif algorithm == "MXFP4":
        q, (stored, scale) = codes(4, *shape), exponents(shape)
        tensors, weight, format = dict(weight=nibbles(q), weight_scale=stored), E2M1[q] * scale, "mxfp4"
    elif algorithm == "W4A16_AWQ":
        q, scale, config["group_size"] = signed(4, *shape), scales(rows, columns // 32), 32
        tensors = dict(weight=nibbles(q.T.long() % 16).T, weight_scale=scale)
        weight, format = q * spread(scale, shape, (1, 32)), "int4-g32"
    else:
        is_fp8 = algorithm == "FP8"
        q, scale = (fp8(*shape), scales()) if is_fp8 else (signed(8, *shape), scales(rows))
        tensors, weight = dict(weight=q, weight_scale=scale, input_scale=scales()), q.float() * scale.view(-1, 1)
        format, inputs = ("fp8-tensor", "fp8-tensor") if is_fp8 else ("int8", "int8-tensor")
    if smooths:
        tensors["pre_quant_scale"] = torch.linspace(0.5, 2, columns)
        weight = weight * tensors["pre_quant_scale"]
    return Stored(tensors, weight, format, config, inputs)


def mlx(bits, mode="affine", shape=SHAPE):
    q = codes(bits, *shape)
    if mode == "affine":
        scale, bias = (torch.randn(shape[0], shape[1] // 32) / size for size in (4 << bits, 8))
        weight = q * spread(scale, shape, (1, 32)) + spread(bias, shape, (1, 32))
        tensors, format = dict(scales=scale, biases=bias), f"uint{bits}-g32"
    else:
        stored, scale = exponents(shape)
        tensors, weight, format = dict(scales=stored), E2M1[q] * scale, "mxfp4"
    config = dict(group_size=32, bits=bits, mode=mode)
    return Stored(
        tensors | dict(weight=streams(q, bits, torch.uint32)), weight, format, config, None, {"format": "mlx"}
    )


def torchao(kind, block, format, bits=8, inputs=None, shape=SHAPE):
    grid = (shape[0] // block[0], shape[1] // block[1])
    parts = dict(qdata=fp8(*shape) if kind == "Float8Tensor" else signed(bits, *shape), scale=scales(*grid))
    fields, zeros = dict(block_size=block, dtype={"_type": "torch.dtype", "_data": "float32"}), torch.zeros(grid)
    if kind != "Float8Tensor":
        zeros = parts["zero_point"] = signed(bits, *grid) * format.startswith("uint")
    if kind == "IntxUnpackedToInt8Tensor":
        fields["target_dtype"] = {"_type": "torch.dtype", "_data": f"int{bits}"}
    if inputs:
        fields["act_quant_kwargs"] = {"_data": {"granularity": {"_type": "PerRow", "_data": {"dim": -1}}}}
    weight = (parts["qdata"].float() - spread(zeros, shape, block)) * spread(parts["scale"], shape, block)
    metadata = {"proj.weight": json.dumps({"_type": kind, "_data": fields, "_tensor_data_names": list(parts)})}
    config = dict(quant_method="torchao", quant_type={"default": {"_type": "SomeConfig", "_version": 2}})
    return Stored({f"_weight_{name}": t for name, t in parts.items()}, weight, format, config, inputs, metadata)


def convrot(kind, shape=SHAPE):
    bits = 8 if kind == "int8_tensorwise" else 4
    q, scale = signed(bits, *shape), scales(shape[0], 1) / bits
    marker = json_tensor(format=kind, params=dict(convrot=True, convrot_groupsize=16))
    tensors = dict(weight=q if bits == 8 else nibbles(q.long() % 16).view(torch.int8), weight_scale=scale)
    return Stored(tensors | dict(comfy_quant=marker), rotated(q * scale, 16), f"int{bits}")


def convrot_grouped(bits, has_table=False, has_correction=False):
    (rows, columns), kind = SHAPE, "asym_w4a8_int8" if bits == 4 else "w6a8_int8"
    q, relative, scale = codes(bits, *SHAPE), fp8(rows, columns // 16), scales(rows)
    data = nibbles(q) if bits == 4 else torch.cat([nibbles(q % 16), streams(q // 16, 2, torch.uint8)], 1)
    tensors = dict(weight=data.view(torch.int8), weight_s_rel=relative, weight_s_channel=scale)
    levels = tensors.setdefault("weight_codebook", torch.randn(16))[q] if has_table else q - (1 << (bits - 1))
    weight = (levels * spread(relative, SHAPE, (1, 16))).round().clamp(-127, 127) * scale[:, None]
    if has_correction:
        tensors["weight_correction"] = torch.randn(columns // 16, rows)
        weight += spread(tensors["weight_correction"].T, SHAPE, (1, 16))
    tensors["comfy_quant"] = json_tensor(format=kind, group_size=16, convrot_groupsize=64)
    return Stored(tensors, rotated(weight, 64), "uint8-g16" if has_correction else "int8")


def comfyui_smoothed():
    (tensors, weight), scale = layers.comfy_nvfp4(SHAPE), torch.rand(SHAPE[1]) + 0.5
    return Stored(tensors | dict(pre_quant_scale=scale), weight * scale, "nvfp4")


def sdnq_rotated(columns, size):
    tensors, weight = layers.sdnq_with_low_rank((SHAPE[0], columns))
    config = dict(quant_method="sdnq", weights_dtype="uint4", use_hadamard=True)
    return Stored(tensors, rotated(weight, size), "uint4-g16", config)


def symmetric_awq():
    """As auto-round exports it."""
    tensors, weight = layers.awq(32, SHAPE, zeros=8)
    config = dict(quant_method="awq", group_size=32, zero_point=False, sym=True, data_type="int", provider="auto-round")
    return Stored(tensors, weight, "uint4-g32", config | dict(to_quant_block_names="model.layers", lr=0.005))


def gptq(bits):
    config = dict(quant_method="gptq", bits=bits, group_size=32, sym=False, desc_act=True)
    return Stored(*layers.gptq(bits, shuffle=True, shape=SHAPE), f"uint{bits}-g32", config)


def fp8_pairs():
    q, (stored, scale) = codes(4, *SHAPE), exponents(SHAPE)
    config = dict(quant_method="fp8", store_dtype="mxfp4", fmt="float8_e4m3fn", weight_block_size=[128, 128])
    return Stored(dict(weight=nibbles(q), weight_scale=stored), E2M1[q] * scale, "mxfp4", config)


VARIANTS = {
    "auto_round_gptq": partial(auto_round, "auto_round:auto_gptq"),
    "auto_round_awq": partial(auto_round, "auto_round:auto_awq"),
    "auto_round_by_name": partial(auto_round, "auto_round", 8, extra_config={"proj": {"bits": 8}, "p": {"bits": 2}}),
    "auto_round_by_pattern": partial(
        auto_round, "auto_round", 3, extra_config={".*oj": {"bits": 3}, "x": {"bits": 16}}
    ),
    "awq_symmetric": symmetric_awq,
    "comfyui_int8": partial(convrot, "int8_tensorwise"),
    "comfyui_w4a4": partial(convrot, "convrot_w4a4"),
    "comfyui_w4a8": partial(convrot_grouped, 4),
    "comfyui_w4a8_table": partial(convrot_grouped, 4, has_table=True, has_correction=True),
    "comfyui_w6a8": partial(convrot_grouped, 6),
    "comfyui_smoothed": comfyui_smoothed,
    "fp8_pairs": fp8_pairs,
    "gptq_3": partial(gptq, 3),
    **{f"mlx_{bits}": partial(mlx, bits) for bits in (3, 4, 6, 8)},
    "mlx_mxfp4": partial(mlx, 4, "mxfp4"),
    **{f"modelopt_{name}": partial(modelopt, name) for name in ("FP8", "NVFP4", "MXFP4")},
    **{
        f"modelopt_{name}": partial(modelopt, name, smooths=True)
        for name in ("NVFP4_AWQ", "W4A16_AWQ", "W8A8_SQ_PER_CHANNEL")
    },
    "sdnq_convrot": partial(sdnq_rotated, 192, 64),
    "sdnq_sylvester": partial(sdnq_rotated, 96, 32),
    "torchao_fp8": partial(torchao, "Float8Tensor", [1, 64], "fp8", inputs="fp8"),
    "torchao_fp8_blocks": partial(torchao, "Float8Tensor", [16, 32], "fp8-b16x32"),
    "torchao_int8": partial(torchao, "Int8Tensor", [32, 64], "int8-tensor"),
    "torchao_int4": partial(torchao, "IntxUnpackedToInt8Tensor", [1, 32], "int4-g32", 4),
    "torchao_zero_points": partial(torchao, "IntxUnpackedToInt8Tensor", [1, 16], "uint3-g16", 3),
}
