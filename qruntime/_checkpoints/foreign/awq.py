"""AWQ's "gemm" layout.

qweight  int32 [K, N / 8]       eight outputs to a word, in the order 0 2 4 6 1 3 5 7
qzeros   int32 [groups, N / 8]  likewise
scales         [groups, N]
"""

import math

import torch
from torch import Tensor

from qruntime._checkpoints.files.entries import Entry, Expected, QuantizedWeight
from qruntime._checkpoints.files.source import Source
from qruntime._checkpoints.foreign.catalog import Catalog, Layer, check_shape
from qruntime._checkpoints.foreign.gptq import check_integer_type
from qruntime._checkpoints.foreign.settings import Settings
from qruntime._checkpoints.foreign.to_packed import as_bytes, from_codes, grouped, read_scale
from qruntime._quant.bits import unpack_bits

# transformers writes GPTQ's keys here too.
_HARMLESS = """
    act_group_aware backend cache_block_outputs do_fuse exllama_config fuse_max_seq_len lm_head max_input_length
    model_seqlen module_name_preceding_first_block modules_to_fuse pad_token_id scale_dtype sym
"""


def _by_output(words: Tensor) -> Tensor:
    """int32 `[rows, N / 8]` to uint8 `[N, rows]`."""
    rows, count = words.shape
    nibbles = unpack_bits(as_bytes(words), 4, count * 8).view(rows, count, 2, 4)  # Even outputs, then odd ones.
    return nibbles.permute(1, 3, 2, 0).reshape(count * 8, rows)


def offer(layer: Layer, group_size: int | None, needs_zeros: bool = True) -> None:
    """A symmetric layer's zero points are all 8, and it may leave them out."""
    qweight, scales = layer.take("qweight", (torch.int32,), rank=2), layer.take("scales")
    qzeros = layer.take("qzeros", (torch.int32,), rank=2) if needs_zeros or "qzeros" in layer else None
    inputs, outputs = qweight.shape[0], qweight.shape[1] * 8
    groups = math.ceil(inputs / (group_size or inputs))
    reason = f"a weight {[outputs, inputs]} with group_size {group_size or -1}"
    check_shape(scales, (groups, outputs), reason)
    if qzeros:
        check_shape(qzeros, (groups, outputs // 8), reason)

    def read(expected: Expected) -> QuantizedWeight:
        codes, scale = _by_output(qweight.read()), read_scale(scales).view(groups, outputs).T
        zeros = _by_output(qzeros.read()) if qzeros else torch.full_like(scale, 8, dtype=torch.uint8)
        return QuantizedWeight(from_codes(grouped("uint4", group_size, inputs), codes, scale, zeros))

    layer.offer(qweight, read, (outputs, inputs))


def read(source: Source, settings: Settings) -> list[Entry]:
    for key in ("version", "format", "checkpoint_format"):
        settings.text(key, "gemm", ("gemm",))
    for key in ("bits", "w_bit"):
        settings.integer(key, 4, range(4, 5))
    settings.text("pack_dtype", "int32", ("int32", "torch.int32"))
    settings.text("method", "awq", ("awq",))
    if settings.text("backend") == "llm-awq":
        raise settings.error("the packing of backend 'llm-awq' is not supported")
    group_size = settings.group_size("group_size", settings.integer("q_group_size", 128))
    needs_zeros = settings.flag("zero_point", True)
    check_integer_type(settings)
    settings.refuse_others(_HARMLESS)
    catalog = Catalog(source)
    for layer in catalog.layers("qweight"):
        offer(layer, group_size, needs_zeros)
    return catalog.entries()
