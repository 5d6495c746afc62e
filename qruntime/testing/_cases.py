"""The cases of the contract suite. Sizes are small and ragged: partial groups, odd N and K, part of a tile."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any, Literal

import torch

from qruntime._dispatch.convolution import Convolution
from qruntime._dispatch.interface import Op
from qruntime._program import FUNCTIONS
from qruntime._quant.elements import ELEMENTS
from qruntime._quant.format import Format

_GRANULARITIES = (
    "channel",
    "tensor",
    "expert",
    "g16",
    "g32",
    "g64",
    "g128",
    "g48",
    "g7",
    "b16x32",
    "b128x128",
    "b5x24",
)
_INPUT_FORMATS = ("int8", "int8-g32", "int8-g64", "int8-g128", "int8-tensor", "fp8", "fp8-tensor", "fp8-g128", "e5m2")
_COMMON_PAIRS = (
    *((weights, None) for weights in ("int8", "int4-g128", "uint4-g64", "fp8", "fp8-b128x128")),
    ("int8", "int8"),
    ("int4-g128", "int8-g128"),
    ("int4-g32", "int8-g32"),
    ("uint4-g64", "int8-g64"),
    ("fp8", "fp8"),
    ("fp8-b128x128", "fp8-g128"),
)
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_SHAPES = ((32, 256), (37, 203), (16, 128), (72, 320), (1, 64), (130, 129), (48, 576), (5, 3))
_ROWS = (1, 2, 3, 7, 16, 33, 70)


@dataclass(frozen=True)
class Case:
    """One call. For moe and program, `k` is the hidden size and `n` the inner one; for quantize, x is `[n, k]`."""

    op: Op
    format: str
    rows: int = 1
    n: int = 32
    k: int = 256
    dtype: torch.dtype = torch.float32
    input_format: str | None = None
    input_mode: Literal["dynamic", "static", "quantized"] = "dynamic"
    bias: bool = False
    experts: int = 0
    routing: Literal["uneven", "one expert", "short"] = "uneven"
    """"short" leaves rows past the last group, or gives moe ids that are out of range."""
    group_list_type: int = 0
    activation: str | None = None
    plain: bool = False
    """Pass the weight as a plain tensor and a scale."""
    zero_point: bool = False
    scale_dtype: torch.dtype | None = None
    """int8 stands for sub-scales."""
    out_dtype: torch.dtype | None = None
    hard_values: bool = False
    """Zeros, NaN, Inf and extreme magnitudes among the inputs."""
    program: str | None = None
    """For program: an op or "random", and features such as "+float" weights. Its KV caches have the `out_dtype`."""
    convolution: Convolution | None = None
    """For conv: `k` is one group's channels, and `rows` the input's width. With an `activation`, it has a `Finish`."""

    def __str__(self) -> str:
        changed = ((f.name, getattr(self, f.name)) for f in fields(self)[5:] if getattr(self, f.name) != f.default)
        options = (name if value is True else f"{name}={value}".replace("torch.", "") for name, value in changed)
        return ",".join((self.op, self.format, f"{self.rows}x{self.n}x{self.k}", *options)).replace(" ", "_")


def _matmul(draw: random.Random, op: Op, format: str, input_format: str | None, **fixed: Any) -> Case:
    """Draw whatever the caller leaves open."""
    parsed = Format.parse(format)
    n, k = draw.choice(_SHAPES)
    options: dict[str, Any] = {"rows": draw.choice(_ROWS), "n": n, "k": k, "dtype": draw.choice(_DTYPES)}
    options |= {"bias": draw.random() < 0.5, "zero_point": parsed.kind == "uint" and draw.random() < 0.3}
    if not parsed.table and draw.random() < 0.3:
        options["scale_dtype"] = draw.choice(_DTYPES)
    if op != "linear":
        options |= {"experts": draw.choice((1, 3, 5)), "routing": draw.choice(("uneven", "one expert", "short"))}
    if op == "grouped_gemm":
        options["group_list_type"] = draw.randrange(2)
    if op == "moe":
        options["n"] = max(n, 3) if input_format else n  # Exact operands need room for a pair of peaks, and a term.
        options["activation"] = draw.choice(("silu", "silu", "gelu", "gelu_tanh", "quick_gelu", "relu"))
    elif input_format:
        options["input_mode"] = draw.choice(("dynamic", "dynamic", "static", "quantized"))
    return Case(op, format, input_format=input_format, **(options | fixed))


def _matmuls(draw: random.Random, op: Op, full: bool) -> Iterator[Case]:
    for (format, input_format), rows in itertools.product(_COMMON_PAIRS, _ROWS if full else (1, 33)):
        aligned = {"n": 64, "k": 256, "input_mode": "dynamic", "scale_dtype": None, "zero_point": False}
        yield _matmul(draw, op, format, input_format, rows=rows, **aligned)
        if full or op == "linear":
            yield _matmul(draw, op, format, input_format, rows=rows)
    for element in ELEMENTS:
        for granularity in _GRANULARITIES if full else draw.sample(_GRANULARITIES, 2 if op == "linear" else 1):
            inputs = (None, draw.choice(_INPUT_FORMATS))
            for input_format in inputs if full or op == "linear" else (draw.choice(inputs),):
                yield _matmul(draw, op, f"{element}-{granularity}", input_format)
    if op == "moe":
        return
    for format in ("int8", "int8-tensor", "int8-g32", "fp8", "e5m2-tensor"):
        yield _matmul(draw, op, format, draw.choice((None, "int8", "fp8")), plain=True, k=160)
    for format, input_format in _COMMON_PAIRS:
        yield _matmul(
            draw, op, format, input_format, rows=7, hard_values=True, input_mode="dynamic", dtype=torch.bfloat16
        )
    for dtype in _DTYPES:
        yield _matmul(draw, op, "int8", draw.choice((None, "int8")), out_dtype=dtype)


def _sub_scaled(draw: random.Random, full: bool) -> Iterator[Case]:
    for format in ("uint2-g16", "int3-g16", "uint4-g32", "uint5-g32", "int6-g16", "iq4-g32"):
        yield Case("dequantize", format, n=37, k=512, scale_dtype=torch.int8)
        for rows, inputs in itertools.product(_ROWS if full else (1, 33), (None, "int8-g32")):
            op = draw.choice(("linear", "linear", "grouped_gemm", "moe"))
            sizes = {"rows": rows, "n": 256 if op == "moe" else 70, "k": 512}
            yield _matmul(draw, op, format, inputs, scale_dtype=torch.int8, zero_point=False, **sizes)  # type: ignore[arg-type]


def _conversions(draw: random.Random, op: Op, full: bool) -> Iterator[Case]:
    for element in ELEMENTS:
        is_input = element in ("int8", "float8_e4m3fn") and op == "quantize"
        usual = ("channel", "tensor", "g32", "g128") if is_input else ()
        for granularity in _GRANULARITIES if full else (*usual, *draw.sample(_GRANULARITIES, 2)):
            for static in (False, True) if is_input else (False,):
                n, k = draw.choice(_SHAPES)
                yield Case(
                    op,
                    f"{element}-{granularity}",
                    n=n,
                    k=k,
                    dtype=draw.choice(_DTYPES),
                    input_mode="static" if static else "dynamic",
                    experts=draw.choice((0, 0, 3)),
                    zero_point=op == "dequantize" and element.startswith("uint") and draw.random() < 0.3,
                    hard_values=op == "quantize" and draw.random() < 0.5,
                )


def _quant_gmms(draw: random.Random, full: bool) -> Iterator[Case]:
    activations = (None, "relu", "gelu_tanh", "quick_gelu", "silu")
    for activation, dtype, _ in itertools.product(
        activations, (torch.float16, torch.bfloat16, torch.int8), range(4 if full else 1)
    ):
        n, k = draw.choice(_SHAPES)
        yield Case(
            "quant_gmm",
            "int8",
            draw.choice(_ROWS),
            n,
            k,
            input_mode=draw.choice(("dynamic", "static")),  # With and without per-token scales.
            bias=draw.random() < 0.5,
            experts=draw.choice((1, 3, 5)),
            routing=draw.choice(("uneven", "one expert", "short")),
            group_list_type=draw.randrange(2),
            activation=activation,
            out_dtype=dtype,
        )


def _convolutions(draw: random.Random, full: bool) -> Iterator[Case]:
    pairs = (("int8", "int8"), ("int7", "int8"), ("uint4-g64", "int8-g64"), ("int4-g32", "int8-g32"), ("mxfp4", "int8"))
    for rank, (format, input_format), _ in itertools.product((1, 2, 3), pairs, range(6 if full else 1)):
        axes = [
            (draw.choice((1, 2, 3)), draw.choice((1, 2)), draw.randrange(3), draw.choice((1, 2))) for _ in range(rank)
        ]
        kernel, stride, padding, dilation = zip(*axes, strict=True)
        conv = Convolution(kernel, stride, padding, dilation, draw.choice((1, 1, 3)))
        n = draw.choice((5, 70)) if conv.groups == 1 else 48
        k = draw.choice((16, 48, 96) if conv.taps > 1 else (20, 96))
        options: dict[str, Any] = {"bias": draw.random() < 0.5, "activation": draw.choice((None, None, "relu", "silu"))}
        rows = draw.choice((5, 21)) if rank > 1 else 330
        yield Case("conv", format, rows, n, k, draw.choice(_DTYPES), input_format, convolution=conv, **options)


PROGRAM_OPS = (
    *("embedding", "linear", "moe", "route", "norm", "add", "mul", "affine", "activation", "clamp", "slice", "take"),
    *("rope", "attention", "causal_conv1d", "recurrence", "gather_rows", "concat_rows", "dot", "select_blocks"),
)
"""The methods of `ProgramMaker`."""


def _programs(draw: random.Random, full: bool) -> Iterator[Case]:
    def case(program: str, format: str = "int8", input_format: str | None = None, **options: Any) -> Case:
        rows, sizes = draw.choice((9, 70, 150, 270)), draw.choice(((64, 128), (37, 203), (130, 72)))
        return Case("program", format, rows, *sizes, draw.choice(_DTYPES), input_format, program=program, **options)

    pairs = (("uint4-g64", "int8-g64"), ("int8", None), ("int8", "int8"), ("fp8", "fp8"), ("nvfp4", "mxfp4"))
    for _ in range(8 if full else 1):
        yield from (case(op) for op in (*PROGRAM_OPS, "route", "route", "norm", "recurrence", "causal_conv1d"))
        yield from (case("select_blocks") for _ in range(3))
        yield from (case("activation", activation=name) for name in FUNCTIONS)
        yield from (case(f"{op}+float") for op in ("embedding", "linear", "linear+heads", "moe"))
        yield from (case(op, *draw.choice(pairs)) for op in ("linear+transforms", "moe", "moe+transforms"))
        yield from (case("linear", *pair) for pair in (*pairs, ("fp8", "fp8-tensor"), ("nvfp4", "nvfp4")))
        yield from (case("linear", "int8", "int8", input_mode="static"), case("linear+heads", *pairs[0]))
        yield from (case("embedding", draw.choice(pairs)[0]), case("attention+ahead"))
        yield from (case("attention", out_dtype=dtype) for dtype in (torch.float16, torch.int8) * 2)
        yield from (case("attention+uncached") for _ in range(4))
        yield from (case(op) for op in ("attention+cross", "attention+cross+uncached", "gather_rows", "gather_rows"))
        yield from (case(f"random{more}", draw.choice(pairs)[0]) for more in ("", "+float", "+transforms") * 2)


IMAGE_OPS = ("static_conv", "conv", "float_conv", "depthwise", "pool", "upsample", "mean", "group_norm", "scale")
"""The methods of `ImageMaker`."""


def _image_programs(draw: random.Random, full: bool) -> Iterator[Case]:
    """`k` is the number of input channels, `n` that of outputs, and `rows` the input's width."""

    def case(op: str, format: str = "int8", k: int = 0) -> Case:
        n, k = draw.choice((5, 48, 64, 147)), k or draw.choice((3, 20, 64, 100))
        return Case("program", format, draw.choice((7, 20, 75)), n, k, draw.choice(_DTYPES), program=f"{op}+images")

    for _ in range(12 if full else 1):
        yield from (case(op) for op in IMAGE_OPS[2:] * 2)
        yield from (case("static_conv", format, k) for format in ("int8", "int7") for k in (16, 48, 64, 128))
        yield from (case(op, format, 32) for op in ("static_conv", "conv") for format in ("uint4-g64", "int4", "int8"))


def cases(full: bool = False) -> list[Case]:
    """A representative sample, or with `full` every element at every granularity. Always the same list."""
    draw = random.Random(0)
    found = [
        *_conversions(draw, "quantize", full),
        *_conversions(draw, "dequantize", full),
        *_matmuls(draw, "linear", full),
        *_matmuls(draw, "grouped_gemm", full),
        *_matmuls(draw, "moe", full),
        *_quant_gmms(draw, full),
        *_programs(random.Random(0), full),
        *_convolutions(draw, full),
        *_sub_scaled(draw, full),
        *_image_programs(random.Random(0), full),
    ]
    return list(dict.fromkeys(found))
