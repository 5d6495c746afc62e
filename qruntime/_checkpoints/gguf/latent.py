"""Latent attention's `kv_b_proj`, which is one matrix in a model and two tensors in a file.

    model: [heads * (key + value), rank]        file: attn_k_b [heads, rank, key] and attn_v_b [heads, value, rank]

The groups of the keys' half therefore run across the model's, and its codes cannot be carried over either way.
"""

import numpy as np
import torch
from torch import Tensor

from qruntime._checkpoints.files.entries import Entry, PlainEntry, QuantizedEntry, QuantizedWeight
from qruntime._checkpoints.gguf.container import PLAIN_DTYPES
from qruntime._checkpoints.gguf.places import Place, by_head
from qruntime._checkpoints.gguf.planning import Planned, plan_float, plan_quantized
from qruntime._checkpoints.gguf.weights import INPUT_FORMAT, Rows
from qruntime._ops.convert import quantize_packed
from qruntime._quant.format import Format
from qruntime._tensor.qtensor import QTensor, float_values

# It moves a value by at most 1/254 of the largest in its group, as rounding the layer's inputs does.
_FORMAT = Format.parse("int8-g32")


def latent_entry(name: str, place: Place, keys: Rows, values: Rows) -> Entry:
    heads, (key, value), rank = place.latent_heads, place.heights, values.shape[-1]
    for piece, wanted in (keys, (heads, rank, key)), (values, (heads, value, rank)):
        if (1, *piece.shape)[-3:] != wanted or len(piece.shape) > 3:
            raise piece.tensor.error(f"has the shape {piece.shape}, but the model expects {wanted}")
    shape = (heads * (key + value), rank)

    def read() -> Tensor:
        return torch.cat([keys.values().mT.float(), values.values().float()], -2).reshape(shape)

    def read_quantized(expected: object) -> QuantizedWeight:
        return QuantizedWeight(quantize_packed(read(), _FORMAT), INPUT_FORMAT)

    if {keys.tensor.type, values.tensor.type} <= PLAIN_DTYPES.keys():
        return PlainEntry(name, keys.tensor.file, shape, torch.float32, read)
    return QuantizedEntry(name, keys.tensor.file, read_quantized, shape)


def plan_latent(place: Place, weight: Tensor) -> list[Planned]:
    """Of a quantized weight, the values' half keeps its codes, and the keys' half is written in F16."""
    heads, (key, value), (key_name, value_name) = place.latent_heads, place.heights, place.tensors
    if not isinstance(weight, QTensor):
        keys, values = weight.detach().unflatten(0, (heads, -1)).split([key, value], 1)
        return [*plan_float(Place(key_name), keys.mT), *plan_float(Place(value_name), values)]

    def make_keys() -> np.ndarray:
        return float_values(weight).cpu().unflatten(0, (heads, -1))[:, :key].mT.half().contiguous().numpy()

    rank = weight.shape[-1]
    _, plan = plan_quantized(Place(place.names, (heads * key, heads * value), by_head(heads, key, value)), weight)
    return [Planned(key_name, "F16", (heads, rank, key), make_keys), plan._replace(shape=(heads, value, rank))]
