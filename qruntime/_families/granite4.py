"""Granite 4: Mamba-2 in most layers, an MLP that always runs, and perhaps experts beside it."""

from typing import Any

from qruntime._families.granite import scaled_head
from qruntime._lowering.blocks import feed_forward, self_attention
from qruntime._lowering.family import Decoder
from qruntime._lowering.graph import Expr, Graph
from qruntime._lowering.recurrent import mamba2


def granite4(g: Graph, model: Any) -> Expr:
    x = g.embed_tokens(model.embed_tokens) * model.embedding_multiplier
    rope = None if model.rotary_emb is None else g.rope_table(model.rotary_emb)

    def shared_mlp(layer: Any, x: Expr) -> Expr:
        gate, up = g.linear(layer.input_linear, x).chunk(2)
        return g.linear(layer.output_linear, g.activation(layer.activation, gate, up))

    def block(layer: Any, x: Expr) -> Expr:
        y = g.norm(layer.input_layernorm, x)
        y = self_attention(g, layer.self_attn, y, rope) if layer.mamba is None else mamba2(g, layer.mamba, y)
        x = x.add(y, layer.residual_multiplier)
        normed = g.norm(layer.post_attention_layernorm, x)
        y = shared_mlp(layer.shared_mlp, normed)
        y = y + feed_forward(g, layer.block_sparse_moe, normed) if layer.has_experts else y
        return x.add(y, layer.residual_multiplier)

    return g.norm(model.norm, g.stack(model.layers, x, block))


FAMILIES = [Decoder({"GraniteMoeHybridModel": "GraniteMoeHybridForCausalLM"}, granite4, scaled_head)]
