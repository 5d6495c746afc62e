"""One adapter for each class of layer that holds stacks of experts: where they are, and what each is multiplied with.

transformers keeps the experts of Llama 4, JetMoE and DBRX outside its experts interface. Their own code is right on
quantized stacks too, but dequantizes or copies them on every call, so their adapters also replace `forward`.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qruntime._api.experts import layer_grouped_gemm, moe
from qruntime._model.experts import is_transformers_experts
from qruntime._model.hf_libraries import expert_activation, own_forward_name
from qruntime._ops.activations import fused_activation_of, gated
from qruntime._ops.moe import routed_sum
from qruntime._tensor.arrangement import PLAIN, TRANSPOSED, Arrangement
from qruntime._tensor.qtensor import QTensor
from qruntime.nn import Experts


class ExpertsAdapter(ABC):
    @abstractmethod
    def arrangements(self, layer: Any) -> dict[str, Arrangement]:
        """By each stack's path from the layer."""

    @abstractmethod
    def rows(self, layer: Any, attribute: str, *inputs: Any) -> Iterator[Tensor]:
        """For calibration: what each expert of a float stack multiplies, given the layer's inputs."""


class ForwardAdapter(ExpertsAdapter):
    @abstractmethod
    def forward(self, layer: Any, *inputs: Any, **named_inputs: Any) -> Tensor:
        """The layer's own, on the grouped kernels. Any of its stacks may be float."""


def _routed_rows(
    experts: int, hidden: Callable[[int, Tensor], Tensor] | None, inputs: tuple[Tensor, ...]
) -> Iterator[Tensor]:
    """Each expert's rows of x, or what `hidden` makes of them, weighted as the router weights their results."""
    x, ids, weights = (tensor.reshape(-1, tensor.shape[-1]) for tensor in inputs[:3])
    for expert in range(experts):
        tokens, slots = torch.where(ids == expert)
        rows = hidden(expert, x[tokens]) if hidden and len(tokens) else x[tokens]
        yield rows.float() * weights[tokens, slots, None].float()


class OwnExperts(ExpertsAdapter):
    """`qruntime.nn.Experts`."""

    def arrangements(self, layer: Any) -> dict[str, Arrangement]:
        return {"gate_up": PLAIN, "down": PLAIN}

    def rows(self, layer: Any, attribute: str, *inputs: Any) -> Iterator[Tensor]:
        def hidden(expert: int, x: Tensor) -> Tensor:
            y = F.linear(x, layer.gate_up[expert], None if layer.gate_up_bias is None else layer.gate_up_bias[expert])
            return gated(layer.activation, y) if isinstance(layer.activation, str) else layer.activation(y)

        return _routed_rows(len(layer.down), hidden if attribute == "down" else None, inputs)


class TransformersExperts(ExpertsAdapter):
    """Any class with transformers' experts interface, through which `experts.py` runs it."""

    def arrangements(self, layer: Any) -> dict[str, Arrangement]:
        stacks = (name for name, weight in layer.named_parameters(recurse=False) if weight.dim() == 3)
        arrangement = TRANSPOSED if layer.is_transposed else PLAIN
        return {name: arrangement for name in stacks if name in ("gate_up_proj", "up_proj", "down_proj")}

    def rows(self, layer: Any, attribute: str, *inputs: Any) -> Iterator[Tensor]:
        def hidden(expert: int, x: Tensor) -> Tensor:
            name = "gate_up_proj" if layer.has_gate else "up_proj"
            weight = getattr(layer, name)[expert]
            bias = getattr(layer, f"{name}_bias")[expert] if layer.has_bias else None
            return expert_activation(layer, F.linear(x, weight.T if layer.is_transposed else weight, bias))

        return _routed_rows(len(layer.down_proj), hidden if attribute == "down_proj" else None, inputs)


class Llama4(ForwardAdapter):
    """Every expert is given every token, as zeros where the router did not choose it. Zeros come out for those."""

    def arrangements(self, layer: Any) -> dict[str, Arrangement]:
        return {"gate_up_proj": TRANSPOSED, "down_proj": TRANSPOSED}

    @staticmethod
    def _gated(layer: Any, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return layer.act_fn(gate) * up

    def forward(self, layer: Any, hidden_states: Tensor) -> Tensor:
        first, down = layer.gate_up_proj.mT, layer.down_proj.mT
        x = hidden_states.reshape(layer.num_experts, -1, layer.hidden_size)
        experts = torch.arange(layer.num_experts, device=x.device)
        ids, x = torch.where(x.any(-1), experts[:, None], -1).view(-1, 1), x.flatten(0, 1)
        weights, activation = torch.ones_like(ids, dtype=torch.float32), fused_activation_of(layer.act_fn)
        is_fused = isinstance(first, QTensor) and isinstance(down, QTensor) and first.input_format == down.input_format
        if activation and is_fused:
            return moe(x, first, down, ids, weights, activation=activation, input_format=first.input_format)

        def run_experts(rows: Tensor, ends: Tensor) -> Tensor:
            return layer_grouped_gemm(self._gated(layer, layer_grouped_gemm(rows, first, None, ends)), down, None, ends)

        return routed_sum(x, ids, weights, layer.num_experts, run_experts)

    def rows(self, layer: Any, attribute: str, *inputs: Any) -> Iterator[Tensor]:
        for expert, x in enumerate(inputs[0].reshape(layer.num_experts, -1, layer.hidden_size)):
            x = x[x.any(-1)]
            yield self._gated(layer, x @ layer.gate_up_proj[expert]) if attribute == "down_proj" else x


class JetMoe(ForwardAdapter):
    """One matmul, over rows that are already sorted by expert."""

    def arrangements(self, layer: Any) -> dict[str, Arrangement]:
        return {"weight": PLAIN}

    def forward(self, layer: Any, inputs: Tensor, expert_size: list[int]) -> Tensor:
        return layer_grouped_gemm(inputs, layer.weight, None, torch.tensor(expert_size, device=inputs.device).cumsum(0))

    def rows(self, layer: Any, attribute: str, *inputs: Any) -> Iterator[Tensor]:
        return iter(inputs[0].split(inputs[1]))


class Dbrx(ForwardAdapter):
    """Each stack is shown as one matrix `[E * I, H]`."""

    def arrangements(self, layer: Any) -> dict[str, Arrangement]:
        up, down = Arrangement("stacked", layer.num_experts), Arrangement("stacked_transposed", layer.num_experts)
        return {"mlp.w1": up, "mlp.v1": up, "mlp.w2": down}

    @staticmethod
    def _stacks(layer: Any) -> list[Tensor]:
        shape = layer.num_experts, layer.ffn_hidden_size, layer.hidden_size
        return [layer.mlp.w1.view(shape), layer.mlp.v1.view(shape), layer.mlp.w2.view(shape).mT]

    def forward(self, layer: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        gate, up, down = self._stacks(layer)

        def run_experts(rows: Tensor, ends: Tensor) -> Tensor:
            gates, ups = layer_grouped_gemm(rows, gate, None, ends), layer_grouped_gemm(rows, up, None, ends)
            return layer_grouped_gemm(layer.mlp.activation_fn(gates) * ups, down, None, ends)

        x = hidden_states.reshape(-1, layer.hidden_size)
        y = routed_sum(x, top_k_index, top_k_weights, layer.num_experts, run_experts)
        return y.view(len(hidden_states), -1, layer.hidden_size)

    def rows(self, layer: Any, attribute: str, *inputs: Any) -> Iterator[Tensor]:
        gate, up, _ = self._stacks(layer)

        def hidden(expert: int, x: Tensor) -> Tensor:
            return layer.mlp.activation_fn(F.linear(x, gate[expert])) * F.linear(x, up[expert])

        return _routed_rows(layer.num_experts, hidden if attribute == "w2" else None, inputs)


_BY_CLASS = {
    "transformers.models.llama4.modeling_llama4.Llama4TextExperts": Llama4(),
    "transformers.models.jetmoe.modeling_jetmoe.JetMoeParallelExperts": JetMoe(),
    "transformers.models.dbrx.modeling_dbrx.DbrxExperts": Dbrx(),
}


def forward_adapter_of(layer: nn.Module) -> ForwardAdapter | None:
    """None for a subclass with a forward of its own too."""
    owner = next(cls for cls in type(layer).__mro__ if "forward" in vars(cls))
    return _BY_CLASS.get(f"{owner.__module__}.{owner.__name__}")


def experts_adapter_of(layer: nn.Module) -> ExpertsAdapter | None:
    if isinstance(layer, Experts):
        return OwnExperts()
    return TransformersExperts() if is_transformers_experts(layer) else forward_adapter_of(layer)


def stack_forward(adapter: ForwardAdapter, layer: nn.Module, *inputs: Any, **named_inputs: Any) -> Tensor:
    """Pickled models name it here, and the adapters too."""
    return adapter.forward(layer, *inputs, **named_inputs)


def adapt_stacks(layer: nn.Module) -> None:
    """Give the layer its adapter's forward for as long as it has a quantized stack. A user's own forward stays."""
    if (adapter := forward_adapter_of(layer)) is None:
        return
    name = own_forward_name(layer)
    current = getattr(layer, name)
    if any(isinstance(weight, QTensor) for weight in layer.parameters()):
        if getattr(current, "__func__", None) is type(layer).forward:
            vars(layer)[name] = functools.partial(stack_forward, adapter, layer)
    elif getattr(current, "func", None) is stack_forward:
        del vars(layer)[name]
        if name != "forward":
            vars(layer)[name] = type(layer).forward.__get__(layer)
