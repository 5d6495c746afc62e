"""Try each compiled variant of an unproven kernel once, beside the reference, before a user's result rests on it."""

import math
import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qruntime._dispatch.interface import Backend, Kernel, Problem, Run
from qruntime._dispatch.layouts import part_specs, relayout
from qruntime._dispatch.registry import thread_choice
from qruntime._quant.packed import CANONICAL, Packed

_FEWEST_VALUES = 16
"""Fewer results may all be near zero by chance, where a relative error says nothing."""
_NOISE_PERIOD = 65521
"""A prime, so that no two rows of a trial's input are alike."""
_MOST_SHAPES = 4096
_VERDICTS: dict[tuple[Backend, str, Problem, Hashable], str | None] = {}
"""Of each variant that has been tried: how it failed, or None if it passed."""


def trials_are_on() -> bool:
    """`use_backend` asks for the backend's own results, as the contract suite must."""
    return not thread_choice.backend and os.environ.get("QRUNTIME_FIRST_RUN_CHECK") != "0"


def is_out_of_memory(error: Exception) -> bool:
    """torch-npu 2.9 raises a plain RuntimeError for it."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "out of memory" in str(error)


def raised(error: Exception) -> str:
    """A verdict. Triton's errors quote the kernel's source first, so the last line counts too."""
    lines = str(error).strip().splitlines()
    return f"raised {type(error).__name__} ({' ... '.join(dict.fromkeys(lines[:1] + lines[-1:]))[:300]})"


def failure_of(backend: Backend, kernel: Kernel, problem: Problem, rows: int | None) -> str | None:
    """How the variant for so many rows, or without `rows` any variant, failed its trial, with or without a bias."""
    wanted = (backend, kernel.name, replace(_kind(problem), bias_dtype=None))
    for (owner, name, kind, variant), verdict in list(_VERDICTS.items()):
        is_same = verdict and (owner, name, replace(kind, bias_dtype=None)) == wanted
        if is_same and (rows is None or variant == kernel.variant(problem, rows)):
            return f"it {verdict} in its first trial"
    return None


def _kind(problem: Problem) -> Problem:
    """Each batch of activations is another quantize problem, for the same compiled kernel."""
    return replace(problem, shape=problem.shape[-1:]) if problem.op == "quantize" else problem


class FirstRunCheck:
    """Stands in for a bound kernel, and sends each call to it or, where it failed its trial, to the reference."""

    def __init__(
        self, backend: Backend, kernel: Kernel, problem: Problem, reference: Run, warn: Callable[[str], None]
    ) -> None:
        self._backend, self._kernel, self._problem, self._warn = backend, kernel, problem, warn
        self._run, self._canonical_reference = kernel.bind(problem), reference
        self._by_shape: dict[Sequence[int], Run] = {}

    def run(self, x: Any, *others: Any) -> Any:
        try:
            run = self._by_shape[x.shape]
        except (KeyError, TypeError):  # Symbolic sizes cannot be hashed.
            run = self._choose(x, others)
        return run(x, *others)

    def _choose(self, x: Any, others: Sequence[Any]) -> Run:
        data = x.parts[0] if isinstance(x, Packed) else x
        if type(data) not in (Tensor, torch.nn.Parameter) or data.is_meta:
            return self._run
        problem, rows = self._problem, math.prod(x.shape[:-1])
        key = (self._backend, self._kernel.name, _kind(problem), self._variant(rows, others))
        if key not in _VERDICTS:
            assert self._backend.can_wait is not None
            if not self._backend.can_wait(problem.device):
                return self._run
            _VERDICTS[key] = self._try(x, others, rows)
        if verdict := _VERDICTS[key]:
            name = f"{self._backend.name}.{self._kernel.name}"
            self._warn(f"{name} {verdict} in its first trial with {problem.format}; please report that")
        if len(self._by_shape) >= _MOST_SHAPES:
            self._by_shape.clear()
        run = self._by_shape[x.shape] = self._reference if verdict else self._run
        return run

    def _variant(self, rows: int, others: Sequence[Any]) -> Hashable:
        top_k = others[2].shape[1] if self._problem.op == "moe" else 1
        return self._kernel.variant(self._problem, rows * top_k)

    def _reference(self, x: Any, *others: Any) -> Any:
        if self._problem.op == "linear" and x.dim() != 2:  # See `Kernel.ignores_shapes`.
            return self._reference(x.view(-1, x.shape[-1]), *others).view(*x.shape[:-1], -1)
        return self._canonical_reference(*(_canonical(a) if isinstance(a, Packed) else a for a in (x, *others)))

    def _reference_on_host(self, *arguments: Any) -> Any:
        return self._reference(*map(_on_host, arguments))

    @torch.no_grad()
    def _try(self, x: Any, others: Sequence[Any], rows: int) -> str | None:
        """The call's own weights meet random inputs, since a first call is often a warm-up on zeros."""
        problem, shape = self._problem, x.shape
        if problem.op not in ("quantize", "dequantize"):
            variant = self._variant(rows, others)
            odd_counts = (2**power - 1 for power in range(2, rows.bit_length()))
            rows = next((count for count in odd_counts if self._variant(count, others) == variant), rows)
            shape, others = (rows, shape[-1]), _for_first_rows(problem, others, rows)
        verdict = None
        # The reference on the device is as unproven as the kernel, so the CPU has the last word.
        for reference in (self._reference, self._reference_on_host):
            try:
                error = self._error(x, shape, others, reference)
            except Warning:  # The user's filter has made it an error.
                raise
            except Exception as failure:  # Vendors' libraries and compilers raise every kind.
                if is_out_of_memory(failure):  # A model that only just fits must still run.
                    return verdict
                verdict = raised(failure)
            else:
                if error is None:
                    return None
                verdict = f"was {error:.0%} off"
        return verdict

    def _error(self, x: Any, shape: Sequence[int], others: Sequence[Any], reference: Run) -> float | None:
        """How far the kernel is from the reference, or None if it is near enough."""
        generator, dtype = torch.Generator("cpu").manual_seed(0), self._problem.out_dtype
        wrong = right = values = 0.0
        while values < _FEWEST_VALUES:
            trial = x if isinstance(x, Packed) else noise(shape, x.dtype, x.device, generator)
            found, expected = (_values(run(trial, *others)) for run in (self._run, reference))
            difference = found.to(expected.device) - expected
            wrong, right = math.hypot(wrong, difference.norm()), math.hypot(right, expected.norm())
            values += expected.numel()
        smallest = torch.finfo(dtype).tiny if dtype.is_floating_point else 0.25
        if not math.isfinite(right) or wrong <= self._tolerance() * right + smallest * math.sqrt(values):
            return None
        return wrong / right if right and math.isfinite(wrong) else math.inf

    def _tolerance(self) -> float:
        """Of the whole result's norm. The contract suite looks for small faults, and this for gross ones."""
        problem, precision = self._problem, self._kernel.precision(self._problem)
        result = torch.finfo(problem.out_dtype).eps / 2 if problem.out_dtype.is_floating_point else 0.0
        terms = precision.sum_length or max(problem.shape[-2:])
        # Values that are rounded to 8 bits in mid-call may fall on either side of a step.
        rounds_again = problem.op == "quantize" or (problem.op == "moe" and problem.input_format is not None)
        return (
            3 * (precision.operands + result) + 2 * precision.sums * math.sqrt(terms) + (0.06 if rounds_again else 2e-3)
        )


def _for_first_rows(problem: Problem, others: Sequence[Any], rows: int) -> list[Any]:
    """The arguments after x, as `Kernel` lists them. Every row is routed, and static scales suit the noise."""
    others = list(others)
    if problem.op == "moe":
        top_k = others[2].shape[1]
        slots = torch.arange(rows * top_k, device=problem.device).view(rows, top_k)
        others[2:4] = slots % problem.shape[0], 1 / (slots % top_k + 2).float()
        return others
    if others[2] is not None:
        shape = problem.input_format.scale_shape((rows, problem.shape[-1])) if problem.input_format else (rows,)
        steps = torch.arange(math.prod(shape), device=problem.device).view(shape)
        others[2] = (steps % 3 + 3).float() / 128
    if problem.op != "linear":
        ends = torch.arange(problem.shape[0] + 1, device=problem.device) * rows // problem.shape[0]
        others[-1] = (ends[1:] - ends[:-1]) if problem.group_list_type == 1 else ends[1:].clone()
    return others


def noise(shape: Sequence[int], dtype: torch.dtype, device: torch.device, generator: torch.Generator) -> Tensor:
    count = math.prod(shape)
    period = torch.randn(min(count, _NOISE_PERIOD), generator=generator, dtype=torch.float32, device="cpu")
    period = (period * 24).clamp(-127, 127) if dtype.itemsize == 1 else period
    # As bytes, since few devices copy 8-bit floats.
    repeated = period.to(dtype).view(torch.uint8).to(device).repeat(-(-count // len(period)))
    return repeated[: count * dtype.itemsize].view(dtype).view(tuple(shape))


def _on_host(argument: Tensor | Packed | None) -> Tensor | Packed | None:
    if isinstance(argument, Packed):
        return Packed(argument.encoding, argument.shape, tuple(part.cpu() for part in argument.parts))
    return None if argument is None else argument.cpu()


def _canonical(w: Packed) -> Packed:
    w = relayout(w, CANONICAL)
    specs = part_specs(w.encoding, w.shape)
    return Packed(w.encoding, w.shape, tuple(part.view(size) for part, (size, _) in zip(w.parts, specs, strict=True)))


def _values(result: Tensor | Packed) -> Tensor:
    return result.to_quantized().values() if isinstance(result, Packed) else result.float()
