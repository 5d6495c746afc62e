"""A module's forward as Dynamo captures it, with programs in place of its graph.

Dynamo follows the Python: it guards what the forward reads, and replays what that writes. Its graph may serve many
shapes. For each, the graph is recorded as ATen operators and lowered.
"""

import builtins
import itertools
import re
import threading
import types
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from qruntime._lowering.aten_rules import lower_graph
from qruntime._lowering.recording import record
from qruntime._lowering.weights import Unsupported
from qruntime._ops.registration import PLAIN_TYPES
from qruntime._optimize.guards import CONTAINERS, PLAIN_VALUES
from qruntime._program import Program, TorchExecutor
from qruntime._tensor.qtensor import QTensor
from qruntime._torch_internals import (
    capture_settings,
    dynamo_errors,
    forgetting,
    is_out_of_graphs,
    without_shape_errors_logged,
)

# Lowering takes as long as some tens of calls. So after the first few shapes, one has to come often to be worth it.
_FIRST_SHAPES, _CALLS_FOR_A_SHAPE, _MOST_SHAPES = 4, 16, 16
# Dynamo makes a graph for each memory format, each axis of size 1 and each grad mode, and by default gives up after 8.
_MOST_GRAPHS = 64

_LAYER = r"(L\['module'\]|module)(\._modules\['[^']*'\])*"
_OWN_TENSOR = re.compile(r"L_module(_dict)?(_modules_\w+)?_(parameters|buffers)_")
_REGISTER = re.compile(_LAYER + r"(\._modules|\._(parameters|buffers)(\['[^']*'\].*)?|\._\w+_hooks(_with_kwargs)?)?")
_STATIC_FORWARD = re.compile(_LAYER + r"\.forward(\.(func|keywords|args|args\[0\]))?")  # No other is let through.
_ATTRIBUTE = re.compile(_LAYER + r"\.(\w+)(\[\d+\])?")
_numbers = itertools.count()


class NotCaptured(Exception):
    """Nothing has run. Unless it `is_certain`, the arguments may be at fault, and not the module's code."""

    def __init__(self, reason: str, is_certain: bool = True) -> None:
        super().__init__(reason)
        self.is_certain = is_certain


class _Traced(BaseException):
    """Ends a trial once Dynamo has its graph."""


def _forward(module: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    result = type(module).forward(module, *arguments, **options)
    if result is None:  # That is how a `Replacement` learns that nothing has run.
        raise ValueError("it returns nothing")
    return result


def _compiled(backend: Callable[..., Any], options: dict[str, Any] | None = None) -> Callable[..., Any]:
    """Dynamo counts its graphs and remembers shapes for each piece of code, so each capture gets its own."""
    code = _forward.__code__.replace(co_name=f"captured_forward_{next(_numbers)}")
    function = torch.compile(
        types.FunctionType(code, {"__name__": __name__, "__builtins__": vars(builtins)}),
        backend=backend,
        fullgraph=True,
        options=options,
    )

    def call(quantized: Sequence[Tensor], *arguments: Any) -> Any:
        with forgetting(quantized), capture_settings(_MOST_GRAPHS):
            try:
                return function(*arguments)
            except dynamo_errors() as error:  # It holds the whole trace, so it must end before that is forgotten.
                cause = str(error).strip().partition("\n")[0]
                cause = f"its calls need more than {_MOST_GRAPHS} graphs" if is_out_of_graphs(error) else cause
        is_certain = not re.search("exception|fake tensor|bind|argument", cause, re.IGNORECASE)
        raise NotCaptured(f"Dynamo cannot capture its forward ({cause})", is_certain)

    return call


def try_capture(module: nn.Module, x: Tensor) -> None:
    """Raises NotCaptured if Dynamo cannot follow the forward on this input. It runs nothing."""

    def stop(graph: fx.GraphModule, inputs: Sequence[Any]) -> None:
        raise _Traced

    quantized = [weight for weight in module.parameters() if isinstance(weight, QTensor)]
    try:
        with torch.no_grad(), without_shape_errors_logged():  # The input's size is a guess.
            _compiled(stop)(quantized, module, (x,), {})
    except _Traced:
        pass


def _unguarded(module: nn.Module, guards: Sequence[Any]) -> list[bool]:
    """Which of Dynamo's guards look at something that `Guards` does not. The thousands of others take a millisecond."""

    def is_covered(guard: Any) -> bool:
        name = re.sub(r"\.__dict__\['(\w+)'\]", r".\1", guard.name)  # As diffusers' models look things up.
        if _STATIC_FORWARD.fullmatch(name):
            return True
        if guard.guard_type == "DUPLICATE_INPUT" or _REGISTER.fullmatch(name):
            return bool(guard.guard_type != "DUPLICATE_INPUT")
        if not (match := _ATTRIBUTE.fullmatch(name)):
            return False
        layer = module.get_submodule(".".join(re.findall(r"_modules\['([^']*)'\]", name)))
        value = vars(layer).get(match[3], layer)
        return type(layer) not in CONTAINERS and all(
            isinstance(each, PLAIN_VALUES) for each in (value if type(value) is tuple else [value])
        )

    return [not is_covered(guard) for guard in guards]


class Plans:
    """The lowered graphs of a module whose tensors stay where they are."""

    def __init__(self, module: nn.Module, executor: TorchExecutor) -> None:
        self.executor, self.tensors = executor, {id(t): t for t in (*module.parameters(), *module.buffers())}
        self.quantized = [t for t in self.tensors.values() if isinstance(t, QTensor)]
        self.codes = {id(t): t for q in self.quantized for t in q._contents.tensors}
        self.functions: dict[object, Callable[..., Any]] = {}
        self.programs: list[Program] = []
        """Those that were made last."""
        self._calls, self._lock = Counter[object](), threading.Lock()

    def make(
        self, key: object, graph: fx.GraphModule, arguments: Sequence[Any], inputs: list[int]
    ) -> Callable[..., Any] | None:
        """None if these shapes have not come often enough."""
        with self._lock:
            if key in self.functions:
                return self.functions[key]
            if len(self._calls) > _MOST_SHAPES * _CALLS_FOR_A_SHAPE:
                self._calls.clear()
            self._calls[key] += 1
            if len(self.functions) >= _FIRST_SHAPES and self._calls[key] < _CALLS_FOR_A_SHAPE:
                return None
            try:
                recorded = record(graph, arguments, inputs)
            except (Unsupported, RuntimeError) as error:  # Not every operator has a form that writes nothing.
                raise NotCaptured(str(error).partition("\n")[0]) from None
            with torch.inference_mode(False), torch.no_grad():
                self.functions[key], self.programs = lower_graph(recorded, self.executor, self.codes)
            del self._calls[key]
            if len(self.functions) > _MOST_SHAPES:
                del self.functions[next(iter(self.functions))]
            return self.functions[key]


class Capture:
    """It holds no part of the module, and is good for as long as that has the same layers, settings and tensors."""

    def __init__(self) -> None:
        # Dynamo keeps its backends for good, so they must lead to nothing that holds weights.
        current = self._current = threading.local()
        self._function = _compiled(
            lambda graph, examples, **_: _graph_runner(graph, examples, current),
            {"guard_filter_fn": lambda guards: _unguarded(current.module(), guards)},
        )

    def __call__(self, module: nn.Module, plans: Plans, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        self._current.module, self._current.plans = weakref.ref(module), weakref.ref(plans)
        return self._function(plans.quantized, module, arguments, options)


def _graph_runner(graph: fx.GraphModule, first: Sequence[Any], current: threading.local) -> Callable[..., Any]:
    """The module's own tensors become constants of the programs. All other arguments are their inputs, or sizes."""
    examples = [node.meta.get("example_value") for node in graph.graph.nodes]
    if any(isinstance(each, Tensor) and each.grad_fn is not None for each in examples):
        return graph.forward
    placeholders = graph.graph.find_nodes(op="placeholder")
    others = [
        index
        for index, node in enumerate(placeholders)
        if not (_OWN_TENSOR.match(str(node.target)) and id(first[index]) in current.plans().tensors)
    ]
    inputs = [index for index in others if isinstance(placeholders[index].meta["example_value"], Tensor)]
    number = next(_numbers)

    def run(*arguments: Any) -> Any:
        plans, given = current.plans(), [arguments[index] for index in inputs]
        if not all(type(x) in PLAIN_TYPES and x.is_cpu and x.layout == torch.strided for x in given):
            return graph.forward(*arguments)
        key = number, *[(x.shape, x.stride()) if isinstance(x := arguments[i], Tensor) else x for i in others]
        function = plans.functions.get(key) or plans.make(key, graph, arguments, inputs)
        return function(*given) if function else graph.forward(*arguments)

    return run
