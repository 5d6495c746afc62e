"""Run transformers' fused experts on the grouped kernels, through its experts interface."""

import inspect
from typing import Any

from torch import Tensor, nn

from qruntime._api.experts import layer_grouped_gemm, moe
from qruntime._model.hf_libraries import expert_activation, has_usual_gate, post_expert_norm, set_experts_implementation
from qruntime._ops.activations import fused_activation_of
from qruntime._ops.groups import expert_of_each
from qruntime._ops.moe import routed_sum
from qruntime._tensor.qtensor import QTensor

_IMPLEMENTATION = "qruntime"


def is_transformers_experts(module: nn.Module) -> bool:
    """Whether the module's class has transformers' `use_experts_implementation` decorator."""
    return all(name in vars(module) for name in ("has_gate", "has_bias", "is_transposed", "config"))


class _Adoption:
    """Kept on each adopted module. Unpickling it in a new process registers the implementation there."""

    def __init__(self, fused_activation: str | None) -> None:
        from transformers.integrations.moe import ExpertsInterface

        ExpertsInterface.register(_IMPLEMENTATION, experts_forward)
        self.fused_activation = fused_activation

    def __reduce__(self) -> tuple[Any, ...]:
        return _Adoption, (self.fused_activation,)


def _fused_activation(module: Any) -> str | None:
    """The name of the activation, if the module's gate is the usual `activation(gate) * up`."""
    if not has_usual_gate(module) or getattr(module, "has_post_expert_norm", False):
        return None
    return fused_activation_of(module.act_fn)


def adopt_experts(module: Any) -> None:
    module._qruntime = _Adoption(_fused_activation(module))
    set_experts_implementation(module, _IMPLEMENTATION)


def release_experts(module: Any) -> None:
    """The inverse of `adopt_experts`."""
    if vars(module).pop("_qruntime", None) is not None:
        set_experts_implementation(module, "eager")


def _grouped_matmul(module: Any, name: str, rows: Tensor, ends: Tensor) -> Tensor:
    w, bias = getattr(module, name), getattr(module, f"{name}_bias") if module.has_bias else None
    return layer_grouped_gemm(rows, w.mT if module.is_transposed else w, bias, ends)


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    first_name = "gate_up_proj" if module.has_gate else "up_proj"
    first, down = getattr(module, first_name), module.down_proj
    if not (isinstance(first, QTensor) or isinstance(down, QTensor)):
        # The choice of implementation lives on the config, so experts that were left in float come here too.
        y: Tensor = inspect.unwrap(type(module).forward)(module, hidden_states, top_k_index, top_k_weights)
        return y
    activation = module._qruntime.fused_activation
    if (
        activation
        and isinstance(first, QTensor)
        and isinstance(down, QTensor)
        and first.input_format == down.input_format
    ):
        return moe(
            hidden_states,
            first.mT if module.is_transposed else first,
            down.mT if module.is_transposed else down,
            top_k_index,
            top_k_weights,
            activation=activation,
            gate_up_bias=module.gate_up_proj_bias if module.has_bias else None,
            down_bias=module.down_proj_bias if module.has_bias else None,
            input_format=first.input_format,
        )

    def run_experts(rows: Tensor, ends: Tensor) -> Tensor:
        hidden = expert_activation(module, _grouped_matmul(module, first_name, rows, ends))
        results = _grouped_matmul(module, "down_proj", hidden, ends)
        if getattr(module, "has_post_expert_norm", False):
            results = post_expert_norm(module, results, expert_of_each(rows.shape[0], ends))
        return results

    return routed_sum(hidden_states, top_k_index, top_k_weights, down.shape[0], run_experts)
