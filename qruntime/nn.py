"""Layers for models that are written against qruntime."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from qruntime._api.experts import layer_grouped_gemm, moe
from qruntime._api.operands import as_rows
from qruntime._ops.activations import activation_name, gated
from qruntime._ops.moe import check_routing, routed_sum
from qruntime._tensor.qtensor import QTensor

__all__ = ["Experts"]


class Experts(nn.Module):
    """The gated MLPs of a mixture-of-experts block, without the router.

    It starts in float, and trains like any layer. After `quantize_model`, it runs as one `qruntime.moe` call.
    `activation` is a name that `moe` takes, or a function from `[rows, 2 * intermediate_size]` to half that width.
    """

    def __init__(
        self,
        experts: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        activation: str | Callable[[Tensor], Tensor] = "silu",
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()

        def parameter(inputs: int, *shape: int) -> nn.Parameter:
            limit = inputs**-0.5  # As in nn.Linear.
            return nn.Parameter(torch.empty(experts, *shape, device=device, dtype=dtype).uniform_(-limit, limit))

        self.activation = activation_name(activation) if isinstance(activation, str) else activation
        self.gate_up = parameter(hidden_size, 2 * intermediate_size, hidden_size)
        self.down = parameter(intermediate_size, hidden_size, intermediate_size)
        self.gate_up_bias = parameter(hidden_size, 2 * intermediate_size) if bias else None
        self.down_bias = parameter(intermediate_size, hidden_size) if bias else None

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """From x `[..., H]`, with ids and weights `[..., k]`, to the weighted sum `[..., H]`."""
        rows, ids, weights = map(as_rows, (x, topk_ids, topk_weights))
        if isinstance(self.gate_up, QTensor) and isinstance(self.down, QTensor):
            y = moe(
                rows,
                self.gate_up,
                self.down,
                ids,
                weights,
                activation=self.activation,
                gate_up_bias=self.gate_up_bias,
                down_bias=self.down_bias,
                input_format=self.gate_up.input_format,
            )
        else:
            check_routing(rows, ids, weights)
            y = routed_sum(rows, ids, weights, len(self.down), self._unfused)
        return y.view(x.shape)

    def _unfused(self, rows: Tensor, ends: Tensor) -> Tensor:
        gate = functools.partial(gated, self.activation) if isinstance(self.activation, str) else self.activation
        hidden = gate(layer_grouped_gemm(rows, self.gate_up, self.gate_up_bias, ends))
        return layer_grouped_gemm(hidden, self.down, self.down_bias, ends)

    def extra_repr(self) -> str:
        experts, hidden, intermediate = self.down.shape
        return (
            f"experts={experts}, hidden_size={hidden}, intermediate_size={intermediate}, activation={self.activation}"
        )
