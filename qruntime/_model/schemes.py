"""What a scheme string means: `auto`, a preset, a weight format, or one of LightX2V's names."""

import re
from dataclasses import dataclass, replace

from qruntime._quant.format import Format

PRESETS = {
    "w8a16": ("int8", None),
    "w8a8": ("int8", "int8"),
    "w7a8": ("int7", "int8"),
    "w8a8-fp8": ("fp8", "fp8"),
    "w4a16": ("uint4-g64", None),
    "w4a8": ("uint4-g64", "int8-g64"),
}

AUTO = "auto"

_WITH_ADAPTIVE_INPUTS = ("w8a8", "w7a8")
_MAX_LENGTH = 200
# LightX2V ends its names with the library that supplies the kernel, which here the device decides.
_LIBRARY = r"(?:act)?(?:vllm|sgl|q8f|deepgemm|torchao|triton|marlin|npu|tmo|cutlass)"
_OPERAND = r"[a-z0-9_]+(?:-(?:channel|token|tensor|group\d+|block\d+|sym|asym))*"
_LONG_NAME = re.compile(
    rf"w-(?P<w>{_OPERAND})(?:-a-(?P<a>{_OPERAND})(?:-(?P<mode>dynamic|static))?)?(?:-{_LIBRARY})*",
)
_SHORT_NAME = re.compile(rf"(int8|fp8)-{_LIBRARY}")
_OTHER_SHORT_NAMES = {"fp8-b128-deepgemm": ("fp8-b128x128", "fp8-g128"), "int4-g128-marlin": ("int4-g128", None)}


@dataclass(frozen=True)
class Scheme:
    weights: Format
    inputs: Format | None = None
    static_inputs: bool = False
    """Whether input scales are fixed by calibration, and not measured on each call."""
    zero_points: bool = False
    """Whether `uint` elements get integer zero points, and not float offsets."""
    shared_peak: float = 0
    """The largest weight of the layers that share a global scale with this one."""
    rotation: int = 0
    """The size of the blocks in which the weight and its inputs are rotated, or 0."""
    may_transform: bool = False
    """Whether the weight may be given a transform that was not asked for, to make up for static scales."""
    adapts_inputs: bool = False
    """Whether a layer whose inputs have outliers may get finer input scales."""
    has_outliers: bool = False
    """Whether this layer's were found to. Its weights are then searched, even at 8 bits."""
    choices: tuple[Format, ...] = ()
    """The weight formats that a size budget chooses from. By default they are `weights` and its wider forms."""
    is_auto: bool = False
    """Whether it is only a placeholder, until the model is known."""

    def __str__(self) -> str:
        if self.is_auto:
            return AUTO
        inputs = f"{'static ' if self.static_inputs else ''}{self.inputs or 'float'}"
        return f"{self.weights} weights, {inputs} inputs"


def _lightx2v_format(text: str) -> Format:
    element, *words = text.split("-")
    if "asym" in words:
        if not element.startswith(("int", "uint")):
            raise ValueError(f"{element} has no asymmetric form")
        element = "u" + element.removeprefix("u")
    granularity = ""
    for word in words:  # In "channel-group128", the later word refines the earlier.
        if word.startswith("group"):
            granularity = f"-g{word.removeprefix('group')}"
        elif word.startswith("block"):
            granularity = "-b{0}x{0}".format(word.removeprefix("block"))
        elif word not in ("sym", "asym"):
            granularity = f"-{word}"
    return Format.parse(element + granularity)


def _parse(text: str) -> Scheme:
    if len(text) > _MAX_LENGTH:
        raise ValueError(f"unknown scheme: the text has {len(text)} characters, and none has more than {_MAX_LENGTH}")
    name = text.strip().lower()
    if name == AUTO:
        return replace(_parse("w8a8"), is_auto=True)
    if pair := PRESETS.get(name) or _OTHER_SHORT_NAMES.get(name):
        inputs = Format.parse(pair[1]) if pair[1] else None
        return Scheme(Format.parse(pair[0]), inputs, adapts_inputs=name in _WITH_ADAPTIVE_INPUTS)
    if found := _SHORT_NAME.fullmatch(name):
        return Scheme(Format.parse(found[1]), Format.parse(found[1]))
    try:
        if found := _LONG_NAME.fullmatch(name):
            inputs = _lightx2v_format(found["a"]) if found["a"] else None
            return Scheme(_lightx2v_format(found["w"]), inputs, found["mode"] == "static")
        return Scheme(Format.parse(name))
    except ValueError as error:
        raise ValueError(
            f"unknown scheme {text!r}: it is no preset ({', '.join([AUTO, *PRESETS])}), LightX2V name or weight "
            f"format ({error})"
        ) from None


def parse_scheme(scheme: Scheme | Format | str, input_format: Format | str | None = None) -> Scheme:
    """`input_format` replaces the scheme's own."""
    if not isinstance(scheme, Scheme | Format | str):
        raise TypeError(f"a scheme is a string or a Format, got {type(scheme).__name__}")
    parsed = _parse(scheme) if isinstance(scheme, str) else Scheme(scheme) if isinstance(scheme, Format) else scheme
    return parsed if input_format is None else replace(parsed, inputs=Format.parse(input_format), adapts_inputs=False)
