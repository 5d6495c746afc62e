"""The mixers that keep a recurrent state."""

import math
from typing import Any

from torch import nn

from qruntime._lowering.graph import Expr, Graph
from qruntime._program import CausalConvOp, ConvState, MatrixState, NormOp, RecurrenceOp


def recurrent_input(g: Graph, layer: Any, x: Expr) -> Expr:
    """The linear layer before a convolution. transformers zeroes its inputs at padding, so a bias gets through."""
    g.padding_leaks |= getattr(layer, "bias", None) is not None
    return g.linear(layer, x)


def causal_conv1d(g: Graph, layer: Any, x: Expr, activation: Any = None, length: int = 0, index: int = 0) -> Expr:
    """transformers keeps `length` rows, by default one for each tap, as the layer's convolution state `index`."""
    (taps,) = g.weights.exactly(g.at(layer), nn.Conv1d).kernel_size
    weight, bias = g.weights.dequantized(layer.weight, x.width, 1, taps).squeeze(1), g.weights.floats(layer.bias)
    function = activation and g.function(activation)
    state = ConvState(g.layer, length or taps, x.width, index)
    return g.op(CausalConvOp, x, weight, state, bias, layer.dilation[0], function)


def gated_delta_rule(g: Graph, layer: Any, qkv: Expr, z: Expr, b: Expr, a: Expr) -> Expr:
    """A Gated DeltaNet layer, from its input projections on."""
    size = layer.head_k_dim
    q, k, v = causal_conv1d(g, layer.conv1d, qkv, layer.activation).split(layer.key_dim, layer.key_dim, layer.value_dim)
    # An L2 norm is an RMS norm over the root of the size. The queries are divided by that once more.
    q, k = (g.op(NormOp, x, size, 1e-6 / size, scale=scale) for x, scale in ((q, 1 / size), (k, size**-0.5)))
    dt, beta = g.activation("softplus", a.plus(layer.dt_bias)), g.activation("sigmoid", b)
    state = MatrixState(g.layer, layer.num_v_heads, size, layer.head_v_dim)
    y = g.op(RecurrenceOp, q, k, v, dt, beta, g.weights.floats(layer.A_log), state, delta=True)
    return g.linear(layer.out_proj, g.activation(layer.norm.activation, z, g.norm(layer.norm, y, offset=0)))


def gated_delta_net(g: Graph, layer: Any, x: Expr) -> Expr:
    projections = layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a
    return gated_delta_rule(g, layer, *(g.linear(own, x) for own in projections))


def mamba2(g: Graph, layer: Any, x: Expr) -> Expr:
    if layer.time_step_limit[0] > 0 or layer.time_step_limit[1] < math.inf:
        raise g.weights.refuse(
            layer, "has a time_step_limit, which its own forward applies to prompts and not to steps"
        )
    inner, keys = layer.intermediate_size, layer.n_groups * layer.ssm_state_size
    gate, mixed, dt = recurrent_input(g, layer.in_proj, x).split(inner, layer.conv_dim, layer.num_heads)
    x, b, c = causal_conv1d(g, layer.conv1d, mixed, layer.act).split(inner, keys, keys)
    dt = g.activation("softplus", dt.plus(layer.dt_bias))
    state = MatrixState(g.layer, layer.num_heads, layer.ssm_state_size, layer.head_dim, shown_transposed=True)
    y = g.op(RecurrenceOp, c, b, x, dt, dt, g.weights.floats(layer.A_log), state, delta=False) + x * layer.D
    return g.linear(layer.out_proj, g.norm(layer.norm, g.activation("silu", gate, y)))
