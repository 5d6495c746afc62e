"""Decode steps, captured once for each bucket of rows.

Every input of a step, and its batch, is copied to a fixed address first. What cannot be captured, such as experts on
the CPU, runs between two graphs.
"""

import functools
import itertools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from qruntime._dispatch.first_run import is_out_of_memory, raised
from qruntime._program.batch import KEPT, TOKENS, Batch
from qruntime._program.device.first_contact import TOLERANCE, FirstContact, distance
from qruntime._program.device.fusion import Fusion, Tensors, whole
from qruntime._program.device.graphs import Record, new_recorder
from qruntime._program.device.references import without_padding
from qruntime._program.device.schedule import Schedule
from qruntime._program.device.step import LONGEST_DRAFT, Step, table_width
from qruntime._program.program import Program, Value
from qruntime._program.row_ops import KeepRowsOp
from qruntime._program.store import Store
from qruntime._program.weight_ops import LinearOp, MoeOp

_MOST_ROWS = 128
_EAGER_STEPS = 2
"""They compile and try the kernels. And a size that does not come again, such as a short prompt's, costs no capture."""
_SPARE_PAGES, _SPARE_SLOTS = 64, 4
"""The store gets this much room before a first capture. It moves if it has to grow, and the graphs then go stale."""
_NO_BATCH = Batch({})


def is_decode_step(batch: Batch) -> bool:
    return 0 < batch.totals[TOKENS] <= _MOST_ROWS and max(batch.counts[TOKENS]) <= LONGEST_DRAFT


def _is_disturbed_by_padding(program: Program) -> bool:
    return any(isinstance(n.op, LinearOp | MoeOp) and n.op.rowwise_inputs is None for n in program.nodes)


def _make_room(store: Store) -> None:
    try:
        store.reserve(lambda window: _SPARE_PAGES, _SPARE_SLOTS)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise


class _Bucket:
    """The steps of one number of rows and one width of block tables."""

    def __init__(self, schedule: Schedule, rows: int, width: int) -> None:
        program = schedule.program
        self.schedule, self.step = schedule, Step(_NO_BATCH, program.device, rows, width)
        self.inputs = {
            x: torch.zeros(rows, x.width, dtype=x.dtype, device=program.device) for x in program.inputs.values()
        }
        self.eager_steps = 0
        self.replays: list[Callable[[], object]] = []
        self.outputs: Tensors = {}
        """Those that the replays write."""
        self._chosen: list[Fusion] = []

    def run_eagerly(self) -> Tensors:
        tensors, chosen = dict(self.inputs), list[Fusion]()
        for index, fusion in enumerate(self._chosen or self.schedule.choices(self.step, tensors)):
            chosen.append(fusion if fusion.is_capturable or self._chosen else without_padding(fusion))
            self.schedule.advance(index, chosen[-1].run, self.step, tensors)
        self._chosen = chosen
        self.eager_steps += 1
        return tensors

    def capture(self, record: Record) -> tuple[list[Callable[[], object]], Tensors]:
        """It also runs the step. That does no harm, since a step never changes the states that it starts from."""
        tensors, replays, step = dict(self.inputs), list[Callable[[], object]](), self.step
        step.shared.clear()

        def launch(piece: list[tuple[int, Fusion]]) -> None:
            for index, fusion in piece:
                self.schedule.advance(index, fusion.run, step, tensors)

        for is_capturable, group in itertools.groupby(enumerate(self._chosen), lambda pair: pair[1].is_capturable):
            if is_capturable:
                replays.append(record(functools.partial(launch, list(group))))
                replays[-1]()
                continue
            for index, fusion in group:
                replays.append(functools.partial(fusion.run, step, {x: tensors[x] for x in fusion.inputs}))
                launch([(index, fusion)])
        return replays, tensors


class DecodeSteps:
    """For one program, all of whose values have a row for each token. Hold the store's lock."""

    def __init__(self, schedule: Schedule, least_width: int, first_contact: FirstContact) -> None:
        self._schedule, self._least_width, self._first_contact = schedule, least_width, first_contact
        self._pads = not _is_disturbed_by_padding(schedule.program)
        self._may_capture = True
        self._buckets: dict[tuple[int, int], _Bucket] = {}
        self._record: Record | None = None
        """Kept only beside a graph of its own, since torch refuses a pool whose graphs have all been freed."""
        self._store: Store | None = None
        """The one that the graphs run on. Holding it keeps its memory, and so the graphs, for the next call."""
        self._described: object = None

    def run(self, inputs: Mapping[str, Tensor], batch: Batch, wanted: Mapping[str, Value]) -> dict[str, Tensor]:
        """`wanted` says of each output whether it has all the rows, or only the kept ones."""
        program, real, store = self._schedule.program, batch.totals[TOKENS], batch.store
        assert isinstance(store, Store)
        key = (1 << (real - 1).bit_length() if self._pads else real, table_width(batch, self._least_width))
        if self._store and store.described is not self._described:
            self._forget_graphs()
        if key not in self._buckets:
            self._buckets[key] = _Bucket(self._schedule, *key)
        bucket = self._buckets[key]
        try:
            bucket.step.load(batch)
            for name, value in program.inputs.items():
                bucket.inputs[value][:real] = inputs[name]
            tensors = self._run(bucket, store)
        finally:
            bucket.step.batch = _NO_BATCH  # The batch would keep its pages from being used again.
        outputs = {}
        for name, value in program.outputs.items():
            y = whole(tensors[value][:real])
            y = KeepRowsOp(value).reference(batch, y) if wanted[name].rows == KEPT else y
            outputs[name] = y.to(value.dtype, memory_format=torch.contiguous_format, copy=True)
        return outputs

    def _run(self, bucket: _Bucket, store: Store) -> Tensors:
        if bucket.replays:
            for replay in bucket.replays:
                replay()
            return bucket.outputs
        expected = bucket.run_eagerly()
        is_due = bucket.eager_steps > _EAGER_STEPS and self._may_capture
        if is_due and (record := self._record or new_recorder(store.device)):
            expected = {value: whole(expected[value]).clone() for value in self._schedule.program.outputs.values()}
            self._capture(bucket, record, store, expected)
        return expected

    def _capture(self, bucket: _Bucket, record: Record, store: Store, expected: Tensors) -> None:
        real = bucket.step.batch.totals[TOKENS]
        try:
            if store.described is None:  # Otherwise there are graphs on it, which may be another program's.
                _make_room(store)
                store.described = object()
            self._store, self._described = store, store.described
            replays, outputs = bucket.capture(record)
            error = max([distance(whole(outputs[x])[:real], y[:real]) for x, y in expected.items()], default=0.0)
            verdict = f"was {error:.0%} off" if error > TOLERANCE else None
        except Warning:  # The user's filter has made it an error.
            raise
        except Exception as failure:  # Drivers and vendors' libraries raise every kind.
            verdict = "ran out of memory" if is_out_of_memory(failure) else raised(failure)
        if verdict is None:
            bucket.replays, bucket.outputs, self._record = replays, outputs, record
            return
        self._forget_graphs()
        self._may_capture = False
        self._first_contact.report("graph", verdict, "decode steps are not captured")
        bucket.run_eagerly()  # A bad graph may have spoiled this step's states.

    def _forget_graphs(self) -> None:
        for bucket in self._buckets.values():
            bucket.replays, bucket.outputs = [], {}
        self._record = self._store = None
