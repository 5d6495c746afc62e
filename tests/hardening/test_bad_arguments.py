"""Spoil one argument of a good call at a time. The call works, or raises ValueError or TypeError; it never crashes."""

import warnings

import numpy as np
import pytest
import torch

import qruntime as qr
from qruntime._ops.registration import as_arguments

JUNK = (None, True, -1, 0, 2**70, 1.5, float("nan"), "", "junk", b"int8", [], [1.0], {}, object(), np.ones(3))
JUNK += (1e300, torch.float64, torch.int32, torch.bool)


def spoilt_tensors(tensor):
    yield from (tensor.to("meta"), tensor[None], tensor[:0], tensor[..., :0], tensor[..., :-1], tensor[:-1])
    yield from (tensor.flatten(), tensor.flatten()[0], torch.cat([tensor, tensor]))
    plain = tensor.dequantize() if isinstance(tensor, qr.QTensor) else tensor
    dtypes = (torch.float64, torch.float16, torch.int64, torch.uint8, torch.bool, torch.complex64, torch.float8_e5m2)
    yield from (plain.float().to(dtype) for dtype in dtypes)
    yield from (plain, plain.float().to_sparse(), qr.quantize(plain.float(), "int8"))
    if tensor.dim() > 1:
        yield tensor.mT


def spoilt(value):
    yield from JUNK
    if isinstance(value, torch.Tensor):
        yield from spoilt_tensors(value)
    elif isinstance(value, str):
        yield from (value.replace("4", "8"), value.replace("g32", "g16"), value.replace("bfloat16", "float32"))
        yield from (value + "x", value.rpartition(":")[0] + ":canonical", "uint4", "int8-b2x2")
    elif isinstance(value, tuple):
        yield from (value[1:], value[:-1], value * 2, value[::-1])
        for index, item in enumerate(value):
            others = spoilt_tensors(item) if isinstance(item, torch.Tensor) else (-1, 0, item + 1, item * 64, 2**62)
            yield from ((*value[:index], other, *value[index + 1 :]) for other in others)


def surprises(function, arguments, expected):
    function(**arguments)
    found = []
    for name, good in arguments.items():
        for bad in spoilt(good):
            try:
                with warnings.catch_warnings(action="ignore"):
                    function(**arguments | {name: bad})
            except Exception as error:
                if not expected(error):
                    shown = f"{type(bad).__name__}{tuple(bad.shape)} {bad.dtype}" if torch.is_tensor(bad) else bad
                    found.append(f"{name}={shown!r:.70}: {type(error).__name__}: {error!s:.100}")
    return found


def operands():
    x, codes = torch.randn(5, 64), torch.randint(-9, 9, (2, 24, 64), dtype=torch.int8)
    w, stack, down = (qr.quantize(torch.randn(shape), "uint4-g32") for shape in ((24, 64), (2, 24, 64), (2, 64, 12)))
    groups = {"group_list": torch.tensor([2, 5]), "group_list_type": 0}
    routes = {"topk_ids": torch.randint(2, (5, 2)), "topk_weights": torch.rand(5, 2)}
    routes |= {"gate_up_bias": torch.randn(2, 24), "down_bias": torch.randn(2, 64)}
    return x, codes, w, stack, down, groups, routes


def public_calls():
    x, codes, w, stack, down, groups, routes = operands()
    options = {"input_format": "int8", "out_dtype": torch.float32}
    static = {**options, "input_scale": torch.ones(5, 1)}
    moe = {"x": x, "gate_up": stack, "down": down, **routes, "activation": "silu", "input_format": "int8"}
    plain = {"x": x, "w": codes[0], "scale": torch.ones(24), "bias": torch.ones(24)}
    from_codes = {"codes": w.codes, "scale": w.scale, "format": "uint4-g32", "dtype": torch.float32}
    quant_gmm = {"x": x.to(torch.int8), "weight": codes.mT, "scale": torch.ones(2, 24), **groups, "act_type": 1}
    quant_gmm |= {"per_token_scale": torch.ones(5), "bias": torch.ones(2, 24).int(), "output_dtype": torch.float16}
    return {
        "quantize": (qr.quantize, {"x": x, "format": "int4-g32", "scale": torch.ones(5, 2)}),
        "dequantize": (qr.dequantize, {"q": w, "dtype": torch.float16}),
        "from_codes": (qr.QTensor.from_codes, {**from_codes, "offset": w.offset, "global_scale": None}),
        "from_codes with zero points": (qr.QTensor.from_codes, {**from_codes, "zero_point": torch.ones(24, 2).int()}),
        "linear": (qr.linear, {"x": x, "w": w, "scale": None, "bias": torch.ones(24), **options}),
        "plain linear": (qr.linear, {**plain, **options}),
        "static linear": (qr.linear, {**plain, **static}),
        "explain": (qr.explain, {"x": x, "w": w, "scale": None, **static}),
        "grouped_gemm": (qr.grouped_gemm, {"x": x, "w": stack, "bias": torch.ones(2, 24), **groups, **static}),
        "plain grouped_gemm": (qr.grouped_gemm, {"x": x, "w": codes, "scale": torch.ones(2, 24), **groups}),
        "moe": (qr.moe, moe),
        "unfused moe": (qr.moe, moe | {"activation": lambda rows: rows[:, :12]}),
        "quant_gmm": (qr.quant_gmm, quant_gmm),
    }


def op_calls():
    x, codes, w, stack, down, groups, routes = operands()
    w, stack, down = (as_arguments(q._contents.packed) for q in (w, stack, down))
    inputs = ("int8", torch.ones(5, 1), torch.float32)
    scales = (torch.ones(2, 24), torch.ones(5), torch.ones(2, 24).int())
    return {
        "packed_quantize": (x, "int4-g32:float32:::canonical", torch.ones(5, 2)),
        "packed_dequantize": (*w, torch.float32),
        "packed_select": (*w, torch.tensor([3, 0])),
        "repack": (*w, "canonical"),
        "packed_linear": (x, *w, torch.ones(24), *inputs),
        "packed_grouped_gemm": (x, *stack, torch.ones(2, 24), *inputs, *groups.values()),
        "packed_moe": (x, *stack, *down, *routes.values(), "silu", "int8"),
        "quant_gmm": (x.to(torch.int8), codes.mT, *scales, *groups.values(), torch.float16, 1),
    }


PUBLIC = ["quantize", "dequantize", "from_codes", "from_codes with zero points", "linear", "plain linear"]
PUBLIC += ["static linear", "explain", "grouped_gemm", "plain grouped_gemm", "moe", "unfused moe", "quant_gmm"]
OPS = ["packed_quantize", "packed_dequantize", "packed_select", "repack", "packed_linear", "packed_grouped_gemm"]
OPS += ["packed_moe", "quant_gmm"]


@pytest.mark.parametrize("name", PUBLIC)
def test_public_functions(name):
    found = surprises(*public_calls()[name], lambda error: isinstance(error, ValueError | TypeError))
    assert not found, "\n".join(found)


@pytest.mark.parametrize("name", OPS)
def test_ops_called_directly(name):
    """Exported programs call these. torch itself raises a RuntimeError for what does not fit the schema."""
    op = getattr(torch.ops.qruntime, name).default
    arguments = dict(zip((argument.name for argument in op._schema.arguments), op_calls()[name], strict=True))

    def is_refusal(error):
        # torch lets None stand for a required tensor, and the op's first look at it stops the call.
        is_none = isinstance(error, AttributeError) and "'NoneType' object" in str(error)
        return is_none or isinstance(error, ValueError | TypeError | RuntimeError)

    found = surprises(op, arguments, is_refusal)
    assert not found, "\n".join(found)
