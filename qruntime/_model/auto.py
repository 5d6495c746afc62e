"""What the scheme `auto` stands for, given the model, its device and the format that it will be saved in."""

from dataclasses import replace

from qruntime._model.schemes import Scheme, parse_scheme
from qruntime._quant.format import Format

BITS_PER_WEIGHT = 4.55

# The formats that a language model's weights are mixed from. The first takes about 4.5 bits, and serves all layers
# where their sensitivity is unknown. Each has an integer kernel on the CPU, and a GGUF type that holds it exactly.
_ON_THE_CPU = ("iq4-g32", "iq4-g64", "uint5-g128", "uint5-g64", "int6-g64", "int7-g64")
# These fill GGUF's types IQ4_NL, Q5_0, Q5_1 and Q8_0. The narrowest takes 4.5 bits, so the budget is a little larger.
_FOR_GGUF = ("iq4-g32", "int5-g32", "uint5-g32", "int8")
_BITS_FOR_GGUF = 4.6
# The kernels of GPUs, NPUs and vLLM are made for 4 and 8 bits.
_PORTABLE = ("uint4-g64", "uint4-g128", "uint4-g32", "int8")
# For a budget that the user sets below what the others take.
_NARROW = ("uint3-g64", "uint3-g128", "uint2-g64")
_LEAST_BITS_WITHOUT_NARROW = 4.35


def auto_scheme(
    is_language_model: bool, device_type: str, output_format: str, bits_per_weight: float | None
) -> tuple[Scheme, float | None]:
    """Also returns the size budget. A model of another kind gets 8 bits, unless the user sets a smaller budget."""
    if not is_language_model and (bits_per_weight or 8) >= 8:
        return parse_scheme("w8a8" if device_type in ("cpu", "cuda", "npu") else "w8a16"), None
    names: tuple[str, ...]
    if output_format == "gguf":
        names, inputs, usual_bits = _FOR_GGUF, "int8-g32", _BITS_FOR_GGUF
    elif output_format == "qruntime" and device_type == "cpu":
        names, inputs, usual_bits = _ON_THE_CPU, "int8-g64", BITS_PER_WEIGHT
    else:
        names, inputs, usual_bits = _PORTABLE, None, BITS_PER_WEIGHT
    budget = bits_per_weight or usual_bits
    if budget < _LEAST_BITS_WITHOUT_NARROW and output_format == "qruntime":
        names += _NARROW
    return replace(parse_scheme(names[0], inputs), choices=tuple(map(Format.parse, names))), budget
