"""A model's whole program, and the smaller ones that are bound for each kind of call."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from qruntime._dispatch.selection import backend_for
from qruntime._lowering.graph import Expr, Graph
from qruntime._lowering.weights import Unsupported, Weights
from qruntime._optimize.guards import Reliance
from qruntime._optimize.unaltered import check_library_code, check_no_hooks, reached_functions
from qruntime._program import Program, ProgramError, RunProgram, TorchExecutor
from qruntime._program.passes import extract, keeping_rows

RESULT = "result"
"""The output that is the logits, or the last hidden state."""
_MOST_VARIANTS = 32
_RECORDINGS = ("output_attentions", "output_router_logits")
# transformers' attention functions and decorators read these from the keywords that a forward passes on.
_PASSED_ON = ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx", "is_causal", "position_bias", "softcap", "debug_io")


def hidden_name(index: int) -> str:
    return f"hidden_states.{index}"


def forced_name(index: int) -> str:
    """The argument with which the self-check gives a layer its input."""
    return f"forced.{index}"


class Variant(NamedTuple):
    """A kind of call."""

    given: tuple[str, ...] = ()
    """The arguments that it has, among those that replace a value, and the optional inputs."""
    hidden_states: tuple[int, ...] = ()
    keeps_rows: bool = False
    """Whether the result has only the kept rows."""


def new_graph(model: nn.Module, like: torch.Tensor) -> Graph:
    """For a model whose dtype and device are those of `like`."""
    backend = backend_for(like.device)
    if backend is None or backend.executor is None or backend.device_type is None:
        raise Unsupported(f"the {backend.name if backend else 'reference'} backend has no native path")
    check_no_hooks(model)
    check_library_code(model)
    return Graph(Weights(model, backend, like.device), like.dtype)


@contextlib.contextmanager
def building() -> Iterator[None]:
    """A builder names the layers of one release of transformers, which another may have renamed."""
    try:
        yield
    except ProgramError as error:
        raise Unsupported(f"the sizes of its layers do not fit each other ({error})") from error
    except AttributeError as error:
        if not (isinstance(error.obj, nn.Module) or type(error.obj).__name__.endswith("Config") or error.obj is None):
            raise
        raise Unsupported(f"its layers are not laid out as expected ({error})") from error


class Lowered:
    """It shares the model's memory, and holds its layers, but not the model itself."""

    def __init__(self, graph: Graph, result: Expr, optional: tuple[str, ...], **more_outputs: Expr) -> None:
        self.program = graph.program(**{RESULT: result}, **more_outputs)
        self.executor: TorchExecutor = graph.weights.backend.executor
        if reason := self.executor.why_not(self.program):
            raise Unsupported(reason)
        self.dtype, self.device = self.program.dtype, self.program.device
        self.hidden_states, self.host_inputs = graph.hidden_states, graph.host_inputs
        self.arguments = graph.arguments | {forced_name(i): value for i, value in enumerate(graph.hidden_states)}
        self.optional = tuple(name for name in (*optional, *graph.optional) if name in self.program.inputs)
        self.layer_names = [graph.names[layer] for layer in graph.layers]
        self.reliance = Reliance(graph.stateful_modules, graph.weights.copied)
        self._bound: dict[Variant, tuple[Program, RunProgram]] = {}

    def bound(self, variant: Variant) -> tuple[Program, RunProgram]:
        if (found := self._bound.get(variant)) is None:
            outputs = {**self.program.outputs, **{hidden_name(i): self.hidden_states[i] for i in variant.hidden_states}}
            fed = {name: self.arguments[name] for name in variant.given if name in self.arguments}
            omitted = tuple(name for name in self.optional if name not in variant.given)
            program = extract(self.program, outputs, fed, omitted, shows_originals=forced_name(0) in fed)
            program = keeping_rows(program, (RESULT,)) if variant.keeps_rows else program
            if len(self._bound) >= _MOST_VARIANTS:
                self._bound.clear()
            found = self._bound[variant] = program, self.executor.bind(program)
        return found


class Arguments:
    """Sorts out the keywords of a transformers model's forward."""

    def __init__(self, model: Any, handled: set[str], states: int) -> None:
        self.handled = handled | {"return_dict", "output_hidden_states", "tie_last_hidden_states"}
        self.config, self.states, self.ties_last_state = model.config, states, True
        self.recorded = tuple(name for name in _RECORDINGS if getattr(model.config, name, False))
        self.hidden_by_default, self.return_dict = model.config.output_hidden_states, model.config.return_dict
        kinds = (parameter.kind for parameter in inspect.signature(type(model).forward).parameters.values())
        self.takes_any = inspect.Parameter.VAR_KEYWORD in kinds
        self.meaningful = {*_PASSED_ON, *_RECORDINGS}
        """Every keyword that the model's code could read: its parameters, and its strings."""
        for cls in {type(module) for module in model.modules()}:
            for _, function, _ in reached_functions(cls):
                if code := getattr(inspect.unwrap(function), "__code__", None):
                    self.meaningful.update(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
                    self.meaningful.update(text for text in code.co_consts if isinstance(text, str))

    def check(self, options: dict[str, Any]) -> None:
        """Raise Unsupported for an argument that the program lacks, unless the model's own forward ignores it too."""
        for name in options.keys() - self.handled:
            is_off = options[name] is None or (options[name] is False and name.startswith(("output_", "return_")))
            if not is_off and (name in self.meaningful or not self.takes_any):
                raise Unsupported(f"the call has the argument {name}")
        for name in self.recorded:
            if name not in options:
                raise Unsupported(f"its config has {name} on")

    def hidden_states(self, options: dict[str, Any]) -> tuple[int, ...]:
        """Those that the call asks for."""
        wanted = options.get("output_hidden_states", self.hidden_by_default)
        if not wanted or wanted is True:
            return tuple(range(self.states)) if wanted else ()
        indices = [wanted] if isinstance(wanted, int) else wanted
        return tuple(sorted({i % self.states for i in indices if -self.states <= i < self.states}))

    def ties(self, options: dict[str, Any]) -> bool:
        """Whether the last of the hidden states is shown after the final norm."""
        choices = options.get("tie_last_hidden_states"), getattr(self.config, "tie_last_hidden_states", None)
        return next((choice for choice in choices if choice is not None), self.ties_last_state)

    def listed(self, found: dict[int, Any], last_hidden_state: Any, options: dict[str, Any]) -> tuple[Any, ...]:
        """An encoder's `hidden_states`, from those that the call asked for."""
        if self.states - 1 in found and self.ties(options):
            found = found | {self.states - 1: last_hidden_state}
        return tuple(map(found.get, range(self.states)))

    def returned(self, output: Any, options: dict[str, Any]) -> Any:
        wants_dict = options.get("return_dict")
        return output if (self.return_dict if wants_dict is None else wants_dict) else output.to_tuple()
