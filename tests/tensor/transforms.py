"""Weights with each kind of transform, and the matrices that they stand for, worked out without the code under test."""

import torch

import qruntime as qr
from qruntime._quant.rotation import rotate
from qruntime._quant.transform import Transform
from qruntime._tensor.qtensor import with_transform

KINDS = ["scale", "order", "rotation", "factors", "scale order rotation factors"]
ALL = KINDS[-1]


def random_transform(kinds, shape, rotation=16):
    *stack, rows, columns = shape
    return Transform(
        0.5 + torch.rand(*stack, columns) if "scale" in kinds else None,
        torch.rand(*stack, columns).argsort() if "order" in kinds else None,
        rotation if "rotation" in kinds else 0,
        torch.randn(*stack, 3, columns) / 4 if "factors" in kinds else None,
        torch.randn(*stack, rows, 3) / 8 if "factors" in kinds else None,
    )


def weight_and_matrix(kinds, *shape, format="uint4-g16"):
    codes, t = qr.quantize(torch.randn(shape) / 4, format), random_transform(kinds, shape)
    moves = torch.eye(shape[-1]).expand(*shape[:-2], -1, -1)  # Row i is what becomes of input i.
    if t.channel_scale is not None:
        moves = moves * t.channel_scale[..., None, :]
    if t.permutation is not None:
        moves = moves.take_along_dim(t.permutation[..., None, :], -1)
    matrix = codes.dequantize() @ (rotate(moves, t.rotation) if t.rotation else moves).mT
    return with_transform(codes, t), matrix if t.up is None else matrix + t.up @ t.down


def set_transform(layer, attribute="weight", **tensors):
    """Give the layer a weight of its own, with the same codes and this transform."""
    weight = with_transform(getattr(layer, attribute), Transform(**tensors))
    setattr(layer, attribute, torch.nn.Parameter(weight, requires_grad=False))


def transform_weights(model, kinds):
    """Give every quantized matrix and stack of a model a transform. Tied weights stay tied."""
    for weight in model.parameters():
        if isinstance(weight, qr.QTensor) and weight.dim() in (2, 3) and not weight._arrangement.is_convolution:
            weight.data = with_transform(weight, random_transform(kinds, weight._contents.packed.shape))
    return model
