"""Choose the kernel for a problem, and the layout for a weight."""

import functools
import itertools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch

from qruntime._dispatch.first_run import FirstRunCheck, failure_of, trials_are_on
from qruntime._dispatch.interface import Backend, Kernel, Op, Precision, Problem, Run, Unavailable
from qruntime._dispatch.registry import environment_choice, get_backend, installed_backends, thread_choice
from qruntime._errors import BackendError, FallbackWarning
from qruntime._quant.format import Format
from qruntime._quant.packed import CANONICAL, Encoding, Shape
from qruntime._quant.values import FLOAT_DTYPES

T = TypeVar("T")

_CACHE_SIZE = 4096
_USUAL_INPUTS = tuple(itertools.product((None, Format("int8"), Format("float8_e4m3fn")), FLOAT_DTYPES))
_warned: dict[str, object] = {}


def warn_once(cause: str, message: str) -> None:
    claim = object()
    if _warned.setdefault(cause, claim) is claim:  # Atomic, so only one of several threads warns.
        try:
            warnings.warn(message, FallbackWarning, stacklevel=2)
        except FallbackWarning:  # Made an error by the user's filter, it has to stop every such call.
            del _warned[cause]
            raise


@dataclass
class Choice:
    """A kernel, and the problem as that kernel will see it: in its layout, and maybe with the input left in float."""

    backend: Backend
    kernel: Kernel | None
    """None for a moe that runs as two of the backend's grouped matmuls."""
    problem: Problem
    declined: dict[str, str] = field(default_factory=dict)
    fallback_cause: str | None = None

    @functools.cached_property
    def run(self) -> Run:
        assert self.kernel is not None
        if self.fallback_cause:
            self._warn(self.fallback_cause)
        if self.backend.can_wait and trials_are_on():
            reference = _choose(self.problem, get_backend("reference"))
            return FirstRunCheck(self.backend, self.kernel, self.problem, reference.run, reference._warn).run
        return self.kernel.bind(self.problem)

    def _warn(self, cause: str) -> None:
        warn_once(cause, f"{self.problem.op} is running on the slow {self.backend.name} backend: {cause}")


@dataclass(frozen=True)
class Explanation:
    """Which kernel runs a call, and why each one before it declined."""

    backend: str
    kernel: str
    declined: dict[str, str]
    rounds_input: bool
    """Whether x is rounded through its format and then multiplied in float."""
    precision: Precision

    def __str__(self) -> str:
        rounding = ", on inputs rounded through their format" if self.rounds_input else ""
        reasons = "".join(f"\n  {kernel} declined: {reason}" for kernel, reason in self.declined.items())
        return f"{self.backend}: {self.kernel}{rounding}{reasons}"


def _cached(function: Callable[..., T]) -> Callable[..., T]:
    cached = functools.lru_cache(maxsize=_CACHE_SIZE)(function)

    def call(*arguments: object) -> T:
        try:
            return cached(*arguments)
        except TypeError:  # Symbolic sizes cannot be hashed.
            return function(*arguments)

    call.cache_clear = cached.cache_clear  # type: ignore[attr-defined]
    return call


def _backends(device_type: str | None) -> list[Backend]:
    found = (b for b in installed_backends().values() if isinstance(b, Backend) and b.device_type == device_type)
    return sorted(found, key=lambda backend: -backend.priority)


def backend_for(device: torch.device) -> Backend | None:
    """The one that is asked first about this device's tensors."""
    return thread_choice.backend or environment_choice() or next(iter(_backends(device.type)), None)


def _as_packed_by(backend: Backend, problem: Problem) -> Problem:
    def placed(encoding: Encoding, shape: Shape) -> Encoding:
        name = backend.layout_for(encoding.in_layout(CANONICAL), shape, problem.device)
        stays = (
            encoding.layout == CANONICAL
            and problem.op != "conv"
            and any(x.name == name and x.is_optional(encoding) for x in backend.layouts)
        )
        return encoding if stays else encoding.in_layout(name)

    if problem.op in ("quantize", "quant_gmm"):
        return problem
    if problem.down_encoding and problem.down_shape:
        problem = replace(problem, down_encoding=placed(problem.down_encoding, problem.down_shape))
    return replace(problem, encoding=placed(problem.encoding, problem.shape))


def _matmuls_of(moe: Problem) -> tuple[Problem, Problem]:
    assert moe.down_encoding is not None and moe.down_shape is not None
    first = replace(moe, op="grouped_gemm", activation=None, down_encoding=None, down_shape=None)
    return first, replace(first, encoding=moe.down_encoding, shape=moe.down_shape)


def _ask(backend: Backend, problem: Problem, declined: dict[str, str]) -> Choice | None:
    """The backend's first kernel that takes the problem, or a simpler problem that the core can reduce it to."""
    if not (backend.takes(problem.encoding) and backend.takes(problem.down_encoding or problem.encoding)):
        declined[backend.name] = "it takes no sub-scales"
        return None
    problem = _as_packed_by(backend, problem)
    variants = [problem]
    if problem.input_format and problem.op not in ("moe", "conv"):
        halves = [dtype for dtype in (problem.x_dtype, problem.out_dtype) if dtype.itemsize == 2]
        dtype = halves[0] if backend.half_inputs and halves else torch.float32
        variants.append(replace(problem, x_dtype=dtype, input_format=None, static_scale=False))
    for variant in variants:
        for kernel in backend.kernels:
            if kernel.op == problem.op and kernel.offers(variant):
                reason = kernel.why_not(variant)
                if reason is None:
                    return Choice(backend, kernel, variant, declined)
                declined[f"{backend.name}.{kernel.name}"] = reason
    if problem.op == "moe" and all(_ask(backend, matmul, declined) for matmul in _matmuls_of(problem)):
        return Choice(backend, None, problem, declined)
    return None


@_cached
def _choose(problem: Problem, forced: Backend | None) -> Choice:
    device = problem.device.type
    if forced and forced.device_type not in (None, device):
        raise BackendError(f"the backend {forced.name!r} runs on {forced.device_type}, but the tensors are on {device}")
    declined: dict[str, str] = {}
    backends = [forced] if forced else _backends(device)
    for backend in backends:
        if choice := _ask(backend, problem, declined):
            return choice
    if not backends:
        missing = (b for b in installed_backends().values() if isinstance(b, Unavailable) and b.device_type == device)
        declined = {b.name: b.reason for b in missing if problem.op not in ("quantize", "dequantize")}
    cause = "; ".join(f"{kernel}: {reason}" for kernel, reason in declined.items())
    if forced and declined:
        raise BackendError(f"the backend {forced.name!r} cannot run {problem.op} for {problem.format}: {cause}")
    for backend in _backends(None):
        if choice := _ask(backend, problem, declined):
            return replace(choice, fallback_cause=cause or None)
    raise BackendError(f"no backend can run {problem.op} on {device}; `qruntime doctor` shows what is installed")


def choose(problem: Problem) -> Choice:
    return _choose(problem, thread_choice.backend or environment_choice())


def rotating_kernel(problem: Problem, rotation: int, down_rotation: int = 0) -> Run | None:
    """The chosen kernel, bound to rotate its inputs too. None if it cannot."""
    choice, rotated = choose(problem), replace(problem, rotation=rotation, down_rotation=down_rotation)
    kernel = choice.kernel
    if not (kernel and kernel.rotates and choice.problem == problem):
        return None
    offered = (k for k in choice.backend.kernels if k.op == problem.op and k.rotates and k.offers(rotated))
    return next((k.bind(rotated) for k in offered if k.why_not(rotated) is None), None)


def describe(problem: Problem, rows: int | None = None) -> Explanation:
    """`rows` (for moe, tokens times k) tells which of a kernel's variants is meant, since each has its own trial."""
    choice = choose(problem)
    if choice.kernel is None:
        first, second = (describe(each, rows) for each in _matmuls_of(problem))
        first = second if second.backend != choice.backend.name else first
        precision = max(first.precision, second.precision, key=lambda p: (p.operands, p.sums))
        names = ("operands", "scale_ulps", "tie_width")
        precision = replace(precision, **{n: max(getattr(e.precision, n) for e in (first, second)) for n in names})
        # The values between the two matmuls have x's dtype where the backend wants 16-bit inputs.
        between = torch.finfo(problem.x_dtype).eps / 2 if choice.backend.half_inputs else 0.0
        return replace(first, precision=replace(precision, operands=max(precision.operands, between)))
    if trials_are_on() and (failure := failure_of(choice.backend, choice.kernel, choice.problem, rows)):
        declined = choice.declined | {f"{choice.backend.name}.{choice.kernel.name}": failure}
        choice = replace(_choose(choice.problem, get_backend("reference")), declined=declined)
    assert choice.kernel is not None
    precision = choice.kernel.precision(choice.problem)
    rounds_input = choice.problem.input_format != problem.input_format
    if rounds_input:
        precision = replace(precision, operands=max(precision.operands, torch.finfo(choice.problem.x_dtype).eps / 2))
    return Explanation(choice.backend.name, choice.kernel.name, dict(choice.declined), rounds_input, precision)


@_cached
def _owner_layout(encoding: Encoding, shape: Shape, device: torch.device, forced: Backend | None) -> str:
    backends = [forced] if forced and forced.device_type in (None, device.type) else _backends(device.type)
    op: Op = "linear" if len(shape) == 2 else "grouped_gemm"
    probes = [Problem(op, device, encoding, shape, dtype, dtype, inputs) for inputs, dtype in _USUAL_INPUTS]
    for backend in backends:
        if backend is backends[-1] or any(_ask(backend, probe, {}) for probe in probes):
            return backend.layout_for(encoding, shape, device)
    return CANONICAL


def preferred_layout(encoding: Encoding, shape: Shape, device: torch.device) -> str:
    """The layout of the backend that will multiply by this weight."""
    if len(shape) not in (2, 3):
        return CANONICAL
    # A weight made under `use_backend("reference")` outlives that block, so it is still packed for its device.
    forced = thread_choice.backend
    if forced is None or forced.device_type != device.type:
        forced = environment_choice()
    return _owner_layout(encoding.in_layout(CANONICAL), shape, device, forced)
