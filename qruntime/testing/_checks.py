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
from qruntime._dispatch.convolution import Finish
from qruntime._dispatch.interface import Backend, Precision, Problem
from qruntime._dispatch.registry import get_backend
from qruntime._dispatch.selection import Explanation, describe
from qruntime._ops.conv import conv_kernel, conv_problem, in_memory_order
from qruntime._ops.convert import move
from qruntime._ops.moe import moe_problem
from qruntime._ops.quant_gmm import quant_gmm_problem
from qruntime._quant.format import Format
from qruntime._quant.packed import Encoding
from qruntime._quant.values import Quantized
from qruntime._tensor.qtensor import wrap
from qruntime._torch_internals import tree_map_only
from qruntime.testing import _exact as exact
from qruntime.testing import _oracle as oracle
from qruntime.testing._bounds import Bounded, assert_result, assert_within
from qruntime.testing._cases import Case
from qruntime.testing._conv import convolved
from qruntime.testing._data import Operands, SubScaled
from qruntime.testing._programs import check_program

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
    """One case on one backend, with random operands. Each op has the method of its name."""

    operands = Operands

    def __init__(self, case: Case, backend: Backend, device: torch.device) -> None:
        self.case, self.backend, self.device = case, backend, device
        self.make = self.operands(case)
        self.input_format = Format.parse(case.input_format) if case.input_format else None
        self.stack = (case.experts,) if case.experts else ()
        self.kernel, self.precision = "", Precision()

    def placed(self, tensor: Tensor | None) -> Any:
        return None if tensor is None else tensor.to(self.device)

    def packed(self, values: Quantized) -> qr.QTensor:
        """The weight in the backend's layout, which must give back every bit."""
        extras = {name: self.placed(getattr(values, name)) for name in ("offset", "zero_point", "global_scale")}
        codes, scale = self.placed(values.codes), self.placed(values.scale)
        if not isinstance(values, SubScaled):
            q = qr.QTensor.from_codes(codes, scale, values.format, dtype=self.case.dtype, **extras)
        elif self.backend.sub_scales:
            q = wrap(move(values.packed, self.device), self.case.dtype)
        else:
            raise _NotOfferedError("it takes no sub-scales")
        for name in ("codes", "scale", *extras):
            given = getattr(values, name)
            assert given is None or _same_bits(getattr(q, name), given), f"packing and unpacking changed the {name}"
        return q

    def claim(self, explanation: Explanation) -> None:
        """Make sure that it is the backend under test that runs, and not a fallback. Note what it declares."""
        if explanation.backend != self.backend.name:
            raise _NotOfferedError(f"{self.case.op} is not offered for this")
        self.kernel = explanation.kernel + (" (rounded inputs)" if explanation.rounds_input else "")
        self.precision = explanation.precision
        if explanation.rounds_input and self.input_format and self.case.input_mode != "quantized":
            shape = (self.case.rows, self.case.k)  # The core has the `quantize` op round x, so its leeway counts.
            quantizer = self._describe_quantize(self.input_format, shape).precision
            self.precision = dataclasses.replace(
                self.precision,
                scale_ulps=max(self.precision.scale_ulps, quantizer.scale_ulps),
                tie_width=max(self.precision.tie_width, quantizer.tie_width),
            )

    def _describe_quantize(self, format: Format, shape: tuple[int, ...]) -> Explanation:
        device, dtype = torch.empty(0, device=self.device).device, self.case.dtype
        static = self.case.input_mode == "static"
        return describe(Problem("quantize", device, Encoding.default(format), shape, dtype, dtype, static_scale=static))

    def compare(self, call: Callable[[], Tensor], expected: Bounded, dtype: torch.dtype) -> None:
        found = call()
        assert_result(found, expected, dtype)
        assert _same_bits(found.nan_to_num(), call().nan_to_num()), "the same call gave other bits the second time"

    def conv(self) -> None:
        case, conv, format = self.case, self.case.convolution, self.input_format
        assert conv is not None and format is not None
        values, bias = self.make.weight(case.n, conv.taps * case.k), self.make.bias(case.n)
        size = (*[5] * (len(conv.kernel) - 1), case.rows)
        x = in_memory_order(self.make.floats(2, *size, conv.groups * case.k).movedim(-1, 1), case.k % 32 == 0)
        finish = Finish(channels_last=case.n % 2 == 0)
        if case.activation:
            scale, shift, mean = self.make.floats(3, case.n)
            residual = self.make.floats(2, *conv.output_size(size), case.n).movedim(-1, 1)
            finish = Finish(finish.channels_last, (scale, shift, mean, scale.square(), 0.1), residual, case.activation)
        w, own_x = self.packed(values)._contents.packed, self.placed(x)
        problem = conv_problem(x.shape, x.dtype, own_x.device, w, self.placed(bias), format.name, conv)
        self.claim(describe(problem))
        run, own_finish = conv_kernel(problem), tree_map_only(Tensor, self.placed, finish)
        assert run is not None

        def call() -> Tensor:
            y: Tensor = run(own_x, w, self.placed(bias), own_finish)
            assert y.data_ptr() == in_memory_order(y, finish.channels_last).data_ptr(), "the result lies otherwise"
            return y.movedim(1, -1).flatten(0, -2).contiguous()

        self.compare(call, convolved(x, oracle.weight(values), bias, format, conv, finish, self.precision), case.dtype)

    def program(self) -> None:
        self.kernel = self.backend.executor.name if self.backend.executor else ""
        if reason := check_program(self.case, self.backend, torch.empty(0, device=self.device).device):
            raise _NotOfferedError(reason)

    def quantize(self) -> None:
        case, format = self.case, Format.parse(self.case.format)
        x = self.make.floats(*self.stack, case.n, case.k)
        static = self.make.input_scale(format, x.shape)
        self.claim(self._describe_quantize(format, tuple(x.shape)))
        q = qr.quantize(self.placed(x), format, scale=self.placed(static))
        parts = (q.codes, q.scale, q.offset, None, q.global_scale)
        found = Quantized(format, *(None if part is None else part.cpu() for part in parts))  # type: ignore[arg-type]
        assert found.scale.dtype == format.scale_dtype, f"the scales are {found.scale.dtype}"
        if format.bits == 8 and format.kind != "uint":
            assert_within(oracle.weight(found).value, oracle.rounded_input(x, format, static, self.precision))
        else:
            _assert_nearest_codes(x.double(), found)

    def dequantize(self) -> None:
        case = self.case
        values = self.make.weight(*self.stack, case.n, case.k)
        q = self.packed(values)
        problem = Problem("dequantize", q.device, q._contents.packed.encoding, tuple(q.shape), case.dtype, case.dtype)
        self.claim(describe(problem))
        self.compare(q.dequantize, oracle.dequantized(oracle.weight(values), self.precision), case.dtype)

    def _group_list(self) -> tuple[dict[str, Any], Tensor]:
        """The arguments, and each row's expert: E for rows past the last group."""
        sizes = self.make.group_sizes()
        group_list = sizes if self.case.group_list_type else sizes.cumsum(0)
        owners = torch.searchsorted(sizes.cumsum(0), torch.arange(self.case.rows), right=True)
        return {"group_list": self.placed(group_list), "group_list_type": self.case.group_list_type}, owners

    def linear(self) -> None:
        case, format = self.case, self.input_format
        values, bias = self.make.weight(*self.stack, case.n, case.k), self.make.bias(*self.stack, case.n)
        floats = self.make.inputs()
        static = self.make.input_scale(format, floats.shape) if format else None
        codes = oracle.quantize_input(floats, format, static) if format and case.input_mode == "quantized" else None
        x = self.packed(codes) if codes else self.placed(floats)
        options: dict[str, Any] = {"out_dtype": case.out_dtype}
        if format and not codes:
            options |= {"input_format": format, "input_scale": self.placed(static)}
        grid = values.scale.reshape(()) if values.format.granularity == "tensor" else values.scale
        w, scale = (self.placed(values.codes), self.placed(grid)) if case.plain else (self.packed(values), None)
        self.claim(qr.explain(x, w, scale, **options))

        rows = oracle.rounded_input(floats, format, static, Precision() if codes else self.precision)
        if case.op == "linear":
            function: Callable[..., Tensor] = qr.linear
            expected = oracle.matmul(rows, oracle.weight(values), bias, self.precision)
        else:
            groups, owners = self._group_list()
            function = functools.partial(qr.grouped_gemm, **groups)
            expected = oracle.grouped_matmul(rows, oracle.weight(values), bias, owners, self.precision)
        call = functools.partial(function, x, w, scale, self.placed(bias), **options)
        self.compare(call, expected, case.out_dtype or case.dtype)

    grouped_gemm = linear

    def moe(self) -> None:
        case, make, activation = self.case, self.make, self.case.activation or "silu"
        first, first_bias = make.gate_up()
        second, second_bias = make.weight(case.experts, case.k, case.n), make.bias(case.experts, case.k)
        floats, ids, weights = make.inputs(), make.routes(_TOP_K), make.route_weights(_TOP_K)
        x, routing = self.placed(floats), (self.placed(ids), self.placed(weights))
        gate_up, down = self.packed(first), self.packed(second)
        biases = {"gate_up_bias": self.placed(first_bias), "down_bias": self.placed(second_bias)}
        options = {**biases, "activation": activation, "input_format": case.input_format}
        self.claim(describe(moe_problem(x, gate_up._contents.packed, down._contents.packed, *routing, **options)))

        operands = (floats, oracle.weight(first), oracle.weight(second), ids, weights, first_bias, second_bias)
        expected = oracle.moe(*operands, activation, self.input_format, self.precision)
        self.compare(functools.partial(qr.moe, x, gate_up, down, *routing, **options), expected, case.dtype)

    def quant_gmm(self) -> None:
        case, dtype = self.case, self.case.out_dtype or torch.float16
        x, codes, scale, tokens, bias = self.make.quant_gmm()
        groups, owners = self._group_list()
        operands = [self.placed(tensor) for tensor in (x, codes, scale)]
        options = {"per_token_scale": self.placed(tokens), "bias": self.placed(bias), **groups}
        options |= {"output_dtype": dtype, "act_type": _ACT_TYPES[case.activation]}
        self.claim(describe(quant_gmm_problem(*operands, **options)))

        expected = oracle.quant_gmm(x, codes, scale, tokens, bias, owners, case.activation, dtype, self.precision)
        self.compare(functools.partial(qr.quant_gmm, *operands, **options), expected, dtype)


class _ExactRun(_Run):
    """The same case on operands that leave nothing to round, so that the kernel's precision allows it nothing."""

    operands = exact.ExactOperands

    def claim(self, explanation: Explanation) -> None:
        super().claim(explanation)
        self.kernel, self.precision = f"{self.kernel}, on exact operands", Precision()

    def compare(self, call: Callable[[], Tensor], expected: Bounded, dtype: torch.dtype) -> None:
        assert_within(call(), Bounded.within(expected.value, exact.TOLERANCE))


def _assert_nearest_codes(x: Tensor, found: Quantized) -> None:
    """Whatever range was chosen, each code is the nearest for the stored scale, and the range is no wider than x's."""
    format = found.format
    values, _, size = oracle.weight(found)
    spoiled = oracle.per_element(oracle.block_maximum((~x.isfinite()).double(), format), format, x.shape) > 0
    assert not values[~x.isfinite()].isfinite().any(), "a NaN or Inf became a finite number"
    low, high = (0, 15) if format.table else map(int, format.code_range)
    nearest = torch.full_like(x, torch.inf)
    first, second = (oracle.weight(dataclasses.replace(found, codes=torch.full(x.shape, c))).value for c in (0, 1))
    for code in range(low, high + 1):
        level = dataclasses.replace(found, codes=torch.full(x.shape, code))
        candidate = oracle.weight(level).value if format.table else first + code * (second - first)
        nearest = torch.minimum(nearest, (candidate - x).abs())
    allowed = nearest + 8 * oracle.FP32_ROUNDING * (size + x.abs())
    if not format.has_global_scale:  # Its scales are relative to the whole tensor, so small blocks may vanish.
        absmax = oracle.per_element(oracle.block_maximum(x.abs(), format), format, x.shape)
        # Half the widest gap between levels, as a share of absmax; bf16 scales and offsets stretch it a little.
        half_gap = 0.25 if format.table else (1 if format.kind == "uint" else 0.5) / high
        allowed = torch.minimum(allowed, absmax * half_gap * (1 + 2.0**-5))
    assert_within(values.masked_fill(spoiled, 0), Bounded.within(x, allowed).map(lambda t: t.masked_fill(spoiled, 0)))


def check(case: Case, backend: str | Backend, device: str | torch.device | None = None) -> Outcome:
    """Run one case. A case that a fallback would run counts as declined, never as passed."""
    if not __debug__:
        raise RuntimeError("the contract suite is made of assertions, which python -O removes")
    backend = backend if isinstance(backend, Backend) else get_backend(backend)
    run = first = _Run(case, backend, torch.device(device or backend.device_type or "cpu"))
    try:
        with qr.use_backend(backend), torch.no_grad():
            getattr(run, case.op)()
            if exact.is_needed(case, run.precision):
                run = _ExactRun(case, backend, run.device)
                getattr(run, case.op)()
    except (qr.BackendError, _NotOfferedError) as reason:
        return Outcome("declined", str(reason))
    except AssertionError as error:
        return Outcome("failed", f"{run.kernel}: {error}" if str(error) else traceback.format_exc())
    except Exception:
        return Outcome("failed", traceback.format_exc())
    return Outcome("passed", first.kernel)
