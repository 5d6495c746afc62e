"""Write GGUF files with the gguf package alone, and change those that we wrote."""

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from qruntime._checkpoints.gguf.container import read_header
from qruntime._checkpoints.gguf.export import _add_key

# Where a block has its fp16 scales, if they are not its first two bytes.
HALVES_AT = {
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    "TQ1_0": (52,),
    "TQ2_0": (64,),
    **dict.fromkeys(("MXFP4", "NVFP4", "IQ1_M"), ()),
}


def random_blocks(type, shape, size=None, seed=0):
    """Random bytes, but for finite scales of either sign: of about `size`, or else of every size that fp16 has."""
    values, length = gguf.GGML_QUANT_SIZES[Type[type]]
    draw = np.random.default_rng(seed)
    blocks = draw.integers(0, 256, (np.prod(shape) // values, length), np.uint8)

    def halves():
        sizes = 2 ** draw.uniform(-24, 8, len(blocks)) if size is None else size * draw.integers(4, 8, len(blocks)) / 4
        return (sizes * draw.choice([-1, 1], len(blocks))).astype(np.float16)[:, None]

    for at in HALVES_AT.get(type, (0,)):
        blocks[:, at : at + 2] = halves().view(np.uint8)
    if type == "MXFP4":
        blocks[:, 0] = draw.integers(*(2, 250) if size is None else (118, 122), len(blocks))
    if type == "NVFP4":
        blocks[:, :4] &= 127
    if type == "IQ1_M":  # The top nibbles of its last four words.
        nibbles = halves().view(np.uint16) >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    return blocks.reshape(*shape[:-1], -1), type


def values_of(tensor):
    data, type = tensor if isinstance(tensor, tuple) else (tensor, "F32")
    return torch.from_numpy(np.array(gguf.quants.dequantize(data, Type[type])))


def quantized(values, type):
    return gguf.quants.quantize(values.detach().float().numpy(), Type[type]), type


def write(file, tensors, keys=(), **options):
    """A tensor is an array, or the bytes and the name of a type."""
    keys = dict(keys)
    writer = gguf.GGUFWriter(file, keys.pop("general.architecture", "none"), **options)
    if writer.arch == "none":
        del writer.kv_data[0]["general.architecture"]
    for key, value in keys.items():
        _add_key(writer, key, value)
    writer.data_alignment = keys.get("general.alignment", 32) if keys.get("general.alignment") == 64 else 32
    for name, tensor in tensors.items():
        data, type = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=type and Type[type])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def read(file):
    """What `write` takes."""
    metadata, stored = read_header(file)
    tensors = {}
    for name, tensor in stored.items():
        data = tensor.read()
        tensors[name] = data.numpy() if tensor.type == "F32" else (data.view(torch.uint8).numpy(), tensor.type)
    return tensors, dict(metadata.values)


def changed(file, to, tensors=(), keys=(), **options):
    """None deletes."""
    old_tensors, old_keys = read(file)
    merged = (
        {k: v for k, v in each.items() if v is not None}
        for each in (old_tensors | dict(tensors), old_keys | dict(keys))
    )
    return write(to, *merged, **options)
