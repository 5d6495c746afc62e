"""Experts that transformers keeps outside its experts interface: those of Llama 4, JetMoE and DBRX.

Their own code gives the right result on quantized stacks too, but by dequantizing or copying them on every call.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qruntime._api.experts import layer_grouped_gemm, moe
from qruntime._model.experts import activation_of
from qruntime._model.hosts import own_forward_name
from qruntime._ops.moe import routed_sum
from qruntime._tensor.arrangement import PLAIN, TRANSPOSED, Arrangement
from qruntime._tensor.qtensor import QTensor


class Family(ABC):
    """How one class of layer holds and applies its stacks."""

    @abstractmethod
    def arrangements(self, layer: Any) -> dict[str, Arrangement]:
        """By each stack's path from the layer."""

    @abstractmethod
    def forward(self, layer: Any, *inputs: Any, **named_inputs: Any) -> Tensor:
        """The layer's own, on the grouped kernels. Any of its stacks may be float."""

    @abstractmethod
    def rows(self, layer: Any, attribute: str, *inputs: Any) -> Iterator[Tensor]:
        """For calibration: what each expert of a float stack multiplies, given the layer's inputs."""


class Llama4(Family):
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
        weights, activation = torch.ones_like(ids, dtype=torch.float32), activation_of(layer.act_fn)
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


class JetMoe(Family):
    """One product, over rows that are already sorted by expert."""

    def arrangements(self, layer: Any) -> dict[str, Arrangement]:
        return {"weight": PLAIN}

    def forward(self, layer: Any, inputs: Tensor, expert_size: list[int]) -> Tensor:
        return layer_grouped_gemm(inputs, layer.weight, None, torch.tensor(expert_size, device=inputs.device).cumsum(0))

    def rows(self, layer: Any, attribute: str, *inputs: Any) -> Iterator[Tensor]:
        return iter(inputs[0].split(inputs[1]))


class Dbrx(Family):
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
        x, ids, weights = (tensor.reshape(-1, tensor.shape[-1]) for tensor in inputs)
        for expert, (gate, up, _) in enumerate(zip(*self._stacks(layer), strict=True)):
            tokens, slots = torch.where(ids == expert)
            rows = x[tokens]
            if attribute == "w2":
                rows = layer.mlp.activation_fn(F.linear(rows, gate)) * F.linear(rows, up)
            yield rows.float() * weights[tokens, slots, None].float()


_FAMILIES = {
    "transformers.models.llama4.modeling_llama4.Llama4TextExperts": Llama4(),
    "transformers.models.jetmoe.modeling_jetmoe.JetMoeParallelExperts": JetMoe(),
    "transformers.models.dbrx.modeling_dbrx.DbrxExperts": Dbrx(),
}


def family_of(layer: nn.Module) -> Family | None:
    """None for a subclass with a forward of its own too."""
    owner = next(cls for cls in type(layer).__mro__ if "forward" in vars(cls))
    return _FAMILIES.get(f"{owner.__module__}.{owner.__name__}")


def stack_forward(family: Family, layer: nn.Module, *inputs: Any, **named_inputs: Any) -> Tensor:
    """Pickled models name it here, and the families too."""
    return family.forward(layer, *inputs, **named_inputs)


def adapt_stacks(layer: nn.Module) -> None:
    """Give the layer its family's forward for as long as it has a quantized stack. A user's own forward stays."""
    if (family := family_of(layer)) is None:
        return
    name = own_forward_name(layer)
    current = getattr(layer, name)
    if any(isinstance(weight, QTensor) for weight in layer.parameters()):
        if getattr(current, "__func__", None) is type(layer).forward:
            vars(layer)[name] = functools.partial(stack_forward, family, layer)
    elif getattr(current, "func", None) is stack_forward:
        del vars(layer)[name]
        if name != "forward":
            vars(layer)[name] = type(layer).forward.__get__(layer)
