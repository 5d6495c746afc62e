"""GPTQ, as AutoGPTQ and GPTQModel write it.

qweight  int32 [K * bits / 32, N]       a bit stream down each column
qzeros   int32 [groups, N * bits / 32]  a bit stream along each row; version 1 stores the zero point minus 1
scales         [groups, N]
g_idx    int32 [K]                      each input's group, unsorted under activation order
"""

import math
import re
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qruntime._checkpoints.files.entries import Entry, Expected, QuantizedWeight
from qruntime._checkpoints.files.source import Source
from qruntime._checkpoints.foreign.catalog import Catalog, Layer, check_shape
from qruntime._checkpoints.foreign.settings import Settings
from qruntime._checkpoints.foreign.to_packed import as_bytes, from_stream, grouped, read_scale, sort_groups
from qruntime._quant.bits import unpack_bits
from qruntime._quant.transform import Transform

_HARMLESS = """
    act_group_aware backend cache_block_outputs cache_examples_on_gpu damp_auto_increment device disable_exllama
    exllama_config hyb_act lm_head max_input_length model_file_base_name model_seqlen module_name_preceding_first_block
    mse pack_impl pad_token_id parallel_packing scale_dtype static_groups use_cuda_fp16 use_exllama v2 v2_alpha
"""
_VERSIONS = ("gptq", "gptq_v2")
_WORDS = (torch.int32,)


@dataclass(frozen=True)
class GptqScheme:
    bits: int = 4
    group_size: int | None = 128
    is_symmetric: bool = True
    has_activation_order: bool = False
    is_version_1: bool = True
    borrows: bool = False
    """Whether version 1's subtraction was done on whole words, so that a zero point of 0 borrowed from the next."""

    def updated(self, settings: Settings) -> "GptqScheme":
        return replace(
            self,
            bits=settings.integer("bits", self.bits, range(2, 9)),
            group_size=settings.group_size("group_size", self.group_size or -1),
            is_symmetric=settings.flag("sym", self.is_symmetric),
            has_activation_order=settings.flag("desc_act", self.has_activation_order),
        )


def check_integer_type(settings: Settings) -> None:
    """auto-round records a `data_type` in whichever format it exports."""
    if not settings.text("data_type", "int").startswith("int"):
        raise settings.error(f"data_type {settings.get('data_type')!r} is not supported, only integers")


def _zero_points(words: Tensor, outputs: int, scheme: GptqScheme) -> Tensor | None:
    """uint8 `[N, groups]`; None if all lie in the middle of the range."""
    bits, middle = scheme.bits, 1 << (scheme.bits - 1)
    zeros = unpack_bits(as_bytes(words), bits, outputs)
    # Symmetric files have been seen with the wrong version's label, but their zero point is known.
    if scheme.is_symmetric and ((zeros == middle).all() or (zeros == middle - 1).all()):
        return None
    if scheme.is_version_1 and scheme.borrows and 32 % bits == 0:
        ones = sum(1 << shift for shift in range(0, 32, bits))
        zeros = unpack_bits(as_bytes(words + ones), bits, outputs)
    elif scheme.is_version_1:
        zeros = (zeros + 1) & ((1 << bits) - 1)
    return zeros.T


def offer(layer: Layer, scheme: GptqScheme) -> None:
    qweight, qzeros = layer.take("qweight", _WORDS, rank=2), layer.take("qzeros", _WORDS)
    scales = layer.take("scales")
    index_dtypes = (torch.int32, torch.int64)
    g_idx = layer.take("g_idx", index_dtypes) if scheme.has_activation_order else layer.optional("g_idx", index_dtypes)

    def read(expected: Expected) -> QuantizedWeight:
        (outputs, inputs), bits = expected.stored_shape, scheme.bits
        groups = math.ceil(inputs / (scheme.group_size or inputs))
        reason = f"a weight {[outputs, inputs]} with bits {bits} and group_size {scheme.group_size or -1}"
        check_shape(qweight, (math.ceil(inputs * bits / 32), outputs), reason)
        check_shape(scales, (groups, outputs), reason)
        check_shape(qzeros, (groups, math.ceil(outputs * bits / 32)), reason)
        zeros = _zero_points(qzeros.read().view(groups, -1), outputs, scheme)
        format = grouped(f"int{bits}" if zeros is None else f"uint{bits}", scheme.group_size, inputs)
        stream, order = as_bytes(qweight.read().T), None
        if g_idx:
            check_shape(g_idx, (inputs,), reason)
            stream, order = sort_groups(stream, format, g_idx)
        packed = from_stream(format, inputs, stream, read_scale(scales).view(groups, outputs).T, zeros)
        return QuantizedWeight(packed, transform=Transform(permutation=order))

    layer.offer(qweight, read)


def _overrides(settings: Settings, default: GptqScheme) -> list[tuple[re.Pattern[str], GptqScheme]]:
    """GPTQModel's `dynamic`: settings for the modules that match a pattern. "-:" marks those left in float."""
    overrides = []
    for pattern, values in settings.table("dynamic").items():
        if not pattern.startswith("-:"):
            section = Settings(values, f"{settings.origin}: dynamic: {pattern}")
            overrides.append((settings.pattern(pattern.removeprefix("+:")), default.updated(section)))
            check_integer_type(section)
            section.refuse_others(_HARMLESS)
    return overrides


def read(source: Source, settings: Settings) -> list[Entry]:
    version = settings.text("checkpoint_format", settings.text("format", "gptq", _VERSIONS), _VERSIONS)
    settings.text("pack_dtype", "int32", ("int32", "torch.int32"))
    settings.text("method", "gptq", ("gptq",))
    check_integer_type(settings)
    default = GptqScheme(is_version_1=version == "gptq", borrows="gptqmodel" in settings.text("meta")).updated(settings)
    overrides = _overrides(settings, default)
    settings.refuse_others(_HARMLESS)
    catalog = Catalog(source)
    for layer in catalog.layers("qweight"):
        offer(layer, next((scheme for pattern, scheme in overrides if pattern.match(layer.name)), default))
    return catalog.entries()
