"""Record what a module does with one tensor, as a graph whose nodes are torch's own layers and functions.

`torch.fx.symbolic_trace` patches every module of the process meanwhile. This runs on a twin of the module instead.
"""

import functools
import weakref
from typing import Any

from torch import fx, nn

from qruntime._lowering.weights import Unsupported
from qruntime._optimize.guards import Guards
from qruntime._optimize.replacement import twin_of

_MOST_BRANCHES = 8


class OtherBranch(Exception):
    """A graph has met an input for which the module's code goes another way."""


def expect(condition: Any, outcome: bool) -> None:
    if bool(condition) != outcome:
        raise OtherBranch


class _Recorder(fx.proxy.GraphAppendingTracer):
    def __init__(self, outcomes: list[bool]) -> None:
        super().__init__(fx.Graph())
        self.outcomes, self.branches = outcomes, 0
        self.proxies: list[weakref.ref[fx.Proxy]] = []

    def proxy(self, node: fx.Node) -> fx.Proxy:
        self.proxies.append(weakref.ref(proxy := super().proxy(node)))
        return proxy

    def to_bool(self, condition: fx.Proxy) -> bool:
        """Conditions are taken to be false, as checks of the input mostly are, until that leads to an error."""
        if self.branches == _MOST_BRANCHES:
            raise Unsupported("its forward has too many branches")
        self.outcomes += [False] * (self.branches == len(self.outcomes))
        outcome, self.branches = self.outcomes[self.branches], self.branches + 1
        self.create_proxy("call_function", expect, (condition, outcome), {})
        return outcome

    def call_layer(self, name: str, *arguments: Any, **options: Any) -> fx.Proxy:
        return self.create_proxy("call_module", name, arguments, options)


def _is_leaf(module: nn.Module) -> bool:
    return type(module).__module__.startswith(("torch.nn.", "qruntime.")) and not isinstance(module, nn.Sequential)


def _record(module: nn.Module, outcomes: list[bool]) -> fx.Graph:
    twin, recorder = twin_of(module), _Recorder(outcomes)
    for name, layer in twin.named_modules():
        if name and (_is_leaf(layer) or type(layer).__module__ == "transformers.activations"):
            layer.forward = functools.partial(recorder.call_layer, name)
    guards = Guards(twin)
    recorder.graph.output(twin.forward(recorder.create_proxy("placeholder", "x", (), {})).node)
    if not guards.hold(twin) or any(proxy() is not None for proxy in recorder.proxies):
        raise Unsupported("its forward keeps something")
    return recorder.graph


def trace(module: nn.Module) -> fx.Graph:
    """Raises Unsupported unless the forward takes one tensor, returns one, and does nothing else."""
    outcomes: list[bool] = []
    while True:
        try:
            return _record(module, outcomes)
        except Unsupported:
            raise
        except Exception as error:
            if not outcomes or outcomes[-1]:
                raise Unsupported(f"its forward cannot be traced ({type(error).__name__}: {error})") from error
            outcomes[-1] = True
