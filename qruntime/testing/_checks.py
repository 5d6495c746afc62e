"""Run one case through the public API on one backend, and compare with the oracle."""

import dataclasses
import functools
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

import qruntime as qr
from qruntime._dispatch.interface import Backend, Precision, Problem
from qruntime._dispatch.registry import get_backend
from qruntime._dispatch.selection import Explanation, describe
from qruntime._ops.moe import moe_problem
from qruntime._ops.quant_gmm import quant_gmm_problem
from qruntime._quant.format import Format
from qruntime._quant.packed import Encoding
from qruntime._quant.values import Quantized
from qruntime.testing import _oracle as oracle
from qruntime.testing._cases import Case
from qruntime.testing._data import Operands
from qruntime.testing._oracle import Bounded, assert_within

_TOP_K = 2
_ACT_TYPES = {None: 0, "relu": 1, "gelu_tanh": 2, "quick_gelu": 4, "silu": 5}


@dataclass(frozen=True)
class Outcome:
    """`detail` is the kernel that passed, the reason for declining, or what went wrong."""

    status: Literal["passed", "declined", "failed"]
    detail: str


class _NotOfferedError(Exception):
    pass


def _same_bits(a: Tensor, b: Tensor) -> bool:
    as_bytes = (t.cpu().contiguous().view(-1).view(torch.uint8) for t in (a, b))
    return (a.shape, a.dtype) == (b.shape, b.dtype) and torch.equal(*as_bytes)


class _Run:
    """One case on one backend. Each op has the method of its name."""

    def __init__(self, case: Case, backend: Backend, device: torch.device) -> None:
        self.case, self.backend, self.device = case, backend, device
        self.make = Operands(case)
        self.input_format = Format.parse(case.input_format) if case.input_format else None
        self.stack = (case.experts,) if case.experts else ()
        self.kernel = ""

    def placed(self, tensor: Tensor | None) -> Any:
        return None if tensor is None else tensor.to(self.device)

    def packed(self, values: Quantized) -> qr.QTensor:
        """The weight in the backend's layout, which must give back every bit."""
        extras = {name: self.placed(getattr(values, name)) for name in ("offset", "zero_point", "global_scale")}
        codes, scale = self.placed(values.codes), self.placed(values.scale)
        q = qr.QTensor.from_codes(codes, scale, values.format, dtype=self.case.dtype, **extras)
        for name in ("codes", "scale", *extras):
            given = getattr(values, name)
            assert given is None or _same_bits(getattr(q, name), given), f"packing and unpacking changed the {name}"
        return q

    def claim(self, explanation: Explanation) -> Precision:
        """Make sure that it is the backend under test that runs, and not a fallback."""
        if explanation.backend != self.backend.name:
            raise _NotOfferedError(f"{self.case.op} is not offered for this")
        self.kernel = explanation.kernel + (" (rounded inputs)" if explanation.rounds_input else "")
        return explanation.precision

    def compare(self, call: Callable[[], Tensor], expected: Bounded, dtype: torch.dtype) -> None:
        found = call()
        assert found.dtype == dtype, f"expected a {dtype} result, got {found.dtype}"
        assert found.is_contiguous(), "the result is not contiguous"
        assert_within(found, expected.rounded_to(dtype) if dtype.is_floating_point else expected)
        assert _same_bits(found.nan_to_num(), call().nan_to_num()), "the same call gave other bits the second time"

    def quantize(self) -> None:
        case, format = self.case, Format.parse(self.case.format)
        x = self.make.floats(*self.stack, case.n, case.k)
        static = None
        if case.input_mode == "static":
            static = self.make.uniform(1, 3, *format.scale_shape(x.shape)) / format.code_range[1]
        on_device = self.placed(x)
        problem = Problem("quantize", on_device.device, Encoding.default(format), tuple(x.shape), x.dtype, x.dtype)
        self.claim(describe(dataclasses.replace(problem, static_scale=static is not None)))
        q = qr.quantize(on_device, format, scale=self.placed(static))
        parts = (q.codes, q.scale, q.offset, None, q.global_scale)
        found = Quantized(format, *(None if part is None else part.cpu() for part in parts))  # type: ignore[arg-type]
        assert found.scale.dtype == format.scale_dtype, f"the scales are {found.scale.dtype}"
        if format.bits == 8 and format.kind != "uint":
            expected = oracle.exact_values(oracle.quantize_input(x, format, static))[0]
            assert_within(oracle.exact_values(found)[0], Bounded(expected, torch.zeros_like(expected)))
        else:
            _assert_nearest_codes(x.double(), found)

    def dequantize(self) -> None:
        case = self.case
        values = self.make.weight(*self.stack, case.n, case.k)
        q = self.packed(values)
        problem = Problem("dequantize", q.device, q._contents.packed.encoding, tuple(q.shape), case.dtype, case.dtype)
        precision = self.claim(describe(problem))
        exact, size = oracle.exact_values(values)
        self.compare(q.dequantize, Bounded(exact, 3 * precision.operands * size), case.dtype)

    def _input(self) -> tuple[Tensor, dict[str, Any], Bounded]:
        """x, the options that go with it, and the values that the product must use."""
        case, format = self.case, self.input_format
        x = self.make.floats(case.rows, case.k)
        if format is None:
            return self.placed(x), {}, Bounded(x.double(), torch.zeros(x.shape).double())
        static = None
        if case.input_mode == "static":
            static = self.make.uniform(1, 3, *format.scale_shape(x.shape)) / format.code_range[1]
        rounded = oracle.quantize_input(x, format, static)
        exact = Bounded(oracle.exact_values(rounded)[0], torch.zeros(x.shape).double())
        if case.input_mode == "quantized":
            return self.packed(rounded), {}, exact
        return self.placed(x), {"input_format": format, "input_scale": self.placed(static)}, exact

    def _weight_and_bias(self, n: int, k: int) -> tuple[Quantized, Tensor | None]:
        bias = self.make.normal(*self.stack, n).to(self.case.dtype) if self.case.bias else None
        return self.make.weight(*self.stack, n, k), bias

    def _group_list(self) -> tuple[dict[str, Any], Tensor]:
        """The arguments, and each row's expert: E for rows past the last group."""
        sizes = self.make.group_sizes()
        group_list = sizes if self.case.group_list_type else sizes.cumsum(0)
        owners = torch.searchsorted(sizes.cumsum(0), torch.arange(self.case.rows), right=True)
        return {"group_list": self.placed(group_list), "group_list_type": self.case.group_list_type}, owners

    def linear(self) -> None:
        case = self.case
        values, bias = self._weight_and_bias(case.n, case.k)
        x, options, exact_x = self._input()
        grid = values.scale.reshape(()) if values.format.granularity == "tensor" else values.scale
        w, scale = (self.placed(values.codes), self.placed(grid)) if case.plain else (self.packed(values), None)
        precision = self.claim(qr.explain(x, w, scale, out_dtype=case.out_dtype, **options))
        if case.op == "linear":
            function: Callable[..., Tensor] = qr.linear
            expected = oracle.product(exact_x, *oracle.exact_values(values), bias, precision)
        else:
            groups, owners = self._group_list()
            function = functools.partial(qr.grouped_gemm, **groups)
            expected = _grouped_product(exact_x, values, bias, owners, precision)
        call = functools.partial(function, x, w, scale, self.placed(bias), out_dtype=case.out_dtype, **options)
        self.compare(call, expected, case.out_dtype or case.dtype)

    grouped_gemm = linear

    def moe(self) -> None:
        case, activation = self.case, self.case.activation or "silu"
        (first, first_bias), (second, second_bias) = (
            self._weight_and_bias(n, k) for n, k in ((2 * case.n, case.k), (case.k, case.n))
        )
        x, _, exact_x = self._input()
        ids, weights = self.make.routes(_TOP_K), self.make.uniform(0.1, 1, case.rows, _TOP_K).to(case.dtype)
        gate_up, down, routing = self.packed(first), self.packed(second), (self.placed(ids), self.placed(weights))
        biases = {"gate_up_bias": self.placed(first_bias), "down_bias": self.placed(second_bias)}
        options = {**biases, "activation": activation, "input_format": case.input_format}
        stacks = (gate_up._contents.packed, down._contents.packed)
        precision = self.claim(describe(moe_problem(x, *stacks, *routing, **options)))

        owners = ids.flatten()
        rows = Bounded(*(t.repeat_interleave(_TOP_K, 0) for t in (exact_x.value, exact_x.error)))
        hidden = oracle.gate(_grouped_product(rows, first, first_bias, owners, precision), activation, precision)
        hidden = oracle.requantize(hidden, self.input_format) if self.input_format else hidden
        results = _grouped_product(hidden, second, second_bias, owners, precision)
        error = results.error + (_TOP_K + 1) * precision.operands * (results.value.abs() + results.error)
        sums = ((t.view(case.rows, _TOP_K, -1) * weights.double().unsqueeze(-1)).sum(1) for t in (results.value, error))
        self.compare(functools.partial(qr.moe, x, gate_up, down, *routing, **options), Bounded(*sums), case.dtype)

    def quant_gmm(self) -> None:
        case, make, dtype = self.case, self.make, self.case.out_dtype or torch.float16
        x = make.integers(-128, 127, case.rows, case.k).to(torch.int8)
        weight = make.integers(-128, 127, case.experts, case.k, case.n).to(torch.int8)
        scale = make.uniform(0.5, 2, case.experts, case.n) / case.k**0.5 / (64 if dtype == torch.int8 else 4096)
        tokens = make.uniform(0.5, 2, case.rows) if case.input_mode == "dynamic" else None
        bias = make.integers(-50_000, 50_000, case.experts, case.n).int() if case.bias else None
        groups, owners = self._group_list()
        operands = [self.placed(tensor) for tensor in (x, weight, scale)]
        options = {"per_token_scale": self.placed(tokens), "bias": self.placed(bias), **groups}
        options |= {"output_dtype": dtype, "act_type": _ACT_TYPES[case.activation]}
        precision = self.claim(describe(quant_gmm_problem(*operands, **options)))

        expert, inside = owners.clamp(max=case.experts - 1), (owners < case.experts).unsqueeze(1)
        sums = torch.einsum("mk,mkn->mn", x.double(), weight.double()[expert]) + (0 if bias is None else bias[expert])
        y = sums * scale[expert] * (1 if tokens is None else tokens.unsqueeze(1)) * inside
        expected = Bounded(y, 4 * precision.operands * y.abs())
        expected = oracle.activate(expected, case.activation) if case.activation else expected
        if dtype == torch.int8:
            expected = Bounded(expected.value.clamp(-128, 127), expected.error + 0.5)
        self.compare(functools.partial(qr.quant_gmm, *operands, **options), expected, dtype)


def _grouped_product(x: Bounded, w: Quantized, bias: Tensor | None, owners: Tensor, precision: Precision) -> Bounded:
    """Rows whose owner is no expert are exactly zero."""
    exact, size = oracle.exact_values(w)
    value, error = torch.zeros(2, len(owners), exact.shape[1], dtype=torch.float64)
    for expert in range(len(exact)):
        rows = owners == expert
        part = Bounded(x.value[rows], x.error[rows])
        y = oracle.product(part, exact[expert], size[expert], None if bias is None else bias[expert], precision)
        value[rows], error[rows] = y.value, y.error
    return Bounded(value, error)


def _assert_nearest_codes(x: Tensor, found: Quantized) -> None:
    """Whatever range was chosen, each code is the nearest for the stored scale, and the range is no wider than x's."""
    format = found.format
    values, size = oracle.exact_values(found)
    spoiled = oracle.per_element(oracle.block_maximum((~x.isfinite()).double(), format), format, x.shape) > 0
    assert not values[~x.isfinite()].isfinite().any(), "a NaN or Inf became a finite number"
    low, high = (0, 15) if format.table else map(int, format.code_range)
    nearest = torch.full_like(x, torch.inf)
    first, second = (oracle.exact_values(dataclasses.replace(found, codes=torch.full(x.shape, c)))[0] for c in (0, 1))
    for code in range(low, high + 1):
        level = dataclasses.replace(found, codes=torch.full(x.shape, code))
        candidate = oracle.exact_values(level)[0] if format.table else first + code * (second - first)
        nearest = torch.minimum(nearest, (candidate - x).abs())
    allowed = nearest + 8 * oracle.FP32_ROUNDING * (size + x.abs())
    if format.element != "nvfp4":  # Its scales are relative to the whole tensor, so small blocks may vanish.
        absmax = oracle.per_element(oracle.block_maximum(x.abs(), format), format, x.shape)
        # Half the widest gap between levels, as a share of absmax; bf16 scales and offsets stretch it a little.
        half_gap = 0.25 if format.table else (1 if format.kind == "uint" else 0.5) / high
        allowed = torch.minimum(allowed, absmax * half_gap * (1 + 2.0**-5))
    assert_within(values.masked_fill(spoiled, 0), Bounded(x.masked_fill(spoiled, 0), allowed.masked_fill(spoiled, 0)))


def check(case: Case, backend: str | Backend, device: str | torch.device | None = None) -> Outcome:
    """Run one case. A case that a fallback would run counts as declined, never as passed."""
    if not __debug__:
        raise RuntimeError("the contract suite is made of assertions, which python -O removes")
    backend = backend if isinstance(backend, Backend) else get_backend(backend)
    run = _Run(case, backend, torch.device(device or backend.device_type or "cpu"))
    try:
        with qr.use_backend(backend), torch.no_grad():
            getattr(run, case.op)()
    except (qr.BackendError, _NotOfferedError) as reason:
        return Outcome("declined", str(reason))
    except AssertionError as error:
        return Outcome("failed", f"{run.kernel}: {error}" if str(error) else traceback.format_exc())
    except Exception:
        return Outcome("failed", traceback.format_exc())
    return Outcome("passed", run.kernel)
