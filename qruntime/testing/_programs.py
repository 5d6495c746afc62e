"""The contract of an executor. Its oracle is the torch executor, on the reference backend."""

import random

import torch
from torch import Tensor

from qruntime._dispatch.interface import Backend
from qruntime._dispatch.registry import get_backend, use_backend
from qruntime._program import Batch, Context, KVCache, Program, Span, TorchExecutor, Value
from qruntime._program.passes import keeping_rows
from qruntime.testing._cases import Case
from qruntime.testing._data import Operands
from qruntime.testing._image_cases import ImageMaker
from qruntime.testing._op_cases import VOCABULARY, ProgramMaker

_FEW = (3, 1, 2)  # Each sequence's rows of a second kind.
# An op takes a few hundred fp32 additions in a row, each good to 2**-24. A dozen ops then amplify some.
_FP32_ERROR, _AMPLIFIED_ERROR = 2.0**-16, 2.0**-12


def _input(make: Operands, name: str, value: Value, counts: list[int]) -> Tensor:
    rows = sum(counts)
    match name.split()[0]:
        case "ids":
            return make.integers(0, VOCABULARY - 1, rows, value.width)
        case "positions":
            return make.integers(0, 300, rows, value.width)
        case "index":
            return make.integers(-1, max(_FEW), rows, value.width)
        case "mask":
            return make.uniform(0, 1, rows, 1) < 0.8
        case "ahead":  # Blocks of five tokens that see each other.
            return torch.cat([torch.minimum(4 - torch.arange(n) % 5, n - 1 - torch.arange(n)) for n in counts])[:, None]
    return make.normal(rows, value.width)


def _contexts(make: Operands, program: Program, executor: TorchExecutor) -> list[Context]:
    """The first two sequences share theirs, as beams do. The third's is shorter than its queries are many."""
    store, contexts = executor.new_store(dict.fromkeys(program.context_states, torch.float32), program.device), []
    for past in [store.blank(length, 0) for length in (150, 3)]:
        for state in store.states:
            assert isinstance(state, KVCache)
            both = (make.normal(past.length, state.heads, dim) for dim in (state.key_dim, state.value_dim))
            store.memories[state].write(past.tables[0], 0, *(x.to(program.device) for x in both))
        contexts.append(Context(store, past.tables[0], past.length))
    return [contexts[0], *contexts]


def run_steps(case: Case, program: Program, executor: TorchExecutor, keeps_rows: bool) -> list[Tensor]:
    """The outputs of a ragged prefill and of later steps, between which sequences are rolled back and forked."""
    make, draw = Operands(case), random.Random(case.rows)
    dtype = case.out_dtype or torch.float32
    store = executor.new_store(
        {s: dtype if isinstance(s, KVCache) else torch.float32 for s in program.states}, program.device
    )
    run = executor.bind(keeping_rows(program, ("last",)) if keeps_rows else program)
    pasts, results = [store.empty] * 3, list[Tensor]()
    for counts in ([case.rows, 1, case.rows // 2], [1, 1, 1], [5, 2, 3], [1, 1, 1]):
        spans = [Span(past, n, draw.randint(0, n), min(n, 2)) for past, n in zip(pasts, counts, strict=True)]
        batch, pasts = store.plan(spans)
        more = {"few": _FEW, "joint": tuple(map(sum, zip(_FEW, counts, strict=True)))}
        batch.counts = {**batch.counts, **more}
        batch.totals |= {rows: sum(each) for rows, each in more.items()}
        if program.context_states:
            batch.attend_to(_contexts(make, program, executor))
        outputs = run({n: _input(make, n, v, counts).to(program.device) for n, v in program.inputs.items()}, batch)
        last, kept = outputs["last"].cpu(), [span.kept for span in spans]
        last = (
            last
            if keeps_rows
            else torch.cat([rows[len(rows) - n :] for rows, n in zip(last.split(counts), kept, strict=True)])
        )
        results += last.float(), outputs["other"].cpu().float()
        pasts = [store.truncated(pasts[0], pasts[0].length - 1), pasts[0], pasts[2]]
    return results


def _run_once(case: Case, program: Program, executor: TorchExecutor) -> dict[str, Tensor]:
    make, batch = Operands(case), Batch({rows: (count,) for rows, count in program.fixed_counts.items()})
    inputs = {name: make.normal(batch.totals[x.rows], x.width).to(program.device) for name, x in program.inputs.items()}
    return {name: y.cpu() for name, y in executor.bind(program)(inputs, batch).items()}


def _errors(found: Tensor, expected: Tensor) -> Tensor:
    return (found - expected).norm(dim=1) / (expected.norm(dim=1) + expected.shape[1] ** 0.5 / 8)


def _check_images(case: Case, program: Program, executor: TorchExecutor) -> None:
    found, reference = _run_once(case, program, executor), get_backend("reference")
    with use_backend(reference):
        expected = _run_once(case, ImageMaker(case, reference, torch.device("cpu")).make(), TorchExecutor())
    for name, right in expected.items():
        ours = found[name]
        assert (ours.shape, ours.dtype) == (right.shape, right.dtype), f"the {name} are {ours.dtype} {ours.shape}"
        if right.dtype == torch.int8:  # A value near a tie may go either way.
            apart = (ours.int() - right.int()).abs()
            assert apart.max() <= 1 and apart.sum() <= 1 + apart.numel() / 500, f"{apart.count_nonzero()} codes differ"
        else:
            assert (error := _errors(ours, right).max()) <= _FP32_ERROR, f"a pixel is off by {error:.2g}"


def check_program(case: Case, backend: Backend, device: torch.device) -> str | None:
    """Raises AssertionError if the executor is wrong. Returns its reason if it declines."""
    if backend.executor is None:
        return f"the {backend.name} backend has no executor"
    has_images = bool(case.program and case.program.endswith("+images"))
    program, reference = (
        (ImageMaker if has_images else ProgramMaker)(case, backend, device).make(),
        get_backend("reference"),
    )
    if reason := backend.executor.why_not(program):
        return str(reason)
    if has_images:
        _check_images(case, program, backend.executor)
        return None
    found = run_steps(case, program, backend.executor, keeps_rows=True)
    with use_backend(reference):
        oracle = ProgramMaker(case, reference, torch.device("cpu")).make()
        expected = run_steps(case, oracle, TorchExecutor(), keeps_rows=False)
    bound = _AMPLIFIED_ERROR if case.program and case.program.startswith("random") else _FP32_ERROR
    for step, (ours, right) in enumerate(zip(found, expected, strict=True)):
        assert ours.shape == right.shape, f"an output of step {step // 2} is {ours.shape}, and not {right.shape}"
    errors = torch.cat(list(map(_errors, found, expected)))
    # Where a value is rounded after it was computed, one near a tie may go either way, which moves it by a step.
    is_rounded_twice = case.input_format and case.program and ("moe" in case.program or "transforms" in case.program)
    assert errors.max() <= (1 / 8 if is_rounded_twice else bound), f"a row is off by {errors.max():.2g}"
    assert errors.quantile(0.9) <= bound, f"a tenth of the rows are off by over {errors.quantile(0.9):.2g}"
    return None
