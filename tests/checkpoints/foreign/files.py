"""Write small checkpoints from the description of a layout, and load them."""

import json

import torch
from safetensors.torch import save_file
from torch import nn

import qruntime as qr

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def codes(bits, *shape):
    return torch.randint(1 << bits, shape)


def scales(*shape, dtype=torch.float32):
    return (torch.rand(shape) * 0.1 + 0.01).to(dtype)


def fp8(*shape, dtype=torch.float8_e4m3fn):
    return (torch.randn(shape) * 20).to(dtype)


def spread(grid, shape, block):
    """One scale for each element."""
    return grid.float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., : shape[-2], : shape[-1]]


def streams(rows, bits, dtype=torch.int32):
    """Each row as a little-endian bit stream, built with Python's integers."""
    size = -(-rows.shape[1] * bits // (8 * dtype.itemsize)) * dtype.itemsize
    numbers = (sum(value << (bits * at) for at, value in enumerate(row)) for row in rows.tolist())
    data = bytearray(b"".join(number.to_bytes(size, "little") for number in numbers))
    return torch.frombuffer(data, dtype=dtype).view(len(rows), -1)


def nibbles(values, high_first=False):
    first, second = values[..., ::2], values[..., 1::2]
    return (first * 16 + second if high_first else second * 16 + first).to(torch.uint8)


def json_tensor(**values):
    return torch.tensor(list(json.dumps(values).encode()), dtype=torch.uint8)


def write(folder, tensors, config=None, *, prefix="proj.", metadata=None, files=None):
    """`config` is the quantization_config."""
    tensors = {prefix + name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", metadata)
    for name, values in ({"config.json": {"quantization_config": config}} if config else {}).items():
        (folder / name).write_text(json.dumps(values))
    for name, values in (files or {}).items():
        (folder / name).write_text(json.dumps(values))
    return folder


def load_layer(path, layer):
    """`layer` is a module, or the shape `[N, K]` of a linear one."""
    layer = layer if isinstance(layer, nn.Module) else nn.Linear(layer[1], layer[0], bias=False)
    qr.load_into(nn.ModuleDict({"proj": layer}), path)
    assert isinstance(layer.weight, qr.QTensor)
    return layer


def check_linear(path, expected, format=None, input_format=None):
    """The layer holds these weights. With float inputs, it also multiplies by them."""
    layer = load_layer(path, expected.shape)
    assert format is None or layer.weight.format == qr.Format.parse(format)
    assert layer.weight.input_format == (input_format and qr.Format.parse(input_format))
    found = layer.weight.dequantize() if input_format else layer(torch.eye(expected.shape[1])).T
    torch.testing.assert_close(found, expected.float(), rtol=1e-6, atol=1e-6 * float(expected.abs().max()))
    return layer


def relative_error(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())
