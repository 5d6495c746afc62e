"""CUDA's and Ascend's graphs, on the CPU.

Like the real ones, a graph replays the recorded launches on the recorded memory, with every host value frozen. While it
records, it refuses whatever reads the device or brings data from the host.
"""

import contextlib
import functools
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from qruntime._program.device import decode, graphs
from qruntime._torch_internals import is_composite
from qruntime.backend import IMPLEMENTATIONS

_REFUSED = ("_local_scalar_dense", "nonzero", "lift_fresh", "equal", "is_nonzero", "masked_select")
_LAUNCH_NOTHING = ("empty", "new_empty", "empty_like", "_unsafe_view", "scalar_tensor", "get_npu_format")


def _run_into(op, arguments, options, recorded):
    for old, new in zip(tree_leaves(recorded), tree_leaves(op(*arguments, **options)), strict=True):
        if isinstance(old, torch.Tensor) and old is not new:
            old.copy_(new)


def _tolist(tensor):
    """No mode sees it. With none active, the caller is the CPU model of a vendor's operator."""
    if torch._C._len_torch_dispatch_stack():
        raise RuntimeError("tolist is not permitted when a stream is capturing")
    return torch._C.TensorBase.tolist(tensor)


class Graph(TorchDispatchMode):
    recording = None

    def __init__(self, made):
        super().__init__()
        self.names, self.launches, self.replays, self.stack = [], [], 0, contextlib.ExitStack()
        made.append(self)

    def capture_begin(self, pool, capture_error_mode):
        assert Graph.recording is None and capture_error_mode == "thread_local"
        self.stack.enter_context(mock.patch.object(Graph, "recording", self))
        self.stack.enter_context(mock.patch.object(torch.Tensor, "tolist", _tolist))
        self.stack.enter_context(mock.patch.object(torch.Tensor, "is_cpu", False))  # Ops check indices only there.
        self.stack.enter_context(self)

    def capture_end(self):
        self.stack.close()

    def replay(self):
        self.replays += 1
        for launch in self.launches:
            launch()

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        name, options = op.overloadpacket.__name__, options or {}
        if op in IMPLEMENTATIONS or is_composite(op):
            with self:
                return IMPLEMENTATIONS.get(op, op.decompose)(*arguments, **options)
        if name in _REFUSED:
            raise RuntimeError(f"{name} is not permitted when a stream is capturing")
        result = op(*arguments, **options)
        if not (op.is_view or name in _LAUNCH_NOTHING):
            self.names.append(name)
            self.launches.append(functools.partial(_run_into, op, arguments, options, result))
        return result


def _recorded(run):
    def launch(kernel, *arguments, **options):
        again = functools.partial(run, kernel, *arguments, **options)
        if graph := Graph.recording:
            graph.names.append(kernel.fn.__name__)
            graph.launches.append(again)
        with _disable_current_modes():
            return again()

    return launch


@contextlib.contextmanager
def stand_in_graphs(kernel_class=None):
    """Yields the list of the graphs that are made. They also record the launches of Triton's `kernel_class`."""
    made = []
    members = {
        "Graph": functools.partial(Graph, made),
        "graph_pool_handle": object,
        "empty_cache": lambda: None,
        "device": contextlib.nullcontext,
        "is_current_stream_capturing": lambda: Graph.recording is not None,
    }
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.multiple(torch.cpu, create=True, **members))
        patches.enter_context(mock.patch.dict(graphs._GRAPH_CLASSES, cpu="Graph"))
        if kernel_class:
            patches.enter_context(mock.patch.object(kernel_class, "run", _recorded(kernel_class.run)))
        yield made


class _Trace(TorchDispatchMode):
    """Moves the driver's `launches` in between torch's operators. Temporaries are numbered, and other memory is not."""

    def __init__(self, launches):
        super().__init__()
        self.launches, self.entries, self.temporaries = launches, [], []
        launches.clear()

    def located(self, value):
        if isinstance(value, torch.Tensor):
            return self.located(value.data_ptr()), value.shape, value.stride()
        for index, memory in enumerate(self.temporaries if isinstance(value, int) else ()):
            if 0 <= value - memory.data_ptr() < memory.nbytes():
                return index, value - memory.data_ptr()
        return value

    def take_launches(self):
        self.entries += [(one.kernel.name, one.grid, *map(self.located, one.parameters)) for one in self.launches]
        self.launches.clear()

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        name, options = op.overloadpacket.__name__, options or {}
        if op in IMPLEMENTATIONS or is_composite(op):
            with self:
                return IMPLEMENTATIONS.get(op, op.decompose)(*arguments, **options)
        self.take_launches()
        result, given = op(*arguments, **options), tree_leaves((arguments, options))
        if not (op.is_view or op._schema.is_mutable or name == "_unsafe_view"):
            self.temporaries += [x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        if not (op.is_view or name in _LAUNCH_NOTHING):
            self.entries.append((name, *map(self.located, given)))
        return result


@contextlib.contextmanager
def traced_steps(launches=None):
    """Yields a list that gains, for each decode step, all that a graph of it would hold. Nothing is captured."""
    traces, run_eagerly = [], decode._Bucket.run_eagerly

    def traced(bucket):
        with _Trace([] if launches is None else launches) as trace:
            results = run_eagerly(bucket)
        trace.take_launches()
        traces.append(trace.entries)
        return results

    with mock.patch.object(decode._Bucket, "run_eagerly", traced):
        yield traces
