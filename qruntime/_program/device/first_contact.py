"""Try each variant of a fused kernel once, beside the references of its ops, before a result rests on it."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from qruntime._dispatch.first_run import is_out_of_memory, noise, raised, trials_are_on
from qruntime._dispatch.selection import warn_once
from qruntime._program.batch import KEPT, TOKENS
from qruntime._program.device.fusion import Fusion, Tensors, whole
from qruntime._program.device.step import Step, table_width
from qruntime._program.program import Value, fields_of
from qruntime._program.recurrent import RecurrenceOp
from qruntime._program.row_ops import RouteOp
from qruntime._program.states import KVCache, PagedState
from qruntime._program.store import Span, Store
from qruntime._quant.packed import Packed

_PASTS = (70, 3, 130)
TOLERANCE = 0.08
"""Of a result's norm. The checks look for small faults, and this for gross ones: fp8 inputs explain about 0.03."""


def _signature(thing: Any) -> Hashable:
    """Equal for ops that differ only in their layer."""
    if isinstance(thing, Tensor):
        return thing.shape, thing.dtype
    if isinstance(thing, Packed):
        return thing.shape, thing.encoding
    if dataclasses.is_dataclass(thing) and not isinstance(thing, type):
        return type(thing), *(_signature(field) for name, field in fields_of(thing) if name != "layer")
    result: Hashable = thing
    return result


def distance(found: Tensor, expected: Tensor) -> float:
    """Relative. It is 0 where nothing finite was expected, and so nothing can be said."""
    wrong, right = float((found.float() - expected.float()).norm()), float(expected.float().norm())
    if not wrong or not math.isfinite(right):
        return 0.0
    return wrong / right if right and math.isfinite(wrong) else math.inf


class FirstContact:
    """One backend's verdicts."""

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self._failures: dict[tuple[str, str], str] = {}
        self._verdicts: dict[Hashable, str | None] = {}

    @property
    def failures(self) -> list[str]:
        return list(dict.fromkeys(self._failures.values()))

    def report(self, what: str, verdict: str, instead: str) -> None:
        """Only the first verdict is told, since each shape is off by another amount."""
        failure = self._failures.setdefault((what, instead), f"{self.backend}.{what} {verdict} in its first trial")
        warn_once(failure, f"{instead}: {failure}; please report that")

    def chooser(self, kernel: Fusion, reference: Fusion) -> Callable[[Step, Tensors], Fusion]:
        """A function that says which of the two may run a step."""
        signature, chosen = tuple(_signature(node.op) for node in kernel.nodes), dict[Hashable, Fusion]()

        def choose(step: Step, tensors: Tensors) -> Fusion:
            inputs = [tensors[value] for value in kernel.inputs]
            if not kernel.states and not len(inputs[0]):
                return reference
            if not trials_are_on():
                return kernel
            phases = step.phases if kernel.states else None  # Attention has other code for a prefill.
            variant = (kernel.variant(len(inputs[0])), phases, *[(x.dtype, x.dim()) for x in inputs])
            if variant not in chosen:
                dtypes = [step.memory(state).tensor.dtype for state in kernel.states]
                key = (kernel.name, signature, variant, step.device, *dtypes, bool(dtypes and step.rows))
                if key not in self._verdicts:
                    self._verdicts[key] = _try(kernel, reference, step, tensors)
                if verdict := self._verdicts[key]:
                    names = " and ".join(dict.fromkeys(node.op.name for node in kernel.nodes))
                    self.report(kernel.name, verdict, f"the slow reference is running {names}")
                chosen[variant] = reference if verdict else kernel
            return chosen[variant]

        return choose


def _try(kernel: Fusion, reference: Fusion, step: Step, tensors: Tensors) -> str | None:
    """The model's weights meet random inputs. States are in a store of their own, which a bad kernel may spoil."""
    generator = torch.Generator("cpu").manual_seed(0)
    try:
        inputs = {value: _trial_input(kernel, value, tensors[value], generator) for value in kernel.inputs}
        real = {value: x[: step.batch.totals[TOKENS]] if step.rows else x for value, x in inputs.items()}
        expected = dict(_outcome(reference, step, real, is_padded=False))
        errors = [distance(y[: len(expected[key])], expected[key]) for key, y in _outcome(kernel, step, inputs, True)]
    except Warning:  # The user's filter has made it an error.
        raise
    except Exception as failure:  # Vendors' libraries and compilers raise every kind.
        return None if is_out_of_memory(failure) else raised(failure)
    return f"was {max(errors):.0%} off" if max(errors) > TOLERANCE else None


def _trial_input(kernel: Fusion, value: Value, like: Tensor, generator: torch.Generator) -> Tensor:
    if not like.is_floating_point() or not len(like):
        return like
    x, op = noise(like.shape, like.dtype, like.device, generator), kernel.nodes[-1].op
    if isinstance(op, RouteOp) and x.dim() == 2:  # Tied experts could be chosen either way.
        x = torch.rand(x.shape, generator=generator, device="cpu").argsort(1) / (1 << value.width.bit_length() - 2) - 1
    elif isinstance(op, RecurrenceOp) and value in (op.dt, op.beta):  # With others, the state could grow without end.
        x = x.sigmoid()
    return like.new_empty_strided(like.shape, like.stride()).copy_(x)


def _outcome(fusion: Fusion, step: Step, inputs: Tensors, is_padded: bool) -> Iterator[tuple[Hashable, Tensor]]:
    """Its results, and the states that it leaves."""
    op = fusion.nodes[-1].op
    if not fusion.states:
        results = fusion.run(step, inputs)
        if isinstance(op, RouteOp):  # The order of a token's experts does not matter.
            ids, weights = (results[value] for value in fusion.nodes[-1].outputs)
            is_chosen = ids.unsqueeze(2) == torch.arange(op.logits.width, device=step.device)
            results = {op.logits: is_chosen * weights.float().unsqueeze(2)}
        yield from ((value, whole(y)) for value, y in results.items())
        return
    own = step.batch.store
    assert isinstance(own, Store)
    store = Store({state: own.dtypes[state] for state in fusion.states}, step.device, own.allocate)
    batch, pasts = store.plan(list(_filled_spans(store, step)))
    trial = (
        Step(batch, step.device, step.rows, table_width(batch, step.width or 1))
        if is_padded
        else Step(batch, step.device)
    )
    yield from ((value, whole(y)) for value, y in fusion.run(trial, inputs).items())
    for state, memory in store.memories.items():
        for index, past in enumerate(pasts[: len(_PASTS)]):
            if isinstance(state, KVCache):
                new = range(batch.past[index], past.length)
                yield (state, index), torch.cat(memory.read(batch.tables[0][index], new), 2)
            else:
                yield (state, index), memory.read(past.slot(past.length))


def _filled_spans(store: Store, step: Step) -> Iterator[Span]:
    """With the step's own numbers of tokens, after pasts of noise."""
    generator, counts = torch.Generator("cpu").manual_seed(1), step.batch.counts
    for index, (tokens, kept) in enumerate(zip(counts[TOKENS], counts[KEPT], strict=True)):
        length = _PASTS[index] if index < len(_PASTS) else 0
        past = store.blank(length, 0)
        for state, memory in store.memories.items() if length else ():
            if isinstance(state, KVCache):
                shapes = ((length, state.heads, dim) for dim in (state.key_dim, state.value_dim))
                memory.write(past.tables[0], 0, *(noise(s, torch.float32, step.device, generator) for s in shapes))
            elif not isinstance(state, PagedState):
                memory.write(past.slot(length), noise(state.shape, torch.float32, step.device, generator))
        yield Span(past, tokens, kept)
