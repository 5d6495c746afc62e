"""The executor that the CUDA and Ascend backends fill with their kernels."""

import functools
import threading
import weakref
from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import Tensor

from qruntime._program.batch import KEPT, TOKENS, Batch
from qruntime._program.device.attention import padded_attention
from qruntime._program.device.decode import DecodeSteps, is_decode_step
from qruntime._program.device.first_contact import FirstContact
from qruntime._program.device.fusion import Dataflow, Rule, whole
from qruntime._program.device.graphs import StreamLock, made_current
from qruntime._program.device.schedule import Schedule
from qruntime._program.device.step import Step
from qruntime._program.executor import RunProgram, TorchExecutor
from qruntime._program.passes import on_all_rows
from qruntime._program.program import Program
from qruntime._program.states import State
from qruntime._program.store import Store


class DeviceExecutor(TorchExecutor):
    """An op that none of the rules takes runs its reference."""

    prefill_factor = 4
    least_table_width = 512
    """In pages. A sequence that outgrows its block table has its steps captured again, with one twice as wide."""
    store_class = Store

    def __init__(self, backend: str, rules: Sequence[Rule]) -> None:
        self.name, self.rules = f"{backend}_program", (*rules, padded_attention)
        self.first_contact = FirstContact(backend)
        self._stores: weakref.WeakValueDictionary[Hashable, Store] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    @property
    def failures(self) -> Sequence[str]:
        return self.first_contact.failures

    def new_store(self, dtypes: Mapping[State, torch.dtype], device: torch.device) -> Store:
        """All callers share one, since graphs hold its addresses."""
        key = (*dtypes.items(), device)
        with self._lock:
            if (store := self._stores.get(key)) is None:
                store = self._stores[key] = self.store_class(dtypes, device, self.allocate)
                store.lock = StreamLock(device)
        return store

    def bind(self, program: Program) -> RunProgram:
        values = (*program.inputs.values(), *(value for node in program.nodes for value in node.outputs))
        may_decode = bool(program.states) and all(value.rows in (TOKENS, KEPT) for value in values)

        @functools.cache
        def schedule(dtypes: tuple[torch.dtype, ...], is_decode: bool) -> Schedule:
            by_state = dict(zip(program.states, dtypes, strict=True))
            flow = Dataflow(on_all_rows(program) if is_decode else program, by_state, is_decode)
            return Schedule(flow, self.rules, self.first_contact)

        @functools.cache
        def decode_steps(dtypes: tuple[torch.dtype, ...]) -> DecodeSteps:
            return DecodeSteps(schedule(dtypes, True), self.least_table_width, self.first_contact)

        def run(inputs: Mapping[str, Tensor], batch: Batch) -> dict[str, Tensor]:
            program.check_call(inputs, batch)
            store = batch.store if program.states and isinstance(batch.store, Store) else None
            dtypes = tuple(store.dtypes.values()) if store else ()
            # A step's buffers outlive the mode that they were made in.
            with made_current(program.device), torch.inference_mode(False), torch.no_grad():
                if store and may_decode and is_decode_step(batch):
                    with store.lock:
                        return decode_steps(dtypes).run(inputs, batch, program.outputs)
                tensors = {value: inputs[name] for name, value in program.inputs.items()}
                schedule(dtypes, False).run(Step(batch, program.device), tensors)
                return {name: whole(tensors[x], x.dtype).contiguous() for name, x in program.outputs.items()}

        return run
